"""How much the training views depend on each Gaussian."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from splatmerge.gaussian_renderer import activate
from splatmerge.scene.cameras import Camera, evenly
from splatmerge.scene.gaussians import SH_C0, Gaussians
from splatmerge.submodules.rasterizer import Colour, add_scores, release_buffers

SCORE_FLOOR = 1e-12  # of the mean score: Gaussians that no view sees still pair by likeness
SIZE_SAMPLES = 1024  # Gaussians whose distances to the cameras give the pixel size
MAX_VIEWS = 256  # of a larger capture, evenly spaced ones see nearly everything
COLOUR_VIEWS = 4  # a field's colours from these many cameras stand for the whole
COLUMNS = {"sensitivity": 0, "removal": 1}  # of the rasteriser's scores

Masks = Callable[[Camera], Tensor | None]  # the pixels that count in a camera's view, as bool [H,W]


@torch.no_grad()
def score(
    gaussians: Gaussians,
    cameras: Sequence[Camera],
    background: Colour,
    kind: str = "removal",
    masks: Masks | None = None,
) -> Tensor:
    """Positive scores [N], with mean 1 unless no view sees anything."""
    sums = torch.zeros(len(gaussians), 2, device=gaussians.device)
    splats, settings = None, gaussians.settings(background)
    for camera in evenly(cameras, MAX_VIEWS):
        if splats is None or gaussians.field:
            splats = activate(gaussians, camera)
        add_scores(sums, splats, camera, settings, masks(camera) if masks else None)
    release_buffers()
    scores = sums[:, COLUMNS[kind]].nan_to_num(0, posinf=0)
    return (scores / scores.mean()).nan_to_num(0) + SCORE_FLOOR


@torch.no_grad()
def mean_colours(gaussians: Gaussians, cameras: Sequence[Camera]) -> Tensor:
    """Colours [N,3] in [0,1] with the view dependence averaged out."""
    if gaussians.field is None:
        return (0.5 + SH_C0 * gaussians.sh[:, 0]).clamp(0, 1)
    means, features = gaussians.means, gaussians.features
    seen = [
        gaussians.field.colours(means, features, means.new_tensor(c.centre))
        for c in evenly(cameras, COLOUR_VIEWS)
    ]
    return torch.stack(seen).mean(0).clamp(0, 1)


def pixel_size(means: Tensor, cameras: Sequence[Camera]) -> float:
    """The width of a pixel in world units, at the median distance from a camera to a Gaussian."""
    points = means[:: max(1, len(means) // SIZE_SAMPLES)].cpu().numpy()
    sizes = [
        np.linalg.norm(points - camera.centre, axis=1) / camera.fx for camera in evenly(cameras, MAX_VIEWS)
    ]
    return float(np.median(sizes)) or 1.0
