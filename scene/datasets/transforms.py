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
from splatmerge.scene.datasets.finder import Finder, fold, is_absolute, normalise, spelled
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
# Keys that select a lens in Instant-NGP, or are terms of one that is not among the models above.
OTHER_LENS_KEYS = ("ftheta_p0", "latlong", "equirectangular", "orthographic")
OTHER_LENS_TERMS = ("k5", "k6", "s1", "s2", "s3", "s4", "sx1", "sy1", "xi", "omega")
_OPENGL_TO_OPENCV = np.array([1.0, -1.0, -1.0])
_MITSUBA_TO_OPENCV = np.array([-1.0, -1.0, 1.0])
_FOCAL_KEYS = {axis: (f"{axis}_fov", f"fl_{axis}", f"camera_angle_{axis}") for axis in "xy"}  # the first wins

Entry = Mapping[str, Any]


def read_nerfstudio(path: Path, images: str, split_files: bool = True) -> Capture:
    """`split_files` takes in the test views of 'test_frames', or of a transforms_test.json or _val.json."""
    scene = _read_scene(path)
    shots, tests = _read_shots(scene, path, images), []
    own_lists = any(scene.get(f"{split}_filenames") for split in ("train", "val", "test"))
    if split_files and scene.get("test_frames"):  # ScanNet++
        tests = _read_shots(
            _checked({**scene, "frames": scene["test_frames"]}, path, "test_frames"), path, images
        )
    elif (
        split_files and not own_lists and fold(path.name) == "transforms.json" and (other := _test_file(path))
    ):
        tests = _read_shots(_read_scene(other), other, images)
        tests = tests if any(shot.photo for shot in tests) else []  # a path to render along
    if tests and not own_lists:
        held_out = {shot.name for shot in tests}
        shots = [shot for shot in shots if shot.name not in held_out]
        shots = sorted(
            [*shots, *(replace(shot, held_out=True) for shot in tests)], key=lambda shot: shot.name
        )
    else:
        shots = _apply_split(without_repeats([*shots, *tests], path), scene, path)
    applied = None
    if scene.get("applied_transform") is not None:
        applied = np.eye(4)
        applied[:3] = array(scene, "applied_transform", str(path), (3, 4), (4, 4))[:3]
    folder = path.parent if images == DEFAULT_IMAGES else path.parent / images
    return Capture(
        shots,
        folder,
        _points_reader(scene, path),
        applied_transform=applied,
        split_folders=() if tests or own_lists else (path.parent,),
    )


def read_blender(path: Path, images: str, split_files: bool = True) -> Capture:
    """`path` is transforms_train.json. Views keep the order of their files, as in the reference."""
    if images != DEFAULT_IMAGES:
        log.warning("--images has no effect on a Blender scene. Use --resolution to shrink its photos.")
    scene = _read_scene(path)
    shots = _read_shots(scene, path, DEFAULT_IMAGES)
    if test_path := _test_file(path, ("test", "val") if split_files else ("test",)):
        tests = _read_shots(_read_scene(test_path), test_path, DEFAULT_IMAGES)
        if both := sorted({shot.name for shot in shots} & {shot.name for shot in tests}):
            log.warning(
                "%s lists training photos, which inflates test scores: %s.", test_path, name_list(both)
            )
        shots += [replace(shot, held_out=True) for shot in tests]
    read_points = _points_reader(scene, path)
    if read_points is None and (seeds := spelled(path.parent, "points3d.ply")).is_file():
        read_points = partial(read_ply_points, seeds)
    return Capture(shots, path.parent, read_points, synthetic=True)


def _test_file(path: Path, splits: Sequence[str] = ("test", "val")) -> Path | None:
    others = (spelled(path.parent, f"transforms_{split}.json") for split in splits)
    return next((other for other in others if other.is_file()), None)


def _read_scene(path: Path) -> Entry:
    return _checked(read_json(path), path, "frames")


def _checked(scene: Any, path: Path, key: str) -> Entry:
    frames = scene.get("frames") if isinstance(scene, dict) else None
    if not (isinstance(frames, list) and all(isinstance(frame, dict) for frame in frames)):
        raise UserError(f"{path} needs {key!r}: a list of objects with file_path and transform_matrix.")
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
        settings = _settings(scene, frame)
        lens = _lens(settings, _size(settings, photo, finder.find(name), where), where) if photo else None
        mask = _mask(frame, finder, images, where) if photo else None
        moving = _moving_mask(finder.find(name), finder) if photo and not mask else None
        pose = _pose(settings, where)
        shots.append(Shot(_view_name(name), pose, lens, photo, mask or moving, inverted_mask=bool(moving)))
    if any(_moves(_settings(scene, frame)) for frame in frames.values()):
        log.warning("%s has a rolling shutter or motion blur. Each photo gets the pose of its middle.", path)
    return without_repeats(shots, path)


