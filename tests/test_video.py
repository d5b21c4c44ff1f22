"""The path through cameras, and the video along it."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import render
from splatmerge.evaluation.quality import rendered_bytes
from splatmerge.scene.camera_json import write_cameras_json
from splatmerge.scene.camera_path import CameraPath
from splatmerge.scene.camera_placement import Layout, look_at, with_near_plane
from splatmerge.scene.model_io import save_gaussians
from splatmerge.utils.video import write_video
from tests.browser import browser_page
from tests.small_scene import call, ring_camera, small_model, write_model, write_scene

av = pytest.importorskip("av")
POINTS = small_model().means.double().numpy()
LAYOUT = Layout.of(POINTS, 0.1)
RING = [ring_camera(index, 40) for index in range(40)]


def shuffled(cameras, seed=0):
    return [cameras[index] for index in np.random.default_rng(seed).permutation(len(cameras))]


def centres(path, count=200):
    return np.stack([camera.centre for camera in path.cameras(count)])


def frames(path):
    with av.open(path) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.floats(-4, 4))
def test_unordered_cameras_give_one_even_lap_in_any_frame(seed, exponent):
    rng = np.random.default_rng(seed)
    scale, shift = 10**exponent, rng.normal(size=3)
    frame = scale * np.column_stack((Rotation.random(rng=rng).as_matrix(), shift))
    cameras = [replace(camera.moved(frame), name="") for camera in shuffled(RING, seed)]
    points = POINTS @ frame[:, :3].T + frame[:, 3]
    path = CameraPath.through(cameras, Layout.of(points, 0), points)
    places = centres(path) / scale - shift
    steps = np.linalg.norm(np.roll(places, 1, axis=0) - places, axis=1)
    assert path.closed and np.allclose(np.linalg.norm(places, axis=1), 4, rtol=0.02)
    assert np.allclose(steps, 2 * np.pi * 4 / len(places), rtol=0.1)


def test_a_walk_is_followed_by_its_names_without_its_shake():
    rng = np.random.default_rng(0)
    shaky = [c.relative_to((0, 0.1 * rng.normal(), 0)) for c in RING[:20]]
    path = CameraPath.through(shuffled(shaky), LAYOUT, POINTS)
    places = centres(path)
    assert not path.closed and np.allclose(places[[0, -1]], [RING[0].centre, RING[19].centre], atol=0.3)
    assert places[:, 1].std() < 0.75 * np.std([camera.centre[1] for camera in shaky])


def test_a_walk_that_is_too_long_becomes_one_lap():
    laps = [replace(camera, name="") for camera in 4 * RING]
    assert CameraPath.through(laps, LAYOUT, POINTS).length == pytest.approx(8 * np.pi, rel=0.05)
    assert CameraPath.through(laps, LAYOUT, POINTS, 10).length == pytest.approx(2 * np.pi, rel=0.05)


def test_a_round_trip_does_not_cross_a_wall():
    wall = np.mgrid[0:1, -3:3:0.05, -9:9:0.05].reshape(3, -1).T
    cameras = [replace(camera, name="") for camera in shuffled([*RING[3:18], *RING[24:36]])]
    assert np.ptp(np.sign(centres(CameraPath.through(cameras, LAYOUT, POINTS))[:, 0])) == 2
    assert np.ptp(np.sign(centres(CameraPath.through(cameras, LAYOUT, wall))[:, 0])) == 0


@pytest.mark.parametrize("count", [1, 3])
def test_cameras_in_one_pose_give_a_still(count):
    camera = look_at(np.array([3.0, 0, 0]), np.zeros(3), 32, 50)
    for found in CameraPath.through([with_near_plane(camera, 1)] * count, LAYOUT, POINTS).cameras(3):
        assert np.allclose(found.world_to_camera, camera.world_to_camera) and found.near == pytest.approx(
            0.05
        )


def test_the_video_shows_the_model_at_even_sides(tmp_path):
    camera, file = RING[0].resized(127, 95), tmp_path / "a.mp4"
    write_cameras_json(tmp_path / "one.json", [camera])
    model = write_model(tmp_path / "model", small_model())
    assert call(render, "-m", model, "--cameras", tmp_path / "one.json", "--video", file, "-w") == 0
    found, expected = (
        frames(file),
        rendered_bytes(camera.resized(128, 96), small_model(), (1, 1, 1), "native"),
    )
    assert len(found) == 30 and np.abs(found[9] - expected.numpy().astype(float)).mean() < 5
    assert file.read_bytes().index(b"moov") < file.read_bytes().index(b"mdat")  # it plays as it loads


@pytest.mark.parametrize("scene", [True, False], ids=["scene", "bare"])
def test_a_scene_or_placed_cameras_give_a_moving_picture(tmp_path, scene):
    save_gaussians(small_model(), tmp_path / "a.ply")
    flags = ["-s", write_scene(tmp_path / "scene", small_model())] if scene else []
    assert (
        call(render, "-m", tmp_path / "a.ply", "--video", tmp_path / "a.mp4", "--video_seconds", 0.2, *flags)
        == 0
    )
    found = np.stack(frames(tmp_path / "a.mp4")).astype(float)
    assert len(found) == 6 and found.mean((1, 2, 3)).min() > 2 and found.std(0).mean() > 2
    assert not (tmp_path / "test").exists()


def test_bad_requests_are_refused(tmp_path, capsys, monkeypatch):
    model = write_model(tmp_path, small_model())
    monkeypatch.setitem(sys.modules, "av", None)
    for flags, words in (
        (["--video", tmp_path / "a.gif"], "must end in .mp4"),
        (["--video_seconds", 3], "goes with --video"),
        (["--video", tmp_path / "a.mp4"], "pip install av"),
    ):
        assert call(render, "-m", model, *flags) == 2 and words in capsys.readouterr().err


def test_a_browser_plays_it_in_the_right_colours(tmp_path):
    colour = np.array([200, 60, 30], np.uint8)
    write_video(tmp_path / "a.mp4", [np.tile(colour, (48, 64, 1))] * 15, 64, 48)
    script = """async bytes => {
        const video = Object.assign(document.createElement("video"), {muted: true});
        video.src = URL.createObjectURL(new Blob([new Uint8Array(bytes)]));
        await video.play();
        await new Promise(done => video.onended = done);
        const canvas = new OffscreenCanvas(64, 48).getContext("2d");
        canvas.drawImage(video, 0, 0);
        return [video.duration, ...canvas.getImageData(9, 9, 1, 1).data];
    }"""
    with browser_page() as (page, _):
        seconds, *shown = page.evaluate(script, list((tmp_path / "a.mp4").read_bytes()))
    assert seconds == pytest.approx(0.5) and np.abs(shown[:3] - colour.astype(int)).max() <= 4
