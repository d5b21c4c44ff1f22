"""Stands in for the package in src/, so that a checkout runs without being installed."""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(
    "splatmerge", Path(__file__).resolve().parent / "src" / "splatmerge" / "__init__.py"
)
sys.modules["splatmerge"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["splatmerge"])

if __name__ == "__main__":
    from splatmerge.__main__ import main

    sys.exit(main())
