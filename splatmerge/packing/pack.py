"""A model as the bytes of a file: fitted to the format's rounding, and to a byte budget if there is one."""

import math
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import logsigmoid

from splatmerge.options.merge import MergeOptions
from splatmerge.options.recipes import rounds_within
from splatmerge.packing.budget import BALANCE, BARE_PRICE, PackJob, plan_for, too_small
from splatmerge.packing.containers import CONTAINERS
from splatmerge.packing.quantiser import Quantiser
from splatmerge.packing.tuning import GROWTH, POSITION_RATE, tune, tuned_for_chunks
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io.quantise import ready_to_round
from splatmerge.scene.model_io.row_order import with_sources, written_rows
from splatmerge.scene.model_io.save import encode
from splatmerge.scene.rows import lineage_of
from splatmerge.training.loop import finish
from splatmerge.training.merge_plan import start_merging

MEASURED_VIEWS = {"cuda": 256, "cpu": 32}  # a view costs a CPU as much as a training step
CAREFUL_BALANCE = 3000  # see BALANCE: without a budget, bits are this much cheaper than a Gaussian
CAREFUL_SPARE_BYTES = 20_000  # and a small model's palette is not worth stinting
AIM = 0.997  # of the budget, since the last steps of training move the size a little
# Bytes a Gaussian: with fewer, merging is always the better way; with more, the finest codes may fit.
CROWDED_BYTES, ROOMY_BYTES = 5, 13
MAX_EXCESS = 1.01  # of the budget: up to this, the least conspicuous Gaussians are just dropped
MAX_STRAIN = 8  # a price this far above the balanced one calls for fewer Gaussians
LOWEST_PRICE = 1 / 256  # over the balanced one: below it, most codes are as fine as they can be
FILLING_TRIALS, CHEAPER = 5, 3  # more palettes to try where there is room, each this much cheaper
SIZE_TOLERANCE = 0.02  # before training, which corrects the rest


@dataclass(frozen=True)
class Packed:
    """A file's bytes, and what it holds."""

    data: bytes
    count: int
    sh_degree: int
    lineage: Lineage  # of the file's rows, from those that were packed


def _plain(job: PackJob, gaussians: Gaussians, lineage: Lineage) -> Packed:
    degree = min(gaussians.sh_degree, job.format.max_sh_degree)
    data = encode(gaussians, job.suffix, **job.format_options)
    return Packed(data, len(gaussians), degree, lineage.moved(written_rows(gaussians, job.suffix)))


def _reduced(
    job: PackJob, gaussians: Gaussians, lineage: Lineage, max_bytes: int, steps: int
) -> tuple[Gaussians, Lineage]:
    """The model with the count and the bands that the budget calls for."""
    size = plan_for(gaussians, job, max_bytes, job.photos)
    if size == (len(gaussians), gaussians.sh_degree):
        return gaussians, lineage
    options = MergeOptions(
        target_points=size.points, position_lr_by_size=POSITION_RATE, **rounds_within(steps)
    )
    model = gaussians.with_sh_degree(size.sh_degree).copy()
    loop = start_merging(model, job.views, options, replace(job.options, iterations=steps), job.setup)
    finish(loop, "merge")
    return loop.gaussians, lineage.then(lineage_of(loop.plan.stage.rows))


