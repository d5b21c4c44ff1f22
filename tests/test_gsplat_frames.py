"""A model in the coordinates of gsplat's trainer, with the photos of the scene as it was."""

import json

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import metrics
import render
import splatmerge
import train_merge
from splatmerge.blocks import blocked_scene
from splatmerge.evaluation import input_check
from splatmerge.pipeline.scenes import Scene
from splatmerge.scene.cameras import rigid_pose
from splatmerge.scene.gsplat_frames import gsplat_frames
from splatmerge.scene.model_io import save_gaussians
from splatmerge.scene.model_io.transform import transform_gaussians
from splatmerge.scene.views import Moved
from splatmerge.utils.errors import UserError
from tests.small_scene import call, read_json, ring_camera, small_model, with_seeds, write_scene

FOUND = "coordinates that gsplat's trainer gives this scene"
QUICK = ("--keep", 0.5, "--iterations", 20, "--merge_rounds", 1, "--eval")
POSES = np.stack([ring_camera(index, 10).world_to_camera for index in range(10)])
POINTS = small_model().means * torch.tensor([1.0, 0.4, 2.0]) + torch.tensor([0.5, 0.2, -0.3])
FRAMES = gsplat_frames(POSES, POINTS.double().numpy())


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return with_seeds(write_scene(tmp_path_factory.mktemp("gsplat") / "scene", small_model()), POINTS)


def moved_file(folder, frame=FRAMES[2]):
    save_gaussians(transform_gaussians(small_model(), frame), folder / "gsplat.ply")
    return folder / "gsplat.ply"


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_each_frame_is_a_similarity_onto_the_principal_axes(seed):
    rng = np.random.default_rng(seed)
    poses = np.stack([rigid_pose(t, rng.normal(size=3)) for t in Rotation.random(7, rng).as_matrix()])
    points = rng.normal(size=(50, 3)) @ rng.normal(size=(3, 3))
    frames = gsplat_frames(poses, points)
    assert len({frame.round(6).tobytes() for frame in frames}) == 4
    for frame in frames:
        scale = np.cbrt(np.linalg.det(frame[:, :3]))
        assert scale > 0 and np.allclose(frame[:, :3] @ frame[:, :3].T, scale**2 * np.eye(3))
        spread = np.cov(frame[:, :3] @ points.T)
        assert np.allclose(spread, np.diag(np.sort(spread.diagonal())[::-1]))


def test_a_ring_is_scaled_to_one_about_the_median_point():
    for frame in FRAMES:
        assert np.linalg.det(frame[:, :3]) == pytest.approx(4.0**-3)
        assert np.allclose(frame @ (*np.median(POINTS.double().numpy(), axis=0), 1), 0)
    assert gsplat_frames(POSES, np.empty((0, 3))) == []


def test_depths_follow_the_new_unit():
    class Depths:
        cameras = (ring_camera(1, 10),)

        def inverse_depth(self, index):
            return torch.tensor(1 / 4)  # of the origin

    views = Moved.by(FRAMES[1], Depths())
    assert 1 / views.inverse_depth(0) == pytest.approx(views.cameras[0].project(FRAMES[1][:, 3:].T)[1][0])


@pytest.mark.parametrize("frame", FRAMES)
def test_every_choice_of_signs_is_found(scene, frame):
    data = splatmerge.load_scene(scene, eval=True, device="cpu")
    assert splatmerge.evaluate(transform_gaussians(small_model(), frame), data).psnr > 45


@pytest.mark.parametrize("flags", [(), ("--blocks", 2), ("--blocks", 3)], ids=["whole", "blocks", "drafts"])
def test_a_merge_stays_in_the_models_frame_and_is_rendered_so(scene, tmp_path, capsys, monkeypatch, flags):
    if 3 in flags:
        monkeypatch.setattr(blocked_scene, "HELD_ROWS", 150)
    out, source = tmp_path / "out", moved_file(tmp_path)
    assert call(train_merge, "-s", scene, "-m", out, "--start_checkpoint", source, *QUICK, *flags) == 0
    assert FOUND in "".join(capsys.readouterr())
    summary, stored = read_json(out / "summary.json"), yaml.safe_load((out / "config.yaml").read_text())
    assert np.allclose(np.reshape(stored["scene_transform"], (3, 4)), FRAMES[2], atol=1e-6)
    assert summary["before"]["psnr"] > 30 and summary["after"]["psnr"] > 20
    assert torch.cdist(splatmerge.load(out).means, splatmerge.load(source).means).amin(1).max() < 0.1
    assert np.allclose(read_json(out / "cameras.json")[0]["position"], FRAMES[2] @ (0, 0, -4, 1), atol=1e-5)
    monkeypatch.setattr(Scene, "gsplat_frames", None)  # the run's record must do
    assert call(render, "-m", out, "--skip_train") == call(metrics, "-m", out, "--skip_lpips") == 0
    (scores,) = json.loads((out / "results.json").read_text()).values()
    assert scores["PSNR"] == pytest.approx(summary["after"]["psnr"], abs=0.5 if 3 in flags else 0.01)


