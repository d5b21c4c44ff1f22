"""The options that take a function of the user's, and passing `params` to those that declare them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.user_code import functions_beside, is_function_name, name_of, user_function

Group = TypeVar("Group")

# What each is called with, by position.
ARGUMENTS = {
    "loss": ("image", "target"),
    "merge_score": ("gaussians", "views"),
    "strategy": ("rows", "request"),
    "pair_cost": ("gaussians", "scores", "a", "b", "similarity"),
    "regulariser": ("gaussians", "step"),
    "densify": ("rows", "request"),
}


def _code_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name in ARGUMENTS
        if callable(value := values.get(name)) or (isinstance(value, str) and is_function_name(value))
    }


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # torch's own functions have none
        return inspect.signature(lambda *arguments: None)


def _keywords(function: Callable[..., Any], positions: int) -> set[str]:
    """The names that `function` declares after the arguments that it gets by position."""
    return {
        one.name
        for place, one in enumerate(_signature(function).parameters.values())
        if one.kind is one.KEYWORD_ONLY or (one.kind is one.POSITIONAL_OR_KEYWORD and place >= positions)
    }


def _bound(option: str, given: Any, params: Mapping[str, Any]) -> Callable[..., Any]:
    function, arguments = user_function(given), ARGUMENTS[option]
    own = {name: params[name] for name in _keywords(function, len(arguments)) & params.keys()}
    try:
        _signature(function).bind(*arguments, **own)
    except TypeError as error:
        raise UserError(
            f"{name_of(function)} cannot be called as {option}({', '.join(arguments)}): {error}. "
            "Any further argument needs a default, or a value from --param."
        ) from None
    return partial(function, **own) if own else function


def functions_in(group: object, params: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """The user's functions in a group of options, by option. Each has the `params` that it takes."""
    return {name: _bound(name, given, params) for name, given in _code_in(vars(group)).items()}


def with_functions(group: Group, params: Mapping[str, Any]) -> Group:
    """The group with those functions in place of their names."""
    return replace(group, **functions_in(group, params))  # type: ignore[type-var]


def check_functions(values: Mapping[str, Any]) -> None:
    """Refuse a function that cannot be called, and a parameter whose name must be a slip.

    One that another function in the same file takes is allowed, as a sweep may try both functions.
    """
    code, params, declared = _code_in(values), values.get("params", {}), set[str]()
    for option, given in code.items():
        _bound(option, given, params)
        for function in [given] if callable(given) else functions_beside(given):
            declared |= _keywords(function, len(ARGUMENTS[option]) if callable(given) else 2)
    if code and (unknown := params.keys() - declared):
        known = f"They take {', '.join(sorted(declared))}." if declared else "They take none."
        raise UserError(f"None of your functions takes the parameter {min(unknown)}. {known}")


def warn_of_unused(values: Mapping[str, Any]) -> None:
    """Say so if a parameter or a function of the user's will play no part in a run."""
    code = _code_in(values)
    taken = set[str]().union(*(_keywords(user_function(f), len(ARGUMENTS[o])) for o, f in code.items()))
    for name in sorted(values.get("params", {}).keys() - taken):
        log.warning(f"No function of this run takes the parameter {name}.")
    if "densify" in code and values.get("densify_interval") == 0:
        log.warning("A merge calls --densify only in the --densify_interval steps between rounds: give some.")
    if "pair_cost" in code and values["strategy"] in ("prune", "legacy"):
        log.warning(f"--strategy {values['strategy']} does not use --pair_cost.")
