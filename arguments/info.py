"""What `splatmerge info` describes, and in which form."""

from dataclasses import dataclass

from splatmerge.arguments.option import option
from splatmerge.arguments.parser import Command


@dataclass(frozen=True)
class InfoPath:
    """The positional argument."""

    model: str = option("", "a model file or folder", metavar="FILE")


@dataclass(frozen=True)
class InfoOptions:
    """Description."""

    json: bool = option(False, "print one JSON object in place of the table")
    level: int = option(0, "of a streamed SOG or a run with levels: 0 is the finest, and -1 the coarsest")


INFO = Command(
    "info", "Print a model's format, count, bands, bounds and bytes.", (InfoOptions,), positional=InfoPath
)
