"""The buffers that one view is drawn in, and the passes over them. They serve again for the next view."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatmerge.kernels.cpu import blend
from splatmerge.kernels.cpu.backward import SH, backward
from splatmerge.kernels.cpu.binning import count_rows, list_rows
from splatmerge.kernels.cpu.buffers import Buffers
from splatmerge.kernels.cpu.project import COLUMNS, Screen, project
from splatmerge.kernels.cpu.source import Source, table_of
from splatmerge.kernels.cpu.threads import in_parts, parts_for
from splatmerge.kernels.cpu.view import View
from splatmerge.kernels.rasterizer.interface import Colour

LEAST_ROWS, LEAST_ENTRIES = 4096, 2048  # for a thread


class Gradients(NamedTuple):
    """Of the T rows of a source that a view touched."""

    rows: np.ndarray  # [T] int64, in order
    table: np.ndarray  # [T,C] with the columns of backward.py. The frame's next pass overwrites it


def _sort(keys: np.ndarray, halved: bool) -> None:
    """In place. If `halved`, two threads each sort a half: finding the halves takes a tenth of a sort."""
    if halved:
        keys.partition(middle := len(keys) // 2)
    pieces = (keys[:middle], keys[middle:]) if halved else (keys,)
    in_parts(lambda part, _: pieces[part].sort(), len(pieces))


class Frame:
    """Call `project` and then `blend`. The other passes may follow."""

    screen: Screen
    lists: blend.Lists

    def __init__(self) -> None:
        self._buffers = Buffers()

    def project(self, view: View, sources: Sequence[Source], gates: Tensor | None = None) -> None:
        """Put the rows of all `sources` on the screen, one after another. `gates` [N] are for them all."""
        count, get = sum(len(source.means) for source in sources), self._buffers.get
        table, tiles = get("table", (count, COLUMNS)), get("tiles", (count, 4), np.uint16)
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
        parts, grid = parts_for(len(keys), LEAST_ROWS), (int(view.down.tiles), int(view.across.tiles))
        _sort(keys, halved=parts > 1)
        steps = np.zeros((parts, grid[0] + 1, grid[1] + 1), np.int64)
        boxes = self._buffers.get("boxes", (len(keys), 4), np.uint16)
        in_parts(count_rows, parts, keys, tiles, boxes, steps)
        counts = steps.cumsum(1).cumsum(2)[:, :-1, :-1]
        starts = np.concatenate(([0], counts.sum(0).cumsum()))
        room = (int(starts[-1]) + blend.AHEAD,)  # the kernels look ahead, to prefetch
        rows, patches = (
            self._buffers.get("rows", room, np.uint32),
            self._buffers.get("patches", room, np.uint16),
        )
        patches.fill(0)
        in_parts(list_rows, parts, keys, boxes, starts[:-1].reshape(grid) + counts.cumsum(0) - counts, rows)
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

    def gradients(self, image: Tensor, upstream: Tensor, sources: Sequence[Source]) -> list[Gradients]:
        """Of the first `sources` that were projected, given the image and its gradient, both [3,H,W]."""
        sums, touched = self._sums(blend.gradients, blend.SUMS, table_of(image), table_of(upstream))
        found, view, offset = [], self._view, 0
        for index, source in enumerate(sources):
            own = slice(offset, offset + len(source.means))
            rows, colours = np.flatnonzero(touched[own]), min(3 * view.coefficients, source.sh.shape[1]) or 3
            table = self._buffers.get(f"gradients {index}", (len(rows), SH + colours))
            in_parts(
                backward,
                parts_for(len(rows), LEAST_ROWS),
                view,
                source,
                self.screen.table[own],
                sums[own],
                rows,
                table,
            )
            found.append(Gradients(rows, table))
            offset = own.stop
        return found

    def scores(self, image: Tensor, mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        """The rows [T] that are blended, and their two scores [T,2] within `mask` [H,W]."""
        kept = np.ones(image[0].numel(), np.uint8) if mask is None else mask.numpy().ravel().view(np.uint8)
        sums, touched = self._sums(blend.scores, 2, table_of(image), kept)
        rows = np.flatnonzero(touched)
        return rows, sums.take(rows, 0)

    def _sums(
        self, kernel: Callable[..., None], columns: int, *images: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's sums [N,columns] of what `kernel` gives its entries, and the rows [N] with any."""
        count, get = len(self.screen.radii), self._buffers.get
        entries, sums = get("entries", (len(self.lists.rows), columns)), get("sums", (count, columns))
        in_parts(kernel, self._parts, self.lists, *images, entries)
        # Each part reads all the entries, so more parts than threads would only add work.
        touched, parts = np.zeros(count, bool), min(self._parts, torch.get_num_threads())
        in_parts(blend.sum_entries, parts, self.lists, entries, sums, touched)
        return sums, touched
