"""The demo, batch experiments and benchmarks."""

import splatmerge  # noqa: F401 (it finds the modules that have left this folder)
