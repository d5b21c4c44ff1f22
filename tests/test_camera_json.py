import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splatmerge.scene.camera_json import read_cameras_json, write_cameras_json
from splatmerge.scene.cameras import Camera
from splatmerge.utils.errors import UserError
from tests.captures import pose

# At (1, 2, 3), looking along the world's x axis.
ENTRY = {
    "id": 0,
    "img_name": "a",
    "width": 30,
    "height": 21,
    "position": [1, 2, 3],
    "rotation": [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],
    "fx": 40,
    "fy": 41,
}


def read(folder, content):
    path = folder / "cameras.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
    return read_cameras_json(path)


def test_the_references_form(tmp_path):
    (camera,) = read(tmp_path, [ENTRY])
    assert (camera.name, camera.fx, camera.fy, camera.cx, camera.cy) == ("a", 40, 41, 15, 10.5)
    np.testing.assert_allclose(camera.world_to_camera @ [6, 2, 3, 1], [0, 0, 5, 1], atol=1e-12)
    write_cameras_json(tmp_path / "out.json", [camera])
    assert json.loads((tmp_path / "out.json").read_text()) == [{**ENTRY, "cx": 15, "cy": 10.5}]


@settings(max_examples=30)
@given(st.text(), st.integers(1, 9999), st.floats(1, 1e5), st.floats(-1e4, 1e4), st.integers(0, 999))
def test_round_trip(tmp_path, name, width, fx, cx, seed):
    camera = Camera(name, width, 7, fx, 2 * fx, cx, 3.25, pose(seed))
    write_cameras_json(tmp_path / "cameras.json", [camera])
    (copy,) = read_cameras_json(tmp_path / "cameras.json")
    for field in ("name", "width", "height", "fx", "fy", "cx", "cy"):
        assert getattr(copy, field) == getattr(camera, field)
    np.testing.assert_allclose(copy.world_to_camera, camera.world_to_camera, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fx": None}, "has no 'fx'"),
        ({"fy": -1}, "above 0"),
        ({"cx": "left"}, "'cx' is 'left'"),
        ({"width": 0}, "whole pixels"),
        ({"width": 60000, "height": 60000}, "Make it smaller"),
        ({"position": [1, 2]}, "3 numbers"),
        ({"position": [1, 2, float("nan")]}, "finite"),
        ({"rotation": [1, 0, 0, 0]}, "3×3 numbers"),
        ({"rotation": np.zeros((3, 3)).tolist()}, "not a rotation"),
        ({"rotation": (-np.eye(3)).tolist()}, "mirrored"),
    ],
)
def test_a_bad_camera_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=f"camera 1.*{message}"):
        read(tmp_path, [ENTRY, {**ENTRY, **change}])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "one or more cameras"),
        ({"frames": []}, "one or more cameras"),
        ([3], "must be an object"),
        ("[{", "not valid JSON.*line 1"),
        ('[{"fx": 1, "fx": 2}]', "two values for 'fx'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*absent\.json"):
        read_cameras_json(tmp_path / "absent.json")
