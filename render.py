"""Render a model's training and test views, or the cameras of a file, to PNG images."""

import sys
from collections.abc import Sequence

from arguments.model import ModelOptions
from arguments.parser import Command, Configuration
from arguments.pipeline import PipelineOptions
from arguments.render import RenderOptions

COMMAND = Command("render", __doc__, (ModelOptions, RenderOptions, PipelineOptions))


def _work(config: Configuration) -> None:
    from training.renders import render_model  # here, so that --help does not wait for torch

    render_model(config)


def main(argv: Sequence[str] | None = None) -> int:
    return COMMAND.run(argv, _work)


if __name__ == "__main__":
    sys.exit(main())
