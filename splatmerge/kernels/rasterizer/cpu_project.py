"""Projection without gradients in one pass over the rows, compiled by Numba. Twin: projection.py."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatmerge.kernels.rasterizer.cpu_compile import compiled
from splatmerge.kernels.rasterizer.interface import (
    FOV_CLAMP,
    MIN_COMPENSATION,
    TILE,
    Pinhole,
    Rules,
    Settings,
    Splats,
)
from splatmerge.kernels.rasterizer.projection import (
    MAX_RADIUS,
    MIN_DISCRIMINANT,
    Projection,
    colours_of,
    project_rows,
)

_LARGEST = float(np.finfo(np.float32).max)
_LEAST_SQUARED_LENGTH = 1e-24  # of a quaternion; a zero one turns nothing
_kernel = compiled(nogil=True)
_inline = compiled(forceinline=True)

Vector = tuple[float, float, float]


class _Screen(NamedTuple):
    """All N rows on the screen. Only `radii` is written for those out of view."""

    radii: np.ndarray  # [N] int32, 0 if out of view
    depths: np.ndarray  # [N] float32; distances, if the rules sort by them
    tiles: np.ndarray  # [N,4] int32
    shapes: np.ndarray  # [N,6] float32: the centre, the whitening, and antialiasing's factor on the opacity


class _Limits(NamedTuple):
    """What a viewer's `Rules` ask of the projection. The defaults are the reference's."""

    by_distance: bool = False
    min_variance: float = 0.0
    max_variance: float = math.inf
    margin: float = math.inf

    @classmethod
    def of(cls, rules: Rules | None, camera: Pinhole) -> "_Limits":
        if rules is None:
            return cls()
        return cls(
            rules.by_distance, float(rules.min_variance), rules.max_variance(camera), float(rules.margin)
        )


def project(splats: Splats, camera: Pinhole, settings: Settings) -> Projection:
    """As `projection.project`, but faster. PyTorch sees only visible rows, and only for their gradients."""
    splats = splats.up_to_degree(settings.sh_degree)
    screen = onto_screen(splats, camera, settings)
    rows, radii = _nearest_first(screen), torch.from_numpy(screen.radii)
    tiles = torch.from_numpy(screen.tiles).index_select(0, rows)
    if torch.is_grad_enabled() and any(v is not None and v.requires_grad for v in vars(splats).values()):
        return project_rows(splats, camera, settings, rows, tiles, radii)
    centres, whitening, factors = torch.from_numpy(screen.shapes).index_select(0, rows).split((2, 3, 1), 1)
    opacities = splats.opacities.index_select(0, rows) * (factors[:, 0] if settings.antialiased else 1)
    if settings.rules:
        opacities = opacities / (1 - settings.rules.drop)
    colours = colours_of(splats, camera, rows, settings.rules)
    return Projection(rows, centres, whitening, opacities, colours, tiles, radii)


def _nearest_first(screen: _Screen) -> Tensor:
    """The rows [M] in view. Positive floats sort as their bits do, and the row's number breaks ties."""
    rows = np.flatnonzero(screen.radii)
    keys = screen.depths[rows].view(np.int32).astype(np.int64) << 32 | rows
    return torch.from_numpy(np.sort(keys) & 0xFFFFFFFF)


@torch.no_grad()
def onto_screen(splats: Splats, camera: Pinhole, settings: Settings) -> _Screen:
    """Project all rows, without gradients."""
    count = len(splats.means)
    others = torch.zeros(count)  # one NaN or infinity makes this sum non-finite
    for value in (splats.opacities, splats.sh, splats.colours, splats.gates):
        if value is not None:
            others += value.unsqueeze(-1).flatten(1).sum(1)
    means, scales, quats, covariances = (
        np.empty((0, 0), np.float32) if value is None else value.detach().float().contiguous().numpy()
        for value in (splats.means, splats.scales, splats.quats, splats.covariances)
    )
    screen = _Screen(
        np.zeros(count, np.int32),
        np.empty(count, np.float32),
        np.empty((count, 4), np.int32),
        np.empty((count, 6), np.float32),
    )
    lenses = np.array(((camera.width, camera.fx, camera.cx), (camera.height, camera.fy, camera.cy)), float)
    pose = np.array(camera.world_to_camera, np.float32, order="C")
    view = pose, lenses, float(settings.dilation), float(camera.near), _Limits.of(settings.rules, camera)
    _project(means, scales, quats, covariances, others.numpy(), *view, screen)
    return screen


@_inline
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@_inline
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@_inline
def _coordinate(pose: np.ndarray, axis: int, means: np.ndarray, i: int) -> float:
    """In float32, so that depths tie where they do in the twin."""
    along = pose[axis, 0] * means[i, 0] + pose[axis, 1] * means[i, 1] + pose[axis, 2] * means[i, 2]
    return np.float64(along + pose[axis, 3])


@_inline
def _image_axis(
    pose: np.ndarray, lenses: np.ndarray, axis: int, slope: float, z: float
) -> tuple[float, Vector]:
    """The pixel coordinate, and its row of the Jacobian from the world."""
    size, focal, principal = lenses[axis, 0], lenses[axis, 1], lenses[axis, 2]
    middle, reach = (size / 2 - principal) / focal, FOV_CLAMP * size / (2 * focal)
    held, gain = min(max(slope, middle - reach), middle + reach), focal / z
    return focal * slope + principal - 0.5, (
        gain * (pose[axis, 0] - held * pose[2, 0]),
        gain * (pose[axis, 1] - held * pose[2, 1]),
        gain * (pose[axis, 2] - held * pose[2, 2]),
    )


