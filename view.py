"""Orbit a model in a browser, and flip between two."""

import sys
from collections.abc import Sequence

from arguments.parser import Configuration
from arguments.view import VIEW


def _work(config: Configuration) -> None:
    from training.viewer.server import serve  # here, so that --help does not wait for torch

    serve(config)


def main(argv: Sequence[str] | None = None) -> int:
    return VIEW.run(argv, _work)


if __name__ == "__main__":
    sys.exit(main())
