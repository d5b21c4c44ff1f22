"""The part of export that trains, and so needs torch: baking a colour field, or changing the primitive."""

from pathlib import Path

from splatmerge.options.export import ExportOptions
from splatmerge.scene.camera_json import CAMERAS, training_cameras
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import MAX_SH_DEGREE, Gaussians
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.primitives import Primitive
from splatmerge.training.colour_model import bake_and_compare
from splatmerge.utils.device import choose_device
from splatmerge.utils.log import log


def baked(model: LoadedModel, options: ExportOptions, primitive: Primitive) -> Gaussians:
    degree = MAX_SH_DEGREE if model.gaussians.field else model.gaussians.sh_degree
    degree = degree if options.sh_degree is None else options.sh_degree
    cameras = [camera.relative_to(model.gaussians.origin) for camera in _cameras(model, options)]
    result, _ = bake_and_compare(
        model.gaussians.to(choose_device(options.device)), cameras, degree, options.bake_iterations, primitive
    )
    return result.to("cpu")


def _cameras(model: LoadedModel, options: ExportOptions) -> list[Camera]:
    if options.cameras:
        return training_cameras(Path(options.cameras))
    if model.folder is not None and (model.folder / CAMERAS).is_file():
        return training_cameras(model.folder / CAMERAS)
    log.warning(
        f"The model has no {CAMERAS}, so it is fitted to all directions alike. "
        "It comes out better with --cameras FILE."
    )
    return []
