"""The plain surfel rasteriser against its definition, and the kernels against the plain one."""

from dataclasses import replace

import pytest
import torch

from splatmerge.submodules.hashgrid.nest import NestLookup, level_scales
from splatmerge.submodules.rasterizer import Settings, SurfelStyle, Texture, cpu_surfels, rasterize
from tests.dense_surfels import dense_surfels
from tests.scenes import leaves, random_camera, random_splats, relative_error

PLAIN = Settings((0.2, 0.5, 0.9), surfels=SurfelStyle())
NEST = replace(PLAIN, surfels=SurfelStyle(4.0, True, 5.0))
GRID = NestLookup(level_scales(4, 1.7, 3), 256, centre=(0.1, 0.0, -0.1), radius=0.9)  # one dense level
CAT = GRID._replace(scales=level_scales(9, 1.7, 2), first_level=1, active_levels=2, contract=True, radius=0.6)
CASES = {
    "harmonics": (PLAIN, {}, None, 0),
    "gates": (PLAIN, {"colours": True, "gates": True}, None, 0),
    "nest's style": (NEST, {"colours": True, "gates": True}, None, 0),
    "add": (NEST, {"colours": True, "gates": True}, GRID, 12),
    "cat": (PLAIN, {"colours": True}, CAT, 4),
}


def some_texture(lookup, count, width, device="cpu", dtype=torch.float32):
    if lookup is None:
        return None
    generator = torch.Generator().manual_seed(0)
    grid = torch.randn(len(lookup.scales) * lookup.rows * lookup.level_width, generator=generator)
    features = torch.randn(count, width, generator=generator).to(device, dtype).requires_grad_()
    return Texture(lookup, grid.to(device, dtype).requires_grad_(), features if width else None)


def planes_of(raster):
    maps = raster.maps
    others = (raster.alpha, maps.sums[1], *maps.normals, maps.median_depth, maps.distortion)
    return torch.cat((raster.image, torch.stack(others)))


def assert_same(actual, expected, tolerance):
    """Each is (planes, splats, texture). The planes count alike, and so does each input's gradient."""
    sizes = expected[0].detach().flatten(1).norm(dim=1)[:, None, None].clamp(min=1e-3)
    weights = torch.randn(expected[0].shape, generator=torch.Generator().manual_seed(0)) / sizes
    for plane, (found, wanted) in enumerate(zip(actual[0], expected[0], strict=True)):
        assert relative_error(found, wanted) < tolerance, plane
    gradients = []
    for planes, splats, texture in (actual, expected):
        inputs = vars(splats) | ({} if texture is None else vars(texture) | {"colours": None})
        inputs = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        gradients.append(torch.autograd.grad((planes * weights.to(planes)).sum(), list(inputs.values())))
    for name, found, wanted in zip(inputs, *gradients, strict=True):
        assert wanted.any() and relative_error(found, wanted) < 10 * tolerance, name


@pytest.mark.parametrize("case", CASES)
def test_the_plain_rasteriser_follows_the_definition(case, monkeypatch):
    """From among the surfels: some are behind the camera, cross its plane, or are smaller than a pixel."""
    monkeypatch.setattr(cpu_surfels, "BAND_PIXELS", 400)
    settings, inputs, lookup, width = CASES[case]
    splats = leaves(random_splats(40, seed=1, scale=0.15, **inputs), dtype=torch.float64)
    camera, texture = (
        random_camera(1, 35, 20, distance=1.3),
        some_texture(lookup, 40, width, dtype=torch.float64),
    )
    raster = rasterize(splats, camera, settings, texture)
    planes, _, radii = dense_surfels(splats, camera, settings, texture)
    assert torch.equal(raster.radii, radii)
    assert_same((planes_of(raster), splats, texture), (planes, splats, texture), 1e-7)


def test_plain_scores_follow_the_definition():
    splats, camera = leaves(random_splats(30, scale=0.2), dtype=torch.float64), random_camera(2, 24, 20)
    mask = torch.rand(20, 24, generator=torch.Generator().manual_seed(0)) < 0.7
    scores = torch.zeros(30, 2)
    cpu_surfels.add_scores(scores, splats, camera, PLAIN, mask)
    planes, alphas, _ = dense_surfels(splats, camera, PLAIN)
    slopes = torch.stack(
        [torch.autograd.grad(p[mask].sum(), alphas, retain_graph=True)[0] for p in planes[:3]]
    )
    sensitivity = (splats.opacities[:, None, None] * slopes.sum(0) * (alphas > 0)).square().sum((1, 2))
    assert relative_error(scores[:, 0], sensitivity) < 1e-5
    assert relative_error(scores[:, 1], (alphas * slopes).square().sum((0, 2, 3))) < 1e-5
