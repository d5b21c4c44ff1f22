"""Which splatmerge this is, for the records of a run."""

import subprocess
from functools import cache

from splatmerge.aliases import ROOT

VERSION = "0.2.0"
COMMIT_FILE = "COMMIT"  # the wheel's record of what it was built from


@cache
def commit() -> str | None:
    """The git commit, with "-dirty" after it if files differ from that; None if nothing says."""
    if (ROOT / COMMIT_FILE).is_file():
        return (ROOT / COMMIT_FILE).read_text(encoding="ascii")
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        found = (ROOT / ".git").exists() and subprocess.run(command, cwd=ROOT, capture_output=True).stdout
    except OSError:  # no git
        return None
    return found.decode().strip() if found else None
