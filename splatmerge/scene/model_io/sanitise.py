"""Making loaded values safe to render and to train."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from splatmerge.scene.gaussians import MAX_SH_DEGREE, Gaussians
from splatmerge.scene.model_io.limits import FormatError, reading
from splatmerge.scene.model_io.tally import tally, warn_once
from splatmerge.scene.primitives import FLAT_LOG_SCALE
from splatmerge.utils.arrays import Array, library_of
from splatmerge.utils.geometry import MIN_NORM
from splatmerge.utils.log import log

EXP_LIMIT = 87.0  # beyond ± this, exp leaves float32's normal range: such values count as infinite
OPAQUE_LOGIT = 16.0  # stands for +inf: the opacity is 1 − 1e-7, and its gradient is not yet zero
MAX_POSITION = 1e16  # a little further out, float32 cannot hold sums of squared distances


def _within(values: Array, low: float, high: float) -> bool:
    """Whether all values lie strictly between these, and so none is NaN. It is far quicker than a mask."""
    return not math.prod(values.shape) or bool(low < values.min() and values.max() < high)


def without_infinities(gaussians: Gaussians[Array]) -> Gaussians[Array]:
    """Infinite logits and −inf log-scales replaced by finite values that render the same."""
    logits, log_scales, library = gaussians.opacity_logits, gaussians.log_scales, library_of(gaussians.means)
    if not _within(logits, -EXP_LIMIT, EXP_LIMIT):
        logits = library.where(abs(logits) > EXP_LIMIT, library.sign(logits) * OPAQUE_LOGIT, logits)
    if not _within(log_scales, -EXP_LIMIT, math.inf):
        log_scales = library.where(log_scales < -EXP_LIMIT, FLAT_LOG_SCALE, log_scales)
    return replace(gaussians, opacity_logits=logits, log_scales=log_scales)


def usable_rows(gaussians: Gaussians[Array], reach: float = MAX_POSITION) -> Array:
    """The mask [N] of rows with finite values, a finite variance, a rotation and a place within `reach`."""
    with np.errstate(over="ignore", invalid="ignore"):
        squares = gaussians.quats * gaussians.quats
        squared_norms = squares[:, 0] + squares[:, 1] + squares[:, 2] + squares[:, 3]
    usable = (squared_norms >= MIN_NORM**2) & (squared_norms < math.inf)
    limits = {"means": (-reach, reach), "log_scales": (-math.inf, EXP_LIMIT / 2)}
    for name, values in gaussians.tensors().items():
        low, high = limits.get(name, (-math.inf, math.inf))
        if name not in ("quats", "columns") and not _within(values, low, high):
            usable &= ((low < values) & (values < high)).reshape(len(values), -1).all(1)
    return usable


def sanitise(gaussians: Gaussians[Array], path: Path) -> Gaussians[Array]:
    """Drop the unusable rows with a warning, replace infinities, and cut the SH degree to what is drawn."""
    if gaussians.sh_degree > MAX_SH_DEGREE:
        warn_once(f"{path} has SH degree {gaussians.sh_degree}, which was cut to {MAX_SH_DEGREE}.")
        gaussians = gaussians.with_sh_degree(MAX_SH_DEGREE)
    gaussians = without_infinities(gaussians.flattened())
    usable = usable_rows(gaussians)
    dropped = len(gaussians) - int(usable.sum())
    tally(("unusable", path), partial(_report_dropped, path), dropped, len(gaussians))
    return gaussians.select(usable) if dropped else gaussians


def _report_dropped(path: Path, dropped: int, count: int) -> None:
    faults = f"NaN, a position beyond {MAX_POSITION:.0e}, an infinite size or colour, or a zero quaternion"
    if dropped == count:
        with reading(path):
            raise FormatError(f"has no usable Gaussian: each has {faults}. Use an earlier save of the model.")
    if dropped:
        log.warning(f"Dropped {dropped:,} of {count:,} Gaussians in {path} that have {faults}.")
