"""The options of train.py and train_merge.py."""

from splatmerge.arguments.field import FieldOptions
from splatmerge.arguments.merge import MERGE_DEFAULTS, MergeOptions
from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.arguments.parser import Command
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.arguments.run import MergeRunOptions, PhotoFreeOptions, RunOptions
from splatmerge.arguments.shipping import ShippingOptions

TRAIN = Command(
    "train",
    "Train a 3D Gaussian Splatting model of a scene, by the reference recipe.",
    (ModelOptions, FieldOptions, RunOptions, PipelineOptions, OptimizationOptions),
)
MERGE = Command(
    "merge",
    "Make a trained 3D Gaussian Splatting model smaller by learned merging, with its photos or without.",
    (
        *(ModelOptions, MergeOptions, ShippingOptions, FieldOptions, RunOptions, MergeRunOptions),
        *(PhotoFreeOptions, PipelineOptions, OptimizationOptions),
    ),
    defaults={**MERGE_DEFAULTS, "test_iterations": (), "save_iterations": ()},
    ignored={
        "opacity_reset_interval": "a merge never resets opacities",
        **dict.fromkeys(
            ("densify_from_iter", "densify_until_iter"),
            "a merge densifies only after each round, for --densify_interval steps",
        ),
    },
)
