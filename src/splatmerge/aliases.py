"""Other names for the project's modules: a checkout's short ones, and those of earlier releases.

A file is one module, whose own name starts with `splatmerge.`. Only a top-level name that Python has itself
found in this checkout becomes an alias, so another fork's `scene` and `utils` are never touched.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

PREFIX = "splatmerge."
_HERE = Path(__file__).resolve().parent
ROOT = _HERE.parents[1] if _HERE.parent.name == "src" and (_HERE.parents[1] / "utils").is_dir() else _HERE


def adopt(name: str) -> None:
    """Have a module that is being imported by a short `name` give way to the one of its full name."""
    if not name.startswith(PREFIX):
        sys.modules[name] = importlib.import_module(PREFIX + name)


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _moved(name: str) -> str:
    from splatmerge.old_names import MOVED

    parent, _, last = name.rpartition(".")
    return MOVED.get(name) or (f"{_moved(parent)}.{last}" if parent else name)


def _old_attribute(module: str, name: str) -> Any:
    """What `name` in the released `module` is now."""
    from splatmerge.old_names import RENAMED

    for source in RENAMED[module]:
        place, _, attribute = source.partition(":")
        old, _, new = attribute.partition("=")
        if old in ("", name) and not name.startswith("__"):
            namespace = vars(importlib.import_module(PREFIX + place))
            if (new or name) in namespace:
                return namespace[new or name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Alias(Loader):
    def __init__(self, name: str) -> None:
        self._name = name

    def exec_module(self, module: ModuleType) -> None:
        from splatmerge.old_names import RENAMED

        name, new = self._name, _moved(self._name)
        if name not in RENAMED or new == name:  # otherwise the empty `module` stays, as a view of others
            sys.modules[module.__name__] = module = importlib.import_module(PREFIX + new)
        if name in RENAMED:
            vars(module)["__getattr__"] = partial(_old_attribute, name)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        file = getattr(sys.modules.get(top), "__file__", None)
        if top == "splatmerge" and "." in rest:
            short, aliased = rest, False
        elif file and ROOT in Path(file).parents[1:2]:
            short, aliased = name, sys.modules[top].__name__.startswith(PREFIX)
        else:
            return None
        new = _moved(short)
        if (aliased or new != short) and (found := importlib.util.find_spec(PREFIX + new)):
            return ModuleSpec(name, _Alias(short), is_package=found.submodule_search_locations is not None)
        return None
