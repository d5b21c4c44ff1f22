"""Render a run's test views beside their photos, and score them."""

import sys
from collections.abc import Sequence

from arguments.parser import Configuration
from arguments.rerender import RERENDER


def _work(config: Configuration) -> None:
    from training.renders import rerender  # here, so that --help does not wait for torch

    rerender(config)


def main(argv: Sequence[str] | None = None) -> int:
    return RERENDER.run(argv, _work)


if __name__ == "__main__":
    sys.exit(main())
