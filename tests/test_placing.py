"""Turning, scaling, moving and joining models, and finding which way is up."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import splatmerge
from splatmerge.cli import run
from splatmerge.scene.camera_json import write_cameras_json
from splatmerge.scene.gaussians import joined
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import load_gaussians, save_gaussians
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.vertical import find_vertical
from tests.scenes import look_at, random_camera, random_gaussians, ring_cameras
from tests.small_scene import small_model, write_scene
from tests.wide_scene import row_of

QUICK = ["--iterations", 0, "--teacher_views", 3, "--teacher_size", 32]
MOTION = {"rotate": (20, -70, 130), "scale": 30, "translate": (50, -20, 10)}
FLAGS = [word for name, value in MOTION.items() for word in (f"--{name}", *np.ravel(value))]


def command(name, *arguments):
    return run(name, ["--device", "cpu", *map(str, arguments)])


def reported_psnr(capsys):
    return float(re.findall(r"([\d.]+) dB", re.search(r"^PSNR .*", capsys.readouterr().out, re.M)[0])[:2][-1])


def matrix_of(rotate=(0, 0, 0), scale=1, translate=(0, 0, 0)):
    """[3,4], from one turn after another."""
    x, y, z = (Rotation.from_rotvec(axis, degrees=True).as_matrix() for axis in np.diag(rotate))
    return np.column_stack((scale * z @ y @ x, translate))


def difference(model, placed, matrix):
    """The mean difference between a view of `model`, and that of `placed` from a camera that has moved."""
    camera = random_camera(1, distance=5)
    return float(
        (splatmerge.render(model, camera) - splatmerge.render(placed, camera.moved(matrix))).abs().mean()
    )


def degrees_between(a, b):
    return np.degrees(np.arccos(np.clip(np.dot(a, b), -1, 1)))


def yard(count=4000):
    """A ground of level discs with posts on it. Its up is +z."""
    model = random_gaussians(count, sh_degree=0, scale=0.03)
    means, ground = model.means * torch.tensor([3, 2, 0.002]), torch.arange(count) % 3 > 0
    means[~ground, :2] = means[~ground, :2].round() + 0.1 * model.quats[~ground, :2]
    means[~ground, 2] = torch.linspace(0, 0.6, int((~ground).sum()))
    quats = model.quats.where(~ground[:, None], torch.tensor([1.0, 0, 0, 0]))
    return replace(model, means=means, quats=quats, log_scales=model.log_scales - torch.tensor([0, 0, 3]))


triples = st.tuples(*[st.floats(-180, 180)] * 3)


@settings(max_examples=15)
@given(triples, st.floats(1e-2, 1e3), triples)
def test_a_placed_model_looks_the_same_from_a_camera_that_moved_along(rotate, scale, translate):
    model, motion = random_gaussians(40), {"rotate": rotate, "scale": scale, "translate": translate}
    assert difference(model, splatmerge.place(model, **motion), matrix_of(**motion)) < 2e-4


@settings(max_examples=10)
@given(triples)
def test_the_ground_tells_up_however_the_model_is_turned(rotate):
    found = find_vertical(splatmerge.place(yard(), rotate=rotate))
    assert found.sure and degrees_between(found.up, matrix_of(rotate)[:, 2]) < 2.1


@settings(max_examples=20)
@given(triples, st.sampled_from(["half a ring", "drone", "forward"]))
def test_cameras_tell_up(rotate, capture):
    cameras = {
        "half a ring": ring_cameras(12)[:6],  # they look down, so the mean of their own ups leans
        "drone": [look_at((x, 0, 9), target=(x + 0.01 * (-1) ** x, 0, 0)) for x in range(6)],
        "forward": [look_at((x, -5, 0), target=(x, 0, 0)) for x in range(4)],
    }[capture]
    matrix = matrix_of(rotate)
    found = find_vertical(small_model(), [camera.moved(matrix) for camera in cameras])
    assert found.sure and degrees_between(found.up, matrix[:, 2]) < 2.1


def test_an_object_is_stood_on_its_broad_end_with_a_warning(caplog):
    model = random_gaussians(2000, sh_degree=0)
    widths = 0.2 - 0.15 * model.means[:, :1]
    cone = replace(model, means=model.means * torch.cat((torch.ones_like(widths), widths, widths), 1))
    stood = splatmerge.place(cone, upright=True)
    assert torch.allclose(stood.means[:, 1], -cone.means[:, 0], atol=0.03) and "guess" in caplog.text


def test_up_of_a_real_scene_agrees_with_its_cameras(shared_data):
    model = splatmerge.load(shared_data / "garden_25k", device="cpu")
    cameras = splatmerge.load_scene(shared_data / "garden", resolution=8).train.cameras
    assert degrees_between(find_vertical(model).up, find_vertical(model, cameras).up) < 2


def test_export_stands_a_model_up_by_its_cameras_and_says_how(tmp_path, capsys):
    save_gaussians(model := small_model(), tmp_path / "a.ply")
    write_cameras_json(tmp_path / "c.json", ring_cameras())
    flags = ["--upright", "--cameras", tmp_path / "c.json", "--translate", 0, 5, 0]
    assert command("export", tmp_path / "a.ply", tmp_path / "b.ply", *flags) == 0
    said = capsys.readouterr().out
    assert "Up is (0, 0, 1), found from 6 cameras" in said and "--rotate 90 0 0" in said
    assert torch.allclose(load_gaussians(tmp_path / "b.ply").means[:, 1], 5 - model.means[:, 2])


@pytest.mark.parametrize(("suffix", "blocks"), [("sog", 1), ("spz", 1), ("sog", 2)])
def test_shrink_places_after_the_photos_and_keeps_its_budget(suffix, blocks, tmp_path, capsys):
    save_gaussians(model := small_model(), tmp_path / "a.ply")
    scene = write_scene(tmp_path / "scene", model, views=9)
    flags = ["-s", scene, "--max_bytes", 3500, "--iterations", 0, "--pack_iterations", 4, "--blocks", blocks]
    psnrs = []
    for name, motion in (("still", []), ("moved", FLAGS)):
        assert (
            command("shrink", tmp_path / "a.ply", out := tmp_path / f"{name}.{suffix}", *flags, *motion) == 0
        )
        psnrs.append(reported_psnr(capsys))
    assert 0.95 * 3500 <= out.stat().st_size <= 3500 and psnrs[1] > psnrs[0] - 3
    still = difference(model, load_gaussians(tmp_path / f"still.{suffix}"), matrix_of())
    assert difference(model, load_gaussians(out), matrix_of(**MOTION)) < 1.5 * still < 0.02


@pytest.mark.parametrize("name", ["b.compressed.ply", "lod-meta.json"])
def test_blocks_are_placed_and_scored_where_they_were(name, tmp_path, capsys):
    save_gaussians(model := row_of(2), tmp_path / "a.ply")
    assert (
        command("shrink", tmp_path / "a.ply", tmp_path / name, "--blocks", 2, "--keep", 0.9, *QUICK, *FLAGS)
        == 0
    )
    assert reported_psnr(capsys) > 30
    placed, askew = load_gaussians(tmp_path / name), matrix_of(**MOTION | {"scale": 33})
    assert difference(model, placed, matrix_of(**MOTION)) < difference(model, placed, askew) / 2


def test_the_library_saves_the_very_file_that_it_placed_and_scored(tmp_path, caplog):
    far = replace(small_model(), origin=(4e6, 1e6, 0.0))  # no SOG holds it until it has been moved
    quick = {"iterations": 0, "teacher_views": 3, "teacher_size": 32}
    result = splatmerge.pack(far, max_bytes=4000, translate=np.array([-4e6, -1e6, 2]), **quick)
    assert splatmerge.save(result.model, tmp_path / "a.sog") <= 4000 and "anew" not in caplog.text
    assert (
        difference(small_model(), load_gaussians(tmp_path / "a.sog"), matrix_of(translate=(0, 0, 2))) < 0.01
    )
    assert result.after.psnr > 25


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rotate", 1, 2], "3 numbers"),
        (["--scale", 0], "at least"),
        (["--scale", 1e-5], "SPZ"),
        (["--geo", 1, 2, 3], "tileset.json"),
    ],
)
def test_a_bad_placement_is_refused_before_the_merge(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("splatmerge.pipeline.starting.start_merging", None)
    save_gaussians(small_model(), tmp_path / "a.ply")
    assert command("shrink", tmp_path / "a.ply", tmp_path / "b.spz", *QUICK, *flags) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "b.spz").exists()


def test_export_joins_models_of_other_bands_filters_and_origins(tmp_path, capsys):
    first = replace(random_gaussians(30, sh_degree=0), origin=(5e5, 4e6, 0.0))
    first = replace(first, metadata=Metadata(("epsg 32632", "by A")))
    second = replace(random_gaussians(50, 1, sh_degree=2), origin=(5e5 + 8, 4e6, 0.0), antialiased=True)
    second = replace(second, filter_variance=0.1, metadata=Metadata(("epsg 32632",)))
    paths = [tmp_path / name for name in ("a.ply", "b.ply", "both.ply")]
    save_gaussians(first, paths[0]), save_gaussians(second, paths[1])
    assert command("export", *paths) == 0
    said, both = capsys.readouterr().err, load_gaussians(paths[2])
    assert "a.ply will look different" in said and "'by A'" in said
    assert (both.dilation, both.antialiased, both.metadata.comments) == (0.1, True, ("epsg 32632",))
    assert np.allclose(user_positions(both), np.vstack([*map(user_positions, (first, second))]), 0, 1e-5)
    assert torch.equal(both.sh, joined((first.with_sh_degree(2), second)).sh)
    assert torch.equal(splatmerge.join(first, second).sh, both.sh)
    assert command("export", paths[0], paths[1], paths[1], "--overwrite") == 2  # it is an input


def test_models_that_are_too_far_apart_are_not_joined():
    with pytest.raises(splatmerge.UserError, match="too far"):
        splatmerge.join(small_model(), replace(small_model(), origin=(6e6, 0.0, 0.0)))


@pytest.mark.parametrize("version", [3, 4])
def test_an_spz_has_y_up_and_reads_back_with_a_plys_axes(version, tmp_path, monkeypatch):
    model, ours, plain = random_gaussians(50), tmp_path / "a.spz", tmp_path / "b.spz"
    save_gaussians(model, ours, spz_version=version)
    save_gaussians(model, plain, spz_version=version, spz_axes="ply")
    assert difference(load_gaussians(plain), load_gaussians(ours), matrix_of()) < 1e-5
    assert command("export", plain, tmp_path / "c.spz") == 0
    assert command("export", plain, tmp_path / "d.spz", "--rotate", 180, 0, 0) == 0
    monkeypatch.setattr("splatmerge.scene.model_io.spz.AXES_EXTENSION", 0)  # read them as viewers do
    over = matrix_of((180, 0, 0))
    assert (
        difference(model, load_gaussians(ours), over) < 0.002 < difference(model, load_gaussians(plain), over)
    )
    for name in ("c.spz", "d.spz"):  # the first keeps the unnamed axes, and the second is turned twice
        assert difference(model, load_gaussians(tmp_path / name), matrix_of()) < 0.002


@pytest.mark.parametrize(("viewer", "plys_axes"), [("babylon", True), ("supersplat", False)])
def test_an_spz_has_the_axes_of_the_viewer_that_is_named(viewer, plys_axes, tmp_path):
    save_gaussians(small_model(), tmp_path / "a.ply")
    assert command("shrink", tmp_path / "a.ply", tmp_path / "b.spz", "--viewer", viewer, *QUICK) == 0
    assert load_gaussians(tmp_path / "b.spz").metadata.unnamed_axes == plys_axes
