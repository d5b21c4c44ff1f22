"""A dataset's own description is followed: its test views, its lenses and poses, and its layout."""

import json
import math
import shutil

import numpy as np
import pytest

from splatmerge.utils.errors import UserError
from tests.captures import (
    assert_clean,
    assert_seeds,
    edit_json,
    frame,
    load,
    names,
    numbered,
    pixels,
    pose,
    save,
    write_blender,
    write_colmap,
    write_nerfstudio,
)

ALL, TEST = numbered(6), ["0002.png", "0005.png"]
TRAIN = [name for name in ALL if name not in TEST]
TABLE = "filename\tid\tsplit\tdataset\n" + "".join(
    f"{name}\t{index}\t{'test' if name in TEST else 'train'}\tgate\n" for index, name in enumerate(ALL)
)
LISTS = {
    "the reference": {"sparse/0/test.txt": "0002.png\n0005.png\n"},
    "nerfstudio": {
        "test_list.txt": "\n".join(TEST),
        "train_list.txt": "\n".join(TRAIN),
        "val_list.txt": ALL[0],
    },
    "validation": {"validation_list.txt": "\n".join(TEST)},
    "training alone": {"train_list.txt": "\n".join(TRAIN)},
    "resaved": {"Test.TXT": "\ufeffimages\\0002.JPG \r\n\r\n./0005\r\n"},
    "ScanNet++": {"train_test_lists.json": json.dumps({"train": TRAIN, "test": TEST, "has_masks": True})},
    "stems": {
        "split.json": json.dumps({"train": ["0000", "0001", "0003", "0004"], "test": ["0002", "0005"]})
    },
    "NeRF On-the-go": {"split.json": json.dumps({"clutter": [0, 1, 3, 4], "extra": [2, 5]})},
    "Phototourism": {"../gate.tsv": TABLE + "gone.jpg\t\ttest\tgate\n", "other.tsv": "a\tb\n"},
    "transforms": {
        "transforms_test.json": json.dumps({"frames": [{"file_path": f"images/{n}"} for n in TEST]})
    },
}


def with_files(root, files):
    for name, text in files.items():
        (root / name).write_bytes(text.encode())
    return root


def split(root, **options):
    dataset = load(root, hold_out=True, **options)
    return names(dataset.train), names(dataset.test)


@pytest.mark.parametrize("files", LISTS.values(), ids=LISTS)
def test_lists_of_test_views(tmp_path, files, caplog):
    scene = with_files(write_colmap(tmp_path / "dense", ALL[::-1]), files)
    assert split(scene) == (TRAIN, TEST) and "WARNING" not in caplog.text
    assert split(scene, ignore_split_files=True) == (ALL[1:], ALL[:1])
    assert names(load(scene).train) == ALL


def test_a_list_beside_transforms_json(tmp_path):
    assert split(with_files(write_nerfstudio(tmp_path, ALL), LISTS["nerfstudio"])) == (TRAIN, TEST)


@pytest.mark.parametrize("place", ["test_frames", "transforms_test.json", "transforms_val.json"])
def test_test_frames_that_are_kept_apart(tmp_path, place):
    path = write_nerfstudio(tmp_path, ALL) / "transforms.json"
    scene = json.loads(path.read_text())
    tests = [scene["frames"].pop(index) for index in (5, 2)]
    if place == "test_frames":
        scene[place] = tests
    else:
        (tmp_path / place).write_text(json.dumps(scene | {"frames": tests}))
    path.write_text(json.dumps(scene))
    assert split(tmp_path) == (TRAIN, TEST)
    assert_clean(load(tmp_path).train, ALL)
    assert names(load(tmp_path, ignore_split_files=True).train) == TRAIN


def test_blenders_validation_views_stand_in_for_test_views(tmp_path):
    (write_blender(tmp_path) / "transforms_test.json").rename(tmp_path / "transforms_val.json")
    assert split(tmp_path)[1] == ["test/r_3", "test/r_4"]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("frame_train_0000{}.png", "frame_eval_00001.png"),
        ("train/{}.png", "test/1.png"),
        ("2clutter00{}.png", "1extra000.png"),
    ],
)
def test_names_that_tell_the_split(tmp_path, train, test):
    trained = [train.format(index) for index in range(9)]
    assert split(write_colmap(tmp_path, [*trained, test])) == (trained, [test])


