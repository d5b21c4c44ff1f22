"""The folder for what is kept between commands, and can be made again."""

import os
from pathlib import Path


def cache_root() -> Path:
    """$XDG_CACHE_HOME/splatmerge, which is under ~/.cache by default."""
    # Unlike Path.home, os.path.expanduser does not raise for an account without a home.
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root) / "splatmerge"
