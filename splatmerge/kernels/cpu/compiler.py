"""The decorators that compile functions with Numba, and keep the result on disk."""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event

from splatmerge.utils.log import log

_IMPORT = re.compile(r"^from (splatmerge\.kernels[\w.]*) import", re.MULTILINE)
# Without Numba's runtime a function cannot allocate, but nor does it count references to its arrays.
_BARE: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True}


@cache
def _digest(module: str) -> str:
    """Of a module's source, and of the kernels' modules that it imports from."""
    modules, digest = [module], hashlib.sha256()
    for name in modules:
        source = Path(sys.modules[name].__file__ or "").read_text(encoding="utf-8")
        digest.update(source.encode())
        modules += sorted(set(_IMPORT.findall(source)) - set(modules))
    return digest.hexdigest()[:8]


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Numba's `njit`, cached on disk if there is anywhere to write."""

    def decorate(function: Callable[..., Any]) -> Any:
        # This names the cache's file. Numba alone would miss a change in a function from another module.
        function.__qualname__ += f"_{_digest(function.__module__)}"
        try:
            return njit(cache=True, error_model="numpy", **options)(function)
        except RuntimeError:  # neither the installation nor the home is writable
            return njit(error_model="numpy", **options)(function)

    return decorate


def kernel(function: Callable[..., Any]) -> Any:
    """A function for Python to call. It releases the GIL, and checks no index."""
    return compiled(nogil=True, **_BARE)(function)


def inline(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    options: Any = _BARE | {"forceinline": True, "no_cpython_wrapper": True, "error_model": "numpy"}
    return njit(**options)(function)


class _Notice(event.Listener):
    """Explains the wait, once. Numba reports no event for what it finds in its cache."""

    said = False

    def on_start(self, started: event.Event) -> None:
        if not self.said and started.data["dispatcher"].py_func.__module__.startswith("splatmerge."):
            self.said = True
            log.info("Compiling kernels for this CPU. Later runs will not need to.")

    def on_end(self, ended: event.Event) -> None:
        return


NOTICE = _Notice()
event.register("numba:compile", NOTICE)