def test_faults_in_a_list(tmp_path, caplog):
    write_colmap(tmp_path, ["a/1.png", "a/2.png", "b/1.png", "b/3.png"])
    with_files(tmp_path, {"test.txt": "b/1.png\nb/2.png", "train.txt": "a/1.png\nb/1.png"})
    assert split(tmp_path) == (["a/1.png"], ["b/1.png"])
    assert "no pose in the scene: 'b/2.png'" in caplog.text and "they are test views" in caplog.text
    for listed, message in (
        (b"1.png", "could be any of"),
        (b"x.png", "ignore_split_files"),
        (b"\xe9", "UTF-8"),
    ):
        (tmp_path / "test.txt").write_bytes(listed)
        with pytest.raises(UserError, match=message):
            split(tmp_path)


@pytest.mark.parametrize("text", [False, True])
def test_a_flat_folder(tmp_path, text):
    write_colmap(tmp_path, model=".", text=text)
    for photo in list((tmp_path / "images").iterdir()):
        photo.rename(tmp_path / photo.name)
    (tmp_path / "images").rmdir()
    assert_clean(load(tmp_path).train)
    assert_seeds(load(tmp_path))


@pytest.mark.parametrize("write", [write_colmap, write_nerfstudio, write_blender])
def test_another_letter_case(tmp_path, write):
    lower = write(tmp_path / "lower")
    if write is write_colmap:
        save(lower / "masks/0000.png", pixels(0)[..., 0] > 99)
    upper = shutil.copytree(lower, tmp_path / "upper")
    for path in sorted(upper.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    assert split(upper) == split(lower)
    if write is write_colmap:
        assert_seeds(load(upper))
        np.testing.assert_array_equal(load(upper).train.mask(0), pixels(0)[..., 0] > 99)


def first_camera(root, shared=None, **own):
    write_nerfstudio(root, **(shared or {}))
    edit_json(root / "transforms.json", lambda scene: scene["frames"][0].update(own))
    return load(root).train.cameras[0]


@pytest.mark.parametrize(
    ("shared", "own", "expected"),
    [
        ({"x_fov": 90, "fl_x": None, "fl_y": None}, {}, (12, 12)),
        ({"x_fov": 90, "y_fov": 90}, {}, (12, 8)),  # before fl_x, as in Instant-NGP
        ({"y_fov": 90, "fl_x": None}, {}, (8, 8)),
        ({}, {"camera_angle_x": math.pi / 2}, (12, 12)),
        ({"x_fov": 90}, {"fl_x": 20}, (20, 31)),
    ],
)
def test_focal_lengths(tmp_path, shared, own, expected):
    camera = first_camera(tmp_path, shared, **own)
    assert (camera.fx, camera.fy) == pytest.approx(expected)


def test_start_and_end_poses(tmp_path, caplog):
    start = np.array(frame(4, "")["transform_matrix"])
    end = start + np.outer([2, 0, 0, 0], [0, 0, 0, 1])
    poses = {"transform_matrix_start": start.tolist(), "transform_matrix_end": end.tolist()}
    for plain in ({}, {"transform_matrix": None}):
        np.testing.assert_allclose(
            first_camera(tmp_path, **poses | plain).world_to_camera, pose(4), atol=1e-12
        )
    assert not caplog.text
    rolling = first_camera(tmp_path, {"rolling_shutter": [0, 0, 1]}, **poses)
    np.testing.assert_allclose(rolling.centre, start[:3, 3] + (1, 0, 0))
    assert "rolling shutter" in caplog.text


def test_mitsubas_axes(tmp_path):
    matrix = np.linalg.inv(pose(0)) * [-1, -1, 1, 1]  # x left, y up, z forward
    camera = first_camera(tmp_path, {"from_mitsuba": True}, transform_matrix=matrix.tolist())
    np.testing.assert_allclose(camera.world_to_camera, pose(0), atol=1e-12)


@pytest.mark.parametrize(
    "lens",
    [
        {"ftheta_p0": 0.0},
        {"latlong": True},
        {"equirectangular": True},
        {"orthographic": True},
        {"k5": 0.1},
        {"camera_type": "ftheta"},
    ],
    ids=str,
)
def test_an_unknown_lens_is_refused(tmp_path, lens):
    for shared, own in ((lens, {}), ({}, lens)):
        with pytest.raises(UserError, match="is not supported"):
            first_camera(tmp_path, shared, **own)


def test_instant_ngps_masks_are_white_on_what_moves(tmp_path):
    moving = pixels(3)[..., 0] > 99
    save(write_nerfstudio(tmp_path) / "images/dynamic_mask_0001.png", moving)
    np.testing.assert_array_equal(load(tmp_path).train.mask(1), ~moving)