def _in_rows(
    job: PackJob, gaussians: Gaussians, lineage: Lineage, max_bytes: int | None, steps: int
) -> Packed:
    """For a format with rows of one size."""
    if max_bytes is not None:
        if job.size(gaussians) > MAX_EXCESS * max_bytes:
            gaussians, lineage = _reduced(job, gaussians, lineage, max_bytes, steps)
        while (size := job.size(gaussians)) > max_bytes:
            if len(gaussians) == 1:
                raise too_small(max_bytes, job.suffix, size)
            count = max(1, len(gaussians) * max_bytes // size)
            if size > MAX_EXCESS * max_bytes:  # the plan does not foresee the rows that fill up chunks
                rows = job.merged_rows(gaussians, count, lineage)
                gaussians, lineage = rows.gaussians, lineage_of(rows)
            areas = gaussians.log_scales.topk(2, dim=1).values.sum(1) + logsigmoid(gaussians.opacity_logits)
            kept = areas.topk(min(count, len(areas))).indices.sort().values
            gaussians, lineage = gaussians.select(kept), lineage.moved(kept)
    if steps and job.suffix == "compressed.ply":  # the only one whose rounding is worth training for
        tuned = tuned_for_chunks(job, job.for_tuning(gaussians), steps)
        gaussians = tuned if max_bytes is None or job.size(tuned) <= max_bytes else gaussians
    return _plain(job, gaussians, lineage)


def _add_palette(quantiser: Quantiser, size: float, spare: float, balanced: float) -> None:
    """Choose the palette for a file of `size` bytes, of which the other attributes leave `spare` unused."""
    price = max(quantiser.price, balanced * LOWEST_PRICE)
    start = min(price / BARE_PRICE, balanced)

    def unused() -> float:
        quantiser.price = start
        quantiser.reorder()
        return size - quantiser.fit(size, SIZE_TOLERANCE)

    quantiser.choose_palette(price, spare)
    left = unused() if quantiser.palette else 0
    for _ in range(FILLING_TRIALS):
        if (kept := quantiser.palette) is None or left < 2 * SIZE_TOLERANCE * size:
            return
        # The other codes are as fine as they can be, so the palette's bits are cheaper than was thought.
        price /= CHEAPER
        quantiser.choose_palette(price, kept.total_bits / 8 * (1 + left / size))
        if quantiser.palette and -SIZE_TOLERANCE * size <= (now := unused()) < left:
            left = now
        else:
            quantiser.palette = kept
            unused()


def _priced(job: PackJob, gaussians: Gaussians, max_bytes: int | None, steps: int) -> tuple[Quantiser, float]:
    """A quantiser with its price and palette, and that price over the one at which the count is right."""
    quantiser = job.quantiser(ready_to_round(gaussians), MEASURED_VIEWS[gaussians.device.type])
    balanced = quantiser.price
    if max_bytes is None:
        quantiser.set_price(balanced * BALANCE / CAREFUL_BALANCE)
        quantiser.choose_palette(quantiser.price * BARE_PRICE, CAREFUL_SPARE_BYTES)
    else:
        size = AIM * max_bytes * (1 - GROWTH * bool(steps))
        quantiser.reorder()
        spare = size - quantiser.fit(size, SIZE_TOLERANCE)
        _add_palette(quantiser, size, max(0, spare), balanced)
    return quantiser, quantiser.price / balanced


def _coded(job: PackJob, gaussians: Gaussians, lineage: Lineage, max_bytes: int | None, steps: int) -> Packed:
    # This refuses, or warns of, what the format cannot hold.
    encode(gaussians.with_sh_degree(0), job.suffix, **job.format_options)
    if max_bytes is not None and max_bytes < CROWDED_BYTES * len(gaussians):
        gaussians, lineage = _reduced(job, gaussians, lineage, max_bytes, steps)
    quantiser, strain = _priced(job, gaussians, max_bytes, steps)
    if max_bytes is not None and strain > MAX_STRAIN:
        gaussians, lineage = _reduced(job, gaussians, lineage, max_bytes, steps)
        quantiser, _ = _priced(job, gaussians, max_bytes, steps)
    tune(job, quantiser, steps, max_bytes and AIM * max_bytes)
    count, data = len(quantiser.gaussians), quantiser.to_bytes()
    while max_bytes is not None and len(data) > max_bytes:
        if count == 1:
            raise too_small(max_bytes, job.suffix, len(data))
        count = max(1, math.floor(count * max_bytes / len(data)))
        data = quantiser.to_bytes(count)
    rows = job.working_order(gaussians)[quantiser.written_rows(count)]
    return Packed(data, count, quantiser.sh_degree, lineage.moved(rows))


@torch.no_grad()
def pack(gaussians: Gaussians, job: PackJob, max_bytes: int | None = None, steps: int = 0) -> Packed:
    """The file of `gaussians`, which stay as they are.

    It has 95% to 100% of `max_bytes`, or less if the whole model fits. A model with too many Gaussians for
    that is merged first, though briefly: `plan_for` says what to merge it to beforehand. Without `max_bytes`
    the codes are fine enough to cost little quality. `steps` of training make up for the rounding.
    """
    lineage = Lineage.start(len(gaussians), gaussians.device)
    gaussians, kept = with_sources(job.storable, gaussians)
    lineage = lineage.moved(kept)
    if job.suffix not in CONTAINERS:
        return _in_rows(job, gaussians, lineage, max_bytes, steps)
    if (
        max_bytes is not None
        and max_bytes >= ROOMY_BYTES * len(gaussians)
        and job.size(gaussians) <= max_bytes
    ):
        return _plain(job, gaussians, lineage)
    return _coded(job, job.for_tuning(gaussians) if steps else gaussians, lineage, max_bytes, steps)
