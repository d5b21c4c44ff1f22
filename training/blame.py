"""Which Gaussians draw the pixels that are furthest from the photos."""

from collections.abc import Iterable

import torch
from torch import Tensor

from splatmerge.evaluation.quality import target_bytes, to_floats
from splatmerge.gaussian_renderer import activate, draw
from splatmerge.merging.score import COLUMNS
from splatmerge.scene.cameras import Views, mask_of
from splatmerge.scene.gaussians import Gaussians
from splatmerge.submodules.rasterizer import Colour, add_scores, release_buffers

WRONG = 1.5  # times a view's mean error: about its worst fifth


@torch.no_grad()
def blame(gaussians: Gaussians, views: Views, indices: Iterable[int], background: Colour) -> Tensor:
    """How much [N] the wrong pixels of the views at `indices` depend on each Gaussian."""
    sums = torch.zeros(len(gaussians), 2, device=gaussians.device)
    splats, settings = None, gaussians.settings(background)
    for index in indices:
        camera, mask = views.cameras[index], mask_of(views, index)
        splats = splats or activate(gaussians, camera)
        image = camera.exposed(draw(splats, camera, settings).image).clamp(0, 1)
        errors = (image - to_floats(target_bytes(views.image(index), background))).abs().mean(0)
        if mask is None:
            wrong = errors > WRONG * errors.mean()
        else:
            wrong = mask & (errors > WRONG * (errors * mask).sum() / mask.sum())
        add_scores(sums, splats, camera, settings, wrong)
    release_buffers()
    return sums[:, COLUMNS["sensitivity"]].nan_to_num(0, posinf=0)
