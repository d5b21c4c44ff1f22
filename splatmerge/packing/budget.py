"""The count and the bands that make the most of a byte budget, by a trial on training views."""

import io
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splatmerge.evaluation.renders import are_renders
from splatmerge.kernels.kdtree import morton_order
from splatmerge.merging.instant import merge_instantly
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.options.recipes import BYTES_EACH
from splatmerge.packing.containers import CONTAINERS
from splatmerge.packing.curvature import Curvature, measure
from splatmerge.packing.palette import band_losses
from splatmerge.packing.quantiser import Quantiser, removal_losses, with_sorted_axes
from splatmerge.packing.rounding import MAX_LOGIT
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io.formats import Encoding, Format, find_format
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.save import encode
from splatmerge.scene.model_io.wide import without_strays
from splatmerge.scene.rows import Rows
from splatmerge.scene.views import sample_views
from splatmerge.training.loop import Setup
from splatmerge.training.merge_plan import Size
from splatmerge.training.merge_stage import scoring_background
from splatmerge.utils.errors import UserError
from splatmerge.utils.seeding import generator

MIN_FILL = 0.95  # of the budget, unless the whole model fits
TRIAL_VIEWS = {"cuda": 64, "cpu": 12}
# More Gaussians and finer codes gain alike when dropping the median Gaussian loses what this many bits buy.
BALANCE = 450
PHOTO_FACTOR = 3  # on that: with photos, more Gaussians partly fit their noise
BARE_PRICE = 0.25  # in a file without its palette, as a share of the price with it
COUNT_GAIN = 0.12  # the loss that one more Gaussian saves, over the loss of dropping the median one
THINNEST = 0.02  # of the screen filter: a thinner axis looks the same, and would stretch the codebook
PROBE_ROWS = 1024  # whose file tells the bytes of a row


@dataclass(frozen=True)
class PackJob:
    """What a model is fitted to, and what it is judged by."""

    views: Views  # for training
    suffix: str
    setup: Setup
    options: OptimizationOptions
    format_options: dict[str, Any]  # those of `Encoding`

    @property
    def format(self) -> Format:
        return find_format(self.suffix)

    @property
    def photos(self) -> bool:
        return not are_renders(self.views)

    def storable(self, gaussians: Gaussians) -> Gaussians:
        """The rows and the primitive that the format keeps. Raises now what writing any such model would."""
        if gaussians.field or not len(gaussians):
            encode(gaussians, self.suffix, **self.format_options)
        if self.format.rounds_positions:
            pieces = Pieces.on_demand(gaussians)
            if (kept := without_strays(pieces)) is not pieces:
                gaussians = kept.joined().to(gaussians.device)
        return self.format.storable(gaussians)

    def for_tuning(self, gaussians: Gaussians) -> Gaussians:
        """The model in the form that suits its viewers. It shares tensors with `gaussians`."""
        model = replace(gaussians)
        if self.setup.audience:
            self.setup.audience.prepare(model, self.views.cameras)
        return model

    def written(self, gaussians: Gaussians) -> bytes:
        """The file as `save_gaussians` writes it, whatever it would have to clip."""
        file, how = io.BytesIO(), replace(Encoding(**self.format_options), clip=True)
        self.format.write(self.format.ready(gaussians.to("cpu")), file, how)
        return file.getvalue()

    def size(self, gaussians: Gaussians) -> int:
        return len(self.written(gaussians))

    @staticmethod
    def working_order(gaussians: Gaussians) -> Tensor:
        """The model's rows [N] as the copies below hold them."""
        return morton_order(gaussians.means)

    def with_curvature(self, gaussians: Gaussians, views: int) -> tuple[Gaussians, Curvature]:
        """A sorted copy of the model that is ready for rounding and looks the same, and its curvature."""
        model = with_sorted_axes(gaussians.select(self.working_order(gaussians)))
        model.opacity_logits.clamp_(-MAX_LOGIT, MAX_LOGIT)
        curvature = measure(model, sample_views(self.views, views), self.setup, self.options)
        thinnest = (THINNEST * curvature.blur).log()
        model = replace(model, log_scales=model.log_scales.maximum(thinnest))
        return model.flattened(float(thinnest.min())), curvature

    def quantiser(self, gaussians: Gaussians, views: int) -> Quantiser:
        """For a copy of the model, at the price at which its count is the right one."""
        model, curvature = self.with_curvature(gaussians, views)
        container = CONTAINERS[self.suffix](model, Encoding(**self.format_options))
        quantiser = Quantiser(
            model, curvature, container, generator(self.setup.seed, "pack", 0, model.device)
        )
        quantiser.set_price(float(quantiser.removal_losses.median()) / BALANCE)
        return quantiser

    def merged(self, gaussians: Gaussians, count: int) -> Gaussians:
        """At most `count` Gaussians, without training."""
        return gaussians if count >= len(gaussians) else self.merged_rows(gaussians, count).gaussians

    def merged_rows(self, gaussians: Gaussians, count: int, lineage: Lineage | None = None) -> Rows:
        """As `merged`, for fewer than there are, with their `lineage` carried on."""
        rows, background = (
            Rows.fresh(gaussians.copy(), 0, lineage),
            scoring_background(self.options, self.setup),
        )
        cameras = sample_views(self.views, TRIAL_VIEWS[gaussians.device.type]).cameras
        merge_instantly(rows, len(rows) - count, cameras, background)
        return rows


