"""How, and on what, a model is rendered."""

from dataclasses import dataclass

from splatmerge.options.option import option

MAX_SEED = 2**31 - 1  # leaves room to combine a seed with a step in 64 bits
ANY_VIEWER = "any"
VIEWER_NAMES = ("playcanvas", "supersplat", "spark", "babylon", "cesium", "reference")


@dataclass(frozen=True)
class DeviceOptions:
    """Device and output."""

    device: str = option(
        "auto", "auto, cpu, cuda or cuda:N; auto takes the GPU if there is one", metavar="DEVICE"
    )
    seed: int = option(0, "seed of every random choice", minimum=0, maximum=MAX_SEED)
    quiet: bool = option(False, "print only warnings and errors")


@dataclass(frozen=True)
class PipelineOptions(DeviceOptions):
    """Device and rendering."""

    rasterizer: str = option(
        "native",
        "inria uses an installed diff-gaussian-rasterization, for rendering and plain training",
        choices=("native", "inria"),
    )
    viewer: str | None = option(
        None,
        "train for and draw as this viewer; by default any for a run that ships a file other than a .ply, "
        "and otherwise reference",
        choices=(ANY_VIEWER, *VIEWER_NAMES),
    )
    antialiasing: bool = option(False, "use the opacity-compensating screen filter of Mip-Splatting")
    filter_variance: float | None = option(
        None,
        "antialias with a filter of this many px², such as 0.1 for LichtFeld's mip mode; "
        "by default the model's own, or 0.3",
        minimum=0.001,
    )
    convert_SHs_python: bool = option(False, "the rasteriser computes the same colours", ignored=True)
    compute_cov3D_python: bool = option(False, "the rasteriser computes the same covariances", ignored=True)
    debug: bool = option(False, "the rasteriser has no debug mode", ignored=True)
