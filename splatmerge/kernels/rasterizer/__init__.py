"""A differentiable tile rasteriser for 3D Gaussians and surfels, on CUDA or on CPU threads.

What it takes and returns is in interface.py. Back ends load on demand: torch and Numba are slow to load,
reading a model file needs neither, and a GPU run never needs Numba.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from splatmerge.kernels.rasterizer.interface import Pinhole, Raster, Settings, Splats, Texture

if TYPE_CHECKING:
    from torch import Tensor


def _back_end(splats: Splats, settings: Settings) -> ModuleType:
    from splatmerge.kernels.loader import runs_kernels

    if settings.surfels and splats.covariances is not None:
        raise ValueError("surfels need scales and quats")
    if runs_kernels(splats.means):
        from splatmerge.kernels.rasterizer import cuda

        return cuda
    from splatmerge.kernels.rasterizer import cpu, cpu_surfels

    return cpu_surfels if settings.surfels else cpu


def rasterize(splats: Splats, camera: Pinhole, settings: Settings, texture: Texture | None = None) -> Raster:
    """Render one view on the device that holds `splats`. Only surfels take a `texture`."""
    if texture is None:
        return _back_end(splats, settings).rasterize(splats, camera, settings)
    if not settings.surfels or (texture.features is not None and len(texture.features) != len(splats.means)):
        raise ValueError("a texture needs surfels, and its features a row for each")
    return _back_end(splats, settings).rasterize(splats, camera, settings, texture)


def visible_rows(splats: Splats, camera: Pinhole, settings: Settings) -> Tensor:
    """The rows [V] that `rasterize` would give a radius, so that only they need a colour.

    This is with the default dilation, so the rows include all that a narrower filter draws.
    """
    return _back_end(splats, settings).visible_rows(splats, camera, Settings(surfels=settings.surfels))


def release_buffers() -> None:
    """Free the GPU memory that renders without gradients keep for the next one."""
    from splatmerge.kernels.rasterizer import cuda

    cuda.spare_frames.clear()


def add_scores(
    scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings, mask: Tensor | None = None
) -> None:
    """Add to `scores` [N,2] how much this view depends on each Gaussian. Gates are ignored.

    Both columns sum over the pixels that the Gaussian is blended into, and that `mask` (bool [H,W]) keeps:
    0, sensitivity: (opacity · ∂(r+g+b)/∂α)², with the opacity after antialiasing;
    1, removal error: the squared change of r, g and b if it were deleted, Σ (α · ∂channel/∂α)².
    """
    import torch

    if mask is not None and (mask.shape, mask.dtype) != ((camera.height, camera.width), torch.bool):
        raise ValueError(f"mask must be bool [{camera.height},{camera.width}]")
    _back_end(splats, settings).add_scores(scores, splats, camera, settings, mask)
