"""The training loss, (1 − w)·L1 + w·(1 − SSIM), and the SSIM metric."""

from splatmerge.submodules.fused_loss.fused import LossKernels, photo_loss
from splatmerge.submodules.fused_loss.plain import ssim

__all__ = ["LossKernels", "photo_loss", "ssim"]
