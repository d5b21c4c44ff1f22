"""How much the training views depend on each Gaussian."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gaussian_renderer import activate
from scene.cameras import Camera
from scene.gaussians import Gaussians
from submodules.rasterizer import Colour, Settings, add_scores

SCORE_FLOOR = 1e-12  # of the mean score: Gaussians that no view sees still pair by likeness
SIZE_SAMPLES = 1024  # Gaussians whose distances to the cameras give the pixel size
COLUMN = 0


@torch.no_grad()
def score(gaussians: Gaussians, cameras: Sequence[Camera], background: Colour) -> Tensor:
    """Positive scores [N], with mean 1 unless no view sees anything."""
    sums = torch.zeros(len(gaussians), 2, device=gaussians.device)
    splats, settings = activate(gaussians), Settings(background, gaussians.antialiased)
    for camera in cameras:
        add_scores(sums, splats, camera, settings)
    scores = sums[:, COLUMN].nan_to_num(0, posinf=0)
    return (scores / scores.mean()).nan_to_num(0) + SCORE_FLOOR


def pixel_size(means: Tensor, cameras: Sequence[Camera]) -> float:
    """The width of a pixel in world units, at the median distance from a camera to a Gaussian."""
    points = means[:: max(1, len(means) // SIZE_SAMPLES)].cpu().numpy()
    sizes = [np.linalg.norm(points - camera.centre, axis=1) / camera.fx for camera in cameras]
    return float(np.median(sizes)) or 1.0
