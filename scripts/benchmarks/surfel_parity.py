"""How far our surfels' maps and gradients are from diff-surfel-rasterization's."""

from dataclasses import replace

import torch
from torch import Tensor

from scripts.benchmarks.peers.reference import SurfelReference
from splatmerge.rendering import render
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians

MAPS = {"depth": [0], "alpha": [1], "normals": [2, 3, 4], "median_depth": [5], "distortion": [6]}
SHAPES = ("means", "log_scales", "quats", "opacity_logits")


def _difference(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.flatten() - theirs.flatten()).detach().norm() / theirs.detach().norm())


def surfel_differences(
    peer: SurfelReference, model: Gaussians, camera: Camera
) -> dict[str, dict[str, float]]:
    """Relative norms: of the image and each map, and of the gradients of a smooth weighting of it."""
    # The peer's backward pass takes the size as floor(2·focal·tan(fov/2)), which can lose a pixel.
    camera = replace(camera, fx=float(camera.width), fy=float(camera.height))
    leaves = model.with_sh_degree(3).map(lambda value: value.detach().requires_grad_())
    raster, (image, planes) = render(camera, leaves), peer.planes(peer.prepare(camera))
    maps = raster.maps
    assert maps is not None
    own = torch.stack((maps.sums[1], maps.alpha, *maps.normals, maps.median_depth, maps.distortion))
    x, y, channel = (torch.arange(size, device=model.device) for size in (camera.width, camera.height, 3))
    weights = (0.05 * x + 0.03 * y[:, None] + channel[:, None, None]).sin()
    pairs = {"image": (raster.image, image)} | {name: (own[at], planes[at]) for name, at in MAPS.items()}
    figures = {}
    for output, pair in pairs.items():
        ours, theirs = ((side * weights[: len(side)]).sum() for side in pair)
        *found, sh = torch.autograd.grad(
            ours, [getattr(leaves, n) for n in (*SHAPES, "sh")], retain_graph=True
        )
        *wanted, dc, rest = torch.autograd.grad(theirs, list(peer.parameters.values()), retain_graph=True)
        found[1] = found[1][:, :2]
        compared = dict(zip(SHAPES, zip(found, wanted, strict=True), strict=True))
        compared |= {"values": pair, "sh": (sh, torch.cat((dc, rest), dim=1))}
        figures[output] = {name: _difference(*both) for name, both in compared.items() if both[1].any()}
    return figures
