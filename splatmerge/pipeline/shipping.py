"""From a model to the bytes that the user ships, and back to what a viewer makes of them."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from splatmerge.options.settings import Settings
from splatmerge.packing.budget import PackJob
from splatmerge.packing.containers import CONTAINERS
from splatmerge.packing.pack import pack
from splatmerge.pipeline.audiences import audience_of
from splatmerge.pipeline.resolving import setup_of
from splatmerge.pipeline.scoring import trial_psnr
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io import decode, encode
from splatmerge.scene.model_io.formats import find_format
from splatmerge.scene.model_io.row_order import written_rows
from splatmerge.scene.placement import Placement
from splatmerge.scene.views import Split
from splatmerge.training.merge_plan import Goal
from splatmerge.utils.errors import UserError

PACKING_DB = 0.5  # of agreement that the count leaves for coarser codes, which save more bytes than it would
LEAST_PACKED_SHARE = 0.25  # of a plain conversion's bytes: where the search for a size starts
SIZE_TRIALS = 4  # these find the size to within 9%


@dataclass(frozen=True)
class Shipped:
    data: bytes
    gaussians: Gaussians  # decoded, in the frame and on the device of the model before it was placed
    lineage: Lineage  # of its rows, from that model's


def pack_job(views: Views, suffix: str, settings: Settings) -> PackJob:
    setup = replace(setup_of(settings), audience=audience_of(settings, suffix))
    return PackJob(views, suffix, setup, settings.optimization, settings.shipping.versions)


def ship(model: Gaussians, suffix: str, split: Split, settings: Settings, placement: Placement) -> Shipped:
    """`model` in a format, fitted to its rounding and to the size or the quality that is asked for."""
    if settings.merge.min_psnr is None:
        return _packed(model, suffix, split, settings, placement, settings.shipping.max_bytes)
    return _smallest(model, suffix, split, settings, placement, settings.merge.min_psnr)


def goal_for(split: Split, settings: Settings, placement: Placement) -> Goal | None:
    """Under `min_psnr`, a count will do if the model agrees that well once it is converted."""
    if settings.merge.min_psnr is None:
        return None
    suffix = next(iter(settings.merge_run.export), None)

    def psnr(model: Gaussians) -> float:
        if suffix and not model.field:
            model = converted(model, suffix, settings, placement).gaussians
        return trial_psnr(model, split, settings, None if model.field else audience_of(settings, suffix))

    return Goal(settings.merge.min_psnr + PACKING_DB * (suffix in CONTAINERS), psnr)


def _smallest(
    model: Gaussians, suffix: str, split: Split, settings: Settings, placement: Placement, least: float
) -> Shipped:
    """Bisect the size, from the plain conversion down."""
    best, audience = converted(model, suffix, settings, placement), audience_of(settings, suffix)
    if (psnr := trial_psnr(best.gaussians, split, settings, audience)) < least:
        hint = " That is in the --viewer that you named." * bool(audience and not audience.is_mixed)
        raise UserError(
            f"As .{suffix}, even {len(model):,} Gaussians agree with the input to only {psnr:.2f} dB on its "
            f"subject. Lower --min_psnr, or choose a more precise format.{hint}"
        )
    failed = LEAST_PACKED_SHARE * len(best.data)
    for _ in range(SIZE_TRIALS * (suffix in CONTAINERS)):
        size = int(math.sqrt(failed * len(best.data)))
        with suppress(UserError):  # the size is below the format's least
            trial = _packed(model, suffix, split, settings, placement, size)
            if trial_psnr(trial.gaussians, split, settings, audience) >= least:
                best = trial
                continue
        failed = size
    return best


def _packed(
    model: Gaussians,
    suffix: str,
    split: Split,
    settings: Settings,
    placement: Placement,
    max_bytes: int | None,
) -> Shipped:
    placed, views = placement.with_views(model, split.train)
    job, steps = pack_job(views, suffix, settings), settings.shipping.pack_iterations or 0
    packed = pack(placed, job, max_bytes, steps)
    return _decoded(packed.data, suffix, model, placement, packed.lineage)


def converted(model: Gaussians, suffix: str, settings: Settings, placement: Placement) -> Shipped:
    """`model` in a format, by plain rounding."""
    placed = placement.of(model)
    lineage = Lineage.start(len(model), model.device).moved(written_rows(placed, suffix))
    return _decoded(encode(placed, suffix, **settings.shipping.versions), suffix, model, placement, lineage)


def _decoded(data: bytes, suffix: str, model: Gaussians, placement: Placement, lineage: Lineage) -> Shipped:
    """A format without the antialiasing mark is scored as a viewer with that setting shows it."""
    decoded = placement.undone(decode(data, suffix), model.origin)
    if not find_format(suffix).marks_antialiasing:
        decoded = replace(decoded, antialiased=model.antialiased)
    return Shipped(data, decoded.to(model.device), lineage)
