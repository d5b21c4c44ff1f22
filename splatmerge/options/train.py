"""The options of the commands that make a model: train, merge, shrink, and the demo of them."""

from dataclasses import dataclass

from splatmerge.options.blocks import BLOCK_GROUPS
from splatmerge.options.field import FieldOptions
from splatmerge.options.merge import MERGE_DEFAULTS, MergeOptions
from splatmerge.options.model import ModelOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.options.option import option
from splatmerge.options.parser import Command
from splatmerge.options.pipeline import DeviceOptions, PipelineOptions
from splatmerge.options.publishing import PlacingOptions, PublishingOptions
from splatmerge.options.run import MergeRunOptions, PhotoFreeOptions, RunOptions
from splatmerge.options.shipping import DEFAULT_FORMAT, FORMAT_NAMES, ShippingOptions, TidyOptions
from splatmerge.options.vgg import VggOptions

TO_SIZE_OPTIONS = ("effort", "merge_rounds", "merge_share")  # of a merge's, those that training to a size has
NO_EVENTS = {"test_iterations": (), "save_iterations": ()}  # the reference's steps are for its own schedule

TRAIN = Command(
    "train",
    "Train a model of a scene: 3D Gaussians by the reference recipe, or surfels by that of 2DGS. With "
    "--target_points or --max_bytes, the model grows past that size and is merged down to it.",
    "-s DATA -m output/full --eval",
    (
        *(ModelOptions, MergeOptions, ShippingOptions, FieldOptions, RunOptions, MergeRunOptions),
        *(PipelineOptions, OptimizationOptions, VggOptions),
    ),
    main="source_path model_path images resolution eval white_background sh_degree target_points max_bytes "
    "effort perceptual export primitive start_checkpoint resume overwrite device antialiasing "
    "iterations yaml",
    without=vars(MergeOptions()).keys() - {"target_points", *TO_SIZE_OPTIONS}
    | {"allow_mismatch", "tag_output"},
    scheduled=("merge_rounds", "merge_share"),
)
MERGE = Command(
    "merge",
    "Make a trained 3D Gaussian Splatting model smaller by learned merging, with its photos or without.",
    "-s DATA --start_checkpoint output/full -m output/small --eval --keep 0.1",
    (
        *(ModelOptions, MergeOptions, ShippingOptions, FieldOptions, RunOptions, MergeRunOptions),
        *(PhotoFreeOptions, *BLOCK_GROUPS, PipelineOptions, OptimizationOptions, VggOptions),
    ),
    main="source_path model_path resolution eval keep target_points max_psnr_drop max_bytes effort strategy "
    "perceptual start_checkpoint resume overwrite export viewer cameras blocks device iterations yaml",
    without=("opacity_cull", "scale_cull", "field_from_iter"),
    ignored={
        "opacity_reset_interval": "a merge never resets opacities",
        **dict.fromkeys(
            ("densify_from_iter", "densify_until_iter"),
            "a merge densifies only after each round, for --densify_interval steps",
        ),
    },
    defaults=MERGE_DEFAULTS | NO_EVENTS,
    scheduled=("iterations", "merge_rounds", "merge_share"),
)


@dataclass(frozen=True)
class ShrinkOptions:
    """Shrinking."""

    source: str = option("", "a model's file or folder, or a folder of models", position="IN")
    target: str = option(
        "",
        "the file to write: .sog, .spz, .compressed.ply, .glb, .splat, .ply, or .html for a page; "
        "DIR/lod-meta.json or DIR/tileset.json for levels that stream; or a folder",
        position="OUT",
    )
    format: str = option(DEFAULT_FORMAT, "of the files, if OUT is a folder", choices=FORMAT_NAMES)
    report: bool = option(False, "write a page of figures and pictures beside each file, as FILE.html")
    destination: bool = option(
        False, "write the row in which each input Gaussian ends beside each file, as FILE.destination.npy"
    )
    overwrite: bool = option(False, "replace files that exist")
    allow_mismatch: bool = option(False, "go on even if the model does not look like the photos")


SHRINK = Command(
    "shrink",
    "Make a model smaller, with its photos (-s) or without. Give --max_bytes, --keep or --target_points.",
    "scan.ply small.sog --max_bytes 2MB",
    (
        *(ShrinkOptions, ShippingOptions, TidyOptions, PlacingOptions, PublishingOptions),
        *(MergeOptions, ModelOptions),
        *(PhotoFreeOptions, *BLOCK_GROUPS, PipelineOptions, OptimizationOptions, VggOptions),
    ),
    main="format report overwrite max_bytes box sphere drop_floaters upright rotate geo keep target_points "
    "min_psnr effort viewer perceptual source_path sh_degree cameras device iterations",
    without=MERGE.without,
    defaults=MERGE_DEFAULTS,
    scheduled=MERGE.scheduled,
    ignored={**MERGE.ignored, "model_path": "there is no run folder"},
)


@dataclass(frozen=True)
class DemoOptions:
    """Demo."""

    output: str = option(
        "output/demo", "the folder for the scene, both models and the picture", short="-o", metavar="DIR"
    )


DEMO = Command(
    "demo",
    "Run the whole job on a generated scene: train, merge, render and score, and draw the result.",
    "-o output/demo",
    (DemoOptions, DeviceOptions),
)
