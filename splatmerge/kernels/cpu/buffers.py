"""Memory that serves one call after another."""

import math

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE = 64  # bytes
HEADROOM = 1.25  # of a buffer that grows, so that it seldom has to


class Buffers:
    """Named arrays that are kept, as the first touch of fresh memory costs more than most kernels' work."""

    def __init__(self) -> None:
        self._bytes: dict[str, np.ndarray] = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        """An array that holds anything."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._bytes or len(self._bytes[name]) < size:
            room = np.empty(int(HEADROOM * size) + CACHE_LINE, np.uint8)
            self._bytes[name] = room[-room.ctypes.data % CACHE_LINE :]
        return self._bytes[name][:size].view(dtype).reshape(shape)
