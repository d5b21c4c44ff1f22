"""Drawing through an installed diff-gaussian-rasterization, for figures that must be reported under it."""

import importlib
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize, pad

from splatmerge.kernels.rasterizer import rasterize
from splatmerge.kernels.rasterizer.interface import DILATION, NEAR, Pinhole, Raster, Settings, Splats
from splatmerge.utils.errors import UserError

PACKAGE = "diff_gaussian_rasterization"
_OWN = "leave out --rasterizer inria to use the built-in rasteriser"


def rasterize_inria(splats: Splats, camera: Pinhole, settings: Settings) -> Raster:
    """Render one view. The package reports no alpha, so `Raster.alpha` is None."""
    if splats.gates is not None:
        raise UserError(f"diff-gaussian-rasterization has no gates, which learned merging needs: {_OWN}.")
    if settings.rules:
        raise UserError(f"diff-gaussian-rasterization cannot draw as a viewer does: {_OWN}.")
    if settings.dilation != DILATION:
        raise UserError(
            f"The model was trained for a screen filter of {settings.dilation} px², and that of "
            f"diff-gaussian-rasterization is {DILATION} px²: {_OWN}."
        )
    package = _import_package()
    _require_gpu(splats.means)
    options = _options(package, splats, camera, settings)
    if len(splats.means) == 0:  # the package would give black in place of the background
        empty = rasterize(splats, camera, settings)
        return Raster(empty.image, None, empty.radii)
    image, radii, *_ = package.GaussianRasterizer(options)(
        means3D=splats.means,
        means2D=_probe(splats, camera),
        opacities=splats.opacities[:, None],
        shs=splats.sh,
        colors_precomp=splats.colours,
        scales=splats.scales,
        rotations=None if splats.quats is None else normalize(splats.quats, dim=-1),
        cov3D_precomp=splats.covariances,
    )
    return Raster(image, None, radii)


def is_drop_in(package: ModuleType) -> bool:
    """Whether `package` is the one from this project's submodules/, which only calls our own rasteriser."""
    return getattr(package, "DRAWS_WITH_SPLATMERGE", False)


def _import_package() -> ModuleType:
    try:
        package = importlib.import_module(PACKAGE)
    except ImportError as error:
        raise UserError(
            f"Cannot import diff-gaussian-rasterization ({error}). "
            f"Build it from the reference 3DGS repository against this PyTorch, or {_OWN}."
        ) from error
    if is_drop_in(package):
        raise UserError(
            "The installed diff-gaussian-rasterization is splatmerge's drop-in, so its figures would not be "
            f"the reference's. Build the original in its place, or {_OWN}."
        )
    return package


def _require_gpu(means: Tensor) -> None:
    if not means.is_cuda:
        raise UserError(f"diff-gaussian-rasterization runs only on CUDA. Use --device cuda, or {_OWN}.")


def _options(package: ModuleType, splats: Splats, camera: Pinhole, settings: Settings) -> Any:
    """The package's settings tuple. Its matrices multiply row vectors."""
    tensor = splats.means.new_tensor
    stored_degree = 0 if splats.sh is None else round(splats.sh.shape[1] ** 0.5) - 1
    pose = camera.world_to_camera.copy()
    pose[:3] *= NEAR / camera.near  # cancels in the projection, and moves the package's fixed near plane
    values = {
        "image_height": camera.height,
        "image_width": camera.width,
        "tanfovx": camera.width / (2 * camera.fx),
        "tanfovy": camera.height / (2 * camera.fy),
        "bg": tensor(settings.background),
        "scale_modifier": 1.0,
        "viewmatrix": tensor(pose.T.copy()),
        "projmatrix": tensor((_camera_to_clip(camera) @ pose).T.copy()),
        "sh_degree": min(settings.sh_degree, stored_degree),
        "campos": tensor(camera.centre),
        "prefiltered": False,
        "debug": False,
        "antialiasing": settings.antialiased,
    }
    fields = package.GaussianRasterizationSettings._fields
    if unknown := [name for name in fields if name not in values]:
        raise UserError(
            f"The installed diff-gaussian-rasterization is a fork that also wants {', '.join(unknown)}. "
            f"Install the reference's own, or {_OWN}."
        )
    if settings.antialiased and "antialiasing" not in fields:
        raise UserError(f"The installed diff-gaussian-rasterization cannot antialias. Update it, or {_OWN}.")
    return package.GaussianRasterizationSettings(**{name: values[name] for name in fields})


def _camera_to_clip(camera: Pinhole) -> np.ndarray:
    """The projection [4,4], principal point included. The package never reads clip-space depth."""
    return np.array(
        [
            [2 * camera.fx / camera.width, 0, 2 * camera.cx / camera.width - 1, 0],
            [0, 2 * camera.fy / camera.height, 2 * camera.cy / camera.height - 1, 0],
            [0, 0, 1, 0],
            [0, 0, 1, 0],
        ]
    )


def _probe(splats: Splats, camera: Pinhole) -> Tensor:
    """The package's gradient holder [N,3], which counts in half-images where ours counts in pixels."""
    if splats.screen_probe is None:
        return splats.means.new_zeros(len(splats.means), 3)
    return pad(splats.screen_probe * splats.means.new_tensor((2 / camera.width, 2 / camera.height)), (0, 1))
