"""Declaring an option as a dataclass field, and checking a value against that declaration."""

import math
import re
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from splatmerge.options.params import Params
from splatmerge.utils.errors import UserError
from splatmerge.utils.user_code import is_function_name


class Bytes(int):
    """The type of an option that takes a size: a number of bytes, or text such as 2MB."""


UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    Bytes: "a size such as 2MB, 1.5MiB, 500kB or 750000",
}


def option(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field that becomes the flag `--<field name>` and the YAML key `<field name>`.

    The field's type is bool, int, float, str, Path or Params, `X | None`, or `tuple[X, ...]` for one or more
    values. `X | tuple[X, ...]` is a number, of which several may be given; one alone stays a plain X.
    The `details` are the fields of `Option` that have defaults.
    """
    return field(default=default, metadata={"help": help, **details})


@dataclass(frozen=True)
class Option:
    """One declared option, with what its annotation says."""

    name: str
    default: Any
    kind: type  # of a single value
    many: bool
    optional: bool
    several: bool  # a tuple only if there is more than one value
    help: str
    short: str | None = None
    metavar: str | None = None
    position: str | None = None  # its name in the usage line, if it is given by position and has no flag
    choices: tuple | None = None
    minimum: float | None = None  # both limits are inclusive
    maximum: float | None = None
    ignored: bool = False  # it is accepted with a note, and `help` is the reason that the user sees
    code: bool = False  # besides its `choices` it takes `file.py:function`, or from Python the function
    percent: bool = False  # it reads 10% as 0.1
    scheduled: bool = False  # unless it is given, `recipes.schedule` chooses it for each run

    @property
    def flag(self) -> str:
        """Params are given one to a flag, which is therefore in the singular."""
        return f"--{self.name.removesuffix('s') if self.kind is Params else self.name}"

    @property
    def opposite_flag(self) -> str:
        """The flag that turns a switch off, for when a stored configuration has it on."""
        return f"--{self.name[3:]}" if self.name.startswith("no_") else f"--no_{self.name}"

    def convert(self, value: Any, source: str | Path | None = None) -> Any:
        """`value` in this option's type. `source` is the file that it came from, if any."""
        where = f"{self.name} in {source}" if source else self.flag
        if value is None and self.optional:
            return None
        if self.kind is Params:
            return Params.of(value, where)
        if self.several and isinstance(
            items := value.split() if isinstance(value, str) else value, list | tuple
        ):
            values = tuple(self._convert_one(item, where) for item in items or [value])
            return values if len(values) > 1 else values[0]
        if self.many:
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(self._convert_one(item, where) for item in items)
        return self._convert_one(value, where)

    def names_code(self, value: Any) -> bool:
        """Whether `value` stands for a function of the user's."""
        return self.code and (callable(value) or (isinstance(value, str) and is_function_name(value)))

    def _convert_one(self, value: Any, where: str) -> Any:
        if self.names_code(value):
            return value
        try:
            if self.percent and isinstance(value, str) and value.endswith("%"):
                value = _as_kind(value[:-1], float) / 100
            result = _as_kind(value, self.kind)
        except (ValueError, OverflowError):
            shown = (
                repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
            )
            raise UserError(f"{where} must be {KIND_NAMES[self.kind]}, not {shown}.") from None
        if self.choices is not None and result not in self.choices:
            known = ", ".join(map(str, self.choices)) + " or file.py:function" * self.code
            raise UserError(f"{where} must be one of {known}, not {result!r}.")
        if self.minimum is not None and result < self.minimum:
            raise UserError(f"{where} must be at least {self.minimum}, not {result}.")
        if self.maximum is not None and result > self.maximum:
            raise UserError(f"{where} must be at most {self.maximum}, not {result}.")
        return result


def _as_kind(value: Any, kind: type) -> Any:
    """Raises ValueError unless `value` plainly means a `kind`. Text is parsed: YAML reads 1e-4 as text."""
    if isinstance(value, bool) != (kind is bool) or not isinstance(value, str | Real | Path):
        raise ValueError(value)
    if kind in (str, Path):
        if "\0" in str(value):
            raise ValueError(value)
        return kind(str(value))
    if kind is Bytes:
        size = re.fullmatch(r"([0-9.e]+) *((?:[kmg]i?)?)b?", str(value).strip().lower())
        return _as_kind(round(float(size[1]) * UNITS[size[2]], 3) // 1 if size else None, int)
    if isinstance(value, Path) or (kind is int and not isinstance(value, str) and value % 1):
        raise ValueError(value)
    result = kind(value)
    if not math.isfinite(result):
        raise ValueError(value)
    return result


def as_typed(value: Any) -> str:
    """An option's value as one would type it."""
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


@cache
def options_of(group: type) -> tuple[Option, ...]:
    """The options that a dataclass declares, in order."""
    hints = get_type_hints(group)
    options = []
    for declared in fields(group):
        kind = hints[declared.name]
        optional, others = isinstance(kind, UnionType), []
        if optional:
            kind, *others = (part for part in get_args(kind) if part is not NoneType)
        many = get_origin(kind) is tuple
        kind = get_args(kind)[0] if many else kind
        options.append(
            Option(declared.name, declared.default, kind, many, optional, bool(others), **declared.metadata)
        )
    return tuple(options)


def check_values(group: Any, but: str = "") -> None:
    """Give a frozen group's values, `but` one, the checks and the types that flags get."""
    for declared in options_of(group.__class__):
        if declared.name != but:
            object.__setattr__(group, declared.name, declared.convert(getattr(group, declared.name)))
