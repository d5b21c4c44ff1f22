"""Listing the Gaussians of each tile: a counting sort, which keeps their order in depth."""

import numpy as np

from splatmerge.kernels.cpu.compiler import kernel
from splatmerge.kernels.cpu.lanes import prefetch
from splatmerge.kernels.cpu.threads import share

AHEAD = 32  # rows between asking for one and needing it
ROW_BITS = 0xFFFFFFFF  # of a key


@kernel
def count_rows(
    part: int, parts: int, keys: np.ndarray, tiles: np.ndarray, boxes: np.ndarray, steps: np.ndarray
) -> None:
    """Copy the `tiles` [N,4] of a part of the sorted `keys` [M] into `boxes` [M,4], and count them.

    Only a box's corners are marked in `steps` [parts, rows + 1, columns + 1]. Sums along both axes fill it.
    """
    (first, end), own = share(part, parts, len(keys)), steps[part]
    for index in range(np.uint64(first), np.uint64(end)):
        prefetch(tiles, keys[min(np.int64(index) + AHEAD, end - 1)] & ROW_BITS)
        row = np.uint32(keys[index])
        left, top, right, bottom = tiles[row, 0], tiles[row, 1], tiles[row, 2], tiles[row, 3]
        boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3] = left, top, right, bottom
        own[top, left] += 1
        own[top, right] -= 1
        own[bottom, left] -= 1
        own[bottom, right] += 1


@kernel
def list_rows(
    part: int, parts: int, keys: np.ndarray, boxes: np.ndarray, cursors: np.ndarray, rows: np.ndarray
) -> None:
    """Write the same part's rows into `rows` [E], from `cursors` [parts, rows, columns] on."""
    (first, end), own = share(part, parts, len(keys)), cursors[part]
    for index in range(np.uint64(first), np.uint64(end)):
        left, top, right, bottom = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        x, y, row = np.uint64(left), np.uint64(top), np.uint32(keys[index])
        while y < bottom:  # one loop and not two, as the processor cannot foresee where either ends
            rows[np.uint64(own[y, x])] = row
            own[y, x] += 1
            x += np.uint64(1)
            x, y = np.uint64(left) if x == right else x, y + np.uint64(x == right)
