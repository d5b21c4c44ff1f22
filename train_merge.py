"""Make a trained 3D Gaussian Splatting model smaller by learned merging, with its photos or without."""

import sys
from collections.abc import Sequence

from arguments.field import FieldOptions
from arguments.merge import MERGE_DEFAULTS, MergeOptions
from arguments.model import ModelOptions
from arguments.optimization import OptimizationOptions
from arguments.parser import Command, Configuration
from arguments.pipeline import PipelineOptions
from arguments.run import MergeRunOptions, PhotoFreeOptions, RunOptions
from utils.imports import lasting_objects

COMMAND = Command(
    "merge",
    __doc__,
    (
        ModelOptions,
        MergeOptions,
        FieldOptions,
        RunOptions,
        MergeRunOptions,
        PhotoFreeOptions,
        PipelineOptions,
        OptimizationOptions,
    ),
    defaults={**MERGE_DEFAULTS, "test_iterations": (), "save_iterations": ()},
)


def _work(config: Configuration) -> int:
    with lasting_objects():
        from training.merge_job import merge  # here, so that --help does not wait for torch

    return merge(config)


def main(argv: Sequence[str] | None = None) -> int:
    return COMMAND.run(argv, _work)


if __name__ == "__main__":
    sys.exit(main())
