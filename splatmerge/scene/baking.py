"""Fitting spherical harmonics to a colour field, so that ordinary viewers can draw the model."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatmerge.kernels.rasterizer import rasterize
from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.kernels.rasterizer.interface import Settings, Splats
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import MAX_SH_DEGREE, SH_C0, Gaussians, unpainted
from splatmerge.utils.geometry import fibonacci_sphere

VIEW_SAMPLES = 32  # camera directions sampled for each Gaussian: twice the unknowns at degree 3
SPHERE_SAMPLES = 24  # directions all around, which decide the colour where no camera does
SPHERE_WEIGHT = 1e-3  # against the cameras' 1: a field is arbitrary in directions that it never trained on
RIDGE = 1e-4  # keeps the higher bands within the compact formats' range, and the solve within float32's
BRIGHTEST = 1.4  # times white: the most that SPZ holds
CPU_CHUNK, GPU_CHUNK = 1 << 10, 1 << 14  # Gaussians at a time: fits the CPU's cache; takes about 1 GB


def bake(gaussians: Gaussians, cameras: Sequence[Camera] = (), degree: int = MAX_SH_DEGREE) -> Gaussians:
    """Replace a model's colour field by spherical harmonics of `degree`, on the same device.

    Each Gaussian gets a least-squares fit that is weighted towards the directions from which `cameras` see
    it. With no cameras, and for a Gaussian that none sees, all directions count alike.
    """
    field = gaussians.field
    if field is None:
        raise ValueError("only a model with a colour field can be baked")
    gaussians = gaussians.map(Tensor.detach)
    viewers, weights, alphas = _visibility(gaussians, cameras)
    centres = gaussians.means.new_tensor(np.array([camera.centre for camera in cameras]).reshape(-1, 3))
    sphere = gaussians.means.new_tensor(fibonacci_sphere(SPHERE_SAMPLES))
    sh = gaussians.means.new_empty(len(gaussians), (degree + 1) ** 2, 3)
    chunk = GPU_CHUNK if sh.is_cuda else CPU_CHUNK
    with torch.no_grad():
        for rows in (slice(start, start + chunk) for start in range(0, len(sh), chunk)):
            part = gaussians.map(itemgetter(rows))
            seen_along = normalize(part.means[:, None] - centres[viewers[:, rows].T], dim=2)
            directions = torch.cat((seen_along, sphere.expand(len(part), -1, -1)), dim=1)
            colours = field.colours_along(part.means, part.features, directions)
            if field.per_pixel:  # such a field does not dim its colours by alpha, but harmonics do
                colours = (colours / alphas[rows, None, None]).clamp(max=BRIGHTEST)
            sh[rows] = _fit(directions, colours, _sample_weights(weights[:, rows].T), sh.shape[1])
    return replace(gaussians, sh=sh, features=None, field=None)


def _visibility(gaussians: Gaussians, cameras: Sequence[Camera]) -> tuple[Tensor, Tensor, Tensor]:
    """Split the cameras into S consecutive groups, and measure how much each sees of each Gaussian.

    Returns the index of the group's camera that sees most of it [S,N], its blending weight summed over the
    group [S,N], and the mean alpha of the pixels that it is blended into [N].
    """
    count, runs = len(gaussians), min(VIEW_SAMPLES, len(cameras))
    viewers = torch.zeros(runs, count, dtype=torch.int32, device=gaussians.device)
    weights = torch.zeros(runs, count, device=gaussians.device)
    covered = torch.zeros(count, device=gaussians.device)
    splats = replace(unpainted(gaussians), colours=torch.zeros_like(gaussians.means, requires_grad=True))
    for run in range(runs):
        most = torch.full_like(weights[run], -1)
        for index in range(run * len(cameras) // runs, (run + 1) * len(cameras) // runs):
            seen, seen_alpha = _coverage(splats, cameras[index], gaussians.settings())
            viewers[run].masked_fill_(seen > most, index)
            most = torch.maximum(most, seen)
            weights[run] += seen
            covered += seen_alpha
    return viewers, weights, (covered / weights.sum(0)).where(covered > 0, 1)


@torch.enable_grad()
def _coverage(splats: Splats, camera: Camera, settings: Settings) -> Tensor:
    """Each Gaussian's blending weights summed over the pixels, plain and times the pixel's alpha: [2,N].

    The sums are read from the gradient of the image with respect to the Gaussian's colour.
    """
    raster = rasterize(splats, camera, settings)
    assert splats.colours is not None and raster.alpha is not None
    total = (raster.image[0] + raster.image[1] * raster.alpha.detach()).sum()
    (gradient,) = torch.autograd.grad(total, splats.colours)
    return gradient.T[:2].nan_to_num(0, posinf=0).clamp(min=0)


def _sample_weights(seen: Tensor) -> Tensor:
    """Fitting weights [n,S+SPHERE_SAMPLES] that sum to 1 for each Gaussian, from its coverage [n,S]."""
    around = seen.new_full((len(seen), SPHERE_SAMPLES), SPHERE_WEIGHT / SPHERE_SAMPLES)
    return normalize(torch.cat((normalize(seen, p=1, dim=1), around), dim=1), p=1, dim=1)


def _fit(directions: Tensor, colours: Tensor, shares: Tensor, count: int) -> Tensor:
    """Coefficients [n,count,3] for `colours` [n,D,3] along `directions` [n,D,3], weighted by `shares` [n,D].

    The constant term is solved apart from the others, so the mean colour is exact and is not regularised.
    """
    mean = (shares[..., None] * colours).sum(1, keepdim=True)
    if count == 1:
        return (mean - 0.5) / SH_C0
    basis = sh_basis(directions.flatten(0, 1), count)[:, 1:].unflatten(0, directions.shape[:2])
    mean_basis = (shares[..., None] * basis).sum(1, keepdim=True)
    basis = basis - mean_basis
    weighted = (shares[..., None] * basis).mT
    gram = weighted @ basis + RIDGE * torch.eye(count - 1, device=basis.device)
    rest = torch.linalg.solve_ex(gram, weighted @ (colours - mean)).result
    return torch.cat(((mean - mean_basis @ rest - 0.5) / SH_C0, rest), dim=1)
