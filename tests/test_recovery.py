"""Cameras from harmonics."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch.nn.functional import normalize

from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.photo_free import harmonics, occlusion, recovery, viewpoints
from splatmerge.photo_free.viewpoints import TELLING_NATS, find_viewpoints, layout_of
from splatmerge.scene.camera_placement import inside_scene, look_at, spread_directions
from splatmerge.scene.model_io import transform_gaussians
from tests.test_photo_free import blobs, room

ARC = [
    look_at(np.array((2 * np.cos(angle), 2 * np.sin(angle), 1.2)), np.zeros(3), 32, 60)
    for angle in np.linspace(0, 2, 12)
]


@pytest.fixture(autouse=True)
def small_search(monkeypatch):
    for name, value in {"BATCH": 48, "FRAME_SAMPLES": 50, "NEAREST": 8}.items():
        monkeypatch.setattr(recovery, name, value)
    monkeypatch.setattr(occlusion, "POINTS", 3000)
    monkeypatch.setattr(harmonics, "FRAMES", 96)


@pytest.fixture(scope="module")
def ground():
    """Ground whose harmonics Adam has fitted to noisy colours from the cameras that frame it."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(5000, 3)) * (1.2, 1.2, 0.03)
    points = points[np.any([camera.in_view(points) for camera in ARC], axis=0)]
    model = blobs(points, 0.03).with_sh_degree(3)
    colours = torch.tensor(rng.normal(size=(len(ARC), len(points), 3))).float()
    offsets = [model.means - torch.tensor(camera.centre).float() for camera in ARC]
    bases = [sh_basis(normalize(offset, dim=1), 16)[..., None] for offset in offsets]
    framed = [torch.tensor(camera.in_view(points))[:, None] for camera in ARC]
    sh, second = torch.zeros_like(model.sh), torch.zeros_like(model.sh)
    rates = torch.tensor([0.2] + [0.01] * 15)[:, None]
    for step, view in enumerate(rng.integers(len(ARC), size=60), 1):
        gradient = bases[view] * (framed[view] * ((bases[view] * sh).sum(1) - colours[view]))[:, None]
        second += (gradient.square() - second) / step
        sh -= rates * gradient / (second.sqrt() + 1e-15)
    return replace(model, sh=sh)


def recovered(model, stretch=1.0):
    layout, rng = layout_of(model), np.random.default_rng(0)
    layout = replace(layout, core=layout.core * stretch)
    found = recovery.recover_cameras(model, layout, inside_scene(layout, 24, 32, rng), rng)
    return np.array([camera.centre for camera in found.cameras]), found.nats


def test_an_arc_of_cameras_is_found_in_a_turned_scan_whatever_the_devices_rounding(ground):
    linear = 50 * Rotation.from_rotvec((0.5, 0.3, 0.7)).as_matrix()
    scan = transform_gaussians(ground, np.c_[linear, np.zeros(3)])
    places, nats = recovered(scan)
    gaps = KDTree([camera.centre for camera in ARC]).query(places @ np.linalg.inv(linear).T)[0]
    assert np.median(gaps) < 0.3 and nats > TELLING_NATS
    np.testing.assert_allclose(recovered(scan, 1 + 1e-15)[0], places, atol=1e-9)


@pytest.mark.parametrize(("distance", "near"), [(0.5, 18), (9, 9)])
def test_recovered_cameras_add_to_the_shapes_and_fewer_if_they_circled_the_model(distance, near, monkeypatch):
    model, rng = room(), np.random.default_rng(0)
    cameras = [look_at(distance * way, np.zeros(3), 32, 60) for way in spread_directions(4, rng)]
    monkeypatch.setattr(viewpoints, "recover_cameras", lambda *_: recovery.Recovered(cameras, 0.4))
    found = find_viewpoints(model, layout_of(model), None, rng).cameras(20, 20, 32, rng, reach=0)
    sides = np.array([camera.centre / np.linalg.norm(camera.centre) for camera in cameras])
    lined_up = [abs(sides @ view.centre).max() > 0.9999 * np.linalg.norm(view.centre) for view in found]
    assert len(found) == 20 and sum(lined_up) == near


def test_harmonics_that_no_capture_made_are_not_believed(ground, monkeypatch):
    monkeypatch.setattr(recovery, "ROUNDS", 2)
    noise = torch.randn(ground.sh.shape, generator=torch.Generator().manual_seed(0))
    assert recovered(replace(ground, sh=0.1 * noise))[1] < 0
    assert not len(recovered(ground.with_sh_degree(0).with_sh_degree(3))[0])


@pytest.mark.parametrize("seed", range(2))
def test_a_shell_hides_what_is_outside_it_in_every_direction_and_not_what_is_inside(seed, monkeypatch):
    monkeypatch.setattr(occlusion, "POINTS", 12_000)
    rng = np.random.default_rng(seed)
    shell = blobs(spread_directions(3000, rng), 0.05)
    directions = torch.tensor(spread_directions(100, rng))
    occluders = occlusion.Occluders(shell, layout_of(shell), rng)
    inside, outside = (occluders.transmittance(0.1 * directions[:3], r * directions) for r in (0.5, 2))
    assert inside.min() > 0.99 and outside.mean() < 0.1
