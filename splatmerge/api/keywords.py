"""A function's keyword arguments, checked as the command's flags are."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from splatmerge.options.blocks import WHERE
from splatmerge.options.model import ModelOptions
from splatmerge.options.parser import Command, Group
from splatmerge.options.run import RunOptions
from splatmerge.utils.errors import UserError

# Options about a run's folder and processes, which a function that returns its result has no use for.
_FILES = {"source_path", "model_path", "quiet", "tag_output", "export", *WHERE}
_FILES |= vars(RunOptions()).keys() - {"autograd"}
SCENE_KEYWORDS = {*vars(ModelOptions()), "device", "seed"} - _FILES - {"sh_degree"}


def checked_keywords(
    command: Command, keywords: Mapping[str, Any], function: str, only: Collection[str] | None = None
) -> dict[str, Any]:
    """`keywords` in their options' types, less those that are None."""
    options, values = command.options, {}
    for name, value in keywords.items():
        if name not in options:
            raise UserError(f"{name} is {command.unknown(name)}")
        if name in _FILES or (only is not None and name not in only):
            raise UserError(f"{function}() does not take {name}.")
        if value is None:
            continue
        option = options[name]
        values[name] = option.convert(_plain(value))
        if option.ignored and values[name] != option.default:
            raise UserError(f"{function}() cannot honour {name}: {option.help}.")
    return values


def taken(group: type[Group], keywords: dict[str, Any]) -> Group:
    """A group of options that checks itself, with the values that are removed for it from `keywords`."""
    given = {name: keywords.pop(name, None) for name in vars(group())}
    return group(**{name: _plain(value) for name, value in given.items() if value is not None})


def _plain(value: Any) -> Any:
    """In place of NumPy's and torch's own types."""
    if isinstance(value, torch.device):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value
