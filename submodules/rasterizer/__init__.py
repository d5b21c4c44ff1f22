"""A differentiable tile rasteriser for 3D Gaussians, on CUDA or on CPU threads."""

from types import ModuleType

import torch
from torch import Tensor

from splatmerge.submodules.kernels import runs_kernels
from splatmerge.submodules.rasterizer import cuda
from splatmerge.submodules.rasterizer.interface import Colour, Pinhole, Raster, Settings, Splats

__all__ = [
    "Colour",
    "Pinhole",
    "Raster",
    "Settings",
    "Splats",
    "add_scores",
    "rasterize",
    "release_buffers",
    "visible_rows",
]


def _back_end(splats: Splats) -> ModuleType:
    if runs_kernels(splats.means):
        return cuda
    from splatmerge.submodules.rasterizer import (
        cpu,  # on demand: Numba is slow to load, and a GPU run never needs it
    )

    return cpu


def rasterize(splats: Splats, camera: Pinhole, settings: Settings) -> Raster:
    """Render one view on the device that holds `splats`."""
    return _back_end(splats).rasterize(splats, camera, settings)


def visible_rows(splats: Splats, camera: Pinhole) -> Tensor:
    """The rows [V] that `rasterize` would give a radius, so that only they need a colour.

    This is with the default dilation, so the rows include all that a narrower filter draws.
    """
    return _back_end(splats).visible_rows(splats, camera)


def release_buffers() -> None:
    """Free the GPU memory that renders without gradients keep for the next one."""
    cuda.spare_frames.clear()


def add_scores(
    scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings, mask: Tensor | None = None
) -> None:
    """Add to `scores` [N,2] how much this view depends on each Gaussian. Gates are ignored.

    Both columns sum over the pixels that the Gaussian is blended into, and that `mask` (bool [H,W]) keeps:
    0, sensitivity: (opacity · ∂(r+g+b)/∂α)², with the opacity after antialiasing;
    1, removal error: the squared change of r, g and b if it were deleted, Σ (α · ∂channel/∂α)².
    """
    if mask is not None and (mask.shape, mask.dtype) != ((camera.height, camera.width), torch.bool):
        raise ValueError(f"mask must be bool [{camera.height},{camera.width}]")
    _back_end(splats).add_scores(scores, splats, camera, settings, mask)
