"""The surfel rasteriser's definition: every surfel at every pixel in float64, by the 2DGS paper's formulas.

It states those and NeST's grid anew, and so imports nothing from the project.
"""

import itertools
import math

import torch

from tests.dense import _harmonics


def grid_values(lookup, grid, points):
    """NeST's grid [...,C] at `points` [...,3], a corner at a time in 64-bit integers."""
    unit = (points - points.new_tensor(lookup.centre)) / lookup.radius
    if lookup.contract:
        length = unit.norm(dim=-1, keepdim=True)
        unit = torch.where(length <= 1, unit, (2 - 1 / length) * unit / length) / 2
    unit = (unit + 1) / 2
    inside = ((unit >= 0) & (unit <= 1)).all(-1, keepdim=True)
    tables = grid.view(len(lookup.scales), lookup.rows, lookup.level_width)
    levels = points.new_zeros(*points.shape[:-1], lookup.levels, lookup.level_width)
    for level, (scale, table) in enumerate(zip(lookup.scales, tables, strict=True), lookup.first_level):
        place, side = unit.clamp(0, 1) * scale + 0.5, math.ceil(scale) + 2
        for corner in itertools.product((0, 1), repeat=3):
            cell = place.floor() + place.new_tensor(corner)
            i, j, k = cell.long().unbind(-1)
            row = i + side * j + side**2 * k if side**3 <= lookup.rows else i ^ j * 2654435761 ^ k * 805459861
            weight = (1 - (place - cell).abs()).prod(-1, keepdim=True)
            levels[..., level, :] += weight * table[row % lookup.rows] * inside
    return levels.flatten(-2)


def dense_surfels(splats, camera, settings, texture=None):
    """The image, alpha, Σw·z, normals, median depth and distortion as [C+7,H,W]; α [N,H,W]; the radii."""
    cutoff, centre_depth, beta = settings.surfels
    pose = torch.tensor(camera.world_to_camera)
    lens = pose.new_tensor([[camera.fx, 0, camera.cx - 0.5], [0, camera.fy, camera.cy - 0.5], [0, 0, 1]])
    unit = (splats.quats / splats.quats.norm(dim=1, keepdim=True))[:, None]
    w, v, axes = unit[..., :1], unit[..., 1:], torch.eye(3).double()[None]
    axes = axes + 2 * torch.linalg.cross(v, torch.linalg.cross(v, axes) + w * axes)
    spans = torch.cat((axes[:, :2] * splats.scales[:, :2, None], splats.means[:, None]), dim=1)  # of (u,v,1)
    seen = spans @ pose[:3, :3].T + torch.eye(3)[2, :, None] * pose[:3, 3]
    homography = lens @ seen.mT
    depths, normals = seen[:, 2, 2], axes[:, 2] @ pose[:3, :3].T
    normals = -normals * (normals * seen[:, 2]).sum(1, keepdim=True).sign()

    conic = homography @ pose.new_tensor([cutoff**2, cutoff**2, -1]).diag() @ homography.mT
    conic = conic / conic[:, 2:, 2:]
    centres = conic[:, :2, 2]
    extents = (centres.square() - conic.diagonal(dim1=1, dim2=2)[:, :2]).detach().clamp(min=0).sqrt()
    radii = extents.amax(1, keepdim=True).clamp(min=cutoff * 0.5**0.5).ceil()
    y, x = torch.meshgrid(torch.arange(camera.height), torch.arange(camera.width), indexing="ij")
    pixels = torch.stack((x, y), dim=-1).double()
    first, end = (((centres + side) / 16).floor()[:, None, None] for side in (-radii, radii + 15))
    tiled = ((first <= pixels // 16) & (pixels // 16 < end)).all(-1) & (depths > 0.2)[:, None, None]

    shift = torch.nn.functional.pad(splats.screen_probe * depths.detach()[:, None], (0, 1))
    moved = (homography + shift[:, :, None] * torch.eye(3)[2])[:, None, None]
    planes = pixels[..., None] * moved[..., 2:, :] - moved[..., :2, :]
    met = torch.linalg.cross(planes[..., 0, :], planes[..., 1, :])
    met = met / met[..., 2:]
    plane, blur = met[..., :2].square().sum(-1), 2 * (pixels - centres[:, None, None]).square().sum(-1)
    on_plane = plane <= blur
    z = (met.where(on_plane[..., None], met.detach()) * moved[..., 2, :]).sum(-1)
    z = z.where(on_plane, depths[:, None, None]) if centre_depth else z
    falloff = (-plane.minimum(blur) / 2).exp()
    strength = splats.opacities[:, None, None] * (1 + beta) * falloff / (1 + beta * falloff)
    strength = strength * (tiled & (strength >= 1 / 255) & (z >= 0.2))
    gates = 1 if splats.gates is None else splats.gates[:, None, None]
    alphas = gates * strength + (gates * (strength.clamp(max=0.99) - strength)).detach()

    if texture is not None:
        rays = torch.nn.functional.pad(pixels, (0, 1), value=1) @ lens.inverse().T @ pose[:3, :3]
        points = torch.tensor(camera.centre) + z[..., None] * rays
        lookup = texture.lookup
        values = grid_values(
            lookup, texture.grid, points.where(on_plane[..., None], splats.means[:, None, None])
        )
        if texture.features is not None:
            values[..., : texture.features.shape[1]] += texture.features[:, None, None]
        values = values * (torch.arange(lookup.channels) < lookup.level_width * lookup.active_levels)
    elif splats.sh is not None:
        basis = _harmonics(splats.means - torch.tensor(camera.centre), splats.sh.shape[1])
        values = (0.5 + (basis[..., None] * splats.sh).sum(1)).clamp(min=0)[:, None, None]
    else:
        values = splats.colours[:, None, None]

    clear, alive = torch.ones(x.shape).double(), torch.ones(x.shape, dtype=torch.bool)
    weights, median, order = [], torch.zeros_like(clear), depths.argsort(stable=True)
    for row in order:
        alive = alive & (clear * (1 - alphas[row]) >= 1e-4)
        weights.append(alphas[row] * clear * alive * (strength[row] > 0))
        median = z[row].where((weights[-1] > 0) & (clear > 0.5), median)
        clear = clear - weights[-1]
    weights = torch.stack(weights)[order.argsort()]
    image = (weights[..., None] * values).sum(0).permute(2, 0, 1)
    if texture is None:
        image = image + clear * pose.new_tensor(settings.background)[:, None, None]
    ndc = 100 / 99.8 * (1 - 0.2 / z)
    distortion = sum((weights[row] * weights * (ndc[row] - ndc).square()).sum(0) for row in order) / 2
    maps = (
        1 - clear,
        (weights * z).sum(0),
        *torch.einsum("nhw,nc->chw", weights, normals),
        median,
        distortion,
    )
    return torch.cat((image, torch.stack(maps))), alphas, (radii[:, 0] * tiled.flatten(1).any(1)).int()
