"""Loading a function that the user names as file.py:function."""

import importlib.util
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_input


def is_function_name(text: str) -> bool:
    return re.fullmatch(r".+\.py:\w+", text) is not None


def absolute_name(name: str) -> str:
    """`name` with its file's path made absolute, so that it works from any directory."""
    file, _, function = name.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{function}"


def user_function(given: str | Callable[..., Any]) -> Callable[..., Any]:
    """The function that `given` is or names. Its file is run, and errors in it keep their traceback."""
    if callable(given):
        return given
    file, _, name = absolute_name(given).rpartition(":")
    if not Path(file).is_file():
        raise UserError(f"There is no {file} to take {name} from. Check the path in {given}.")
    note_input(Path(file))
    function = getattr(_module(Path(file), Path(file).stat().st_mtime_ns), name, None)
    if not callable(function):
        raise UserError(f"{file} has no function named {name}.")
    return function


def functions_beside(name: str) -> list[Callable[..., Any]]:
    """The function that `name` names, and the others that its file defines."""
    function, file = user_function(name), Path(absolute_name(name).rpartition(":")[0])
    module = _module(file, file.stat().st_mtime_ns)
    defined = (one for one in vars(module).values() if isinstance(one, FunctionType))
    return [function, *(one for one in defined if one.__module__ == module.__name__)]


def name_of(function: Callable[..., Any]) -> str:
    """A function of the user's, as a message names it."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)


@cache
def _module(file: Path, changed: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{file.stem}_{changed}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # it may import the files beside it, as a script can
    spec.loader.exec_module(module)
    return module