def test_a_resumed_merge_ends_as_an_unbroken_one(scene, tmp_path):
    out = tmp_path / "out"
    flags = ("-s", scene, "--start_checkpoint", moved_file(tmp_path), *QUICK, "--checkpoint_iterations", 10)
    assert call(train_merge, "-m", out, *flags) == 0
    model = out / read_json(out / "summary.json")["model"]
    unbroken = model.read_bytes()
    for path in (model, out / "summary.json", out / "chkpnt20.pth"):
        path.unlink()
    assert call(train_merge, "-m", out, "--resume") == 0
    assert model.read_bytes() == unbroken


def test_a_model_that_fits_is_not_searched_for(scene, monkeypatch):
    monkeypatch.setattr(Scene, "gsplat_frames", None)
    assert splatmerge.evaluate(small_model(), splatmerge.load_scene(scene, device="cpu")).psnr > 45


def test_no_test_photo_is_looked_at(scene, monkeypatch):
    seen, evaluate = set(), input_check.evaluate
    monkeypatch.setattr(
        input_check, "evaluate", lambda g, v, b: seen.update(c.name for c in v.cameras) or evaluate(g, v, b)
    )
    data = splatmerge.load_scene(scene, eval=True, device="cpu")
    splatmerge.evaluate(transform_gaussians(small_model(), FRAMES[3]), data)
    assert seen and seen <= {camera.name for camera in data.train.cameras}


@pytest.mark.parametrize(("seed", "shift"), [(1, 0), (0, 0.01)], ids=["another scene", "a near miss"])
def test_other_models_are_refused(scene, seed, shift):
    model = transform_gaussians(small_model(seed=seed), FRAMES[0] + np.outer((0, 0, 1), (0, 0, 0, shift)))
    with pytest.raises(UserError, match="does not look like the photos"):
        splatmerge.merge(model, splatmerge.load_scene(scene, device="cpu"), keep=0.5)


@pytest.mark.parametrize("numbers", [[], FRAMES[1].flatten().tolist()])
def test_a_given_transform_is_named_as_a_cause(scene, numbers):
    data = splatmerge.load_scene(scene, device="cpu", scene_transform=numbers)
    with pytest.raises(UserError, match="does not look like the photos") as error:
        splatmerge.merge(small_model(seed=1), data, keep=0.5)
    assert ("scene_transform" in str(error.value)) == bool(numbers)


def test_a_transform_can_be_given_and_a_stale_record_is_dropped(scene):
    frame = np.column_stack((3 * Rotation.from_rotvec((1, 2, 3)).as_matrix(), (4, 5, -6)))
    data = splatmerge.load_scene(scene, device="cpu", scene_transform=frame.flatten().tolist())
    result = splatmerge.merge(transform_gaussians(small_model(), frame), data, keep=0.9, iterations=0)
    assert result.before.psnr > 45
    back = transform_gaussians(result.model, np.linalg.inv(np.vstack((frame, (0, 0, 0, 1)))))
    assert back.provenance.settings["scene_transform"]
    found = splatmerge.evaluate(back, splatmerge.load_scene(scene, device="cpu"))
    assert found.psnr == pytest.approx(result.after.psnr, abs=0.05)


@pytest.mark.parametrize(
    "numbers", [[1, 2, 3], [0] * 12, (-np.eye(3, 4)).flatten().tolist(), [*range(1, 13)]]
)
def test_a_matrix_that_is_no_similarity_is_refused(scene, numbers):
    with pytest.raises(UserError, match="must be 12 numbers"):
        splatmerge.load_scene(scene, scene_transform=numbers)
