"""The cameras of the capture that a model was made from, as far as its files record them."""

from pathlib import Path

from splatmerge.photo_free.teacher import has_own_camera, has_real_cameras, own_camera
from splatmerge.scene.camera_json import CAMERAS, training_cameras
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians


def recorded_cameras(model: Gaussians, file: str | None, folder: Path | None) -> list[Camera]:
    """Those in `file`, or else in the model's `folder` or in its own file; in the frame of its means."""
    if file or (folder and has_real_cameras(folder)):
        path = Path(file) if file else Path(folder or "", CAMERAS)
        return [camera.relative_to(model.origin) for camera in training_cameras(path)]
    return [own_camera(model)] if has_own_camera(model) else []
