"""Train a 3D Gaussian Splatting model of a scene, by the reference recipe."""

import sys
from collections.abc import Sequence

from arguments.field import FieldOptions
from arguments.model import ModelOptions
from arguments.optimization import OptimizationOptions
from arguments.parser import Command, Configuration
from arguments.pipeline import PipelineOptions
from arguments.run import RunOptions

COMMAND = Command(
    "train", __doc__, (ModelOptions, FieldOptions, RunOptions, PipelineOptions, OptimizationOptions)
)


def _work(config: Configuration) -> int:
    from training.train_job import train  # here, so that --help does not wait for torch

    return train(config)


def main(argv: Sequence[str] | None = None) -> int:
    return COMMAND.run(argv, _work)


if __name__ == "__main__":
    sys.exit(main())
