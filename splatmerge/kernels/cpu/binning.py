"""Listing the Gaussians of each tile: a counting sort, which keeps their order in depth."""

import numpy as np

from splatmerge.kernels.cpu.compiler import kernel
from splatmerge.kernels.cpu.lanes import prefetch
from splatmerge.kernels.cpu.threads import share

AHEAD = 16  # rows between asking for one and needing it


@kernel
def list_rows(
    part: int, parts: int, keys: np.ndarray, tiles: np.ndarray, cursors: np.ndarray, rows: np.ndarray
) -> None:
    """Write a part of the sorted `keys`' rows into `rows` [E], at `cursors` [parts, tile rows, tile columns].

    With no room in `rows`, the cursors only count.
    """
    first, end = share(part, parts, len(keys))
    for index in range(first, end):
        prefetch(tiles, keys[min(index + AHEAD, end - 1)] & 0xFFFFFFFF)
        row = np.uint32(keys[index])
        for y in range(np.uint64(tiles[row, 1]), np.uint64(tiles[row, 3])):
            for x in range(np.uint64(tiles[row, 0]), np.uint64(tiles[row, 2])):
                if len(rows):
                    rows[np.uint64(cursors[part, y, x])] = row
                cursors[part, y, x] += 1
