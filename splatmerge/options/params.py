"""The values that the user passes to functions of their own."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from splatmerge.utils.errors import UserError


class Params(dict[str, Any]):
    """The type of an option that holds numbers, switches and text by name. It is never changed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        return " ".join(self.words())

    def words(self) -> list[str]:
        """As NAME=VALUE, in a form that `of` reads back."""
        return [f"{name}={_typed(value)}" for name, value in self.items()]

    @classmethod
    def of(cls, given: Any, where: str) -> "Params":
        """From a mapping, or from words of the form NAME=VALUE."""
        if not isinstance(given, Mapping):
            words = given if isinstance(given, list | tuple) else [given]
            for word in (word for word in words if not isinstance(word, str) or "=" not in word):
                raise UserError(f"{where} takes names with values, as in weight=0.01, not {word!r}.")
            given = {name: _read(text) for name, _, text in (word.partition("=") for word in words)}
        return cls({name: _checked(name, given[name], where) for name in sorted(given, key=str)})


def _read(text: str) -> Any:
    """A number, true, false, null or quoted text; anything else is text as it stands."""
    for parse in (json.loads, float):  # JSON has no .5
        with suppress(ValueError):
            value = parse(text.lower() if text in ("True", "False") else text)
            return text if isinstance(value, list | dict) else value
    return text


def _typed(value: Any) -> str:
    return value if isinstance(value, str) and _read(value) == value else json.dumps(value)


def _checked(name: Any, value: Any, where: str) -> Any:
    if not (isinstance(name, str) and name.isidentifier()):
        raise UserError(f"{name!r} in {where} cannot name a keyword of a function.")
    if getattr(value, "shape", None) == ():  # NumPy's and torch's own numbers
        value = value.item()
    if isinstance(value, str) and "e" in value.lower() and isinstance(_read(value), float):
        value = _read(value)  # YAML reads 1e-4 as text
    if not isinstance(value, str | int | float | None):
        raise UserError(
            f"{name} in {where} must be a number, true or false, or text, not a {type(value).__name__}. "
            "From Python, pass other values with functools.partial."
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{name} in {where} must be finite, not {value}.")
    return value
