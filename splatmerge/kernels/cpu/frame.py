"""The buffers that one view is drawn in, and the passes over them. They serve again for the next view."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from splatmerge.kernels.cpu import blend
from splatmerge.kernels.cpu.binning import list_rows
from splatmerge.kernels.cpu.project import COLUMNS, Screen, project
from splatmerge.kernels.cpu.source import Source, table_of
from splatmerge.kernels.cpu.threads import in_parts, parts_for
from splatmerge.kernels.cpu.view import View
from splatmerge.kernels.rasterizer.interface import Colour

CACHE_LINE = 64  # bytes
HEADROOM = 1.25  # of a buffer that grows, so that it seldom has to
LEAST_ROWS, LEAST_ENTRIES = 4096, 2048  # for a thread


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


class Frame:
    """Call `project` and then `blend`. The other passes may follow."""

    screen: Screen
    lists: blend.Lists

    def __init__(self) -> None:
        self._buffers = Buffers()

    def project(self, view: View, sources: Sequence[Source], gates: Tensor | None = None) -> None:
        """Put the rows of all `sources` on the screen, one after another. `gates` [N] are for them all."""
        count, get = sum(len(source.means) for source in sources), self._buffers.get
        table, tiles = get("table", (count, COLUMNS)), get("tiles", (count, 4), np.int16)
        self.screen = Screen(table, tiles, np.zeros(count, np.int32), get("keys", (count,), np.int64))
        self._view, self._drawn, offset = view, 0, 0
        for source in sources:
            own = slice(offset, offset + len(source.means))
            screen, parts = (
                Screen(*(array[own] for array in self.screen)),
                parts_for(len(source.means), LEAST_ROWS),
            )
            for first, end in in_parts(project, parts, view, source, table_of(gates)[own], screen, offset):
                self.screen.keys[self._drawn : self._drawn + end - first] = screen.keys[first:end]
                self._drawn += end - first
            offset = own.stop

    def _list(self) -> blend.Lists:
        view, keys, tiles = self._view, self.screen.keys[: self._drawn], self.screen.tiles
        keys.sort()
        parts, grid = parts_for(len(keys), LEAST_ROWS), (int(view.down.tiles), int(view.across.tiles))
        counts = np.zeros((parts, *grid), np.int64)
        in_parts(list_rows, parts, keys, tiles, counts, np.empty(0, np.uint32))
        starts = np.concatenate(([0], counts.sum(0).cumsum()))
        room = (int(starts[-1]) + blend.AHEAD,)  # the kernels look ahead, to prefetch
        rows, patches = (
            self._buffers.get("rows", room, np.uint32),
            self._buffers.get("patches", room, np.uint16),
        )
        patches.fill(0)
        in_parts(list_rows, parts, keys, tiles, starts[:-1].reshape(grid) + counts.cumsum(0) - counts, rows)
        size = int(view.across.size), int(view.down.size)
        return blend.Lists(*size, view.drop, self.screen.table, starts, rows, patches)

    def blend(self, background: Colour) -> tuple[Tensor, Tensor]:
        """The image [3,H,W] and its alpha [H,W]."""
        self.lists = lists = self._list()
        self._parts = parts_for(len(lists.rows), LEAST_ENTRIES)
        shape = lists.height, lists.width
        image, alpha = torch.empty(3, *shape, dtype=torch.float32), torch.empty(shape, dtype=torch.float32)
        in_parts(
            blend.blend,
            self._parts,
            lists,
            tuple(map(float, background)),
            table_of(image),
            alpha.numpy().ravel(),
        )
        return image, alpha

    def add_gradients(self, sums: np.ndarray, image: Tensor, upstream: Tensor) -> None:
        """Add to `sums` [N,SUMS], given the blended image and its gradient, both [3,H,W]."""
        self._add(blend.gradients, sums, table_of(image), table_of(upstream))

    def add_scores(self, sums: np.ndarray, image: Tensor, mask: Tensor | None) -> None:
        """Add sensitivity and removal error to `sums` [N,2], over the pixels of `mask` [H,W]."""
        kept = np.ones(image[0].numel(), np.uint8) if mask is None else mask.numpy().ravel().view(np.uint8)
        self._add(blend.scores, sums, table_of(image), kept)

    def _add(self, kernel: Callable[..., None], sums: np.ndarray, *images: np.ndarray) -> None:
        entries = self._buffers.get("entries", (len(self.lists.rows), sums.shape[1]))
        in_parts(kernel, self._parts, self.lists, *images, entries)
        # Each part reads all the entries, so more parts than threads would only add work.
        in_parts(blend.add_entries, min(self._parts, torch.get_num_threads()), self.lists, entries, sums)
