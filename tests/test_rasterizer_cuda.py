"""The CUDA rasteriser against the CPU one, on a GPU and under the emulator."""

from dataclasses import replace

import pytest
import torch

from splatmerge.kernels.rasterizer import cpu, cuda
from splatmerge.kernels.rasterizer.frame import CHUNK
from splatmerge.kernels.rasterizer.interface import Settings, Splats
from tests.scenes import gradients, leaves, look_at, random_camera, random_splats, relative_error

BACKGROUND = (0.2, 0.5, 0.9)
pytestmark = pytest.mark.usefixtures("tiling")


def assert_same(splats, camera, settings, device, tolerance=1e-3):
    on_device = leaves(splats, device)
    actual, expected = cuda.rasterize(on_device, camera, settings), cpu.rasterize(splats, camera, settings)
    assert relative_error(actual.image, expected.image) < 1e-4
    assert relative_error(actual.alpha, expected.alpha) < 1e-4
    assert (actual.radii.cpu() != expected.radii).float().mean() < 0.005
    found = gradients(actual.image, on_device)
    for name, wanted in gradients(expected.image, splats).items():
        assert relative_error(found[name], wanted) < tolerance, name


@pytest.mark.parametrize(
    "inputs",
    [
        {},
        {"sh_degree": 0},
        {"sh_degree": 2, "gates": True},
        {"covariances": True, "colours": True, "gates": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("antialiased", [False, True])
def test_images_and_gradients(kernel_device, inputs, antialiased):
    splats = random_splats(300, seed=1, **inputs)
    assert_same(splats, random_camera(1, 53, 37), Settings(BACKGROUND, antialiased), kernel_device)


def test_inactive_bands_are_ignored(kernel_device):
    assert_same(random_splats(100), random_camera(2), Settings(sh_degree=1), kernel_device)


def test_camera_among_large_gaussians(kernel_device):
    """Near-plane culling, clamped Jacobians, and rectangles that get a block of their own."""
    splats = random_splats(60, seed=3, scale=0.25)
    assert_same(splats, random_camera(3, 150, 120, distance=0.8), Settings(BACKGROUND), kernel_device)


def test_lists_longer_than_a_chunk_and_than_the_capacity(kernel_device):
    splats = random_splats(4 * CHUNK, seed=4, scale=0.02, colours=True)
    means = splats.means.detach().clone()
    means[:, 0] = (means[:, 0] * 20).round() / 20  # many equal depths, which go by row
    splats = leaves(replace(splats, means=means * 0.5, opacities=splats.opacities * 0.1))
    cuda._recent_need[kernel_device] = 0
    assert_same(splats, look_at((3, 0, 0), 32, 20), Settings(), kernel_device)


def test_scores(kernel_device):
    splats, camera, settings = random_splats(300, gates=True), random_camera(5), Settings(BACKGROUND, True)
    actual, expected = torch.ones(300, 2, device=kernel_device), torch.ones(300, 2)
    cuda.add_scores(actual, leaves(splats, kernel_device), camera, settings)
    cpu.add_scores(expected, splats, camera, settings)
    for column in range(2):
        assert relative_error(actual[:, column] - 1, expected[:, column] - 1) < 1e-3


@pytest.mark.parametrize("count", [0, 20])
def test_nothing_in_view(kernel_device, count):
    splats = random_splats(count, device=kernel_device)
    raster = cuda.rasterize(splats, look_at((3, 0, 0), target=(9, 0, 0)), Settings(BACKGROUND))
    assert torch.equal(raster.image.cpu(), torch.tensor(BACKGROUND)[:, None, None].expand(3, 40, 48))
    assert not any(grad.any() for grad in gradients(raster.image, splats).values())


def test_non_finite_rows_are_dropped(kernel_device):
    fields = {name: value.detach() for name, value in vars(random_splats(50)).items() if value is not None}
    clean = Splats(**{name: value[5:] for name, value in fields.items()})
    for row, name in enumerate(("means", "opacities", "scales", "quats", "sh")):
        fields[name][row] = torch.nan
    splats, camera = leaves(Splats(**fields), kernel_device), random_camera()
    image = cuda.rasterize(splats, camera, Settings()).image
    assert relative_error(image, cpu.rasterize(clean, camera, Settings()).image) < 1e-4
    assert all(grad.isfinite().all() and not grad[:5].any() for grad in gradients(image, splats).values())
