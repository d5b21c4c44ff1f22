"""Self-contained compute packages. Each CUDA kernel has a plain twin beside it."""

from splatmerge.aliases import adopt

adopt(__name__)
