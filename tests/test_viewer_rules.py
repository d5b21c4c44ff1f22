"""Drawing as web viewers do: each rule on its own, and each back end against the definition."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from splatmerge.kernels.rasterizer import cpu, cuda
from splatmerge.kernels.rasterizer.interface import Rules, Settings
from splatmerge.rendering import render
from splatmerge.rendering.viewers import VIEWERS
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import SH_C0, Gaussians
from splatmerge.scene.primitives import SURFEL
from tests import dense
from tests.scenes import leaves, random_camera, random_splats, relative_error
from tests.test_rasterizer_cpu import assert_matches_dense, assert_projects_as_twin, scores_of
from tests.test_rasterizer_cuda import assert_same

WEB = [name for name, viewer in VIEWERS.items() if viewer.look]
AHEAD = Camera("ahead", 65, 65, 64.0, 64.0, 32.5, 32.5, np.eye(4))  # at depth 1, a pixel is 1/64
# Every rule at once, with limits that many of a small scene's Gaussians meet.
STRICT = Rules(6.0, True, True, 0.5, 0.8, 7.0, False, 0.9, True)


def balls(*rows):
    """Round Gaussians from (centre, deviation in pixels at depth 1, opacity, colour)."""
    means, widths, opacities, colours = (torch.tensor(column).float() for column in zip(*rows, strict=True))
    quats = torch.tensor([1.0, 0, 0, 0]).repeat(len(rows), 1)
    log_scales = (widths / 64).log()[:, None].repeat(1, 3)
    sh = ((colours - 0.5) / SH_C0).view(len(rows), 1, -1).expand(-1, 1, 3)
    return Gaussians(means, log_scales, quats, opacities.logit(), sh)


def drawn(model, name, suffix="sog", camera=AHEAD):
    """Without the viewer's rounding, so that expected values are exact."""
    look = VIEWERS[name].look_for(suffix, model.antialiased)
    return render(camera, replace(model, look=look)).image


@pytest.mark.parametrize(
    ("name", "suffix", "marked", "variance", "compensated"),
    [
        ("playcanvas", "sog", False, 0.3, False),
        ("playcanvas", "sog", True, 0.1, True),
        ("playcanvas", "glb", True, 0.3, False),
        ("supersplat", "ply", True, 0.1, True),
        ("spark", "sog", False, 0.3, True),
        ("spark", "spz", True, 0.3, True),
        ("babylon", "sog", True, 0.075, False),
        ("babylon", "spz", True, 0.025, True),
        ("cesium", "spz", True, 0.01875, False),
        ("reference", "sog", False, 0.3, False),
    ],
)
def test_filters(name, suffix, marked, variance, compensated):
    image = drawn(replace(balls(((0, 0, 1), 0.6, 0.8, 1)), antialiased=marked), name, suffix)[0, 32]
    drop = math.exp(-4) * (name in ("playcanvas", "supersplat"))
    assert image[32] == pytest.approx(0.8 * (0.36 / (0.36 + variance) if compensated else 1), rel=1e-4)
    falloff = (math.exp(-0.5 / (0.36 + variance)) - drop) / (1 - drop)
    assert image[33] / image[32] == pytest.approx(falloff, rel=1e-4)


def test_cut_offs():
    model = balls(((0, 0, 1), 10, 0.98, 1))
    last = {name: int(drawn(model, name)[0, 32, 32:].nonzero().max()) for name in VIEWERS}
    assert last == {
        "playcanvas": 27,
        "supersplat": 27,
        "spark": 28,
        "babylon": 28,
        "cesium": 31,
        "reference": 31,  # the end of its last tile
    }


def test_sort_orders():
    """The red one is less deep, and the green one is nearer."""
    model = balls(((0.4, 0, 1), 12, 0.98, (1, 0, 0)), ((0.2, 0, 1.02), 12, 0.98, (0, 1, 0)))
    green = [name for name in VIEWERS if drawn(model, name)[:, 32, 51].argmax() == 1]
    assert green == ["supersplat", "spark"]


def test_what_is_skipped():
    def skipping(*ball):
        return [name for name in VIEWERS if not drawn(balls(ball), name).any()]

    assert skipping((0, 0, 1), 0.2, 0.9, 1) == ["playcanvas", "supersplat", "cesium"]
    assert skipping((0, 0, 1), 0.3, 0.9, 1) == ["cesium"]
    assert skipping((0, 0.65, 1), 12, 0.9, 1) == ["babylon", "cesium"]
    assert skipping((-0.75, 0, 1), 12, 0.9, 1) == ["spark", "babylon", "cesium"]


