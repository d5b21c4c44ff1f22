"""A scene that has been cut: its blocks in a store, and all that a job on one of them needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from splatmerge.blocks.cutting import Cut
from splatmerge.blocks.store import Record, Store, table_of
from splatmerge.options.settings import Settings
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians, joined
from splatmerge.scene.model_io.pieces import Pieces, concatenated
from splatmerge.scene.placement import UNMOVED, Placement
from splatmerge.scene.views import Split
from splatmerge.training.loop import Setup
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import progress_bar

# A kind is a folder of the store, with a file of rows for each block. Each level L adds the kinds mergedL,
# healedL, packedL (a .sog or .spz) and shippedL (the output, read back).
INPUT, HALO, DRAFT = "input", "halo", "draft"
ROWS = "rows"  # a folder with the numbers, as int32, that each block's input rows have in the scene
HELD_ROWS = 5_000_000  # drawn at once with photos: 1.2 GB at SH degree 3. Further blocks are drafts


class Plan(NamedTuple):
    """What cutting leaves besides the rows."""

    cut: Cut
    sizes: list[int]  # of the blocks
    centres: list[list[float]]


def scatter(pieces: Pieces, cut: Cut, store: Store, halos: bool) -> Plan:
    """Deal the scene's rows out to their blocks, and if asked, to the `halos` of those that they touch."""

    def dealt(piece: Gaussians) -> tuple[dict[tuple[str, int], np.ndarray], dict[int, np.ndarray]]:
        table, rows = table_of(piece), cut.rows(piece)
        kinds = {INPUT: rows, HALO: cut.halos(piece, rows) if halos else {}}
        return {(kind, b): table[own] for kind, found in kinds.items() for b, own in found.items()}, rows

    for kind, block in product((INPUT, HALO), range(cut.count)):
        store.put(f"{kind}/{block}", pieces.like.in_torch())
    for block in range(cut.count):
        store.write(f"{ROWS}/{block}", b"")
    sizes, sums = np.zeros(cut.count, int), np.zeros((cut.count, 3))
    with progress_bar("cut", pieces.rows, unit="Gaussian") as bar:
        for tables, rows in pieces.each(lambda piece: dealt(piece.in_torch())):
            for block, own in rows.items():
                store.append(f"{ROWS}/{block}", (own + sizes.sum()).astype(np.int32).tobytes())
            for (kind, block), table in tables.items():
                store.append(f"{kind}/{block}", table.tobytes())
                if kind == INPUT:
                    sizes[block] += len(table)
                    sums[block] += table[:, :3].sum(0, dtype=np.float64)
                    bar.update(len(table))
    return Plan(cut, sizes.tolist(), (sums / sizes[:, None]).tolist())


