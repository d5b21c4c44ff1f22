"""Merging without photos: the views are renders of the input model."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.arguments.run import PhotoFreeOptions
from splatmerge.evaluation.renders import Renders
from splatmerge.merging.score import pixel_size
from splatmerge.photo_free.viewpoints import find_viewpoints, layout_of
from splatmerge.scene.camera_json import CAMERAS, read_cameras_json
from splatmerge.scene.camera_placement import Layout, near_cameras, with_near_plane
from splatmerge.scene.cameras import Camera, Views, camera_extent
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.views import Split
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.seeding import derive

NAME_PREFIX = "teacher_"  # marks the cameras that a run made up, in its cameras.json
DIGEST_ROWS = 4096  # another model differs in nearly every row
POSITION_RATE_PIXELS = 0.05  # a step; at several times this, detail is shaken apart and never regained
POSITION_RATE_DECAY = 0.01  # over the run, as in the reference recipe
POSITION_RATE_BY_SIZE = 0.005  # lower than with photos, as the run starts from an exact fit
MIN_SEEN_SHARE = 0.5  # of the given cameras must have some of the model in view


@dataclass(frozen=True)
class Effort:
    """Defaults for a run without photos."""

    teacher_views: int
    teacher_size: int
    test_views: int
    iterations: int | None = None  # None leaves the usual default
    merge_rounds: int | None = None


# A step or a render costs a CPU some hundred times what it costs a GPU.
TRAINED = {"cuda": Effort(768, 640, 32), "cpu": Effort(128, 400, 8, iterations=1200, merge_rounds=1)}
INSTANT = {"cuda": Effort(256, 640, 32), "cpu": Effort(8, 320, 2)}


def with_teacher_defaults(config: Configuration, folder: Path | None, device: torch.device) -> Configuration:
    """`config` with all that the teacher depends on filled in, so that a resumed run finds the same one.

    `folder` is the input model's, where a cameras.json may lie.
    """
    effort = _effort(config, device)
    defaults = {
        name: value
        for name, value in vars(effort).items()
        if name in config.values
        and value is not None
        and (name not in config.given or config.values[name] is None)
    }
    if device.type == "cpu" and defaults:
        flags = " ".join(f"--{name} {value}" for name, value in defaults.items())
        log.info(f"To finish soon on a CPU, the run uses {flags}. Higher values agree better with the input.")
    if "random_background" not in config.given:
        defaults["random_background"] = True  # over one colour, a model could paint its holes
    path = _cameras_path(config[PhotoFreeOptions], folder)
    return config.with_values(
        **defaults, cameras=None if path is None else str(path), place_cameras=path is None
    )


def teacher_views(gaussians: Gaussians, config: Configuration) -> Split:
    """Training and test views of the model as it is now. `config` comes from `with_teacher_defaults`."""
    options, layout = config[PhotoFreeOptions], layout_of(gaussians)
    assert options.teacher_views is not None and options.teacher_size is not None
    rng = np.random.default_rng(derive(config[PipelineOptions].seed, "teacher", 0))
    digest = hashlib.sha256(gaussians.means[:: -(-len(gaussians) // DIGEST_ROWS)].cpu().numpy().tobytes())
    if options.cameras:
        known = _known_cameras(Path(options.cameras), layout, options.teacher_size)
        digest.update(np.stack([camera.world_to_camera for camera in known]).round(6).tobytes())
        place, where = (
            partial(near_cameras, known, layout),
            f"near the {len(known)} cameras of {options.cameras}",
        )
    else:
        found = find_viewpoints(gaussians, layout, options.teacher_views, options.teacher_size, rng)
        place, where = partial(found.cameras), found.description
    log.info(
        f"No photos (-s): learning from {options.teacher_views} renders of the input model, {where}. "
        "PSNR and SSIM measure agreement with the input."
    )
    frozen = gaussians.map(torch.clone)  # the loop changes the model in place
    if field := gaussians.field:
        frozen = replace(frozen, field=replace(field, grid=field.grid.clone(), mlp=field.mlp.clone()))
    store = torch.device("cpu") if config[ModelOptions].data_device == "cpu" else gaussians.device
    train = Renders(frozen, _finished(place(options.teacher_views, rng), layout, "train"), store)
    test_count = _effort(config, gaussians.device).test_views
    test = Renders(frozen, _finished(place(test_count, rng), layout, "test"), store)
    return Split(train, test, digest.hexdigest())


def with_position_rates(config: Configuration, gaussians: Gaussians, train: Views) -> Configuration:
    """Position rates in pixels, unless given: the extent of placed cameras says nothing about the model."""
    rate = POSITION_RATE_PIXELS * pixel_size(gaussians.means, train.cameras) / camera_extent(train.cameras)
    rates = {
        "position_lr_init": rate,
        "position_lr_final": rate * POSITION_RATE_DECAY,
        "position_lr_by_size": POSITION_RATE_BY_SIZE,
    }
    return config.with_values(**{name: value for name, value in rates.items() if name not in config.given})


def _effort(config: Configuration, device: torch.device) -> Effort:
    return (TRAINED if config[OptimizationOptions].iterations else INSTANT)[device.type]


def _cameras_path(options: PhotoFreeOptions, folder: Path | None) -> Path | None:
    if options.cameras:
        return Path(options.cameras).resolve()
    if options.place_cameras or folder is None or not (folder / CAMERAS).is_file():
        return None
    try:
        cameras = read_cameras_json(folder / CAMERAS)
    except UserError as error:
        raise UserError(f"{error} To do without that file, add --place_cameras.") from error
    return None if all(camera.name.startswith(NAME_PREFIX) for camera in cameras) else folder / CAMERAS


def _known_cameras(path: Path, layout: Layout, size: int) -> list[Camera]:
    """The file's cameras, made no larger than `size`."""
    cameras = read_cameras_json(path)
    if np.mean([layout.seen_by(camera).any() for camera in cameras]) < MIN_SEEN_SHARE:
        raise UserError(
            f"Most cameras in {path} do not face the model: they belong to another one, or the model has "
            "been moved. Give the right file with --cameras, or do without by --place_cameras."
        )
    return [camera.within(size) for camera in cameras]


def _finished(cameras: Sequence[Camera], layout: Layout, kind: str) -> list[Camera]:
    """Named, and with a near plane that suits the model whatever its units."""
    depth = float(np.median([layout.depth(camera) for camera in cameras]))
    return [
        with_near_plane(replace(camera, name=f"{NAME_PREFIX}{kind}_{index:05d}"), depth)
        for index, camera in enumerate(cameras)
    ]
