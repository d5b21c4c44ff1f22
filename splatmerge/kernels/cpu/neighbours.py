"""A balanced KD-tree, searched for a leaf's worth of queries at once.

The tree is implicit: node 1 is the root, node n has children 2n and 2n + 1, and the nodes of each level share
the points equally. Splitting at medians keeps it so whatever the outliers or duplicates.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatmerge.kernels.cpu.compiler import inline, kernel
from splatmerge.kernels.cpu.lanes import (
    WIDTH,
    Batch,
    Lanes,
    Vec3,
    bits,
    gather3,
    lane_numbers,
    lanes,
    load,
    maximum,
    minimum,
    on_stack,
    store,
    total,
    vec3,
    where,
)
from splatmerge.kernels.cpu.maths import LARGEST, dot, fill_consecutive
from splatmerge.kernels.cpu.threads import in_parts, parts_for, share

ROW = 3  # the column after a point's coordinates. It holds the bits of its row, an int32
MAX_DEPTH = 32
LEAST_POINTS = 4096  # for a thread


class Tree(NamedTuple):
    points: np.ndarray  # [N,4] float32, leaf after leaf
    boxes: np.ndarray  # [nodes,6] float32: the lowest and the highest corner


@inline
def _partition(points: np.ndarray, axis: int, first: int, middle: int, last: int) -> None:
    """Hoare's selection: it leaves no point before `middle` further along `axis` than any later one."""
    while first < last:
        a, b, c = points[first, axis], points[middle, axis], points[last, axis]
        pivot, low, high = max(min(a, b), min(max(a, b), c)), first, last
        while low <= high:
            while points[low, axis] < pivot:
                low += 1
            while points[high, axis] > pivot:
                high -= 1
            if low <= high:
                for column in range(ROW + 1):
                    points[low, column], points[high, column] = points[high, column], points[low, column]
                low, high = low + 1, high - 1
        first, last = low if high < middle else first, high if middle < low else last


@kernel
def _split(part: int, parts: int, tree: Tree, nodes: int) -> None:
    """Find the boxes of a part of the level with so many `nodes`, and split each along its longest side."""
    points, boxes = tree
    for node in range(*share(part, parts, nodes)):
        (first, end), box, longest = share(node, nodes, len(points)), boxes[nodes + node], 0
        for axis in range(3):
            low = high = points[first, axis]
            for place in range(np.uint64(first), np.uint64(end)):
                low, high = min(low, points[place, axis]), max(high, points[place, axis])
            box[axis], box[3 + axis] = low, high
            longest = axis if high - low > box[3 + longest] - box[longest] else longest
        if 2 * nodes < len(boxes):
            _partition(points, longest, first, share(2 * node, 2 * nodes, len(points))[1], end - 1)


def _build(points: Tensor) -> Tree:
    levels = ((len(points) - 1) // WIDTH).bit_length() + 1
    tree = Tree(np.empty((len(points), ROW + 1), np.float32), np.empty((1 << levels, 6), np.float32))
    tree.points[:, :ROW], tree.points.view(np.int32)[:, ROW] = points.numpy(), np.arange(len(points))
    for level in range(levels):
        in_parts(_split, min(1 << level, parts_for(len(points), LEAST_POINTS)), tree, 1 << level)
    return tree


@inline
def _squared_length(v: Vec3) -> Lanes:
    return minimum(dot(v, v), LARGEST)  # so that even the furthest point beats none at all


@inline
def _to_box(boxes: np.ndarray, node: int, queries: Vec3) -> Lanes:
    low, high = (
        vec3(boxes[node, 0], boxes[node, 1], boxes[node, 2]),
        vec3(boxes[node, 3], boxes[node, 4], boxes[node, 5]),
    )
    return _squared_length(maximum(maximum(low - queries, queries - high), 0))


@inline
def _insert(best: np.ndarray, distance: Lanes, row: Lanes) -> None:
    """Into each lane's list, which `best` [k,2·WIDTH] holds nearest first: the distances, then the rows."""
    for rank in range(len(best)):
        held, held_row = load(best, rank, 0), load(best, rank, WIDTH)
        nearer = distance < held
        store(best, rank, 0, where(nearer, distance, held))
        store(best, rank, WIDTH, where(nearer, row, held_row))
        distance, row = where(nearer, held, distance), where(nearer, held_row, row)


@inline
def _search_batch(tree: Tree, queries: Vec3, own_place: int, best: np.ndarray, stack: Batch) -> None:
    """If the queries are the tree's points from `own_place` on, they pass over themselves."""
    (points, boxes), waiting, worst = tree, 1, lanes(math.inf)
    leaves, stack[0] = len(boxes) // 2, 1
    for rank in range(len(best)):
        store(best, rank, 0, worst)
    while waiting:
        waiting -= 1
        node = stack[waiting]
        if not bits(_to_box(boxes, node, queries) < worst):
            continue
        if node < leaves:
            swap = total(_to_box(boxes, 2 * node + 1, queries) - _to_box(boxes, 2 * node, queries)) < 0
            stack[waiting], stack[waiting + 1] = 2 * node + 1 - swap, 2 * node + swap
            waiting += 2
            continue
        for place in range(*share(node - leaves, leaves, len(points))):
            distance = _squared_length(queries - vec3(points[place, 0], points[place, 1], points[place, 2]))
            distance = where(lane_numbers() == place - own_place, math.inf, distance)
            if bits(distance < worst):
                _insert(best, distance, lanes(points[place, ROW]))
                worst = load(best, len(best) - 1, 0)


@kernel
def _search(
    part: int, parts: int, tree: Tree, asked: Tree, skip_self: bool, room: np.ndarray, out: Any
) -> None:
    """Answer the queries in a part of the leaves of `asked`."""
    (distances, rows), best, leaves = out, room[part], len(asked.boxes) // 2
    batch, stack = on_stack(0, WIDTH), on_stack(0, MAX_DEPTH)
    for leaf in range(*share(part, parts, leaves)):
        first, end = share(leaf, leaves, len(asked.points))
        fill_consecutive(batch, first, end)
        _search_batch(tree, gather3(asked.points, batch, 0), first if skip_self else -WIDTH, best, stack)
        for lane in range(end - first):
            query = np.float32(asked.points[first + lane, ROW]).view(np.int32)
            for rank in range(len(best)):
                distances[query, rank] = best[rank, lane] if best[rank, lane] < LARGEST else math.inf
                rows[query, rank] = np.float32(best[rank, WIDTH + lane]).view(np.int32)


class CpuTree:
    def __init__(self, points: Tensor) -> None:
        self._tree = _build(points)

    def query(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self._answer(_build(queries), k, skip_self=False)

    def neighbours(self, k: int) -> tuple[Tensor, Tensor]:
        return self._answer(self._tree, k, skip_self=True)

    def _answer(self, asked: Tree, k: int, skip_self: bool) -> tuple[Tensor, Tensor]:
        shape, parts = (len(asked.points), k), parts_for(len(asked.points), LEAST_POINTS)
        distances, rows = np.empty(shape, np.float32), np.empty(shape, np.int64)
        room = np.empty((parts, k, 2 * WIDTH), np.float32)
        in_parts(_search, parts, self._tree, asked, skip_self, room, (distances, rows))
        return torch.from_numpy(distances), torch.from_numpy(rows)