def test_huge_gaussians_are_shrunk():
    wide = Camera("wide", 1301, 17, 64.0, 64.0, 650.5, 8.5, np.eye(4))
    model = balls(((0, 0, 1), 5000, 0.98, 1))
    last = {name: int(drawn(model, name, camera=wide)[0, 8, 650:].nonzero().max()) for name in VIEWERS}
    assert (
        last["playcanvas"] == 16
        and last["spark"] in (511, 512)
        and last["babylon"] == last["reference"] == 650
    )


def test_colour_clamps():
    model = balls(((0, 0, 1), 8, 0.5, (5, 1.5, -0.5))).with_sh_degree(1)
    model.sh[0, 2] = torch.tensor([0.5, -0.75, 0.75]) / math.sqrt(
        3 / (4 * math.pi)
    )  # added when seen along z
    expected = {"reference": (5.5, 0.75, 0.25), "playcanvas": (4, 0.75, 0.25), "cesium": (1.5, 0.25, 0.75)}
    for name, colour in (expected | dict.fromkeys(("spark", "babylon"), (1, 0.25, 0.75))).items():
        assert (2 * drawn(model, name)[:, 32, 32]).tolist() == pytest.approx(colour, rel=0.01), name


def test_viewers_round_what_they_hold_and_pass_gradients():
    model = balls(((0.1234567, 0, 1), 3, 0.5, 1), ((100.12, 0, 1), 3, 0.5, 1)).map(
        lambda value: value.clone().requires_grad_()
    )
    shown = VIEWERS["spark"].shown(model, "sog")
    assert shown.means[1, 0].item() == pytest.approx(100.125)  # float16 has sixteenths from 64 to 128
    assert ((shown.log_scales[0, 0] + 12) * 254 / 21).item() == pytest.approx(108, abs=1e-4)
    render(AHEAD, shown).image.sum().backward()
    assert model.log_scales.grad.any() and model.means.grad.any()
    assert torch.equal(VIEWERS["babylon"].shown(model, "sog").log_scales, model.log_scales)


def test_surfels_are_flat_gaussians_where_a_viewer_knows_no_others():
    surfels = balls(((0, 0, 1), 5, 0.9, 1)).with_primitive(SURFEL)
    assert VIEWERS["playcanvas"].shown(surfels, "sog") is surfels
    raster = render(AHEAD, VIEWERS["babylon"].shown(surfels, "sog"))
    assert raster.maps is None and raster.image.max() == pytest.approx(0.9, rel=1e-3)


def test_versions():
    assert [name for name in WEB if VIEWERS[name].reads("sog", 3)] == ["playcanvas", "supersplat"]
    assert [name for name in WEB if not VIEWERS[name].reads("sog", 2)] == ["cesium"]


def vivid(count, seed, **kind):
    splats = random_splats(count, seed, scale=0.12, **kind)
    return splats if splats.sh is None else leaves(replace(splats, sh=2 * splats.sh))


CASES = {
    name: Settings((0.2, 0.5, 0.7), look.antialiased, 3, look.variance, rules=look.rules)
    for name in WEB
    if (look := VIEWERS[name].look_for("spz", True))
}
CASES["strict"] = Settings((0.2, 0.5, 0.7), True, rules=STRICT)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_the_definition(name):
    assert_matches_dense(vivid(80, 2, gates=True), random_camera(1, distance=1.5), CASES[name])


def test_scores_match_the_definition():
    splats, camera = vivid(80, 3), random_camera(4)
    expected = dense.scores(leaves(splats, dtype=torch.float64), camera, CASES["strict"])
    torch.testing.assert_close(
        scores_of(splats, camera, CASES["strict"]).double(), expected, rtol=5e-3, atol=1e-7
    )


def test_the_compiled_projection_matches_its_twin():
    assert_projects_as_twin(vivid(300, 5), random_camera(2, distance=1.5), CASES["strict"])


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, {}) for name in CASES), ("strict", {"covariances": True, "gates": True})],
    ids=str,
)
def test_kernels_match_the_cpu(kernel_device, tiling, name, kind):
    assert_same(vivid(200, 1, **kind), random_camera(1, 53, 37, distance=1.5), CASES[name], kernel_device)


def test_kernel_scores_match_the_cpu(kernel_device, tiling):
    splats, view = vivid(200, 6), (random_camera(5), CASES["strict"])
    actual, expected = torch.zeros(200, 2, device=kernel_device), torch.zeros(200, 2)
    cuda.add_scores(actual, leaves(splats, kernel_device), *view)
    cpu.add_scores(expected, splats, *view)
    assert relative_error(actual, expected) < 1e-3
