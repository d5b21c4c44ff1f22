"""What export.py converts, and how."""

from dataclasses import dataclass

from splatmerge.options.field import PRIMITIVES
from splatmerge.options.option import option
from splatmerge.options.parser import Command
from splatmerge.options.publishing import PlacingOptions, PublishingOptions
from splatmerge.options.shipping import ShippingOptions, TidyOptions

LEVEL_HELP = (
    "of detail: 0 is the finest and -1 the coarsest; by default a streamed SOG's first, or a run's last"
)


@dataclass(frozen=True)
class ExportOptions:
    """Conversion."""

    source: tuple[str, ...] = option(
        (), "a model folder, PLY, SOG, SPZ, .glb, .splat or checkpoint; several are joined", position="IN"
    )
    target: str = option(
        "",
        "the file to write: .ply, .compressed.ply, .sog, .spz, .glb, .splat, .html, lod-meta.json or "
        "tileset.json",
        position="OUT",
    )
    iteration: int = option(-1, "the saved step to take from a model folder; -1 is the highest", minimum=-1)
    sh_degree: int | None = option(
        None,
        "cut or pad the spherical harmonics to this degree; by default it is kept, "
        "and a colour field is baked to degree 3",
        minimum=0,
        maximum=3,
    )
    axes: str = option(
        "x,y,z",
        "the new axes in terms of the old: x,-y,-z turns a model over, and x,z,-y goes "
        "from z-up to y-up; write --axes=-x,y,z if the first is negative",
        metavar="X,Y,Z",
    )
    clip: bool = option(False, "write a model that the format cannot hold, as closely as it can")
    antialiasing: bool = option(False, "mark the model as trained with antialiasing; no Gaussian changes")
    filter_variance: float | None = option(None, "likewise, with a filter of this many px²", minimum=0.001)
    cameras: str | None = option(
        None,
        "a cameras.json, to bake a colour field for and to find up by; by default the model folder's",
        metavar="FILE",
    )
    bake_iterations: int | None = option(
        None,
        "steps of tuning a baked field, or thin Gaussians, on the input's renders; "
        "by default 20,000 on a GPU, none on a CPU",
        minimum=0,
    )
    device: str = option("auto", "where a colour field is baked: auto, cpu, cuda or cuda:N", metavar="DEVICE")
    overwrite: bool = option(False, "replace OUT if it exists")
    level: int | None = option(None, LEVEL_HELP)
    primitive: str | None = option(
        None,
        "gaussian turns surfels into thin Gaussians, for viewers that know no others; "
        "SPZ, .glb and .splat always get those",
        choices=PRIMITIVES,
    )


EXPORT = Command(
    "export",
    "Convert a model, or several joined, to the format that OUT's suffix names.",
    "scan.ply scan.spz",
    (ExportOptions, ShippingOptions, TidyOptions, PlacingOptions, PublishingOptions),
    main="iteration sh_degree axes clip antialiasing cameras overwrite level primitive sog_version "
    "spz_version spz_axes box sphere drop_floaters upright scale rotate translate geo crs",
    without=("max_bytes", "pack_iterations"),
)