@_inline
def _along_axes(scales: np.ndarray, quats: np.ndarray, i: int, row: Vector) -> Vector:
    """`row` times the Gaussian's scaled axes."""
    w = np.float64(quats[i, 0])
    back = (-np.float64(quats[i, 1]), -np.float64(quats[i, 2]), -np.float64(quats[i, 3]))
    once, gain = _cross(back, row), 2 / max(w * w + _dot(back, back), _LEAST_SQUARED_LENGTH)
    twice = _cross(back, once)
    return (
        scales[i, 0] * (row[0] + gain * (w * once[0] + twice[0])),
        scales[i, 1] * (row[1] + gain * (w * once[1] + twice[1])),
        scales[i, 2] * (row[2] + gain * (w * once[2] + twice[2])),
    )


@_inline
def _bilinear(packed: np.ndarray, i: int, a: Vector, b: Vector) -> float:
    xx, xy, xz, yy, yz, zz = packed[i]
    return a[0] * _dot((xx, xy, xz), b) + a[1] * _dot((xy, yy, yz), b) + a[2] * _dot((xz, yz, zz), b)


@_inline
def _tile_span(centre: float, radius: float, size: float) -> tuple[float, float]:
    grid = np.ceil(size / TILE)
    first, end = np.floor((centre - radius) / TILE), np.floor((centre + radius + (TILE - 1)) / TILE)
    return min(max(first, 0.0), grid), min(max(end, 0.0), grid)


@_inline
def _within(centre: float, size: float, margin: float) -> bool:
    return abs(centre + 0.5 - size / 2) <= margin * size / 2


@_inline
def _shrunk(xx: float, xy: float, determinant: float, large: float, most: float) -> Vector:
    """xx, xy and the determinant of a covariance whose larger variance, `large`, is cut to `most`."""
    small = min(determinant / large, most)
    gain = (most - small) / (large - small)
    return small + gain * (xx - small), gain * xy, most * small


@_kernel
def _project(
    means: np.ndarray,
    scales: np.ndarray,
    quats: np.ndarray,
    covariances: np.ndarray,
    others: np.ndarray,
    pose: np.ndarray,
    lenses: np.ndarray,
    dilation: float,
    near: float,
    limits: _Limits,
    screen: _Screen,
) -> None:
    radii, depths, tiles, shapes = screen
    for i in range(len(means)):
        z = _coordinate(pose, 2, means, i)
        if not z > np.float32(near):
            continue
        x, y = _coordinate(pose, 0, means, i), _coordinate(pose, 1, means, i)
        u, du = _image_axis(pose, lenses, 0, x / z, z)
        v, dv = _image_axis(pose, lenses, 1, y / z, z)
        if not (_within(u, lenses[0, 0], limits.margin) and _within(v, lenses[1, 0], limits.margin)):
            continue
        if len(covariances):  # rounding can leave a flat covariance slightly indefinite
            xx, yy = max(_bilinear(covariances, i, du, du), 0.0), max(_bilinear(covariances, i, dv, dv), 0.0)
            xy = _bilinear(covariances, i, du, dv)
            undilated = max(xx * yy - xy * xy, 0.0)
        else:
            p, q = _along_axes(scales, quats, i, du), _along_axes(scales, quats, i, dv)
            normal = _cross(p, q)
            xx, xy, yy, undilated = _dot(p, p), _dot(p, q), _dot(q, q), _dot(normal, normal)
        determinant = undilated + dilation * (xx + yy + dilation)
        discriminant = ((xx - yy) / 2) ** 2 + xy * xy
        # The twin, which takes the gradients, works in float32.
        if not abs(u) + abs(v) + z + determinant + discriminant + abs(others[i]) < _LARGEST:
            continue
        variance = (xx + yy) / 2 + dilation + math.sqrt(max(discriminant, MIN_DISCRIMINANT))
        radius = min(np.ceil(3 * math.sqrt(variance)), MAX_RADIUS)
        left, right = _tile_span(u, radius, lenses[0, 0])
        top, bottom = _tile_span(v, radius, lenses[1, 0])
        longest = (xx + yy) / 2 + math.sqrt(discriminant)
        if not (left < right and top < bottom and longest >= limits.min_variance):
            continue
        radii[i], depths[i] = radius, math.sqrt(x * x + y * y + z * z) if limits.by_distance else z
        tiles[i, 0], tiles[i, 1], tiles[i, 2], tiles[i, 3] = left, top, right, bottom
        shapes[i, 5] = math.sqrt(max(undilated / determinant, MIN_COMPENSATION))
        xx += dilation
        if longest + dilation > limits.max_variance:
            xx, xy, determinant = _shrunk(xx, xy, determinant, longest + dilation, limits.max_variance)
        c = math.sqrt(xx / determinant)
        shapes[i, 0], shapes[i, 1], shapes[i, 2] = u, v, 1 / math.sqrt(xx)
        shapes[i, 3], shapes[i, 4] = -c * xy / xx, c
