"""Scenes in JSON: nerfstudio's and Instant-NGP's transforms.json, and Blender's transforms_train.json."""

import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from splatmerge.scene.datasets.capture import Capture, Points, Shot, name_list, split_by_name, without_repeats
from splatmerge.scene.datasets.finder import Finder, is_absolute, normalise
from splatmerge.scene.datasets.lenses import Distortion, Lens
from splatmerge.scene.datasets.pixels import stored_size
from splatmerge.scene.datasets.seeds import read_ply_points
from splatmerge.scene.json_fields import array, image_side, invert_pose, number, positive, read_json
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

DEFAULT_IMAGES = "images"
PERSPECTIVE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
FISHEYE_MODEL = "OPENCV_FISHEYE"
LAST_ROW_TOLERANCE = 1e-3  # passes rounding, and catches a transposed matrix by its translation
_OPENGL_TO_OPENCV = np.array([1.0, -1.0, -1.0])

Entry = Mapping[str, Any]


def read_nerfstudio(path: Path, images: str) -> Capture:
    scene = _read_scene(path)
    shots = _apply_split(_read_shots(scene, path, images), scene, path)
    applied = None
    if scene.get("applied_transform") is not None:
        applied = np.eye(4)
        applied[:3] = array(scene, "applied_transform", str(path), (3, 4), (4, 4))[:3]
    folder = path.parent if images == DEFAULT_IMAGES else path.parent / images
    return Capture(shots, folder, _points_reader(scene, path), applied_transform=applied)


def read_blender(path: Path, images: str) -> Capture:
    """`path` is transforms_train.json. Views keep the order of their files, as in the reference."""
    if images != DEFAULT_IMAGES:
        log.warning("--images has no effect on a Blender scene. Use --resolution to shrink its photos.")
    scene = _read_scene(path)
    shots = _read_shots(scene, path, DEFAULT_IMAGES)
    test_path = path.with_name("transforms_test.json")
    if test_path.is_file():
        tests = _read_shots(_read_scene(test_path), test_path, DEFAULT_IMAGES)
        if both := sorted({shot.name for shot in shots} & {shot.name for shot in tests}):
            log.warning(
                "%s lists training photos, which inflates test scores: %s.", test_path, name_list(both)
            )
        shots += [replace(shot, held_out=True) for shot in tests]
    read_points = _points_reader(scene, path)
    if read_points is None and (seeds := path.with_name("points3d.ply")).is_file():
        read_points = partial(read_ply_points, seeds)
    return Capture(shots, path.parent, read_points, synthetic=True)


def _read_scene(path: Path) -> Entry:
    scene = read_json(path)
    frames = scene.get("frames") if isinstance(scene, dict) else None
    if not (isinstance(frames, list) and all(isinstance(frame, dict) for frame in frames)):
        raise UserError(f"{path} needs 'frames': a list of objects with file_path and transform_matrix.")
    return scene


def _read_shots(scene: Entry, path: Path, images: str) -> list[Shot]:
    frames = {f"{path}, frame {index}": frame for index, frame in enumerate(scene["frames"])}
    listed = [_path(frame.get("file_path"), "file_path", where) for where, frame in frames.items()]
    finder = Finder(path.parent)
    relocated = [_in_folder(name, images, finder) for name in listed]
    photos = finder.find_all(relocated)
    if any(photos) and len(set(relocated)) < len(set(listed)):
        raise UserError(
            f"{path} lists photos of one name in several folders, and {images!r} does not tell them apart. "
            "Give it the same subfolders, with every photo."
        )
    shots = []
    for (where, frame), name, photo in zip(frames.items(), listed, photos, strict=True):
        settings = {**scene, **{key: value for key, value in frame.items() if value is not None}}
        lens = _lens(settings, _size(settings, photo, finder.find(name), where), where) if photo else None
        mask = _mask(frame, finder, images, where) if photo else None
        shots.append(Shot(_view_name(name), _pose(frame, where), lens, photo, mask))
    return without_repeats(shots, path)


