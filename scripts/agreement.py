"""`splatmerge compare`, from a checkout."""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from splatmerge.commands import run
from splatmerge.evaluation.orbit import *  # noqa: F403 (these names were released here)


def main(argv: Sequence[str] | None = None) -> int:
    return run("compare", argv)


if __name__ == "__main__":
    sys.exit(main())
