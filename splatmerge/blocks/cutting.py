"""Where a scene is cut: a KD-tree whose planes seek the gaps, and a block of its own for the sky."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.device import gpu_bytes

WHOLE_ROWS = 8_000_000  # merging more at once takes over 12 GB at SH degree 3
ROW_BYTES, VALUE_BYTES = 450, 18  # a merge's peak memory for each row, and for each of a row's values
ROWS_SHARE = 0.7  # of a GPU's memory; the rest is for the views, and is lost between allocations
PATCH_ROWS = 250_000  # about as many as a placed view of 640² pixels tells apart
PHOTO_ROWS = 1_000_000  # photos set their own scale, and a block this large leaves room for its neighbours
INSTANT_ROWS = 2_000_000  # without training, a pass over more rows takes a GPU hardly longer
LEAST_SHARE = 0.3  # of the Gaussians lie on either side of a plane
WINDOW_SHARE, LEAST_WINDOW = 1 / 256, 8  # of the points, on each side of a plane, tell how crowded it is
CLEAN_GAP = 10.0  # a plane this much less crowded than is usual runs between separate things
MARGIN_SIZES, LARGE_SHARE = 6.0, 0.9  # a seam is as deep as this many deviations of a large Gaussian
REACH_SIZES = 3.0  # a Gaussian is drawn to this many deviations
SKY_BEYOND, NEAR_SHARE = 4.0, 0.75  # the sky lies this many times further out than that share of the scene
SKY_ANGLE = 5e-4  # radians; what is finer, as seen from the middle, was captured from nearby
# A scene is too wide if its Gaussians are too fine for one survey's views to cover, they do not gather in its
# middle as they do round one capture, and it is flatter than a room.
FINE_ANGLE = 6e-4  # radians from the middle: 600 views, each 300 Gaussians wide, then see all of it thrice
EVEN_SPREAD = 2.1  # the radius that holds 90% over that of 50%: 1.3 for a square, 1.8 for a street
FLAT = 0.3  # the least deviation along any direction, over the greatest

Node = Any  # a block's number, or [axis, place, margin, the node below the plane, the node above it]


class Plane(NamedTuple):
    axis: int
    place: float
    gap: float  # how much less crowded it is than most planes across that axis


@dataclass(frozen=True)
class Cut:
    """Plain data, as it is stored. The sky, if there is one, is the block after those of the `tree`."""

    tree: Node
    count: int  # of the blocks
    centre: list[float]
    sky_radius: float | None

    @property
    def sky(self) -> int | None:
        return None if self.sky_radius is None else self.count - 1

    def rows(self, gaussians: Gaussians) -> dict[int, np.ndarray]:
        """The rows of each block that has any."""
        points, sizes = _points_and_sizes(gaussians)
        far = _is_sky(points, sizes, self.centre, self.sky_radius)
        found = dict(_descend(self.tree, points, np.flatnonzero(~far)))
        return found | ({self.count - 1: np.flatnonzero(far)} if far.any() else {})

    def holding(self, points: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Which `points` [P,3] lie in each block's box, for the blocks that have any."""
        return _descend(self.tree, points, np.arange(len(points)))

    def boxes(self) -> dict[int, np.ndarray]:
        """The lower and upper corners [2,3] of each block but the sky. The outer ones are infinite."""

        def within(node: Node, box: np.ndarray) -> dict[int, np.ndarray]:
            if isinstance(node, int):
                return {node: box}
            axis, place, _, below, above = node
            low, high = box.copy(), box.copy()
            low[1, axis] = high[0, axis] = place
            return within(below, low) | within(above, high)

        return within(self.tree, np.full((2, 3), np.inf) * [[-1], [1]])

    def halos(self, gaussians: Gaussians, rows: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """For each block, the others' `rows` that reach its seams. The sky touches none."""
        points, sizes = _points_and_sizes(gaussians)
        owners = np.empty(len(points), int)
        for block, own in rows.items():
            owners[own] = block
        near = _descend(self.tree, points, np.flatnonzero(owners != self.sky), REACH_SIZES * sizes)
        return {block: found[owners[found] != block] for block, found in near}


def whole_rows(like: Gaussians, device: torch.device) -> int:
    """The most Gaussians of this kind that are merged at once, by their size and the GPU's memory."""
    own, full = (
        ROW_BYTES + VALUE_BYTES * sum(math.prod(value.shape[1:]) for value in rows.tensors().values())
        for rows in (like, like.with_sh_degree(3))
    )
    room = ROWS_SHARE * gpu_bytes(device) if device.type == "cuda" else math.inf
    return int(min(WHOLE_ROWS * full, room) // own)


def blocks_in(node: Node) -> list[int]:
    return [node] if isinstance(node, int) else blocks_in(node[3]) + blocks_in(node[4])


def cut(sample: Gaussians, total: int, blocks: int | None, most_rows: int) -> Cut:
    """Cut a scene of `total` Gaussians, known by an even `sample`, into `blocks`, or to `most_rows` each.

    There are fewer blocks if too many Gaussians share one place.
    """
    points, sizes = _points_and_sizes(sample)
    centre = np.median(points, axis=0).tolist()
    near, most = np.quantile(
        np.linalg.norm(points - centre, axis=1), (NEAR_SHARE, max(0, 1 - PHOTO_ROWS / total))
    )
    radius = max(SKY_BEYOND * float(near), float(most))
    far = _is_sky(points, sizes, centre, radius) & (blocks != 1)
    skies = int(far.any())
    limit = 1 if blocks else most_rows * len(points) / total
    tree, parts = _tree(points[~far], sizes[~far], (blocks or total) - skies, limit)
    return Cut(tree, len(parts) + skies, centre, radius if skies else None)


def patches(sample: Gaussians, total: int) -> list[np.ndarray]:
    """The centres [P,3] in each of the parts, of up to PATCH_ROWS, that a block's views are placed around."""
    points, sizes = _points_and_sizes(sample)
    return [points[rows] for rows in _tree(points, sizes, total, PATCH_ROWS * len(points) / total)[1]]


def is_wide(sample: Gaussians, total: int) -> bool:
    """Whether views of the scene as one thing would miss its detail."""
    if total <= PATCH_ROWS:
        return False
    points, sizes = _points_and_sizes(sample)
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    core, most = np.quantile(distances, (0.5, 0.9))
    inner = distances <= most
    least, _, greatest = np.linalg.eigvalsh(np.cov(points[inner].T))
    fine = np.mean(sizes < FINE_ANGLE * distances) > 0.5
    plane = _plane(points)
    in_parts = plane is not None and plane.gap > CLEAN_GAP
    return bool(in_parts or (fine and most < EVEN_SPREAD * core and least < FLAT**2 * greatest))


def _points_and_sizes(gaussians: Gaussians) -> tuple[np.ndarray, np.ndarray]:
    return gaussians.means.cpu().numpy(), np.exp(gaussians.log_scales.amax(1).cpu().numpy())


def _is_sky(points: np.ndarray, sizes: np.ndarray, centre: list[float], radius: float | None) -> np.ndarray:
    if radius is None:
        return np.zeros(len(points), bool)
    distances = np.linalg.norm(points - centre, axis=1)
    return (distances > radius) & (sizes > SKY_ANGLE * distances)


def _plane(points: np.ndarray) -> Plane | None:
    """The least crowded plane that divides `points` [P,3] about evenly; None if there is none."""
    count, ordered = len(points), np.sort(points, axis=0).astype(np.float64)
    first = max(1, int(LEAST_SHARE * count))
    window, ranks = (
        min(first, max(LEAST_WINDOW, int(WINDOW_SHARE * count))),
        np.arange(first, count - first + 1),
    )
    if not len(ranks):
        return None
    low, high = ordered[ranks - window], ordered[ranks + window - 1]
    merits = (high - low) * (1 - abs(ranks / count - 0.5))[:, None]
    rank, axis = np.unravel_index(merits.argmax(), merits.shape)
    place = np.float32((low[rank, axis] + high[rank, axis]) / 2)
    if not place > ordered[0, axis]:
        return None
    with np.errstate(divide="ignore"):
        return Plane(int(axis), float(place), float(merits[rank, axis] / np.median(merits[:, axis])))


def _tree(points: np.ndarray, sizes: np.ndarray, most: int, limit: float) -> tuple[Node, list[np.ndarray]]:
    """Halve the largest part until there are `most`, or none has over `limit` rows. Also gives their rows."""
    parts, planes = {"": np.arange(len(points))}, {}  # by the path from the root
    waiting = [(-len(points), "")]
    while waiting and len(parts) < most and -waiting[0][0] > limit:
        path = heapq.heappop(waiting)[1]
        if (plane := _plane(points[parts[path]])) is None:
            continue
        rows = parts.pop(path)
        planes[path] = [plane.axis, plane.place, MARGIN_SIZES * float(np.quantile(sizes[rows], LARGE_SHARE))]
        below = points[rows, plane.axis] < plane.place
        for side, half in (("0", rows[below]), ("1", rows[~below])):
            parts[path + side] = half
            heapq.heappush(waiting, (-len(half), path + side))
    numbers = {path: number for number, path in enumerate(sorted(parts))}

    def node(path: str) -> Node:
        return numbers[path] if path in numbers else [*planes[path], node(path + "0"), node(path + "1")]

    return node(""), [parts[path] for path in numbers]


def _descend(
    node: Node, points: np.ndarray, rows: np.ndarray, reaches: np.ndarray | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """The `rows` in each block; with `reaches` [P], also those that come within its planes' margins."""
    if not len(rows):
        return
    if isinstance(node, int):
        yield node, rows
        return
    axis, place, margin, below, above = node
    heights, slack = points[rows, axis] - np.float32(place), 0 if reaches is None else reaches[rows] + margin
    yield from _descend(below, points, rows[heights < slack], reaches)
    yield from _descend(above, points, rows[heights >= -slack], reaches)
