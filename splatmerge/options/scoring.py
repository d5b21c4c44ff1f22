"""The options of the commands that describe or score models: info, compare and metrics."""

from dataclasses import dataclass

from splatmerge.options.export import LEVEL_HELP
from splatmerge.options.model import ModelOptions
from splatmerge.options.option import option
from splatmerge.options.parser import Command
from splatmerge.options.pipeline import DeviceOptions, PipelineOptions
from splatmerge.options.vgg import WEIGHTS_HELP, VggOptions
from splatmerge.utils.errors import UserError


@dataclass(frozen=True)
class InfoOptions:
    """Description."""

    model: str = option("", "a model file or folder", position="FILE")
    json: bool = option(False, "print one JSON object in place of the table")
    level: int | None = option(None, LEVEL_HELP)


INFO = Command(
    "info",
    "Print a model's format, count, bands, bounds and bytes.",
    "small.sog",
    (InfoOptions,),
)


@dataclass(frozen=True)
class CompareOptions:
    """Comparing."""

    input: str = option("", "the model before reduction", position="A")
    models: tuple[str, ...] = option((), "files or run folders, in the same coordinates", position="B")
    cameras: str | None = option(
        None, "without -s, take the views of this cameras.json in place of an orbit", metavar="FILE"
    )
    axis: str = option("y", "the orbit's axis", choices=("x", "y", "z"))
    views: int = option(16, "views on the orbit", minimum=1, maximum=4096)
    size: int = option(400, "their side in pixels", minimum=1, maximum=4096)
    json: bool = option(False, "print JSON")
    crops: str | None = option(
        None, "write the places where the models differ most from the first, side by side", metavar="FILE.png"
    )
    crop_count: int = option(4, "how many places", minimum=1, maximum=64)
    crop_size: int | None = option(
        None, "their side in pixels; by default a quarter of the view's shorter side", minimum=1
    )

    def __post_init__(self) -> None:
        if self.crops is not None and not self.crops.lower().endswith(".png"):
            raise UserError(
                f"--crops writes a PNG file, so its name must end in .png, unlike {self.crops!r}."
            )


COMPARE = Command(
    "compare",
    "Score models against the first one, on an orbit that no reducer is given; with -s, against photos.",
    "scan.ply small.sog",
    (CompareOptions, ModelOptions, PipelineOptions, VggOptions),
    defaults={"eval": True},
    ignored={"model_path": "the models are given by position", "sh_degree": "each model keeps its own"},
    main="cameras axis views size json crops lpips source_path resolution device",
    without=("seed",),
)


@dataclass(frozen=True)
class MetricsOptions:
    """Models to score."""

    model_paths: tuple[str, ...] = option(
        (),
        "one or more folders that splatmerge render has rendered test views into",
        short="-m",
        metavar="DIR",
    )
    skip_lpips: bool = option(False, "leave LPIPS null; it is slow on a CPU and downloads 553 MB once")
    vgg_weights: str | None = option(None, WEIGHTS_HELP, metavar="FILE")


METRICS = Command(
    "metrics",
    "Score the test views that splatmerge render wrote: PSNR, SSIM and LPIPS.",
    "-m output/full output/small",
    (MetricsOptions, DeviceOptions),
    without=("seed",),
)
