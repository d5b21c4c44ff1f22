"""Make trained 3D Gaussian Splatting scenes smaller by learned merging. docs/library.md is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

from splatmerge.aliases import ROOT, install

# A wheel has the project's folders inside this package. A checkout has them at its root, as 3DGS forks do.
__path__ = list(dict.fromkeys((str(ROOT), *__path__)))
install()

from splatmerge.utils.errors import UserError as UserError  # noqa: E402
from splatmerge.utils.version import VERSION as __version__  # noqa: E402, F401

if TYPE_CHECKING:
    from splatmerge.library.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """The library's names load torch when one is first used, so that --help need not wait for it."""
        if (name.startswith("__") and name != "__all__") or (ROOT / name).is_dir():
            raise AttributeError(f"module 'splatmerge' has no attribute {name!r}")
        return getattr(importlib.import_module("splatmerge.library.public"), name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