@dataclass(frozen=True)
class BlockedScene:
    store: Store
    plan: Plan
    sample: Gaussians  # of the whole scene, with its marks
    settings: Settings
    patch: Record  # the schedule of one patch: its renders, and the steps of packing a streamed level
    setup: Setup
    device: torch.device
    photos: Split | None  # in the scene's frame
    known: Sequence[Camera]  # the capture's training cameras, if anything gives them
    streamed: bool  # the levels are for a viewer that chooses among them by distance

    @cached_property
    def result_like(self) -> Gaussians:
        """The sample with the marks of merged rows, which training gives the form that suits viewers."""
        audience = self.setup.audience
        return (
            audience.marked(self.sample)
            if audience and self.settings.optimization.iterations
            else self.sample
        )

    @property
    def blocks(self) -> range:
        return range(self.plan.cut.count)

    @property
    def fits_in_memory(self) -> bool:
        """Whether the whole input can be drawn at once."""
        return sum(self.plan.sizes) <= HELD_ROWS

    @property
    def places_views(self) -> bool:
        """Whether its views are placed by its shape, and stored. Else they follow the capture's."""
        return not self.photos and (not self.known or bool(self.settings.photo_free.focus))

    def name(self, block: int) -> str:
        """As the user is told of it."""
        if block == self.plan.cut.sky:
            return f"block {block} (the sky)"
        x, y, z = np.add(self.plan.centres[block], self.sample.origin).round(2) + 0.0
        return f"block {block} (around {x:.10g}, {y:.10g}, {z:.10g})"

    def unfinished(self, phase: str, blocks: Collection[int]) -> list[int]:
        return [block for block in blocks if self.store.read(f"{phase}/{block}.json") is None]

    def load(self, kind: str, block: int) -> Gaussians:
        like = self.sample if kind in (INPUT, HALO, DRAFT) else self.result_like
        rows = self.store.get(f"{kind}/{block}", like, self.device)
        if kind == INPUT and len(rows) != self.plan.sizes[block]:
            raise UserError("Its rows were not all saved. Remove the folder of blocks, and start again.")
        return rows

    def note_filter(self, kind: str, like: Gaussians) -> None:
        """Record what the rows of a `kind` are drawn with, as they may have their own filter and codebook."""
        names = ("antialiased", "filter_variance", "sog_colours")
        self.store.note(f"{kind}/filter", {name: getattr(like, name) for name in names})

    def drawn(self, kind: str, gaussians: Gaussians) -> Gaussians:
        """Rows of that `kind` with their own filter: the input's as trained, a file's as it marks it."""
        return replace(gaussians, **self.store.record(f"{kind}/filter") or {})

    def result(self, phase: str, block: int) -> Record:
        record = self.store.record(f"{phase}/{block}")
        assert record is not None, "an earlier phase has not finished"
        return record

    @cached_property
    def shares(self) -> Record:
        """As `planning.shares_of` gives them."""
        return self.result("shares", 0)

    @cached_property
    def placement(self) -> Placement:
        """Of the packed chunks and files. All other kinds stay in the input's frame."""
        record = self.store.record("placement")
        return Placement(np.array(record["matrix"])) if record else UNMOVED

    @property
    def suffix(self) -> str:
        """The format that a byte budget is for, and that streamed levels are packed in."""
        return self.settings.merge_run.export[0]

    def counts(self, block: int) -> list[int]:
        """Of its levels. A streamed sky has one level for all."""
        return self.shares["counts"][block]

    def size(self, kind: str, block: int) -> int:
        """Merged blocks count as their finest level does."""
        return self.plan.sizes[block] if kind == INPUT else self.counts(block)[0]

    def learns_from_photos(self, level: int) -> bool:
        """The coarser of streamed levels are seen from further than any photo was taken."""
        return bool(self.photos and self.settings.optimization.iterations and not (self.streamed and level))

    def finished(self, level: int) -> str:
        """The kind of a level's blocks when nothing but packing is left to do."""
        return f"healed{level}" if self.learns_from_photos(level) else f"merged{level}"

    @property
    def image_store(self) -> torch.device:
        return torch.device("cpu") if self.settings.scene.data_device == "cpu" else self.device

    def surroundings(self, kinds: Sequence[str], block: int, like: Gaussians) -> tuple[Gaussians, int]:
        """The other blocks, nearest first, with the bands of `like`; and how many rows precede the drafts."""
        gaps = np.linalg.norm(np.subtract(self.plan.centres, self.plan.centres[block]), axis=1)
        others = [other for other in gaps.argsort(kind="stable").tolist() if other != block]
        held = np.cumsum([self.size(kinds[one], one) for one in (block, *others)])[1:]
        near = int((held <= HELD_ROWS).sum())
        parts = [
            self.load(kinds[other] if rank < near else DRAFT, other) for rank, other in enumerate(others)
        ]
        if self.setup.audience and like.antialiased != self.sample.antialiased:  # unmerged parts too
            for part in parts:
                self.setup.audience.prepare(part, self.known)
        return concatenated(parts, like), sum(map(len, parts[:near]))

    def in_place(self, kind: str, block: int) -> tuple[Gaussians, int]:
        """A block and then its surroundings, and how many rows are its own."""
        own = self.load(kind, block)
        return joined((own, self.surroundings([kind] * len(self.blocks), block, own)[0])), len(own)
