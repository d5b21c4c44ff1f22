"""Recognising a scene's format, checking it, and splitting it into training and test views."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splatmerge.scene.cameras import Camera, camera_extent, working_origin
from splatmerge.scene.datasets import seeds
from splatmerge.scene.datasets.capture import Capture, Shot, name_list
from splatmerge.scene.datasets.colmap import find_models, model_in, read_colmap
from splatmerge.scene.datasets.depths import View, find_depths
from splatmerge.scene.datasets.finder import fold_case, path_on_disk
from splatmerge.scene.datasets.image_files import Header, read_header, stored_size, white_levels
from splatmerge.scene.datasets.lenses import least_zoom
from splatmerge.scene.datasets.masks import is_mask_folder, with_colmap_masks, with_found_masks
from splatmerge.scene.datasets.near_plane import near_plane
from splatmerge.scene.datasets.photos import PhotoCache, Photos
from splatmerge.scene.datasets.pixels import (
    AUTOMATIC,
    BACKGROUND,
    EXCLUDE,
    INVERTED,
    NO_MASKS,
    Mask,
    Photo,
    check_resolution,
    check_shape,
    training_size,
)
from splatmerge.scene.datasets.realitycapture import camera_tables, read_realitycapture
from splatmerge.scene.datasets.splits import listed_split
from splatmerge.scene.datasets.transforms import DEFAULT_IMAGES, read_blender, read_nerfstudio
from splatmerge.scene.gsplat_frames import gsplat_frames
from splatmerge.scene.json_fields import MAX_MAGNITUDE
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

NERFSTUDIO_FILE = "transforms.json"
BLENDER_FILE = "transforms_train.json"
MASK_MEANINGS = {
    EXCLUDE: "Masked pixels are left out of training and scores; --masks background cuts an object out.",
    INVERTED: "Their white pixels are left out of training and scores.",
    BACKGROUND: "Masked pixels count as background.",
    NO_MASKS: "",
}


class Dataset:
    """A scene's training and test views, in the world frame of its own files, and its seed points."""

    def __init__(self, train: Photos, test: Photos, capture: Capture, seed: int) -> None:
        self.train = train
        self.test = test
        self.extent = camera_extent(train.cameras)
        # Zero, unless the scene is too far from zero for float32. Seeds count from here; cameras do not.
        self.origin = working_origin([*train.cameras, *test.cameras])
        self._capture = capture
        self._seed = seed

    def seed_points(self) -> tuple[Tensor, Tensor]:
        """The points that training starts from, which are random if the scene has none.

        Returns positions [P,3] relative to `origin`, and colours [P,3] from 0 to 1; float32, on the CPU.
        """
        xyz = rgb = np.empty((0, 3))
        if self._capture.read_points is not None:
            with _reading():
                points = self._capture.read_points()
            xyz, rgb = seeds.finite_points(points, self.origin)
            if any(self.origin) and seeds.lost_precision(points[0]):
                log.warning(
                    "The seed points were saved as float32, which has rounded them to steps of %.2g this far "
                    "from zero. Training starts better from points that are saved as doubles.",
                    np.spacing(np.float32(max(map(abs, self.origin)))),
                )
        if len(xyz) == 0:
            xyz, rgb = seeds.random_points(*self._seed_cube(), self._seed)
        return torch.from_numpy(xyz), torch.from_numpy(rgb)

    def gsplat_frames(self) -> list[np.ndarray]:
        """The similarities [3,4] by which gsplat's trainer may have moved the scene. It reads every pose."""
        poses = np.stack([shot.world_to_camera for shot in self._capture.shots])
        return gsplat_frames(poses, _scene_points(self._capture))

    def _seed_cube(self) -> tuple[np.ndarray, float]:
        cameras = [camera.relative_to(self.origin) for camera in self.train.cameras]
        if self._capture.synthetic:
            return seeds.object_cube(cameras)
        log.warning("The scene has no seed points, so training starts from random ones.")
        return seeds.viewed_cube(cameras)


