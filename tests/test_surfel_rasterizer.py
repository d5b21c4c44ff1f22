"""The plain surfel rasteriser against its definition, and the kernels against the plain one."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splatmerge.kernels.hashgrid.nest import NestLookup, level_scales
from splatmerge.kernels.rasterizer import cpu_surfels, cuda, rasterize
from splatmerge.kernels.rasterizer.interface import Settings, Splats, SurfelStyle, Texture
from tests.dense_surfels import dense_surfels
from tests.scenes import gradients, leaves, look_at, random_camera, random_splats, relative_error

PLAIN = Settings((0.2, 0.5, 0.9), surfels=SurfelStyle())
NEST = replace(PLAIN, surfels=SurfelStyle(4.0, True, 5.0))
GRID = NestLookup(level_scales(4, 1.7, 3), 256, centre=(0.1, 0.0, -0.1), radius=0.9)  # one dense level
CAT = GRID._replace(
    scales=level_scales(9, 1.7, 2), first_level=1, active_levels=2, contract=True, radius=0.6, level_width=2
)
CASES = {
    "harmonics": (PLAIN, {}, None, 0),
    "gates": (PLAIN, {"colours": True, "gates": True}, None, 0),
    "nest's style": (NEST, {"colours": True, "gates": True}, None, 0),
    "add": (NEST, {"colours": True, "gates": True}, GRID, 12),
    "cat": (PLAIN, {"colours": True}, CAT, 2),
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


def test_plain_scores_follow_the_definition(monkeypatch):
    monkeypatch.setattr(cpu_surfels, "BAND_PIXELS", 200)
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


def assert_kernels_agree(splats, camera, settings, device, lookup=None, width=0):
    sides = []
    for back_end, where in ((cuda, device), (cpu_surfels, "cpu")):
        own, texture = leaves(splats, where), some_texture(lookup, len(splats.means), width, where)
        raster = back_end.rasterize(own, camera, settings, texture)
        sides.append((planes_of(raster), own, texture, raster.radii.cpu()))
    assert (sides[0][3] != sides[1][3]).float().mean() < 0.02
    assert_same(sides[0][:3], sides[1][:3], 5e-4)


@pytest.mark.parametrize("case", CASES)
def test_kernels_follow_the_plain_rasteriser(kernel_device, case):
    settings, inputs, lookup, width = CASES[case]
    splats = random_splats(200, seed=1, **inputs)
    assert_kernels_agree(splats, random_camera(1, 37, 29), settings, kernel_device, lookup, width)


def test_kernels_from_among_large_surfels(kernel_device):
    """Outlines that cross the camera's plane, and rectangles that get a block of their own."""
    splats = random_splats(40, seed=3, scale=0.25)
    assert_kernels_agree(splats, random_camera(3, 130, 100, distance=0.8), PLAIN, kernel_device)


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), distance=st.floats(0.5, 4), style=st.sampled_from((PLAIN, NEST)))
def test_tile_lists_lose_no_pixel_of_needles_and_specks(kernel_device, seed, distance, style):
    splats, camera = random_splats(40, seed, colours=True), random_camera(seed, 50, 40, distance=distance)
    scales = 10 ** (5 * torch.rand(40, 3, generator=torch.Generator().manual_seed(seed)) - 4.5)
    splats = replace(splats, scales=scales)
    with torch.no_grad():
        actual = cuda.rasterize(leaves(splats, kernel_device), camera, style).alpha.cpu()
        expected = cpu_surfels.rasterize(leaves(splats, dtype=torch.float64), camera, style).alpha
    assert ((actual - expected).abs() > 1e-3).sum() <= 2  # rounding can move a pixel across MIN_ALPHA


def test_kernel_scores_and_visible_rows(kernel_device):
    splats, camera = random_splats(200, gates=True), random_camera(5, distance=1.5)
    mask = torch.rand(40, 48, generator=torch.Generator().manual_seed(0)) < 0.7
    actual, expected = torch.zeros(200, 2, device=kernel_device), torch.zeros(200, 2)
    cuda.add_scores(actual, leaves(splats, kernel_device), camera, PLAIN, mask)
    cpu_surfels.add_scores(expected, splats, camera, PLAIN, mask)
    for column in range(2):
        assert relative_error(actual[:, column], expected[:, column]) < 1e-3
    seen = cuda.visible_rows(leaves(splats, kernel_device), camera, PLAIN).cpu()
    assert 0 < len(seen) < 200 and torch.equal(seen, cpu_surfels.visible_rows(splats, camera, PLAIN))


@pytest.mark.parametrize("back_end", [cuda, cpu_surfels])
def test_degenerate_rows_are_dropped(kernel_device, back_end):
    device, camera = kernel_device if back_end is cuda else "cpu", look_at((3, 0, 0))
    fields = {name: value.detach() for name, value in vars(random_splats(30)).items() if value is not None}
    for row, name in enumerate(("means", "opacities", "scales", "quats", "sh")):
        fields[name][row] = torch.nan
    fields["scales"][5] = 0
    fields["means"][6], fields["quats"][6] = 0, torch.tensor([1.0, 0, 0, 0])  # exactly edge-on
    fields["scales"][7] = 1e-15  # drawn by the filter alone
    splats = leaves(Splats(**fields), device)
    planes = planes_of(back_end.rasterize(splats, camera, PLAIN))
    clean = Splats(**{name: value[7:] for name, value in fields.items()})
    assert relative_error(planes, planes_of(cpu_surfels.rasterize(clean, camera, PLAIN))) < 1e-4
    grads = gradients(planes, splats)
    assert all(grad.isfinite().all() and not grad[:7].any() for grad in grads.values())
    assert grads["means"][7].any() and not grads["scales"][:, 2].any()

    nothing = back_end.rasterize(splats, look_at((3, 0, 0), target=(9, 0, 0)), PLAIN)
    assert torch.equal(nothing.image[:, 0, 0].cpu(), torch.tensor(PLAIN.background))
    assert not nothing.maps.depth.any() and not gradients(nothing.image, splats)["means"].any()