def _settings(scene: Entry, frame: Entry) -> Entry:
    """The frame's values over the scene's. Its focal length counts, however either of them states one."""
    own = {key: value for key, value in frame.items() if value is not None}
    hidden = [key for keys in _FOCAL_KEYS.values() if own.keys() & keys for key in keys]
    if hidden and not own.keys() & {"fl_x", "fl_y"}:  # one angle stands for both axes
        hidden = [*_FOCAL_KEYS["x"], *_FOCAL_KEYS["y"]]
    return {key: value for key, value in scene.items() if key not in hidden} | own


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


def _moving_mask(photo: Path | None, finder: Finder) -> Path | None:
    """Instant-NGP's mask, which is white on what moves."""
    name = f"dynamic_mask_{photo.stem}.png" if photo else ""
    return finder.entry(photo.parent, name, [name]) if photo else None


def _moves(settings: Entry) -> bool:
    """Whether Instant-NGP would give the pixels poses from between the frame's first and its last."""
    start = settings.get("transform_matrix_start", settings.get("transform_matrix"))
    shutter = settings.get("rolling_shutter")
    return (
        isinstance(shutter, list)
        and any(shutter)
        and settings.get("transform_matrix_end") not in (None, start)
    )


def _pose(settings: Entry, where: str) -> np.ndarray:
    first = "transform_matrix" if settings.get("transform_matrix_start") is None else "transform_matrix_start"
    matrix = _matrix(settings, first, where)
    if _moves(settings):  # a pixel's time is A + B·u + C·v + D·exposure, the last three from 0 to 1
        offset, *rates = array(settings, "rolling_shutter", where, (3,), (4,))
        matrix += (offset + sum(rates) / 2) * (_matrix(settings, "transform_matrix_end", where) - matrix)
    mitsuba = settings.get("from_mitsuba", "normal_mts_args" in settings)
    return invert_pose(
        matrix[:, :3] * (_MITSUBA_TO_OPENCV if mitsuba else _OPENGL_TO_OPENCV), matrix[:, 3], where
    )


def _matrix(settings: Entry, key: str, where: str) -> np.ndarray:
    """Camera-to-world [3,4]."""
    matrix = array(settings, key, where, (4, 4), (3, 4))
    if (abs(matrix[3:, :3]) > LAST_ROW_TOLERANCE).any():
        raise UserError(f"{where}: the last row of {key!r} must be 0 0 0 1. Is it transposed?")
    return matrix[:3]


def _size(settings: Entry, photo: Path, original: Path | None, where: str) -> tuple[int, int]:
    """The size that the intrinsics refer to. `original` is the photo as listed, before --images."""
    if settings.get("w") is not None or settings.get("h") is not None:
        return image_side(settings, "w", where), image_side(settings, "h", where)
    if original is None and any(settings.get(key) is not None for key in ("fl_x", "fl_y", "cx", "cy")):
        raise UserError(f"{where} gives intrinsics in pixels, but not of which size. Add 'w' and 'h'.")
    return stored_size(original or photo)


def _lens(settings: Entry, size: tuple[int, int], where: str) -> Lens:
    (width, height), distortion = size, _distortion(settings, where)  # another lens may have no focal length
    fx, fy = _focal(settings, "x", width, where), _focal(settings, "y", height, where)
    fx = fx or fy
    if fx is None:
        raise UserError(f"{where} has no focal length. Add 'fl_x' (pixels) or 'camera_angle_x' (radians).")
    cx, cy = number(settings, "cx", where, width / 2), number(settings, "cy", where, height / 2)
    return Lens(width, height, fx, fy or fx, cx, cy, distortion)


def _focal(settings: Entry, axis: str, side: int, where: str) -> float | None:
    key = next((key for key in _FOCAL_KEYS[axis] if settings.get(key) is not None), None)
    if key is None:
        return None
    value = positive(settings, key, where)
    if key.startswith("fl_"):
        return value
    angle, unit = (
        (math.radians(value), "degrees, below 180") if key.endswith("_fov") else (value, "radians, below π")
    )
    if angle >= math.pi:
        raise UserError(f"{where}: {key!r} is {value:g}. Give it in {unit}.")
    return side / (2 * math.tan(angle / 2))


def _model(settings: Entry, where: str) -> str:
    """The lens model, if it is a supported one."""
    named = settings.get("camera_model") or settings.get("camera_type") or settings.get("projection_type")
    model = (
        str(named or (FISHEYE_MODEL if settings.get("is_fisheye") in (True,) else "OPENCV")).strip().upper()
    )
    others = [key for key in OTHER_LENS_KEYS if settings.get(key) is not None and settings[key] is not False]
    others += [key for key in OTHER_LENS_TERMS if settings.get(key)]
    if others or model not in (*PERSPECTIVE_MODELS, "PERSPECTIVE", "PERSP", FISHEYE_MODEL):
        lens = f"a lens with {others[0]!r}" if others else f"the camera model {reprlib.repr(model)}"
        raise UserError(
            f"{where}: {lens} is not supported. Convert the photos to one of "
            f"{', '.join(PERSPECTIVE_MODELS)} or {FISHEYE_MODEL}."
        )
    return model


def _distortion(settings: Entry, where: str) -> Distortion:
    model = _model(settings, where)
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