def _path(value: Any, key: str, where: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{where}: {key!r} is {reprlib.repr(value)}, but must name a file.")
    return normalise(value.strip())


def _view_name(listed: str) -> str:
    """The name that COLMAP would give the photo."""
    return listed.removeprefix(f"{DEFAULT_IMAGES}/")


def _in_folder(listed: str, folder: str, finder: Finder) -> str:
    """Where --images puts a photo: under `folder` in place of the first, or directly in it."""
    if folder == DEFAULT_IMAGES:
        return listed
    below = listed.split("/", 1)[-1]
    if not is_absolute(listed) and finder.find(f"{folder}/{below}"):
        return f"{folder}/{below}"
    return f"{folder}/{PurePosixPath(listed).name}"


def _mask(frame: Entry, finder: Finder, images: str, where: str) -> Path | None:
    if frame.get("mask_path") in (None, ""):
        return None
    listed = _path(frame["mask_path"], "mask_path", where)
    mask = finder.find(listed)
    if mask is None and (reduced := re.fullmatch(r"images(_\d+)", images)):
        mask = finder.find(_in_folder(listed, f"masks{reduced[1]}", finder))
    if mask is None:
        raise UserError(f"{where}: the mask {listed!r} is missing. Restore it, or remove 'mask_path'.")
    return mask


def _pose(frame: Entry, where: str) -> np.ndarray:
    matrix = array(frame, "transform_matrix", where, (4, 4), (3, 4))
    if (abs(matrix[3:, :3]) > LAST_ROW_TOLERANCE).any():
        raise UserError(f"{where}: the last row of 'transform_matrix' must be 0 0 0 1. Is it transposed?")
    return invert_pose(matrix[:3, :3] * _OPENGL_TO_OPENCV, matrix[:3, 3], where)


def _size(settings: Entry, photo: Path, original: Path | None, where: str) -> tuple[int, int]:
    """The size that the intrinsics refer to. `original` is the photo as listed, before --images."""
    if settings.get("w") is not None or settings.get("h") is not None:
        return image_side(settings, "w", where), image_side(settings, "h", where)
    if original is None and any(settings.get(key) is not None for key in ("fl_x", "fl_y", "cx", "cy")):
        raise UserError(f"{where} gives intrinsics in pixels, but not of which size. Add 'w' and 'h'.")
    return stored_size(original or photo)


def _lens(settings: Entry, size: tuple[int, int], where: str) -> Lens:
    width, height = size
    fx = _focal(settings, "x", width, where)
    if fx is None:
        raise UserError(f"{where} has no focal length. Add 'fl_x' (pixels) or 'camera_angle_x' (radians).")
    fy = _focal(settings, "y", height, where) or fx
    cx, cy = number(settings, "cx", where, width / 2), number(settings, "cy", where, height / 2)
    return Lens(width, height, fx, fy, cx, cy, _distortion(settings, where))


def _focal(settings: Entry, axis: str, side: int, where: str) -> float | None:
    if settings.get(f"fl_{axis}") is not None:
        return positive(settings, f"fl_{axis}", where)
    if settings.get(f"camera_angle_{axis}") is None:
        return None
    angle = positive(settings, f"camera_angle_{axis}", where)
    if angle >= math.pi:
        raise UserError(f"{where}: 'camera_angle_{axis}' is {angle:g}. Give it in radians, below π.")
    return side / (2 * math.tan(angle / 2))


def _distortion(settings: Entry, where: str) -> Distortion:
    model = settings.get("camera_model") or (
        FISHEYE_MODEL if settings.get("is_fisheye") is True else "OPENCV"
    )
    model = str(model).strip().upper()
    if model not in (*PERSPECTIVE_MODELS, FISHEYE_MODEL):
        raise UserError(
            f"{where}: the camera model {reprlib.repr(model)} is not supported. Convert the photos to one of "
            f"{', '.join(PERSPECTIVE_MODELS)} or {FISHEYE_MODEL}."
        )
    if settings.get("distortion_params") is not None:
        k1, k2, k3, k4, p1, p2 = array(settings, "distortion_params", where, (6,)).tolist()
    else:
        k1, k2, k3, k4, p1, p2 = (
            number(settings, key, where, 0.0) for key in ("k1", "k2", "k3", "k4", "p1", "p2")
        )
    if model == FISHEYE_MODEL:
        return Distortion(fisheye=True, radial=(k1, k2, k3, k4))
    return Distortion(radial=(k1, k2, k3, k4), tangential=(p1, p2))


def _apply_split(shots: Sequence[Shot], scene: Entry, path: Path) -> list[Shot]:
    """The file's own split if it states one, otherwise every eighth photo."""
    known = {shot.name for shot in shots}
    train, val, test = (_split_names(scene, split, known, path) for split in ("train", "val", "test"))
    test = test or val or (known - train if train else set())
    if not test:
        return split_by_name(shots)
    used = (shot for shot in shots if not train or shot.name in train or shot.name in test)
    return [replace(shot, held_out=shot.name in test) for shot in sorted(used, key=lambda shot: shot.name)]


def _split_names(scene: Entry, split: str, known: set[str], path: Path) -> set[str]:
    key = f"{split}_filenames"
    listed = scene.get(key) or []
    if not isinstance(listed, list):
        raise UserError(f"{path}: {key!r} must be a list of file paths.")
    names = {_view_name(_path(name, key, str(path))) for name in listed}
    if unknown := sorted(names - known):
        raise UserError(f"{path}: {key!r} names {name_list(unknown)}, which no frame has. Correct the list.")
    return names


def _points_reader(scene: Entry, path: Path) -> Callable[[], Points] | None:
    if scene.get("ply_file_path") in (None, ""):
        return None
    listed = _path(scene["ply_file_path"], "ply_file_path", str(path))

    def read() -> Points:
        points = Finder(path.parent).find(listed)
        if points is None:
            raise UserError(
                f"{path} names the seed points {listed!r}, which are missing. Restore the file, "
                "or remove 'ply_file_path' to start from random points."
            )
        return read_ply_points(points)

    return read