def too_small(max_bytes: int, suffix: str, least: int) -> UserError:
    return UserError(
        f"No .{suffix} file of this model fits in {max_bytes:,} bytes: with a single Gaussian it takes about "
        f"{least:,}. Raise --max_bytes."
    )


def _head(gaussians: Gaussians, count: int) -> Gaussians:
    return gaussians.map(lambda value: value[:count])


def _most_that_fit(job: PackJob, gaussians: Gaussians, max_bytes: int) -> int:
    """For a format with rows of one size. It is not limited to the model's count."""
    row = _head(gaussians, 1)

    def size(count: int) -> int:
        return job.size(row.select(torch.zeros(count, dtype=torch.int64, device=row.device)))

    first, second = size(PROBE_ROWS), size(2 * PROBE_ROWS)
    count = PROBE_ROWS + (max_bytes - first) * PROBE_ROWS // (second - first)
    if count > 2 * PROBE_ROWS:
        return count  # to within a few: `pack` drops those that the header or a last chunk have no room for
    while count > 0 and size(count) > max_bytes:
        count -= 1
    return max(count, int(size(1) <= max_bytes))


def _plan_rows(job: PackJob, gaussians: Gaussians, max_bytes: int) -> Size:
    """For a format with rows of one size: each band is worth its loss, against the Gaussians it displaces."""
    degrees = range(1 + min(gaussians.sh_degree, job.format.max_sh_degree))
    room = [_most_that_fit(job, _head(gaussians, 1).with_sh_degree(degree), max_bytes) for degree in degrees]
    if room[-1] >= len(gaussians):
        return Size(len(gaussians), gaussians.sh_degree)
    counts = {
        d: min(room[d], len(gaussians)) for d in degrees if 0 < MIN_FILL * room[d] <= len(gaussians) - 1
    }
    counts = counts or {max(d for d in degrees if room[d]): len(gaussians)}  # a tiny model, which fills none
    if len(counts) > 1:
        trial, curvature = job.with_curvature(
            job.merged(gaussians, min(counts.values())), TRIAL_VIEWS[gaussians.device.type]
        )
        median_loss = float(removal_losses(trial, curvature).median())
        gain = COUNT_GAIN * len(trial) * median_loss  # of e times the count
        losses = band_losses(curvature.sh, trial.sh)
        degree = min(counts, key=lambda d: losses[d] - gain * math.log(counts[d]))
    else:
        (degree,) = counts
    return Size(counts[degree], degree)


def _plan_codes(job: PackJob, gaussians: Gaussians, max_bytes: int, least: int, photos: bool) -> Size:
    """For a format that codes entropy: a Gaussian takes what it does in a trial at the balanced price."""
    trial = job.merged(gaussians, max(1, int((max_bytes - least) / BYTES_EACH)))
    quantiser = job.quantiser(trial, TRIAL_VIEWS[gaussians.device.type])
    if photos:
        quantiser.set_price(quantiser.price / PHOTO_FACTOR)
    quantiser.choose_palette(quantiser.price * BARE_PRICE)
    quantiser.reorder()
    each = max(1, len(quantiser.to_bytes()) - least) / len(trial)
    count = max(1, int((max_bytes - least) / each))
    if count < len(gaussians):
        return Size(count, quantiser.sh_degree)
    return Size(len(gaussians), gaussians.sh_degree)


def _least_bytes(job: PackJob, gaussians: Gaussians, max_bytes: int) -> int:
    """Of a file with one Gaussian, which must fit."""
    least = job.size(_head(gaussians, 1).with_sh_degree(0))
    if max_bytes < least:
        raise too_small(max_bytes, job.suffix, least)
    return least


def likely_count(gaussians: Gaussians, job: PackJob, max_bytes: int) -> int:
    """About what `plan_for` will choose, once a model of the kind of `gaussians` has been trained."""
    row = job.storable(_head(gaussians, 1))
    least = _least_bytes(job, row, max_bytes)
    if job.suffix in CONTAINERS:
        return max(1, int((max_bytes - least) / BYTES_EACH))
    return _most_that_fit(job, row.with_sh_degree(0), max_bytes)  # the most that it could choose


@torch.no_grad()
def plan_for(gaussians: Gaussians, job: PackJob, max_bytes: int, photos: bool = True) -> Size:
    """What to merge `gaussians` to, so that `pack` makes the best file of `max_bytes`. They stay as they are.

    `photos` is false if the model will be merged on its own renders.
    """
    gaussians = job.storable(gaussians)
    least = _least_bytes(job, gaussians, max_bytes)
    if job.suffix in CONTAINERS:
        return _plan_codes(job, gaussians, max_bytes, least, photos)
    return _plan_rows(job, gaussians, max_bytes)
