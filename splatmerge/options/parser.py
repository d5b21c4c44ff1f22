"""From a command line to groups of options: defaults < stored configuration < --yaml FILE < flags."""

import argparse
import difflib
import inspect
import logging
import shlex
import sys
import textwrap
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from splatmerge.options.option import Bytes, Option, as_typed, options_of
from splatmerge.options.params import Params
from splatmerge.options.stored import Hints, is_nest_yaml, read_options
from splatmerge.utils.command import run_command, set_quiet
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

Group = TypeVar("Group")

HELP_WIDTH = 78  # as argparse wraps the rest on a plain terminal
YAML_HELP = (
    "read options from a YAML file of `name: value` lines, such as a run's config.yaml; flags override it. "
    "Or the YAML of a NeST splatting model, to open it"
)


@dataclass(frozen=True)
class Command:
    """A command's name and the dataclasses that hold its options."""

    name: str
    description: str
    example: str  # the arguments of a typical call
    groups: tuple[type, ...]
    main: str = ""  # the options that --help shows, if not all; --help_all shows the rest too
    without: Collection[str] = ()  # options of the groups that would do nothing here, and are not taken
    ignored: Mapping[str, str] = field(default_factory=dict)  # likewise, but the reference takes them: why
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where they differ from the groups' own
    scheduled: Collection[str] = ()  # options whose default is chosen for each run

    @cached_property
    def options(self) -> dict[str, Option]:
        return {
            option.name: replace(
                option,
                default=self.defaults.get(option.name, option.default),
                help=self.ignored.get(option.name, option.help),
                ignored=option.ignored or option.name in self.ignored,
                scheduled=option.name in self.scheduled,
            )
            for group in self.groups
            for option in options_of(group)
            if option.name not in self.without
        }

    @property
    def default_values(self) -> dict[str, Any]:
        return {name: option.default for name, option in self.options.items()}

    def flags_in(self, group: type) -> list[Option]:
        """The options of a group that this command takes as flags."""
        return [self.options[o.name] for o in options_of(group) if o.name in self.options and not o.position]

    def unknown(self, name: str) -> str:
        """What to say of a `name` that is no option."""
        close = difflib.get_close_matches(name, self.options, n=1)
        advice = f"Did you mean {close[0]}?" if close else "--help_all lists the options."
        return f"not an option of {self.name}. {advice}"

    def parse(self, argv: Sequence[str] | None = None) -> "Configuration":
        """Read a command line (sys.argv by default). Raises UserError, or SystemExit for --help."""
        words = self._joined(sys.argv[1:] if argv is None else argv)
        flags = vars(self._parser(show_all="--help_all" in words).parse_args(words))
        options = self.options
        file = flags.pop("yaml", None)
        nest_yaml = Path(file) if file and is_nest_yaml(Path(file)) else None
        given = {} if file is None or nest_yaml else self._read_yaml(Path(file))
        self.refuse_stored_code(given, flags, file)
        if "params" in flags:  # a flag overrides only the one that it names
            flags["params"] = given.get("params", Params()).words() + flags["params"]
        given |= {name: options[name].convert(value) for name, value in flags.items()}
        return Configuration(self, self.default_values | given, frozenset(given), nest_yaml)

    def _joined(self, argv: Sequence[str]) -> list[str]:
        """With the numbers of an option that takes several as one word, or argparse would take paths too."""
        flags = {option.flag for option in self.options.values() if option.several}
        words: list[str] = []
        for word in argv:
            if word.isdecimal() and len(words) > 1 and words[-2] in flags:
                words[-1] += f" {word}"
            else:
                words.append(word)
        return words

    def refuse_stored_code(
        self, stored: Mapping[str, Any], flags: Container[str], source: str | Path
    ) -> None:
        """A file that came with a model must not be able to run code."""
        for name, option in self.options.items():
            if name not in flags and option.names_code(stored.get(name)):
                raise UserError(
                    f"{source} names code for {name}, and code is run only when the command line names it. "
                    f"If you trust it, add {shlex.join([option.flag, stored[name]])}"
                )

    def run(self, argv: Sequence[str] | None, work: Callable[["Configuration"], int | None]) -> int:
        """Check a command line, pass it to `work`, and return the exit status."""

        def parse_and_work() -> int | None:
            config = self.parse(argv)
            set_quiet(config.values.get("quiet", False))
            for group in self.groups:
                config[group]  # groups check their own combinations
            for name, option in self.options.items():
                if option.ignored and config.values[name] != option.default:
                    level = logging.WARNING if name in self.ignored else logging.INFO  # those work elsewhere
                    log.log(level, f"{option.flag} has no effect: {option.help}.")
            return work(config)

        return run_command(parse_and_work)

    def _read_yaml(self, path: Path) -> dict[str, Any]:
        options, values = self.options, read_options(path, self.without)
        for name in values.keys() - options.keys():
            raise UserError(f"{path} sets {name!r}, which is {self.unknown(name)}")
        return {name: options[name].convert(value, path) for name, value in values.items()}

    def _parser(self, show_all: bool) -> argparse.ArgumentParser:
        parser = _Parser(
            description=textwrap.fill(self.description, HELP_WIDTH),
            epilog=f"Example:\n  %(prog)s {self.example}\n\nA switch --x is turned off by --no_x.",
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        words = []
        for place in (option for option in self.options.values() if option.position):
            nargs, form = ("+", "{}...") if place.many else ("?", "[{}]") if place.optional else (None, "{}")
            parser.add_argument(place.name, metavar=place.position, help=place.help, nargs=nargs)
            words.append(form.format(place.position))
        parser.usage = " ".join(["%(prog)s", *words, "[options]"])
        shown = self.options.keys() | {"yaml"} if show_all or not self.main else self.main.split()
        parser.add_argument("--help_all", action="help", help="show every option")
        parser.add_argument(
            "--yaml", metavar="FILE", help=YAML_HELP if "yaml" in shown else argparse.SUPPRESS
        )
        for group in self.groups:
            section = parser.add_argument_group(group_title(group))
            for option in self.flags_in(group):
                _add_flag(section, option, option.name in shown)
        return parser


@dataclass(frozen=True)
class Configuration:
    """The value of each of a command's options. `configuration[ModelOptions]` gives one group."""

    command: Command
    values: Mapping[str, Any]
    given: frozenset[str]  # the names that the user set, by flag or --yaml
    nest_yaml: Path | None = None  # a --yaml that describes the input model, and sets no options

    def __getitem__(self, group: type[Group]) -> Group:
        return group_of(group, self.values)

    @property
    def chosen(self) -> dict[str, Any]:
        """The values that the user set."""
        return {name: self.values[name] for name in self.given}

    @property
    def hints(self) -> Hints:
        return Hints(self.nest_yaml, self.chosen.get("method"))

    def with_stored(self, stored: Mapping[str, Any], source: str | Path) -> "Configuration":
        """Stored values in place of those that the user did not set. Unknown names are passed over."""
        options = self.command.options
        names = (stored.keys() & options.keys()) - self.given
        return self.with_values(**{name: options[name].convert(stored[name], source) for name in names})

    def with_values(self, **values: Any) -> "Configuration":
        """With values that the program has worked out."""
        return replace(self, values={**self.values, **values})


def group_of(group: type[Group], values: Mapping[str, Any]) -> Group:
    """A group of options with these `values`, and its defaults for the rest. It checks them."""
    return group(**{o.name: values[o.name] for o in options_of(cast(type, group)) if o.name in values})


def group_title(group: type) -> str:
    """The first line of the group's docstring."""
    return inspect.cleandoc(group.__doc__ or group.__name__).splitlines()[0].rstrip(".")


def describe(option: Option) -> str:
    """An option's help, with whether it is honoured."""
    return "no effect: " * option.ignored + option.help


def shown_default(option: Option) -> str:
    """The default as one would type it; empty if there is nothing to say."""
    if option.default is None or option.default is False or option.ignored or option.scheduled:
        return ""
    if option.default is True:
        return "on"
    return as_typed(option.default)


def value_name(option: Option) -> str:
    """What stands for the option's value in help."""
    if option.choices and not option.metavar:
        return "{" + ",".join(map(str, option.choices)) + ",FILE.py:FUNCTION" * option.code + "}"
    return option.metavar or {int: "N", float: "X", Path: "PATH", Bytes: "SIZE"}.get(option.kind, "TEXT")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. --help_all lists the options.")


def _add_flag(section: argparse._ArgumentGroup, option: Option, shown: bool) -> None:
    flags = [option.flag, option.short] if option.short else [option.flag]
    default = shown_default(option)
    text = (describe(option) + (f" (default: {default})" if default else "")).replace("%", "%%")
    text = text if shown else argparse.SUPPRESS
    if option.kind is bool:
        section.add_argument(*flags, action="store_true", help=text)
        section.add_argument(
            option.opposite_flag, dest=option.name, action="store_false", help=argparse.SUPPRESS
        )
    elif option.kind is Params:
        section.add_argument(*flags, dest=option.name, action="append", metavar=option.metavar, help=text)
    else:
        section.add_argument(
            *flags,
            nargs="+" if option.many else None,
            metavar=value_name(option) + " [N ...]" * option.several,
            help=text,
        )
