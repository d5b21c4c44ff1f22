"""The first stage of training to a size: from seed points to a given count, by splitting."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from splatmerge.evaluation.quality import target_bytes, to_floats
from splatmerge.kernels.adam import Rates
from splatmerge.kernels.fused_loss.plain import C2, box_blur
from splatmerge.kernels.rasterizer import add_scores, release_buffers
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.merging.score import COLUMNS
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.rendering import activate, draw
from splatmerge.scene.cameras import Views, camera_extent, mask_of
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.training.densify import prune_useless, split_lengthwise
from splatmerge.training.loop import Record, Stage, Task
from splatmerge.training.merge_stage import merge_rates, scoring_background
from splatmerge.training.user_densify import densify_by
from splatmerge.utils.errors import UserError
from splatmerge.utils.seeding import derive

WRONG = 1.5  # times a view's mean error; 1 did as well


def _wrong_pixels(image: Tensor, photo: Tensor, mask: Tensor | None) -> Tensor:
    """Bool [H,W], where two images [3,H,W] differ most in SSIM's terms for contrast and structure.

    Its term for brightness is left out: more Gaussians do not mend an exposure.
    """
    if mask is not None:
        photo = photo.where(mask, image)
    values = torch.stack((image - photo, image, photo))
    unexplained, drawn, seen = (box_blur(values**2) - box_blur(values).square()).unbind()  # local variances
    errors = (unexplained / (drawn + seen + C2)).mean(0)
    if mask is None:
        return errors > WRONG * errors.mean()
    return mask & (errors > WRONG * (errors * mask).sum() / mask.sum())


@torch.no_grad()
def error_scores(gaussians: Gaussians, views: Views, indices: Iterable[int], background: Colour) -> Tensor:
    """How much [N] the wrong pixels of the views at `indices` depend on each Gaussian."""
    sums = torch.zeros(len(gaussians), 2, device=gaussians.device)
    splats, settings = activate(gaussians), gaussians.settings(background)
    for index in indices:
        camera, mask = views.cameras[index], mask_of(views, index)
        image = camera.exposed(draw(splats, camera, settings).image).clamp(0, 1)
        photo = to_floats(target_bytes(views.image(index), background))
        add_scores(sums, splats, camera, settings, _wrong_pixels(image, photo, mask))
    release_buffers()
    return sums[:, COLUMNS["sensitivity"]].nan_to_num(0, posinf=0)


SCORING_VIEWS = 24  # drawn anew for each densification; 16 and 48 did equally well
FRONT_LOADING = 2.0  # early growth is the faster, so that most Gaussians have time to settle
CULL_MARGIN = 2  # new halves stay this far above --opacity_cull, so only training can have them dropped
BAND_SHARE = 1 / 6  # of the growth, before each SH band is added: by default the reference's 1,000 steps


def growth_steps(options: OptimizationOptions) -> range:
    """The steps after which the model densifies, as in the reference recipe. Raises if there are none."""
    interval, until = options.densification_interval, options.densify_until_iter
    steps = range((options.densify_from_iter // interval + 1) * interval, until, interval)
    if not steps or until > options.iterations:
        raise UserError(
            f"Growing to a size needs a multiple of --densification_interval ({interval}) between "
            f"--densify_from_iter ({options.densify_from_iter}) and --densify_until_iter ({until}), which "
            f"may not be past --iterations ({options.iterations}). Give more steps, or leave out those flags."
        )
    return steps


class Growth(Stage):
    """A stage that grows `rows` to `peak`, splitting those with the highest error scores."""

    def __init__(self, rows: Rows, peak: int, task: Task) -> None:
        self.views, self.options, self.optimization, self.setup = task
        self.rows, self.extent = rows, camera_extent(self.views.cameras)
        self.last_step, self._steps = self.optimization.densify_until_iter, growth_steps(self.optimization)
        self._seeds, self._peak = len(rows), peak

    def act(self, step: int) -> list[Record]:
        if step not in self._steps:
            return []
        rows, left = self.rows, 1 - (self._steps.index(step) + 1) / len(self._steps)
        wanted = round(self._peak * math.pow(self._seeds / self._peak, left**FRONT_LOADING))
        if rule := self.setup.densify:
            room = max(0, wanted - len(rows))
            added = densify_by(rule, rows, step, room, self.views, self.optimization, self.setup.seed)
        else:
            added = self._split_to(wanted, step)
        return [{"kind": "densify", "step": step, "added": added, "count": len(rows)}]

    def _split_to(self, wanted: int, step: int) -> int:
        rows = self.rows
        prune_useless(rows, None, self.optimization.opacity_cull)
        before = len(rows)
        random = np.random.default_rng(derive(self.setup.seed, "blame", step))
        background = scoring_background(self.optimization, self.setup)
        while len(rows) < wanted:  # a pass can at best double the count
            indices = random.permutation(len(self.views.cameras))[:SCORING_VIEWS].tolist()
            scores = error_scores(rows.gaussians, self.views, indices, background)
            worst = scores.argsort(descending=True, stable=True)[: wanted - len(rows)]
            split_lengthwise(rows, worst, step, CULL_MARGIN * self.optimization.opacity_cull)
        return len(rows) - before

    def gathers_stats(self, step: int) -> bool:
        return self.setup.densify is not None

    def next_action(self, step: int) -> int:
        return next((later for later in self._steps if later > step), self.last_step)

    def rates(self, step: int) -> Rates:
        """The rates with which a merge starts. They do not decay, as nothing must converge before it."""
        means = self.extent * self.optimization.position_lr_init
        return merge_rates(self.options, self.optimization, step, means)

    def sh_degree(self, step: int) -> int:
        return min(int(step / (BAND_SHARE * self.last_step)), self.rows.gaussians.sh_degree)

    def keeps_grain(self, step: int, steps: int) -> bool:
        return False

    def state_dict(self) -> Record:
        return {"seeds": self._seeds, "peak": self._peak}

    def load_state_dict(self, state: Record) -> None:
        self._seeds, self._peak = state["seeds"], state["peak"]
