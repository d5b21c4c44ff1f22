"""Convert a model to another file format: python export.py IN OUT."""

import sys
from collections.abc import Sequence

from arguments.export import EXPORT, ExportOptions, ExportPaths
from utils.command import run_command


def _export(argv: Sequence[str] | None) -> None:
    configuration = EXPORT.parse(argv)
    from training.convert import convert  # after parsing, so that --help does not wait for torch

    convert(configuration[ExportPaths], configuration[ExportOptions])


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _export(argv))


if __name__ == "__main__":
    sys.exit(main())
