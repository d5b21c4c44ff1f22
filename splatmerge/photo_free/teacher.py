"""Merging without photos: the views are renders of the input model."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from splatmerge.evaluation.agreement import Reference, layers_of
from splatmerge.evaluation.renders import Renders, layer_of
from splatmerge.merging.score import pixel_size
from splatmerge.options.run import PhotoFreeOptions
from splatmerge.options.settings import Settings
from splatmerge.photo_free.scoring_views import (
    KNOWN_SIDE,
    PLACED_SIDE,
    SHOWN,
    from_viewpoints,
    near_known,
    side_for,
)
from splatmerge.photo_free.survey import Survey
from splatmerge.photo_free.viewpoints import (
    Viewpoints,
    find_viewpoints,
    layout_of,
    survey_of,
    viewpoints_of_part,
)
from splatmerge.scene.camera_json import CAMERAS, cameras_of, read_cameras_json, training_cameras
from splatmerge.scene.camera_placement import Layout, near_cameras, with_near_plane
from splatmerge.scene.cameras import Camera, Origin, Views, camera_extent, evenly
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.metadata import pose_matrix
from splatmerge.scene.subject import Subject, drawn_rows, subject_of
from splatmerge.scene.tidy import inside
from splatmerge.scene.views import Split
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.seeding import derive

NAME_PREFIX = "teacher_"  # marks the cameras that a run made up, in its cameras.json
DIGEST_ROWS = 4096  # another model differs in nearly every row
POSITION_RATE_PIXELS = 0.05  # a step; at several times this, detail is shaken apart and never regained
POSITION_RATE_DECAY = 0.01  # over the run, as in the reference recipe
POSITION_RATE_BY_SIZE = 0.005  # lower than with photos, as the run starts from an exact fit
GIVEN_REACH = 0.5  # of the usual shift and turn: given cameras are exact, and views between them vary enough
MIN_SEEN_SHARE = 0.5  # of the given cameras must have some of the model in view
GLANCE_SIDE = 32  # pixels: enough to tell whether a camera sees anything
MOST_VIEWS = 16  # times the recipe's number, for a model whose surfaces need more
FOCUS_SHARE = 0.85  # of the views face a --focus; the others keep the rest of the model whole
NO_FOCUS = "No Gaussian lies within --focus. splatmerge info gives the model's bounds."
TRIAL_SETS = 2  # a search is judged on this many times the test views, so that chance sways it less

Placing = Callable[[np.random.Generator], list[Camera]]


class Placed(NamedTuple):
    """The cameras that a run chose, in the model's frame."""

    train: Sequence[Camera]
    test: Sequence[Camera]


def growth_of(settings: Settings) -> int:
    """How many times the options' number of views may be placed. A number that the user gave stands."""
    return 1 if "teacher_views" in settings.given else MOST_VIEWS


def placed_among(cameras: Sequence[Camera], origin: Origin) -> Placed:
    """From a run's record of its cameras, for a model with this `origin`."""
    moved = [camera.relative_to(origin) for camera in cameras]
    return Placed(*([c for c in moved if c.name.startswith(NAME_PREFIX + kind)] for kind in Placed._fields))


def has_real_cameras(folder: Path) -> bool:
    """Whether `folder` has a cameras.json that holds anything but cameras which a run has placed."""
    try:
        return not all(camera.name.startswith(NAME_PREFIX) for camera in read_cameras_json(folder / CAMERAS))
    except UserError:
        return (folder / CAMERAS).is_file()


def teacher_defaults(options: PhotoFreeOptions, folder: Path | None, own_camera: bool) -> dict[str, Any]:
    """Values for the options that say where the views come from, and what is behind them.

    A cameras.json may lie in the input model's `folder`, or the model may have its `own_camera`.
    """
    path = _cameras_path(options, folder)
    return {
        "random_background": True,  # over one colour, a model could paint its holes
        "cameras": None if path is None else str(path),
        "place_cameras": path is None and not own_camera,
    }


