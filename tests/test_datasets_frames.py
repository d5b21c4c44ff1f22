"""Scenes far from the origin, or in odd units."""

import numpy as np
import pytest

from tests import captures
from tests.captures import POINTS, edit_json, load, numbered, pose, write_colmap, write_nerfstudio

EARTH = np.array([4157000.3, 671000.7, -4774000.1])


def move_world(monkeypatch, shift=(0, 0, 0), scale=1.0):
    """Make the writers of tests.captures scale their scene, then shift it."""

    def moved(index):
        matrix = pose(index)
        matrix[:3, 3] = scale * matrix[:3, 3] - matrix[:3, :3] @ shift
        return matrix

    monkeypatch.setattr(captures, "pose", moved)
    monkeypatch.setattr(captures, "POINTS", scale * POINTS + shift)


def write_with_ply(root, photo_names):
    header = "ply\nformat binary_little_endian 1.0\nelement vertex 3\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz") + "end_header\n"
    write_nerfstudio(root, photo_names, ply_file_path="seeds.ply")
    (root / "seeds.ply").write_bytes(header.encode() + captures.POINTS.astype("<f8").tobytes())
    return root


WRITERS = [write_colmap, lambda root, names: write_colmap(root, names, text=True), write_with_ply]


@pytest.mark.parametrize("write", WRITERS)
def test_a_far_scene_keeps_every_digit(tmp_path, monkeypatch, write):
    assert load(write(tmp_path / "near", numbered(9))).origin == (0, 0, 0)
    move_world(monkeypatch, EARTH)
    dataset = load(write(tmp_path / "far", numbered(9)))
    assert all(value.is_integer() for value in dataset.origin)
    assert abs(dataset.origin - EARTH).max() < dataset.extent
    assert load(tmp_path / "far", hold_out=True).origin == dataset.origin
    np.testing.assert_allclose(dataset.seed_points()[0].numpy() + (dataset.origin - EARTH), POINTS, atol=1e-6)
    for index, camera in enumerate(dataset.train.cameras):
        np.testing.assert_allclose(camera.relative_to(tuple(EARTH)).world_to_camera, pose(index), atol=1e-7)


def test_random_seeds_of_a_far_scene_are_those_of_a_near_one(tmp_path, monkeypatch):
    near = load(write_nerfstudio(tmp_path / "near"))
    move_world(monkeypatch, EARTH)
    far = load(write_nerfstudio(tmp_path / "far"))
    shifted = far.seed_points()[0].numpy() + (far.origin - EARTH)
    np.testing.assert_allclose(shifted, near.seed_points()[0], atol=1e-5)


def test_cameras_on_one_tripod_are_an_ordinary_scene(tmp_path):
    def gather(scene):
        for frame in scene["frames"]:
            for row, value in zip(frame["transform_matrix"], (0.3, 1.7, -2.9), strict=False):
                row[3] = value

    edit_json(write_nerfstudio(tmp_path) / "transforms.json", gather)
    dataset = load(tmp_path)
    assert (dataset.origin, dataset.extent) == ((0, 0, 0), 1)
