"""What `splatmerge info` describes, and in which form."""

import argparse
from dataclasses import dataclass

from splatmerge.arguments.option import Option, option, options_of
from splatmerge.arguments.parser import Command


@dataclass(frozen=True)
class InfoPath:
    """The positional argument."""

    model: str = option("", "a model file or folder", metavar="FILE")


@dataclass(frozen=True)
class InfoOptions:
    """Description."""

    json: bool = option(False, "print one JSON object in place of the table")


class _InfoCommand(Command):
    """Takes InfoPath by position."""

    @property
    def options(self) -> dict[str, Option]:
        return super().options | {path.name: path for path in options_of(InfoPath)}

    def _parser(self) -> argparse.ArgumentParser:
        parser, (path,) = super()._parser(), options_of(InfoPath)
        parser.usage = "%(prog)s FILE [options]"
        parser.add_argument(path.name, metavar=path.metavar, help=path.help)
        return parser


INFO = _InfoCommand("info", "Print a model's format, count, bands, bounds and bytes.", (InfoOptions,))
