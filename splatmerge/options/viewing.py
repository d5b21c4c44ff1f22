"""The options of the commands that draw a model: render, rerender and view."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splatmerge.options.field import METHODS
from splatmerge.options.model import ModelOptions
from splatmerge.options.optimization import DEPTH_RATIO
from splatmerge.options.option import option
from splatmerge.options.parser import Command
from splatmerge.options.pipeline import DeviceOptions, PipelineOptions
from splatmerge.options.stored import read_yaml
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log


@dataclass(frozen=True)
class RenderOptions:
    """Views to render."""

    iteration: int = option(-1, "the saved step to render; -1 is the highest", minimum=-1)
    skip_train: bool = option(False, "do not render the training views")
    skip_test: bool = option(False, "do not render the test views")
    cameras: str | None = option(
        None, "render the entries of this cameras.json instead; no scene is needed", metavar="FILE"
    )
    output_dir: str | None = option(
        None,
        "where the images go; by default the model folder, or with --cameras its cameras/ours_N/renders",
        metavar="DIR",
    )
    video: str | None = option(
        None,
        "instead of images, write this video along a smooth path through the cameras; no scene is needed",
        metavar="FILE.mp4",
    )
    video_seconds: float | None = option(
        None, "its length; by default what the path takes at a calm pace", minimum=0.1, maximum=3600
    )
    detect_settings: bool = option(
        False,
        "draw the model with the background, antialiasing and principal point that fit the training photos "
        "best, as a merge does; otherwise the run only says if they differ",
    )
    maps: bool = option(
        False, "for surfels, also write vis/depth_N.tiff and vis/normal_N.png beside the renders"
    )
    depth_ratio: float = option(0.0, f"{DEPTH_RATIO}; by default as in training", minimum=0, maximum=1)
    skip_mesh: bool = option(False, "no mesh is made", ignored=True)

    def __post_init__(self) -> None:
        if self.skip_train and self.skip_test and self.cameras is None:
            raise UserError("--skip_train with --skip_test leaves nothing to render. Leave one of them out.")
        if self.video is None and self.video_seconds:
            raise UserError("--video_seconds goes with --video FILE.mp4.")
        if self.video is not None and Path(self.video).suffix.lower() != ".mp4":
            raise UserError(
                f"--video writes an MP4 file, so its name must end in .mp4, unlike {self.video!r}."
            )
        if self.video and (self.maps or self.output_dir):
            raise UserError("--maps and --output_dir are for images. Leave them out, or --video.")


RENDER = Command(
    "render",
    "Render a model's training and test views, or the cameras of a file, to PNG images or a video.",
    "-m output/small --skip_train",
    (ModelOptions, RenderOptions, PipelineOptions),
    main="source_path model_path resolution iteration skip_train skip_test cameras output_dir "
    "video detect_settings maps device",
    without=("seed",),
)


@dataclass(frozen=True)
class RerenderOptions:
    """Test views to render again."""

    checkpoint_dir: str = option("", "the run folder, or a model file in it", metavar="DIR")
    stride: int = option(1, "render every N-th test view", minimum=1)
    iteration: int = option(-1, "the saved step to render; -1 is the highest", minimum=-1)
    method: str | None = option(
        None,
        "stop unless the model has this colour model; of a NeST model that does not record it, name it",
        choices=METHODS,
    )
    output_dir: str | None = option(
        None, "where the images go; by default rerender_stride_N in the run folder", metavar="DIR"
    )


class _RerenderCommand(Command):
    """Its --yaml may be the file that the model was trained with."""

    def _read_yaml(self, path: Path) -> dict[str, Any]:
        options, values = self.options, read_yaml(path)
        used = [name for name in values if name in options]
        log.info(f"Of {path}, these options bear on rendering: {', '.join(used) or 'none'}.")
        return {name: options[name].convert(values[name], path) for name in used}


RERENDER = _RerenderCommand(
    "rerender",
    "Render a run's test views beside their photos, and score them.",
    "--checkpoint_dir output/small --stride 5",
    (RerenderOptions, ModelOptions, PipelineOptions),
    main="checkpoint_dir stride iteration method output_dir source_path eval device yaml",
    without=("seed",),
)


@dataclass(frozen=True)
class ViewOptions:
    """Viewer."""

    model: str = option("", "a model folder or file; a merge's folder brings its input too", position="MODEL")
    second_model: str | None = option(None, "a model to flip to", position="MODEL2")
    host: str = option(
        "127.0.0.1",
        "the address to listen on; there is no password, so prefer an SSH tunnel",
        metavar="ADDRESS",
    )
    port: int = option(8080, "the port; if it is taken, the next free one", minimum=0, maximum=65535)
    white_background: bool = option(
        False, "render over white; by default as the model was trained", short="-w"
    )


VIEW = Command(
    "view",
    "Orbit a model in a browser, and flip between two.",
    "output/small",
    (ViewOptions, DeviceOptions),
    without=("seed",),
)
