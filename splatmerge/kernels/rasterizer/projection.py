"""Projection and spherical harmonics in plain PyTorch, for any device and float type: the kernels' twin."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.kernels.rasterizer.interface import (
    FOV_CLAMP,
    MIN_COMPENSATION,
    SH_C0,
    TILE,
    Pinhole,
    Rules,
    Settings,
    Splats,
)
from splatmerge.utils.geometry import quats_to_matrices, unpack_symmetric

MIN_DISCRIMINANT = 0.1  # px⁴; the reference's floor under the root that gives the larger eigenvalue
MAX_RADIUS = 2**30  # px; a radius must fit an int32
MAX_BASE = 0.5 / SH_C0  # the constant coefficient of white


@dataclass(frozen=True)
class Projection:
    """The M Gaussians that reach the image, nearest first; equal depths keep their row order.

    The falloff at an offset (x, y) from a centre is exp(−½((a·x)² + (b·x + c·y)²)). This triangular root
    of the inverse covariance keeps its precision on needles, where the inverse itself cancels.
    """

    rows: Tensor  # [M] int64, into the splats
    centres: Tensor  # [M,2] with pixels at whole numbers
    whitening: Tensor  # [M,3] a, b, c
    opacities: Tensor  # [M] after antialiasing, and raised to make up for a lowered falloff
    colours: Tensor  # [M,3]
    tiles: Tensor  # [M,4] int32: first column and row, then one past the last
    radii: Tensor  # [N] int32, 0 for the rows left out


@dataclass(frozen=True)
class _Ellipses:
    """Screen Gaussians after dilation; every field is [N]."""

    depth: Tensor
    u: Tensor
    v: Tensor
    xx: Tensor
    xy: Tensor
    yy: Tensor
    determinant: Tensor
    undilated_determinant: Tensor


def project(splats: Splats, camera: Pinhole, settings: Settings) -> Projection:
    """Project `splats` differentiably. Rows out of view, or with a non-finite value, get zero gradient."""
    splats = splats.up_to_degree(settings.sh_degree)
    rows, tiles, radii = cull(splats, camera, settings)
    # Only the survivors enter the graph: masking afterwards would still send 0 · NaN to the others.
    seen = splats.select(rows)
    ellipses = _ellipses(seen, camera, settings.dilation)
    opacities = seen.opacities
    if settings.antialiased:
        ratio = ellipses.undilated_determinant / ellipses.determinant
        opacities = opacities * ratio.clamp_min(MIN_COMPENSATION).sqrt()
    if rules := settings.rules:
        opacities, ellipses = opacities / (1 - rules.drop), _shrunk(ellipses, rules.max_variance(camera))
    c = (ellipses.xx / ellipses.determinant).sqrt()
    whitening = torch.stack((ellipses.xx.rsqrt(), -c * ellipses.xy / ellipses.xx, c), dim=-1)
    centres = torch.stack((ellipses.u, ellipses.v), dim=-1)
    return Projection(
        rows, centres, whitening, opacities, colours_of(seen, camera, rules=rules), tiles, radii
    )


def _shrunk(ellipses: _Ellipses, most: float) -> _Ellipses:
    """The ellipses with no variance above `most` along either of their axes."""
    xx, xy, yy, determinant = ellipses.xx, ellipses.xy, ellipses.yy, ellipses.determinant
    rows = ((xx + yy) / 2 + torch.hypot((xx - yy) / 2, xy) > most).nonzero()[:, 0]
    if not len(rows):
        return ellipses
    spread = (
        (((xx[rows] - yy[rows]) / 2).square() + xy[rows].square())
        .clamp_min(torch.finfo(xx.dtype).tiny)
        .sqrt()
    )
    small = (determinant[rows] / ((xx[rows] + yy[rows]) / 2 + spread)).clamp_max(most)
    gain = ((most - small) / (2 * spread).where(small < most, 1)).clamp_max(1)
    return replace(
        ellipses,
        xx=xx.index_copy(0, rows, small + gain * (xx[rows] - small)),
        xy=xy.index_copy(0, rows, gain * xy[rows]),
        yy=yy.index_copy(0, rows, small + gain * (yy[rows] - small)),
        determinant=determinant.index_copy(0, rows, most * small),
    )


def sh_colours(sh: Tensor, directions: Tensor, rules: Rules | None = None) -> Tensor:
    """Colours [N,3] of coefficients [N,K,3], looking along `directions` [N,3] of any non-zero length."""
    if sh.shape[1] == 1:
        colours = 0.5 + SH_C0 * sh[:, 0]
    else:
        basis = sh_basis(torch.nn.functional.normalize(directions, dim=-1), sh.shape[1])
        colours = 0.5 + torch.einsum("nk,nkc->nc", basis, sh)
    if rules and rules.clamps_base:
        colours = colours - SH_C0 * torch.nn.functional.softshrink(sh[:, 0], MAX_BASE)
    return colours.clamp(0, rules.max_colour if rules else None)


def colours_of(
    splats: Splats, camera: Pinhole, rows: Tensor | slice = slice(None), rules: Rules | None = None
) -> Tensor:
    """The colours [M,3] that `camera` sees on `rows` [M]."""
    if splats.colours is not None:
        return splats.colours[rows]
    assert splats.sh is not None
    return sh_colours(splats.sh[rows], splats.means[rows] - splats.means.new_tensor(camera.centre), rules)


@torch.no_grad()
def cull(splats: Splats, camera: Pinhole, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The rows [M] that reach the image, nearest first, their tile rectangles [M,4], and all radii [N]."""
    ellipses = _ellipses(splats, camera, settings.dilation)
    discriminant = ((ellipses.xx - ellipses.yy) / 2).square() + ellipses.xy.square()
    variance = (ellipses.xx + ellipses.yy) / 2 + discriminant.clamp_min(MIN_DISCRIMINANT).sqrt()
    radii = (3 * variance.sqrt()).ceil().clamp_max(MAX_RADIUS)
    centres, total = torch.stack((ellipses.u, ellipses.v)), variance + ellipses.determinant
    depths = ellipses.depth
    if rules := settings.rules:
        longest = (ellipses.xx + ellipses.yy) / 2 + discriminant.sqrt() - settings.dilation
        halves = centres.new_tensor([[camera.width / 2], [camera.height / 2]])
        kept = ((centres + 0.5 - halves).abs() <= rules.margin * halves).all(0) & (depths > camera.near)
        if rules.by_distance:
            depths = in_camera_frame(splats.means, centres.new_tensor(camera.world_to_camera)).norm(dim=0)
        depths = depths.where(kept & (longest.clamp_min(0) >= rules.min_variance), 0)
    return cull_squares(splats, camera, centres, radii, depths, total)


