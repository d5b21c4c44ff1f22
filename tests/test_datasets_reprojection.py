"""A COLMAP model's poses are checked against its observations."""

import struct

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatmerge.utils.errors import UserError
from tests.captures import Intrinsics, _write_binary, _write_text, load, numbered, pixels, save
from tests.scenes import ring_cameras

CAMERAS = ring_cameras(6, 1200, 800)
POSES = [camera.world_to_camera for camera in CAMERAS]
POINTS = np.random.default_rng(0).uniform(-0.7, 0.7, (40, 3))
K1 = 0.5


def write_observed(root, text, poses=POSES, points=POINTS, shrink=1, crop=0, tracks=True):
    """The keypoints are those of POSES and POINTS, with some noise, a mismatch and an unmatched one."""
    folder, images, random = root / "sparse/0", [], np.random.default_rng(1)
    folder.mkdir(parents=True)
    for index, (true, stated) in enumerate(zip(POSES, poses, strict=True)):
        seen = POINTS @ true[:3, :3].T + true[:3, 3]
        plane = seen[:, :2] / seen[:, 2:]
        plane *= 1 + K1 * (plane**2).sum(1, keepdims=True)
        found = 1300 * plane + (600, 400) + random.normal(0, 0.5, plane.shape)
        keypoints = [(3.0, 4.0, -1), (9.0, 9.0, 0), *((*xy, i) for i, xy in enumerate(found.tolist()) if i)]
        x, y, z, w = Rotation.from_matrix(stated[:3, :3]).as_quat().tolist()
        images.append((index + 1, [w, x, y, z, *stated[:3, 3].tolist()], 7, numbered(6)[index], keypoints))
        save(root / "images" / numbered(6)[index], pixels(index))
    values = (1300 / shrink, 600 / shrink - crop, 400 / shrink, K1)
    camera = Intrinsics("SIMPLE_RADIAL", 1200 // shrink, 800 // shrink, values)
    (_write_text if text else _write_binary)(folder, [camera], images)
    track = [value for image in range(1, 7) for value in (image, 0)] * tracks
    rows = [(index, *xyz, 9, 9, 9, 0.5) for index, xyz in enumerate(points.tolist())]
    if text:
        (folder / "points3D.txt").write_text("".join(" ".join(map(str, (*r, *track))) + "\n" for r in rows))
    else:
        records = (struct.pack(f"<Q3d3BdQ{len(track)}I", *row, len(track) // 2, *track) for row in rows)
        (folder / "points3D.bin").write_bytes(struct.pack("<Q", len(rows)) + b"".join(records))
    return root


both_forms = pytest.mark.parametrize("text", [False, True], ids=["binary", "text"])
SOUND = {
    "as written": {},
    "cameras resized later": {"shrink": 4},
    "other points under the same ids": {"points": POINTS[::-1], "tracks": False},
}
RUINED = {
    "one pose for all": {"poses": [POSES[0]] * 6},
    "the next photo's pose": {"poses": POSES[1:] + POSES[:1]},
    "camera-to-world": {"poses": [np.linalg.inv(pose) for pose in POSES]},
    "OpenGL axes": {"poses": [np.diag([1, -1, -1, 1]) @ pose for pose in POSES]},
    "points moved alone": {"points": POINTS + np.array([0.3, 0, 0])},
}


@both_forms
@pytest.mark.parametrize("changes", SOUND.values(), ids=SOUND)
def test_a_sound_model_passes_in_silence(tmp_path, caplog, text, changes):
    assert len(load(write_observed(tmp_path, text, **changes)).train) == 6
    assert not caplog.text


@both_forms
@pytest.mark.parametrize("changes", RUINED.values(), ids=RUINED)
def test_poses_that_miss_their_observations_are_refused(tmp_path, text, changes):
    with pytest.raises(UserError, match="where the photos show them, so training would give a blur"):
        load(write_observed(tmp_path, text, **changes))


@both_forms
@pytest.mark.parametrize("shrink", [1, 2])
def test_a_single_bad_pose_is_named(tmp_path, caplog, text, shrink):
    load(write_observed(tmp_path, text, poses=[*POSES[:5], POSES[0]], shrink=shrink))
    assert "1 of 6 photos" in caplog.text and "'0005.png'" in caplog.text


def test_a_moved_principal_point_is_a_warning(tmp_path, caplog):
    load(write_observed(tmp_path, False, crop=40))
    assert "40 px from" in caplog.text and "principal point" in caplog.text


@pytest.mark.parametrize("scene", ["truck11", "train"])
def test_real_models_pass_in_silence(shared_data, caplog, scene):
    load(shared_data / scene)
    assert "poses" not in caplog.text
