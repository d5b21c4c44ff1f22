"""The CPU rasteriser against the dense definition, and on degenerate input."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies
from scipy.special import sph_harm_y

from splatmerge.kernels.cpu import project as columns
from splatmerge.kernels.cpu.frame import Frame
from splatmerge.kernels.cpu.source import Source
from splatmerge.kernels.cpu.view import View
from splatmerge.kernels.rasterizer import add_scores, projection, rasterize
from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.kernels.rasterizer.interface import Settings, Splats
from splatmerge.scene.cameras import Camera
from tests import dense
from tests.scenes import gradients, leaves, look_at, random_camera, random_splats, relative_error

GREY = Settings(background=(0.2, 0.5, 0.7))
AHEAD = Camera("ahead", 48, 40, 50.0, 50.0, 24.0, 20.0, np.eye(4))


def assert_matches_dense(splats, camera, options, tolerance=2e-4):
    exact = leaves(splats, dtype=torch.float64)
    actual, expected = rasterize(splats, camera, options), dense.rasterize(exact, camera, options)
    assert relative_error(actual.image, expected.image) < tolerance
    assert relative_error(actual.alpha, expected.alpha) < tolerance
    assert torch.equal(actual.radii, expected.radii)
    wanted = gradients(expected.image, exact)
    for name, gradient in gradients(actual.image, splats).items():
        assert relative_error(gradient, wanted[name]) < 10 * tolerance, name


@torch.no_grad()
def assert_projects_as_twin(splats, camera, options):
    frame, expected = Frame(), projection.project(splats, camera, options)
    frame.project(View.of(camera, options), [Source.of(splats)])
    assert 0 < len(expected.rows) < len(splats.means)
    assert torch.equal(torch.from_numpy(frame.screen.radii), expected.radii)
    table = torch.from_numpy(frame.screen.table)[expected.rows]
    assert (table[:, columns.DEPTH].diff() > -1e-6).all()
    firsts = {
        "centres": columns.U,
        "whitening": columns.A,
        "opacities": columns.OPACITY,
        "colours": columns.RED,
    }
    for name, first in firsts.items():
        wanted = getattr(expected, name).view(len(table), -1)
        torch.testing.assert_close(table[:, first : first + wanted.shape[1]], wanted, rtol=1e-3, atol=1e-4)


def scores_of(splats, camera, options=GREY):
    scores = torch.zeros(len(splats.means), 2)
    add_scores(scores, splats, camera, options)
    return scores


def rows_of(splats, rows):
    return leaves(Splats(**{name: value[rows] for name, value in vars(splats).items() if value is not None}))


def balls(means, scale, opacities, colours):
    count = len(means)
    quats = torch.tensor([1.0, 0, 0, 0]).repeat(count, 1)
    scales = torch.full((count, 3), scale)
    return leaves(
        Splats(torch.tensor(means), torch.tensor(opacities), scales, quats, colours=torch.tensor(colours))
    )


@pytest.mark.parametrize("antialiased", [False, True])
@pytest.mark.parametrize("kind", [{}, {"covariances": True}, {"colours": True}, {"gates": True}], ids=str)
def test_values_and_gradients_match_the_definition(kind, antialiased):
    assert_matches_dense(random_splats(80, **kind), random_camera(1), replace(GREY, antialiased=antialiased))


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    seed=strategies.integers(0, 999),
    width=strategies.integers(1, 50),
    height=strategies.integers(1, 50),
    distance=strategies.floats(0.5, 5),
    scale=strategies.floats(0.005, 0.5),
    degree=strategies.integers(0, 3),
)
def test_any_view_matches_the_definition(seed, width, height, distance, scale, degree):
    camera = random_camera(seed, width, height, distance=distance)
    assert_matches_dense(
        random_splats(30, seed, scale=scale, gates=True), camera, replace(GREY, sh_degree=degree)
    )


def test_opaque_layers_reach_the_cap_and_stop_the_pixels():
    splats = random_splats(120, scale=0.6, gates=True)
    splats = leaves(replace(splats, opacities=torch.ones(120)))
    camera = random_camera(2)
    assert rasterize(splats, camera, GREY).alpha.median() > 0.999
    assert_matches_dense(splats, camera, GREY)


@pytest.mark.parametrize("antialiased", [False, True])
def test_needles_keep_their_precision(antialiased):
    splats = random_splats(12)
    splats = leaves(replace(splats, scales=torch.tensor([300.0, 2e-3, 1e-3]).repeat(12, 1)))
    assert_matches_dense(splats, random_camera(3), replace(GREY, antialiased=antialiased), tolerance=2e-3)


@pytest.mark.parametrize("antialiased", [False, True])
def test_scores_match_the_definition_ignore_gates_and_add_up(antialiased):
    splats, camera = random_splats(80, scale=0.2, gates=True), random_camera(4)
    options = replace(GREY, antialiased=antialiased)
    scores = scores_of(splats, camera, options)
    expected = dense.scores(leaves(splats, dtype=torch.float64), camera, options)
    torch.testing.assert_close(scores.double(), expected, rtol=5e-3, atol=1e-7)
    twice = scores.clone()
    add_scores(twice, splats, camera, options)
    assert torch.equal(twice, 2 * scores)


def test_removal_error_is_the_change_on_deleting_a_gaussian():
    splats, camera = random_splats(10, scale=0.2), random_camera(5)
    full = rasterize(splats, camera, GREY).image
    without = [rasterize(rows_of(splats, torch.arange(10) != row), camera, GREY).image for row in range(10)]
    changes = (torch.stack(without) - full).square().sum((1, 2, 3))
    assert relative_error(scores_of(splats, camera)[:, 1], changes) < 1e-4


def test_a_closed_gate_hides_its_gaussian_and_gets_a_gradient():
    splats, camera = random_splats(10, scale=0.2), look_at((4, 0, 1))
    gated = leaves(replace(splats, gates=(torch.arange(10) > 0).float()))
    image = rasterize(gated, camera, GREY).image
    torch.testing.assert_close(image, rasterize(rows_of(splats, slice(1, None)), camera, GREY).image)
    found = gradients(image, gated)
    assert found.pop("gates")[0] != 0
    assert not any(gradient[0].any() for gradient in found.values())


def test_the_optical_axis_lands_on_the_principal_point():
    splats = balls([[0.0, 0, 2]], 0.05, [0.8], [[1.0, 1, 1]])
    alpha = rasterize(splats, replace(AHEAD, cx=10.5, cy=30.5), GREY).alpha
    assert alpha[30, 10] == pytest.approx(0.8)
    assert alpha[30, 11] == pytest.approx(0.8 * math.exp(-0.5 / (1.25**2 + 0.3)))


def test_equal_depths_go_by_row():
    count = 40
    splats = balls([[0.0, 0, 2]] * count, 1.0, [1.0] * count, [[1.0, 0, 0]] + [[0.0, 1, 0]] * (count - 1))
    assert rasterize(splats, AHEAD, Settings()).image[0, 20, 24].item() == pytest.approx(0.99)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("kind", [{"gates": True}, {"covariances": True, "colours": True}], ids=str)
def test_rows_with_non_finite_values_are_dropped(kind, bad):
    splats, camera = random_splats(30, **kind), look_at((4, 0, 1))
    fields = [value for name, value in vars(splats).items() if value is not None and name != "screen_probe"]
    spoilt = len(fields)
    assert rasterize(splats, camera, GREY).radii[:spoilt].all()
    for row, value in enumerate(fields):
        value.data.view(30, -1)[row, -1] = bad
    splats.screen_probe.data.fill_(bad)
    rest = rows_of(splats, slice(spoilt, None))
    actual, expected = rasterize(splats, camera, GREY), rasterize(rest, camera, GREY)
    torch.testing.assert_close(actual.image, expected.image)
    assert not actual.radii[:spoilt].any()
    assert not scores_of(splats, camera)[: spoilt - (splats.gates is not None)].any()  # scores ignore gates
    wanted = gradients(expected.image, rest)
    for name, gradient in gradients(actual.image, splats).items():
        assert not gradient[:spoilt].any(), name
        assert relative_error(gradient[spoilt:], wanted[name]) < 1e-5, name


@pytest.mark.parametrize("antialiased", [False, True])
def test_extreme_but_finite_values_give_finite_results(antialiased):
    splats = random_splats(12)
    with torch.no_grad():
        splats.means[:, 2] += 4
        splats.scales[0], splats.scales[1, :2], splats.scales[2], splats.scales[3] = 0, 0, 1e6, 1e30
        splats.opacities[4], splats.opacities[5], splats.quats[6] = 0, 1, 0
        splats.means[7], splats.means[8], splats.means[9, 2] = 0, 1e30, 0.2
    raster = rasterize(splats, AHEAD, replace(GREY, antialiased=antialiased))
    assert raster.image.isfinite().all()
    assert (raster.radii == 0).nonzero().flatten().tolist() == [3, 7, 8, 9]
    for name, gradient in gradients(raster.image, splats).items():
        assert gradient.isfinite().all(), name
        assert not gradient[raster.radii == 0].any(), name


@pytest.mark.parametrize("count", [0, 20])
@pytest.mark.parametrize("covariances", [False, True])
def test_an_empty_view_is_the_background(count, covariances):
    splats = random_splats(count, gates=True, covariances=covariances)
    camera = look_at((3, 0, 0), target=(9, 0, 0))
    raster = rasterize(splats, camera, GREY)
    assert torch.equal(raster.image, torch.tensor(GREY.background)[:, None, None].expand(3, 40, 48))
    assert raster.radii.tolist() == [0] * count
    assert not raster.alpha.any()
    assert not any(gradient.any() for gradient in gradients(raster.image, splats).values())
    assert not scores_of(splats, camera).any()


def test_results_do_not_depend_on_the_thread_count():
    splats, camera = random_splats(3000, gates=True), random_camera(6, 100, 90)
    results, original = [], torch.get_num_threads()
    try:
        for threads in (1, 1, 3):
            torch.set_num_threads(threads)
            image = rasterize(splats, camera, GREY).image
            results.append([image, scores_of(splats, camera), *gradients(image, splats).values()])
    finally:
        torch.set_num_threads(original)
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


def test_the_basis_is_scipys_real_spherical_harmonics():
    directions = torch.nn.functional.normalize(random_splats(50).means.detach().double(), dim=1)
    x, y, z = directions.numpy().T
    expected = []
    for degree in range(4):
        for order in range(-degree, degree + 1):
            value = sph_harm_y(degree, abs(order), np.arccos(z), np.arctan2(y, x))
            expected.append((value.imag if order < 0 else value.real) * (math.sqrt(2) if order else 1))
    np.testing.assert_allclose(sh_basis(directions, 16), np.stack(expected, axis=1), atol=1e-12)


@settings(max_examples=20)
@given(strategies.integers(0, 999), strategies.booleans(), strategies.booleans(), strategies.booleans())
def test_the_compiled_projection_equals_its_twin(seed, covariances, colours, antialiased):
    splats = random_splats(200, seed=seed, covariances=covariances, colours=colours)
    camera = replace(
        look_at((1.0, 0.2, 0.1)), cx=12.0 + seed % 20
    )  # some are behind it, some far to the side
    assert_projects_as_twin(splats, camera, Settings(antialiased=antialiased, sh_degree=seed % 4))
