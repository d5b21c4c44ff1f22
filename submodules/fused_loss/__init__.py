"""The training loss, (1 − w)·L1 + w·(1 − SSIM), the SSIM metric, and the losses on surfels' surface."""

from splatmerge.submodules.fused_loss.fused import LossKernels, photo_loss
from splatmerge.submodules.fused_loss.plain import ssim
from splatmerge.submodules.fused_loss.surface import SurfaceWeights, surface_loss

__all__ = ["LossKernels", "SurfaceWeights", "photo_loss", "ssim", "surface_loss"]
