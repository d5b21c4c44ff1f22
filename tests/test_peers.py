"""The benchmark's adapters for Faster-GS, against stand-ins and, where installed, the packages."""

import sys
from collections import namedtuple
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from scripts.benchmarks import steps
from scripts.benchmarks.measure import HeldViews
from scripts.benchmarks.peers import installed_peers
from scripts.benchmarks.peers.base import convolution_ssim
from scripts.benchmarks.peers.faster_gs import FasterGS, FasterGSFused
from splatmerge.rendering import render
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from tests.scenes import random_gaussians, relative_error, ring_cameras

CAMERA_FIELDS = (
    "w2c cam_position bg_color active_sh_bases width height focal_x focal_y center_x center_y "
    "near_plane far_plane"
)
# By the packages' names for the values, the rates that the fused branch has compiled in.
FIXED_RATES = {
    "scales": 0.005,
    "rotations": 0.001,
    "opacities": 0.025,
    "sh_coefficients_0": 0.0025,
    "sh_coefficients_rest": 0.000125,
}
NAMES = ("means", *FIXED_RATES)


def draw(rasterizer_settings, densification_info=(), to_chw=True, clamp_output=False, **values):
    assert len(densification_info) == 0
    assert set(values) == set(NAMES)
    means, scales, rotations, opacities, *sh = (values[name] for name in NAMES)
    given = rasterizer_settings
    lens = given.focal_x, given.focal_y, given.center_x, given.center_y
    camera = Camera("stand-in", given.width, given.height, *lens, given.w2c.double().numpy())
    return render(camera, Gaussians(means, scales, rotations, opacities[:, 0], torch.cat(sh, dim=1))).image


def draw_and_update(autograd_dummy, densification_info, rasterizer_settings, **tensors):
    """An image whose backward pass takes an Adam step on the given values and moments."""
    leaves = {name: tensors[name].clone().requires_grad_() for name in NAMES}
    rates = FIXED_RATES | {"means": rasterizer_settings.current_mean_lr}
    count = rasterizer_settings.adam_step_count

    def update(name, gradient):
        first, second = tensors[f"moments_{name}"].unbind(-1)
        first.lerp_(gradient, 0.1)
        second.lerp_(gradient.square(), 0.001)
        tensors[name] -= (
            rates[name] * first / (1 - 0.9**count) / ((second / (1 - 0.999**count)).sqrt() + 1e-15)
        )

    for name, leaf in leaves.items():
        leaf.register_hook(lambda gradient, name=name: update(name, gradient))
    image = draw(rasterizer_settings, densification_info, **leaves)
    return image if autograd_dummy.requires_grad else image.detach(), autograd_dummy


@pytest.fixture
def stand_ins(monkeypatch):
    """The modules that installing both branches and fused-ssim gives."""
    modules = {
        "fused_ssim": {"fused_ssim": convolution_ssim(torch.device("cpu"))},
        "FasterGSCudaBackend": {},
        "FasterGSCudaBackend.torch_bindings": {
            "RasterizerSettings": namedtuple("Settings", f"{CAMERA_FIELDS} proper_antialiasing"),
            "diff_rasterize": draw,
            "rasterize": draw,
            "FusedAdam": torch.optim.Adam,
        },
        "FasterGSFusedCudaBackend": {},
        "FasterGSFusedCudaBackend.torch_bindings": {
            "RasterizerSettings": namedtuple("Settings", f"{CAMERA_FIELDS} current_mean_lr adam_step_count"),
            "diff_rasterize": draw_and_update,
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **members))


@pytest.fixture(params=["stand-ins", "installed"])
def device(request):
    if request.param == "stand-ins":
        request.getfixturevalue("stand_ins")
        return "cpu"
    if not (torch.cuda.is_available() and {"Faster-GS", "FasterGSFused"} <= set(installed_peers())):
        pytest.skip("needs a CUDA GPU, and both branches of Faster-GS")
    return "cuda"


def grey_views(device):
    cameras = ring_cameras(2)
    return HeldViews(cameras, [torch.full((40, 48, 3), 128, dtype=torch.uint8, device=device)] * 2)


@pytest.mark.parametrize("name", ["Faster-GS", "FasterGSFused"])
def test_a_branch_that_draws_our_image_is_timed(device, name):
    figures = steps.peer(installed_peers()[name], random_gaussians(device=device), grey_views(device))
    assert figures["agreement_db"] >= steps.MIN_AGREEMENT
    assert set(figures) == {"agreement_db", "render_ms", "step_ms", "step_gb"}


def test_a_peer_that_draws_something_else_is_not_timed(stand_ins, monkeypatch):
    def darker(*arguments, **keywords):
        image, dummy = draw_and_update(*arguments, **keywords)
        return 0.9 * image, dummy

    monkeypatch.setattr(sys.modules["FasterGSFusedCudaBackend.torch_bindings"], "diff_rasterize", darker)
    assert set(steps.peer(FasterGSFused, random_gaussians(), grey_views("cpu"))) == {"agreement_db"}


def test_the_fused_branch_trains_as_the_main_one_does(device):
    model, views = random_gaussians(device=device), grey_views(device)
    target, moves = torch.full((3, 40, 48), 0.5, device=device), []
    for kind in (FasterGS, FasterGSFused):
        peer = kind(model, steps._final_rates(views)._asdict() | {"means": 0.001})
        before = {name: value.detach().clone() for name, value in peer.parameters.items()}
        for camera in 2 * views.cameras:
            peer.render(peer.prepare(camera))  # must not count as a step
            peer.step(peer.prepare(camera), target)
        moves.append({name: value - before[name] for name, value in peer.parameters.items()})
    main, fused = moves
    for name, move in main.items():
        assert move.any(), name
        # Adam makes a whole step of a gradient near zero, whose sign rounding can turn.
        assert relative_error(fused[name], move) < 0.05, name
