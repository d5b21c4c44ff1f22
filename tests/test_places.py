"""Without photos: where the views go, what the figure depends on, and tidying."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import splatmerge
from splatmerge.cli import run
from splatmerge.scene.camera_json import read_cameras_json
from splatmerge.scene.camera_placement import look_at, upright
from splatmerge.scene.metadata import Metadata, Table
from splatmerge.scene.model_io import load_gaussians, save_gaussians
from splatmerge.scene.tidy import floaters
from tests.small_scene import read_json, small_model
from tests.test_photo_free import blobs, merge

INSTANT = {"iterations": 0, "teacher_size": 32, "teacher_views": 4, "device": "cpu"}


def one_photo(side=24):
    """A Gaussian to a pixel of a camera at (0, 0, -1): a ball before a far wall."""
    x, y = np.mgrid[-0.5 : 0.5 : side * 1j, -0.5 : 0.5 : side * 1j].reshape(2, -1)
    depths = np.where(np.hypot(x, y) < 0.2, 2.0, 30.0)
    model = blobs(np.stack((x, y, np.ones_like(x)), 1) * depths[:, None] - (0, 0, 1), 0.6 * depths / side)
    model.sh[:, 0] = torch.tensor(np.stack((x, y, depths < 3), 1))
    pose = np.eye(4)
    pose[2, 3] = 1
    stated = {"extrinsic": pose, "intrinsic": [[50, 0, 24], [0, 50, 24], [0, 0, 1]], "image_size": [48, 48]}
    tables = (
        Table(name, ((name, "f4"),), np.array(values, "<f4").tobytes()) for name, values in stated.items()
    )
    return replace(model, metadata=Metadata(tables=tuple(tables)))


def test_a_model_of_one_photo_is_seen_from_its_camera_and_gets_no_holes(tmp_path):
    save_gaussians(one_photo(), tmp_path / "scan.ply")
    assert merge(tmp_path / "scan.ply", tmp_path / "out", "--keep", 0.25, steps=0) == 0
    source, *others = read_cameras_json(tmp_path / "out/cameras.json")
    assert source.centre.tolist() == [0, 0, -1] and (source.width, source.fx) == (48, 50)
    assert all(camera.world_to_camera[2, 2] > 0.8 for camera in others)
    result = load_gaussians(tmp_path / "out")
    assert result.metadata == one_photo().metadata
    black, white = (splatmerge.render(result, source, (shade,) * 3) for shade in (0, 1))
    assert (white - black)[:, 4:-4, 4:-4].mean() < 0.05


def test_the_figures_views_do_not_depend_on_the_effort_or_the_seed(tmp_path):
    save_gaussians(small_model(), tmp_path / "scan.ply")
    runs = {"a": ["--seed", 1], "b": ["--teacher_views", 3, "--teacher_size", 16, "--iterations", 0]}
    for name, flags in runs.items():
        assert merge(tmp_path / "scan.ply", tmp_path / name, *flags) == 0
    first, second = (
        [entry for entry in read_json(tmp_path / name / "cameras.json") if "test" in entry["img_name"]]
        for name in runs
    )
    assert first == second and len(first) >= 16
    after = read_json(tmp_path / "a/summary.json")["after"]
    assert after["psnr"] - 15 < after["worst_psnr"] < after["psnr"]


@pytest.mark.parametrize("seed", range(3))
def test_an_upright_camera_looks_the_same_way_with_up_at_the_top(seed):
    place, up = np.random.default_rng(seed).normal(size=(2, 3))
    camera = upright(look_at(place, np.zeros(3), 32, 50), up)
    (middle, above), _ = camera.project(np.stack((np.zeros(3), 1e-3 * up)))
    assert middle == pytest.approx([16, 16]) and above[0] == pytest.approx(16) and above[1] < 16


@pytest.mark.parametrize("format", [None, "sog"])
def test_min_psnr_is_kept_and_a_lower_one_gives_a_smaller_file(format, tmp_path):
    results = [splatmerge.merge(small_model(), min_psnr=db, format=format, **INSTANT) for db in (27, 23)]
    large, small = (splatmerge.save(result.model, tmp_path / f"a.{format or 'ply'}") for result in results)
    assert results[0].after.psnr >= 27 and results[1].after.psnr >= 23 and small < large
    # The search has views of its own, and its last step is a tenth of the count.
    assert [result.after.subject_psnr for result in results] == pytest.approx([27, 23], abs=1.2)


def test_min_psnr_beyond_the_format_is_refused():
    with pytest.raises(splatmerge.UserError, match="more precise format"):
        splatmerge.pack(small_model(), min_psnr=54, format="splat", **INSTANT)


def test_floaters_are_small_clusters_apart_and_not_the_sky_or_specks_on_a_wall():
    rng = np.random.default_rng(0)
    parts = {
        "ground": (rng.uniform(-1, 1, (3000, 3)) * (1, 1, 0), 0.02),
        "wall": ([[2, 0, 0]], 0.5),
        "specks on it": (rng.normal((2, 0.4, 0.4), 0.005, (5, 3)), 0.005),
        "sky": ([[0, 0, 100]], 8),
        "floater": (rng.normal((-0.5, 0, 1), 0.01, (8, 3)), 0.01),
    }
    points, sizes = zip(*parts.values(), strict=True)
    model = blobs(np.vstack(points), np.repeat(sizes, list(map(len, points))))
    assert floaters(model).nonzero()[0].tolist() == list(range(len(model) - 8, len(model)))


@pytest.mark.parametrize("command", ["export", "shrink"])
def test_a_box_and_a_sphere_cut_in_the_users_coordinates(command, tmp_path):
    model = replace(small_model(), origin=(4e5, 0.0, 0.0))
    save_gaussians(model, tmp_path / "scan.ply")
    flags = ["--box", 4e5, 9, -9, 5e5, -9, 9, "--sphere", 4e5, 0, 0, 1, "--device", "cpu"]
    flags += ["--keep", 1, "--iterations", 0, "--teacher_size", 16] * (command == "shrink")
    assert run(command, list(map(str, [tmp_path / "scan.ply", tmp_path / "cut.ply", *flags]))) == 0
    inside = (model.means[:, 0] >= 0) & (model.means.norm(dim=1) <= 1)
    assert len(load_gaussians(tmp_path / "cut.ply")) == int(inside.sum()) > 20
    with pytest.raises(splatmerge.UserError, match="No Gaussian lies"):
        splatmerge.tidy(model, sphere=(0, 0, 0, 1))