def cull_squares(
    splats: Splats, camera: Pinhole, centres: Tensor, radii: Tensor, depths: Tensor, total: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`cull`, for squares at `centres` [2,N]. `total` [N] sums whatever else must be finite."""
    grid = centres.new_tensor([[-(-camera.width // TILE)], [-(-camera.height // TILE)]])
    first = ((centres - radii) / TILE).floor().clamp_min(0).minimum(grid)
    end = ((centres + radii + (TILE - 1)) / TILE).floor().clamp_min(0).minimum(grid)

    # One NaN or infinity makes a sum non-finite.
    total = total + centres.sum(0)
    for name, value in vars(splats).items():
        if value is not None and name != "screen_probe":
            total += value.unsqueeze(-1).flatten(1).sum(1)
    visible = total.isfinite() & (depths > camera.near) & (first < end).all(0)
    rows = visible.nonzero()[:, 0]
    rows = rows[depths[rows].argsort(stable=True)]
    return rows, torch.cat((first, end)).T[rows].int().contiguous(), radii.where(visible, 0).int()


def in_camera_frame(means: Tensor, pose: Tensor) -> Tensor:
    """[3,N]. Elementwise, so that a row's depth does not depend on where in a matrix product it falls."""
    world = means.T.contiguous()
    return pose[:3, :1] * world[0] + pose[:3, 1:2] * world[1] + pose[:3, 2:3] * world[2] + pose[:3, 3:]


def _ellipses(splats: Splats, camera: Pinhole, dilation: float) -> _Ellipses:
    pose = splats.means.new_tensor(camera.world_to_camera)
    right, down, forward = pose[:3, :3, None]  # each [3,1]
    x, y, z = in_camera_frame(splats.means, pose)
    x, y = x / z, y / z
    # The rows [3,N] of the Jacobian from world to pixels.
    du = camera.fx / z * (right - _clamp_slope(x, camera.width, camera.fx, camera.cx) * forward)
    dv = camera.fy / z * (down - _clamp_slope(y, camera.height, camera.fy, camera.cy) * forward)
    xx, xy, yy, determinant = _screen_covariances(splats, du, dv)
    return _Ellipses(
        depth=z,
        u=camera.fx * x + (camera.cx - 0.5),
        v=camera.fy * y + (camera.cy - 0.5),
        xx=xx + dilation,
        xy=xy,
        yy=yy + dilation,
        determinant=determinant + dilation * (xx + yy) + dilation**2,
        undilated_determinant=determinant,
    )


def _clamp_slope(slope: Tensor, size: int, focal: float, principal: float) -> Tensor:
    middle, reach = (size / 2 - principal) / focal, FOV_CLAMP * size / (2 * focal)
    return slope.clamp(middle - reach, middle + reach)


def _screen_covariances(splats: Splats, du: Tensor, dv: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """xx, xy, yy and the determinant, each [N], before dilation."""
    if splats.covariances is not None:
        matrices = unpack_symmetric(splats.covariances).permute(1, 2, 0).contiguous()
        along_u, along_v = (matrices * du).sum(1), (matrices * dv).sum(1)
        # Rounding can leave a flat covariance slightly indefinite.
        xx, yy = (du * along_u).sum(0).clamp_min(0), (dv * along_v).sum(0).clamp_min(0)
        xy = (du * along_v).sum(0)
        return xx, xy, yy, (xx * yy - xy * xy).clamp_min(0)
    assert splats.scales is not None and splats.quats is not None
    axes = (quats_to_matrices(splats.quats) * splats.scales[:, None]).permute(1, 2, 0).contiguous()
    p, q = (axes * du[:, None]).sum(0), (axes * dv[:, None]).sum(0)
    # Lagrange's identity gives the determinant as a sum of squares, where xx·yy − xy² would cancel.
    cross = p * q.roll(1, 0) - q * p.roll(1, 0)
    return (p * p).sum(0), (p * q).sum(0), (q * q).sum(0), (cross * cross).sum(0)
