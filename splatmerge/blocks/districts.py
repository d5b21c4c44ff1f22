"""Districts: the parts of a scene that one survey each can cover, and the thin samples that it needs.

A district may hold many blocks, as in a flat, or be one of many in a block, as among separate things.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatmerge.blocks import blocked_scene, cutting
from splatmerge.blocks.cutting import Cut, Node, blocks_in
from splatmerge.photo_free.viewpoints import Viewpoints, layout_of, viewpoints_of_part
from splatmerge.photo_free.voxels import FAR
from splatmerge.scene.gaussians import Gaussians, joined
from splatmerge.scene.model_io.pieces import Pieces

# A survey takes one Gaussian in so many, as a city needs hundreds of surveys; but more of a small scene.
THINNING, LEAST_ROWS = 8, 65_536
# A part stands apart if nothing comes within so many core radii of its box, which leaves out such strays.
APART, STRAYS = 0.2, 0.001
SHAPE_ROWS = 32_768  # enough to tell whether a part is wide


class Sample(NamedTuple):
    """Some Gaussians of a scene, without their harmonics, and how many each stands for."""

    rows: Gaussians
    crowd: float

    @classmethod
    def of(cls, pieces: Pieces, expected: float) -> "Sample":
        """Of `pieces` that give about the `expected` number of Gaussians."""
        stride = int(np.clip(expected / LEAST_ROWS, 1, THINNING))
        rows = pieces.map(lambda piece: piece.with_sh_degree(0)).sample(math.ceil(pieces.rows / stride))
        return cls(rows.in_torch(), stride)

    def where(self, rows: Tensor | np.ndarray) -> "Sample":
        """Those of some indices, or of a mask."""
        return Sample(self.rows.select(torch.as_tensor(rows)), self.crowd)

    @property
    def total(self) -> int:
        return round(self.crowd * len(self.rows))


class Districts:
    """Those of a scene, by an even sample `shapes` of it. The sky is in none."""

    def __init__(self, shapes: Sample) -> None:
        self._shapes = shapes
        self._patches = cutting.cut(shapes.rows, shapes.total, None, cutting.PATCH_ROWS)
        self._rows = self._patches.rows(shapes.rows)
        self._groups = list(self._within(self._patches.tree))

    def __len__(self) -> int:
        return len(self._groups)

    def _within(self, node: Node) -> Iterator[list[int]]:
        """The patches of each district below a `node`."""
        patches = blocks_in(node)
        rows = np.sort(_gathered(self._rows, patches))
        count, few = round(self._shapes.crowd * len(rows)), rows[:: len(rows) // SHAPE_ROWS + 1]
        if len(patches) == 1 or not (
            count > blocked_scene.HELD_ROWS or cutting.is_wide(self._shapes.where(few).rows, count)
        ):
            yield patches
        else:
            yield from (district for side in node[3:] for district in self._within(side))

    def blocks(self, cut: Cut) -> list[list[int]]:
        """For each district, the blocks of another `cut` that it overlaps."""
        own, others = self._patches.boxes(), cut.boxes()
        boxes = [np.stack([own[patch] for patch in patches]) for patches in self._groups]
        return [
            [b for b, (low, high) in others.items() if ((box[:, 0] < high) & (low < box[:, 1])).all(1).any()]
            for box in boxes
        ]

    def samples(self, scene: Sample) -> Iterator[tuple[Sample, Sample]]:
        """Each district's part of a finer sample of the `scene`, and the rest of `shapes`."""
        rows = self._patches.rows(scene.rows)
        for patches in self._groups:
            others = np.ones(len(self._shapes.rows), bool)
            others[shaped := _gathered(self._rows, patches)] = False
            own = scene.where(_gathered(rows, patches))
            yield own if len(own.rows) else self._shapes.where(shaped), self._shapes.where(others)


def _gathered(rows: dict[int, np.ndarray], patches: list[int]) -> np.ndarray:
    return np.concatenate([rows.get(patch, np.zeros(0, int)) for patch in patches])


def viewpoints_among(own: Sample, others: Sample) -> Viewpoints:
    """From where to view some Gaussians, clear of the `others` and not hidden by them.

    What stands apart from those is viewed as it would be alone, so that an object keeps its orbits.
    """
    layout, means = layout_of(own.rows), others.rows.means
    near = ((means - means.new_tensor(layout.centre)).norm(dim=1) < FAR * layout.body).nonzero()[:, 0]
    low, high = means.new_tensor(np.quantile(layout.points, (STRAYS, 1 - STRAYS), axis=0))
    if not ((means > low - APART * layout.core) & (means < high + APART * layout.core)).all(1).any():
        near = near[:0]
    step = math.ceil(len(near) / max(len(own.rows), SHAPE_ROWS)) or 1
    both = joined((own.rows, others.rows.select(near[::step])))
    part = torch.arange(len(both)) < len(own.rows)
    return viewpoints_of_part(both, part, np.where(part.numpy(), own.crowd, others.crowd * step))