def load_dataset(
    source: Path,
    *,
    images: str = DEFAULT_IMAGES,
    resolution: int = AUTOMATIC,
    hold_out: bool = False,
    device: torch.device,
    data_device: torch.device | None = None,
    seed: int = 0,
    masks: str = EXCLUDE,
    ignore_split_files: bool = False,
    ignore_unlisted_masks: bool = False,
    depths: str = "",
    depth_unit: float = 0.0,
) -> Dataset:
    """Read a scene's cameras and check its photos' headers and its masks. No 8-bit photo is decoded.

    `images`, `resolution` and `hold_out` are the reference's -i, -r and --eval. Photos are handed out on
    `device` and cached on `data_device`, which defaults to it. `seed` is for random seed points.
    The other keywords are the flags of those names.
    """
    check_resolution(resolution)
    with _reading():
        capture = _read_capture(source, images, not ignore_split_files)
        if hold_out and capture.split_folders and capture.shots and not ignore_split_files:
            capture = replace(capture, shots=listed_split(capture.shots, capture.split_folders))
        root, shots = source.parent if source.is_file() else source, _present_shots(capture, source)
        # A scene that lists some masks has said which photos have none.
        listed = any(shot.mask for shot in shots) or (ignore_unlisted_masks and capture.lists_masks)
        if masks != NO_MASKS and not listed:
            shots = (with_colmap_masks if ignore_unlisted_masks else with_found_masks)(shots, root, images)
    if ignore_unlisted_masks and masks != NO_MASKS and not any(shot.mask for shot in shots):
        for folder in filter(is_mask_folder, sorted(entry.name for entry in root.iterdir())):
            log.info("%s is not used, unless you give --no_ignore_unlisted_masks.", root / folder)
    shots = _with_masks_in_use(_without_seen_tests(shots) if hold_out else shots, masks)
    train = [index for index, shot in enumerate(shots) if not (hold_out and shot.held_out)]
    test = [index for index, shot in enumerate(shots) if hold_out and shot.held_out]
    if not train:
        raise UserError(f"Every photo of {source} is a test view. Add photos, or leave out --eval.")
    if hold_out and not test:
        log.warning("%s has no test photos, so --eval has nothing to score.", source)
    cache = PhotoCache(device, data_device if data_device and device.type != "cpu" else device)
    headers = {shot.photo: read_header(shot.photo) for shot in shots if shot.photo}
    whites = white_levels(headers)
    photos = [_photo(shot, resolution, masks, headers, whites) for shot in shots]
    cameras = list(map(_camera, shots, photos))
    points = partial(_scene_points, capture)
    near = near_plane(cameras, points)
    cameras = [replace(camera, near=near) for camera in cameras]
    excluded = {
        photo: Mask(shot.mask, photo, shot.inverted_mask)
        for shot, photo in zip(shots, photos, strict=True)
        if shot.mask is not None and masks != BACKGROUND
    }
    with _reading():
        listing = list(map(View, shots, photos, cameras))
        maps = find_depths(root, depths, depth_unit, capture, listing, points) if depths else {}
    views = Photos(cameras, photos, excluded, maps, cache)
    blank = _wholly_masked(views, train)
    train_views, test_views = (views.subset(i for i in part if i not in blank) for part in (train, test))
    return Dataset(train_views, test_views, capture, seed)


def _wholly_masked(views: Photos, train: list[int]) -> set[int]:
    """The indices of the views that are masked all over, with a warning. An error if all of `train` are."""
    blank = views.wholly_masked()
    names = name_list([views.cameras[index].name for index in sorted(blank)])
    if blank.issuperset(train):
        raise UserError(
            f"The masks of {names} leave no pixel to train on. Black leaves a pixel out and white keeps it. "
            "Correct them, or give --masks inverted or --masks none."
        )
    if blank:
        log.warning("%d photos are masked all over and are left out: %s.", len(blank), names)
    return blank


def _scene_points(capture: Capture) -> np.ndarray:
    """The scene's points [P,3], or none. A damaged file is ignored here, as `seed_points` reports it."""
    with suppress(UserError, OSError):
        if capture.read_points is not None:
            xyz = capture.read_points()[0]
            return xyz[(abs(xyz) < MAX_MAGNITUDE).all(1)]
    return np.empty((0, 3))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or 'the scene'}: {error.strerror or error}.") from error