def teacher_views(gaussians: Gaussians, settings: Settings, placed: Placed | None = None) -> Split:
    """Training and test views of the model as it is now; from new cameras, unless they are `placed`."""
    options, layout, subject = settings.photo_free, layout_of(gaussians), subject_of(gaussians)
    digest = hashlib.sha256(gaussians.means[:: -(-len(gaussians) // DIGEST_ROWS)].cpu().numpy().tobytes())
    if options.cameras:
        listed = [camera.relative_to(gaussians.origin) for camera in read_cameras_json(Path(options.cameras))]
        digest.update(np.stack([camera.world_to_camera for camera in listed]).round(6).tobytes())
    trial_cameras: list[Camera] = []
    if placed is None or settings.merge.min_psnr is not None:  # no run records its trial cameras
        new, trial_cameras, survey = _place(gaussians, layout, subject, settings)
        placed = placed or new
    else:
        survey = survey_of(gaussians, layout, subject) if options.place_cameras else None
    frozen = gaussians.copy()  # the loop changes the model in place
    store = torch.device("cpu") if settings.scene.data_device == "cpu" else gaussians.device
    train = Renders(frozen, finished(placed.train, layout, "train"), store)
    test = Reference(layers_of(frozen), subject, finished(placed.test, layout, "test"))
    test.seen_share = survey.seen_share(*placed) if survey else None
    shown = Renders(frozen, test.cameras[:SHOWN], store)  # apart, so that the others wait for the result
    split = Split(train, test, digest.hexdigest(), gaussians.origin, shown)
    if not trial_cameras:
        return split
    return replace(
        split, trials=Reference(layers_of(frozen), subject, finished(trial_cameras, layout, "trial"))
    )


def scoring_cameras(gaussians: Gaussians, subject: Subject | None, options: PhotoFreeOptions) -> list[Camera]:
    """The cameras of `teacher_views`'s test views."""
    layout, fixed = layout_of(gaussians), np.random.default_rng(0)
    return finished(places_of(gaussians, layout, subject, options, fixed).test(fixed), layout, "test")


def _place(
    gaussians: Gaussians, layout: Layout, subject: Subject | None, settings: Settings
) -> tuple[Placed, list[Camera], Survey | None]:
    """Also returns the cameras for a search by `min_psnr`: like the test cameras, but none of them.

    The survey is the one that placed them, if any did.
    """
    rng, fixed = np.random.default_rng(derive(settings.pipeline.seed, "teacher", 0)), np.random.default_rng(0)
    places = places_of(gaussians, layout, subject, settings.photo_free, fixed, growth_of(settings))
    placed = Placed(places.train(rng), places.test(fixed))
    log.info(
        f"No photos (-s): learning from {len(placed.train)} renders of the input model, {places.where}. "
        "PSNR and SSIM measure agreement with the input."
    )
    trials = [
        c for _ in range(TRIAL_SETS * (settings.merge.min_psnr is not None)) for c in places.test(fixed)
    ]
    taken = {camera.world_to_camera.tobytes() for camera in placed.test}
    return (
        placed,
        [camera for camera in trials if camera.world_to_camera.tobytes() not in taken],
        places.survey,
    )


class Places(NamedTuple):
    """Where a model's views lie: in words, and as functions that draw cameras from there."""

    where: str
    train: Placing
    test: Placing
    survey: Survey | None = None


def places_of(
    gaussians: Gaussians,
    layout: Layout,
    subject: Subject | None,
    options: PhotoFreeOptions,
    fixed: np.random.Generator,
    growth: int = 1,
) -> Places:
    """Placed cameras may be up to `growth` times as many as the options say."""
    everywhere = _places_of_whole(gaussians, layout, subject, options, fixed, growth)
    if not options.focus:
        return everywhere
    if not (part := inside(gaussians, options.focus) & drawn_rows(gaussians)).any():
        raise UserError(NO_FOCUS)
    focused = _placed_by(viewpoints_of_part(gaussians, part), gaussians, options, growth)
    return Places(
        f"{FOCUS_SHARE:.0%} of them facing the focus, and the rest {everywhere.where}",
        partial(_mostly, focused.train, everywhere.train),
        partial(_mostly, focused.test, everywhere.test),
        everywhere.survey,
    )


def _mostly(main: Placing, other: Placing, rng: np.random.Generator) -> list[Camera]:
    """The cameras of `main`, with all but FOCUS_SHARE of them replaced by some of `other`."""
    first, second = main(rng), other(rng)
    rest = math.ceil((1 - FOCUS_SHARE) * len(first))
    return [*evenly(first, max(1, len(first) - rest)), *evenly(second, rest)]


def _placed_by(found: Viewpoints, gaussians: Gaussians, options: PhotoFreeOptions, growth: int) -> Places:
    count = options.teacher_views or 0
    return Places(
        found.description,
        partial(found.cameras, count, growth * count, options.teacher_size or 1),
        partial(from_viewpoints, found, gaussians, side_for(gaussians, PLACED_SIDE)),
        found.survey,
    )


def _places_of_whole(
    gaussians: Gaussians,
    layout: Layout,
    subject: Subject | None,
    options: PhotoFreeOptions,
    fixed: np.random.Generator,
    growth: int,
) -> Places:
    count, size = options.teacher_views or 0, options.teacher_size or 1
    if known := known_cameras(options, gaussians, layout):
        where = (
            f"near the {len(known)} cameras of {options.cameras}"
            if options.cameras
            else "near its file's camera"
        )
        reach = GIVEN_REACH if options.cameras else 1
        train, test = (
            [c.downscaled(side) for c in known] for side in (size, side_for(gaussians, KNOWN_SIDE))
        )
        return Places(
            where,
            lambda rng: near_cameras(train, layout, count, rng, reach),
            partial(near_known, test, layout),
        )
    return _placed_by(find_viewpoints(gaussians, layout, subject, fixed), gaussians, options, growth)


def position_rates(gaussians: Gaussians, train: Views) -> dict[str, float]:
    """Position rates in pixels: the extent of placed cameras says nothing about the model."""
    rate = POSITION_RATE_PIXELS * pixel_size(gaussians.means, train.cameras) / camera_extent(train.cameras)
    return {
        "position_lr_init": rate,
        "position_lr_final": rate * POSITION_RATE_DECAY,
        "position_lr_by_size": POSITION_RATE_BY_SIZE,
    }


def _cameras_path(options: PhotoFreeOptions, folder: Path | None) -> Path | None:
    if options.cameras:
        return Path(options.cameras).resolve()
    if options.place_cameras or folder is None or not has_real_cameras(folder):
        return None
    try:
        read_cameras_json(folder / CAMERAS)
    except UserError as error:
        raise UserError(f"{error} To do without that file, add --place_cameras.") from error
    return folder / CAMERAS


def known_cameras(options: PhotoFreeOptions, gaussians: Gaussians, layout: Layout) -> list[Camera]:
    """Those of `--cameras`, or else the one in the model's file, in the model's frame.

    The poses of test photos are left out, and so are cameras that see nothing.
    """
    if options.cameras:
        cameras = [camera.relative_to(gaussians.origin) for camera in training_cameras(Path(options.cameras))]
    elif has_own_camera(gaussians) and not options.place_cameras:
        cameras = [own_camera(gaussians)]
    else:
        return []
    facing = [camera.in_view(layout.points).any() for camera in cameras]
    if np.mean(facing) < MIN_SEEN_SHARE:
        raise UserError(
            f"Most cameras in {options.cameras or 'its file'} do not face the model: they belong to another "
            "one, or the model has been moved. Give the right file with --cameras, or do without by "
            "--place_cameras."
        )
    return [
        camera
        for camera, faces in zip(cameras, facing, strict=True)
        if faces or layer_of(camera.downscaled(GLANCE_SIDE), gaussians)[3].any()
    ]


def finished(cameras: Sequence[Camera], layout: Layout, kind: str) -> list[Camera]:
    """Named, and with a near plane that suits the model whatever its units."""
    depth = float(np.median([layout.depth(camera) for camera in cameras]))
    return [
        with_near_plane(replace(camera, name=f"{NAME_PREFIX}{kind}_{index:05d}"), depth)
        for index, camera in enumerate(cameras)
    ]


def has_own_camera(gaussians: Gaussians) -> bool:
    return gaussians.metadata.table("intrinsic") is not None


def own_camera(gaussians: Gaussians) -> Camera:
    """The camera that a model predicted from a single photo stores in its PLY, in the model's frame."""
    tables = map(gaussians.metadata.table, ("intrinsic", "image_size", "extrinsic"))
    lens, size, pose = (np.empty(0) if table is None else table.values for table in tables)
    try:
        if len(lens) == 4 and not len(size):  # the early form: both focal lengths, then the image's size
            (fx, fy, width, height), centre = lens.tolist(), {}
        else:
            (fx, _, cx, _, fy, cy, _, _, _), (width, height) = lens.tolist(), size.tolist()
            centre = {"cx": cx, "cy": cy}
        to_world = np.linalg.inv(pose_matrix(pose) if len(pose) else np.eye(4))
        entry = {"position": to_world[:3, 3].tolist(), "rotation": to_world[:3, :3].tolist()}
        entry |= {"width": width, "height": height, "fx": fx, "fy": fy} | centre
        return cameras_of([entry], "The model's file")[0].relative_to(gaussians.origin)
    except (ValueError, UserError) as error:
        raise UserError(
            "The camera in the model's file (intrinsic, image_size, extrinsic) is no valid pinhole camera. "
            "Give one with --cameras, or do without by --place_cameras."
        ) from error
