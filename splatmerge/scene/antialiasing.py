"""A first estimate of the antialiased form of a model that was trained with the plain screen filter.

The plain filter widens a Gaussian on the screen and keeps its opacity, so a thin one covers far more than its
own shape would. The antialiasing filter keeps what it covers. So the shape itself has to be widened, and
that is right at one size of pixel only: the model looks thicker from nearer than the cameras were.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from splatmerge.scene.cameras import Camera, evenly
from splatmerge.scene.gaussians import MIP_VARIANCE, Gaussians

VIEWS = 64  # enough for a Gaussian's usual distance
# px². With MIP_VARIANCE, 0.2 would make up the plain filter's 0.3, but some viewers blur more than that.
WIDENING = 0.15
MAX_OPACITY = 0.99  # that is given here, so that training can still move it
UNFRAMED = 1e-3  # the weight of a camera that does not have the Gaussian in view


def log_pixel_sizes(means: Tensor, cameras: Sequence[Camera]) -> Tensor:
    """The log [N] of a pixel's width at each centre: the mean over cameras, by the pixels that it gets."""
    total, weights = means.new_zeros(2, len(means), dtype=torch.float64)
    for camera in evenly(cameras, VIEWS):
        pose = means.new_tensor(camera.world_to_camera)
        x, y, z = (points := torch.addmm(pose[:3, 3], means, pose[:3, :3].T)).T
        framed = (2 * camera.fx * x.abs() < camera.width * z) & (2 * camera.fy * y.abs() < camera.height * z)
        framed &= z > camera.near
        sizes = z.where(framed, points.norm(dim=1)).clamp(min=camera.near).double() / camera.fx
        weight = (framed + UNFRAMED) / sizes.square()
        total.addcmul_(weight, sizes.log())
        weights += weight
    return (total / weights).float()


def widened(model: Gaussians, cameras: Sequence[Camera]) -> tuple[Tensor, Tensor]:
    """Log scales [N,3] and opacity logits [N] with which it looks alike to `cameras` if antialiased."""
    log_pixels = log_pixel_sizes(model.means, cameras)[:, None]
    log_scales = torch.logaddexp(2 * model.log_scales, 2 * log_pixels + math.log(WIDENING)) / 2
    variances = (2 * (log_scales.topk(2, dim=1).values - log_pixels)).exp()  # px², seen face on
    opacities = model.opacity_logits.sigmoid() * (1 + MIP_VARIANCE / variances).prod(1).sqrt()
    return log_scales, opacities.clamp(max=MAX_OPACITY).logit().maximum(model.opacity_logits)
