"""render --video: a flight through a model's cameras."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from splatmerge.evaluation.quality import rendered_bytes
from splatmerge.options.recipes import Source
from splatmerge.options.settings import Settings
from splatmerge.options.train import MERGE
from splatmerge.photo_free.teacher import NAME_PREFIX, scoring_cameras
from splatmerge.photo_free.viewpoints import layout_of
from splatmerge.pipeline.resolving import resolve
from splatmerge.scene.camera_json import read_cameras_json
from splatmerge.scene.camera_path import CameraPath
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.subject import subject_of
from splatmerge.utils.log import log
from splatmerge.utils.progress import progress_bar
from splatmerge.utils.video import FRAME_RATE, write_video

SPEED = 0.5  # radians a second: once around a subject in about 13 s
HURRY = 2.0  # times SPEED; if the time given asks for more, a shorter way is taken
LEAST_SECONDS = 1.0
LONGEST_SIDE = 1920  # pixels, which every phone and browser decodes
PLACED_VIEWS = 32  # of the test cameras of a model without photos, which are upright and list the best first


def cameras_without_scene(model: Gaussians, file: Path | None) -> list[Camera]:
    """In the model's frame: those of the `file`, or else the ones that a merge without photos would score."""
    if file:
        cameras = [
            c.relative_to(model.origin) for c in read_cameras_json(file, lambda: user_positions(model))
        ]
    else:
        options = resolve(MERGE, {"device": str(model.device)}, model, Source.RENDERS).photo_free
        cameras = scoring_cameras(model, subject_of(model), options)
    return [c for c in cameras if c.name.startswith(f"{NAME_PREFIX}test")][:PLACED_VIEWS] or cameras


def write_flight(
    file: Path, gaussians: Gaussians, cameras: Sequence[Camera], settings: Settings, seconds: float | None
) -> None:
    """Without `seconds`, the video is as long as the path takes at SPEED."""
    solid = gaussians.means[gaussians.opacity_logits >= gaussians.opacity_logits.median()].cpu().numpy()
    placed = cameras[0].name.startswith(NAME_PREFIX)  # their order is no way to follow
    longest = 0 if placed else HURRY * SPEED * (seconds or np.inf)
    path = CameraPath.through(cameras, layout_of(gaussians), solid, longest)
    count = round(FRAME_RATE * (seconds or max(path.length / SPEED, LEAST_SECONDS)))
    lens = path.lens.downscaled(LONGEST_SIDE)
    width, height = (side + side % 2 for side in (lens.width, lens.height))
    background, rasterizer = settings.scene.background, settings.pipeline.rasterizer

    def frames() -> Iterator[np.ndarray]:
        with progress_bar("video", count, unit="frame") as bar:
            for camera in path.cameras(count):
                yield (
                    rendered_bytes(camera.resized(width, height), gaussians, background, rasterizer)
                    .cpu()
                    .numpy()
                )
                bar.update()

    write_video(file, frames(), width, height)
    way = "on a round trip among the cameras" if path.closed else "along the cameras in their order"
    log.info(f"Rendered {count / FRAME_RATE:.1f} s at {width}×{height}, {way}, to {file}")
