"""What each block is to become: its count at each level, its bands, and under a budget its bytes."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from splatmerge.blocks.blocked_scene import INPUT, BlockedScene
from splatmerge.blocks.store import Record
from splatmerge.blocks.views import training_cameras
from splatmerge.evaluation.renders import Renders
from splatmerge.merging.schedule import final_counts
from splatmerge.packing.budget import PackJob, plan_for
from splatmerge.scene.model_io import encode, streamed_writer, tileset
from splatmerge.utils.errors import UserError

STREAMED_LEVELS = (0.5, 0.1, 0.02)  # each for three times the distance, and so for a ninth of the pixels
OVERHEADS = {"sog": streamed_writer.OVERHEAD, "spz": tileset.OVERHEAD}  # by the format of the chunks
LEAST_CHUNK_BYTES = 600  # beyond those of a single Gaussian: room for a few more, and for their codebooks
SLICES = 512  # of a block's Gaussians, ranked by worth
EVEN_SHARE = 0.1  # of the count goes by size alone, for what the views did not see


def shares_of(blocked: BlockedScene) -> Record:
    """The scene's `shares`, once its blocks have been surveyed."""
    sizes, budget = blocked.plan.sizes, int(blocked.settings.shipping.max_bytes or 0)
    totals = [count or 0 for count in final_counts(blocked.settings.merge, sum(sizes))]
    degree, header = blocked.settings.scene.sh_degree, 0
    if budget:
        levels = np.divide(STREAMED_LEVELS, STREAMED_LEVELS[0]) if blocked.streamed else np.ones(1)
        header, room = _chunk_room(blocked, budget, 0) if blocked.streamed else (0, budget)
        finest, bands = _trial(blocked, room / levels.sum())
        degree, budget = min(degree, bands), room
        if blocked.streamed and degree:
            header, budget = _chunk_room(blocked, int(blocked.settings.shipping.max_bytes or 0), degree)
        totals = [max(len(sizes), int(finest * budget / room * level)) for level in levels]
    if min(totals) < len(sizes):
        raise UserError(f"{len(sizes)} blocks cannot share {min(totals):,} Gaussians. Give fewer --blocks.")
    curves = [blocked.result("survey", block)["curve"] for block in blocked.blocks]
    by_level = np.minimum.accumulate([share(total, sizes, curves) for total in totals])
    counts = by_level.T.tolist()
    if blocked.streamed and blocked.plan.cut.sky is not None:
        del counts[-1][1:]  # it is drawn from everywhere
    each = budget / sum(map(sum, counts))
    allowed = [[header + int(each * count) for count in own] for own in counts]
    return {"counts": counts, "sh_degree": degree, "bytes": allowed if budget else None}


def _chunk_room(blocked: BlockedScene, budget: int, degree: int) -> tuple[int, int]:
    """The bytes that each chunk is packed to besides its Gaussians, and those that all Gaussians share."""
    blocks, versions = len(blocked.plan.sizes), blocked.settings.shipping.versions
    chunks = blocks * len(STREAMED_LEVELS) - (len(STREAMED_LEVELS) - 1) * (blocked.plan.cut.sky is not None)
    row = blocked.placement.of(blocked.sample.map(lambda value: value[:1]).with_sh_degree(0))
    bundle, taken = encode(row, blocked.suffix, chunk_degree=degree, **versions), OVERHEADS[blocked.suffix]
    least = taken.once + blocks * taken.leaf + chunks * (taken.chunk + taken.size(bundle) + LEAST_CHUNK_BYTES)
    if budget <= least:
        raise UserError(f"The levels of {blocks} blocks need over {least:,} bytes. Raise --max_bytes.")
    return len(bundle) + LEAST_CHUNK_BYTES, budget - least


def _trial(blocked: BlockedScene, budget: float) -> tuple[int, int]:
    """The count and the bands for `budget` bytes, from the block of median size and its part of them."""
    settings, sizes = blocked.settings, blocked.plan.sizes
    block = int(np.argsort(sizes, kind="stable")[len(sizes) // 2])
    original, suffix = blocked.load(INPUT, block), blocked.suffix
    renders = Renders(original, training_cameras(blocked, block, original), blocked.device)
    model, views = blocked.placement.with_views(original, renders)
    header = len(encode(model.map(lambda value: value[:1]).with_sh_degree(0), suffix))
    part = len(model) / sum(sizes)
    own = header + int(part * (budget - header * (not blocked.streamed)))
    job = PackJob(views, suffix, blocked.setup, settings.optimization, settings.shipping.versions)
    size = plan_for(model, job, own if own >= header else int(budget), bool(blocked.photos))
    return min(sum(sizes), round(size.points / part)), size.sh_degree


def worth_curve(worths: Tensor) -> list[float]:
    """The worth in the middle of each slice of `worths` [N], highest first."""
    ranks = ((np.arange(SLICES) + 0.5) * len(worths) / SLICES).astype(int)
    return worths.sort(descending=True).values[ranks].tolist()


def share(total: int, sizes: Sequence[int], curves: Sequence[Sequence[float]]) -> list[int]:
    """Counts that add up to `total`, from 1 to each block's size, so that the last Gaussians buy alike."""
    room, spare = np.array(sizes) - 1, total - len(sizes)
    order = np.argsort(-np.ravel(curves), kind="stable")
    owners = order // SLICES
    slices = room[owners] / SLICES
    taken = np.clip(spare - (slices.cumsum() - slices), 0, slices)
    wanted = (1 - EVEN_SHARE) * np.bincount(owners, taken) + EVEN_SHARE * spare * room / max(1, room.sum())
    counts = np.minimum(wanted.astype(int), room)
    counts[
        np.argsort(np.where(counts < room, counts - wanted, 1), kind="stable")[: spare - counts.sum()]
    ] += 1
    return (1 + counts).tolist()