def _read_capture(source: Path, images: str, split_files: bool) -> Capture:
    if source.is_file() and source.suffix.lower() == ".json":
        read = read_blender if fold_case(source.name) == BLENDER_FILE else read_nerfstudio
        return read(source, images, split_files)
    if source.is_file() and source.suffix.lower() == ".csv":
        return read_realitycapture(source, images)
    if source.is_file():
        raise UserError(f"{source} is no JSON or CSV file of cameras. Give the scene's folder with -s.")
    if not source.is_dir():
        raise UserError(f"There is no scene folder at {source}. Give the right one with -s.")
    if models := find_models(path_on_disk(source, "sparse")):
        return read_colmap(source, models, images)
    for name, read in ((BLENDER_FILE, read_blender), (NERFSTUDIO_FILE, read_nerfstudio)):
        if (path := path_on_disk(source, name)).is_file():
            return read(path, images, split_files)
    if (
        models := find_models(path_on_disk(source, "colmap/sparse"))
        or model_in(path_on_disk(source, "colmap"))
        or model_in(source)
    ):
        return read_colmap(source, models, images)
    tables = camera_tables(source)
    if len(tables) > 1:
        raise UserError(f"{source} has cameras in {name_list([t.name for t in tables])}. Give one with -s.")
    if tables:
        return read_realitycapture(tables[0], images)
    raise UserError(
        f"{source} is not a scene. Point -s at the folder that holds COLMAP's cameras and images files (both "
        f".bin or both .txt, in sparse/ or beside the photos), {NERFSTUDIO_FILE}, {BLENDER_FILE} or "
        "RealityCapture's CSV. If another program has posed the photos, export its cameras in COLMAP's "
        "format. Photos alone have no poses: run COLMAP on them first."
    )


def _present_shots(capture: Capture, source: Path) -> list[Shot]:
    if not capture.shots:
        raise UserError(f"{source} lists no photos. The reconstruction has failed: run it again.")
    missing = [shot.name for shot in capture.shots if shot.photo is None]
    if len(missing) == len(capture.shots):
        raise UserError(
            f"None of the {len(missing)} photos, such as {missing[0]!r}, is in {capture.photo_folder}. "
            "Put them there, or name their folder with --images."
        )
    if missing:
        log.warning(
            f"{len(missing)} of {len(capture.shots)} listed photos are missing from {capture.photo_folder} "
            f"and are left out; the test split is unchanged: {name_list(missing)}."
        )
    return [shot for shot in capture.shots if shot.photo is not None]


def _without_seen_tests(shots: list[Shot]) -> list[Shot]:
    """Leave out the test views whose photos also train, as they would inflate the scores."""
    trained = {shot.photo for shot in shots if not shot.held_out}
    if seen := [shot.name for shot in shots if shot.held_out and shot.photo in trained]:
        log.warning("These test photos also train, so they are not scored: %s.", name_list(seen))
    return [shot for shot in shots if not (shot.held_out and shot.photo in trained)]


def _with_masks_in_use(shots: list[Shot], masks: str) -> list[Shot]:
    if masks not in MASK_MEANINGS:
        raise UserError(f"--masks is {masks!r}. Give one of {', '.join(MASK_MEANINGS)}.")
    if masks == INVERTED:
        shots = [replace(shot, inverted_mask=True) for shot in shots]
    elif masks != EXCLUDE:  # an inverted mask marks what moves, which is never background
        shots = [replace(s, mask=None) if masks == NO_MASKS or s.inverted_mask else s for s in shots]
    if found := sum(shot.mask is not None for shot in shots):
        log.info("%d of %d photos have a mask. %s", found, len(shots), MASK_MEANINGS[masks])
    return shots


def _photo(
    shot: Shot, resolution: int, masks: str, headers: Mapping[Path, Header], whites: Mapping[Path, float]
) -> Photo:
    assert shot.photo is not None and shot.lens is not None
    size = headers[shot.photo].size
    remedy = "Use the images that the poses were computed from, or resized copies (--images FOLDER)."
    check_shape(shot.photo, size, (shot.lens.width, shot.lens.height), "its camera", remedy)
    if shot.mask is not None:
        check_shape(shot.mask, stored_size(shot.mask), size, "its photo", "Correct it, or give --masks none.")
    zoom = least_zoom(shot.lens.resized(*size))
    if zoom is None:
        raise UserError(
            f"The lens distortion of {shot.name!r} is too strong to remove, so its calibration has probably "
            "diverged. Reconstruct with a simpler or shared camera model, or remove this photo."
        )
    lens = shot.lens.resized(*training_size(*size, resolution))
    return Photo(shot.photo, shot.mask if masks == BACKGROUND else None, lens, zoom, whites.get(shot.photo))


def _camera(shot: Shot, photo: Photo) -> Camera:
    lens = photo.lens.pinhole(photo.zoom)
    return Camera(
        shot.name, lens.width, lens.height, lens.fx, lens.fy, lens.cx, lens.cy, shot.world_to_camera
    )
