"""Progress bars."""

import sys

from tqdm import tqdm

from splatmerge.utils.command import is_quiet

TERMINAL_SECONDS = 0.2
FILE_SECONDS = 30.0  # a redirected bar is appended, not redrawn, and would flood a job's log


def progress_bar(label: str, total: int, *, unit: str, initial: int = 0) -> tqdm:
    """A bar on stderr with the time left; silent under --quiet."""
    seconds = TERMINAL_SECONDS if sys.stderr.isatty() else FILE_SECONDS
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        disable=is_quiet(),
        dynamic_ncols=True,
        mininterval=seconds,
        miniters=1,
    )
