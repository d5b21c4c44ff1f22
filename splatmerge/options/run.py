"""What a training or merging run starts from, reports and saves."""

from dataclasses import dataclass

from splatmerge.options.option import check_values, option
from splatmerge.options.shipping import FORMAT_NAMES
from splatmerge.utils.errors import UserError

NO_VIEWER = "there is no network viewer"


@dataclass(frozen=True)
class RunOptions:
    """Run."""

    start_checkpoint: str | None = option(
        None, "the model to start from: a model folder, a PLY or a chkpntN.pth", metavar="MODEL"
    )
    resume: bool = option(
        False, "go on from the newest checkpoint in the run folder, with that run's options"
    )
    overwrite: bool = option(False, "replace the run that is in the run folder")
    test_iterations: tuple[int, ...] = option((7000, 30_000), "steps at which to score the model")
    save_iterations: tuple[int, ...] = option(
        (7000, 30_000), "steps at which to save a PLY, besides the last"
    )
    checkpoint_iterations: tuple[int, ...] = option(
        (), "steps at which to keep a checkpoint, besides the last"
    )
    checkpoint_minutes: float = option(
        5.0, "minutes between automatic checkpoints, each replacing the one before; 0 for none", minimum=0
    )
    autograd: bool = option(
        False, "step through PyTorch's autograd: slower, for changes that --loss cannot make"
    )
    tensorboard: bool = option(False, "also log the run's curves for TensorBoard, under OUT/tensorboard")
    ip: str = option("127.0.0.1", NO_VIEWER, ignored=True)
    port: int = option(6009, NO_VIEWER, ignored=True)
    disable_viewer: bool = option(False, NO_VIEWER, ignored=True)
    debug_from: int = option(-1, "the rasteriser has no debug mode", ignored=True)
    detect_anomaly: bool = option(False, "non-finite steps are always skipped and logged", ignored=True)


@dataclass(frozen=True)
class MergeRunOptions:
    """Before and after merging."""

    allow_mismatch: bool = option(False, "merge even if the input model does not look like the photos")
    tag_output: bool = option(
        False, "add the settings to the run folder's name, as in OUT_ITER_3000_DI_0_OI_0_MI_100_MPN_50000"
    )
    export: tuple[str, ...] = option(
        (),
        "also pack the result, beside its PLY, in these formats: compressed.ply, glb, sog, splat, spz. "
        "The first is the one that is shipped and scored; with --max_bytes it is sog by default",
        metavar="FORMAT",
        choices=FORMAT_NAMES,
    )


@dataclass(frozen=True)
class PhotoFreeOptions:
    """Merging without photos (no -s)."""

    cameras: str | None = option(
        None, "a cameras.json to take views from; by default the one beside the model, if any", metavar="FILE"
    )
    place_cameras: bool = option(False, "place cameras from the model alone, even beside a cameras.json")
    focus: tuple[float, ...] = option(
        (),
        "the part that matters most, in the input's coordinates: a sphere X Y Z RADIUS, or two opposite "
        "corners X Y Z X Y Z. Most views show it, and the rest of the model gets coarser",
    )
    teacher_views: int | None = option(
        None, "renders of the input to learn from; the default depends on the device and the model", minimum=1
    )
    teacher_size: int | None = option(
        None, "their longer side in pixels; the default depends on the device", minimum=16, maximum=4096
    )

    def __post_init__(self) -> None:
        check_values(self)
        if len(self.focus) not in (0, 4, 6) or (len(self.focus) == 4 and self.focus[3] <= 0):
            raise UserError("--focus takes X Y Z RADIUS, with a radius above 0, or two corners X Y Z X Y Z.")
        if self.cameras and self.place_cameras:
            raise UserError("Give --cameras or --place_cameras, not both.")
