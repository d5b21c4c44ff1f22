"""What the compact formats share: rounding, bit fields, and the rules for values out of range."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import SH_C0, Gaussians, Piece
from splatmerge.scene.model_io.limits import FormatError
from splatmerge.scene.model_io.origin import FAR_FOR_FLOATS, split_origin, user_positions
from splatmerge.scene.model_io.pieces import PIECE_ROWS
from splatmerge.scene.model_io.sanitise import usable_rows, without_infinities
from splatmerge.scene.model_io.tables import FileTable
from splatmerge.scene.model_io.tally import tally
from splatmerge.utils.arrays import Array, logit, low_median, sigmoid
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import normalised
from splatmerge.utils.log import log

# Trained models have a few colours out of any format's range, mostly on faint Gaussians. Clipping them is
# refused once it changes colour × opacity by more than this, averaged over Gaussians and channels.
MAX_MEAN_CLIPPING = 0.02
MAX_FLOAT_ROUNDING = 0.01  # of a typical Gaussian's size: a shift by this changes its pixels by under 1%
MORTON_BITS = 21  # per axis, to fill a 64-bit key: distant outliers leave enough for the scene itself


@dataclass(frozen=True)
class Ranges:
    """Checks a model against one format's value ranges. With `clip`, errors become warnings."""

    format_name: str
    clip: bool

    def report_loss(self, problem: str, remedy: str, holder: str = ".ply") -> None:
        """Report a visible loss. If this returns, the caller applies `remedy`."""
        if not self.clip:
            raise UserError(
                f"{self.format_name} cannot hold this model: {problem}. "
                f"Save it as {holder}, or use splatmerge export --clip to {remedy}."
            )
        log.warning(f"{self.format_name}: {problem}; going on to {remedy}.")

    def position_rounding(self, gaussians: Piece, half_step: float) -> None:
        """Report a loss if the typical Gaussian is smaller than `half_step`, its position's rounding."""
        if typical_size(gaussians) < half_step:
            self.report_loss(
                f"most Gaussians are smaller than the rounding of their positions, {half_step:.2g}",
                "round them all the same",
                ".glb",
            )

    def float_positions(self, gaussians: Piece) -> np.ndarray:
        """Positions [N,3] in the user's frame, for a format that has only float32 for them."""
        if too_far_for_floats(gaussians):
            self.report_loss(
                "so far from the origin, single precision moves its Gaussians visibly",
                "round its positions",
                ".glb",
            )
        return user_positions(gaussians)

    def log_scales(self, gaussians: Piece, low: float, high: float, holder: str = ".ply") -> np.ndarray:
        """The log-scales [N,3], clipped. Only exceeding `high` is a loss: viewers cannot resolve `low`."""
        values = gaussians.log_scales

        def report(count: int) -> None:
            if count:
                self.report_loss(
                    f"{count:,} Gaussians have a scale above {np.exp(high):.3g}", "shrink them", holder
                )

        tally((self, "scales"), report, int((values > high).any(axis=1).sum()))
        return values.clip(low, high)

    def sh(self, gaussians: Piece, dc_limit: float, rest_limit: float) -> np.ndarray:
        """The SH coefficients [N,K,3], clipped to ± the limits. A visible change is reported as a loss."""
        values = gaussians.sh
        limits = np.full(values.shape[1:], rest_limit, np.float32)
        limits[0] = dc_limit
        clipped = np.minimum(np.maximum(values, -limits), limits)
        rows = np.flatnonzero(np.bincount(np.flatnonzero(clipped != values) // limits.size))
        # The basis is orthonormal, so this is the colour change's RMS over directions.
        change = SH_C0 * np.linalg.norm(values[rows].astype(np.float64) - clipped[rows], axis=1).mean(1)
        change *= sigmoid(gaussians.opacity_logits[rows])
        tally((self, "colours"), self._report_clipping, len(rows), len(values), float(change.sum()))
        return clipped

    def _report_clipping(self, clipped: int, count: int, change: float) -> None:
        problem = f"{clipped:,} of {count:,} Gaussians have colours out of its range"
        if change > MAX_MEAN_CLIPPING * count:
            self.report_loss(problem, "clip them")
        elif clipped:
            log.warning(f"{self.format_name}: {problem}; they were clipped.")


def typical_size(gaussians: Piece) -> float:
    return math.exp(low_median(gaussians.log_scales.max(axis=1)))


def too_far_for_floats(gaussians: Piece) -> bool:
    """Whether float32 would visibly move the model's Gaussians, in the user's frame."""
    positions = user_positions(gaussians)
    errors = np.abs(positions - positions.astype(np.float32)).max(axis=1)
    return bool(np.median(errors) > MAX_FLOAT_ROUNDING * typical_size(gaussians))


_salvaging: ContextVar[bool] = ContextVar("salvaging", default=False)


@contextmanager
def salvaging() -> Iterator[None]:
    """Inside the block, a file that ends in zeros gives what is left of it, and is not refused."""
    token = _salvaging.set(True)
    try:
        yield
    finally:
        _salvaging.reset(token)


def zeroed_rows(table: np.ndarray | FileTable, file: IO[bytes], consequence: str) -> int:
    """How many last rows of a table were overwritten by zeros, as by a download that stopped.

    No writer makes a row of zeros. The file is refused with their count and its `consequence`, unless
    it is being salvaged.
    """
    end, step = len(table), 1
    while end:
        block = np.ascontiguousarray(table[max(0, end - step) : end])
        word = (block.dtype[0] if block.dtype.names else block.dtype).base.itemsize
        word = math.gcd(word, block.nbytes // len(block))  # a PLY's columns may differ in type
        words = block.view(f"u{word}").reshape(len(block), -1)
        if len(written := np.flatnonzero(words)):
            if step == 1:
                return 0
            end -= len(block) - (int(written[-1]) + 1) // words.shape[1]  # a row that is cut into is lost too
            break
        end, step = end - len(block), PIECE_ROWS
    rows = len(table) - end
    problem = (
        f"ends in zeros, as after a download or copy that stopped: {rows:,} of its {len(table):,} Gaussians "
        f"{consequence}. Copy, download or export it again."
    )
    if not _salvaging.get():
        raise FormatError(f"{problem} If this is the only copy, splatmerge export keeps what is left.")
    log.warning(f"{getattr(file, 'name', 'The file')} {problem}")
    return rows


def ready_to_round(gaussians: Gaussians[Array]) -> Gaussians[Array]:
    """The model with infinities replaced and unit quaternions. Rows that stay unusable are a UserError."""
    gaussians = without_infinities(gaussians)
    usable = usable_rows(gaussians)
    if count := int((~usable).sum()):
        tally("not finite", _refuse_unusable, count)
        gaussians = gaussians.select(usable)
    return replace(gaussians, quats=normalised(gaussians.quats))


def _refuse_unusable(count: int) -> None:
    raise UserError(
        f"{count:,} Gaussians have NaN, infinity, a huge position or a zero quaternion, which only .ply "
        "can hold. Save as .ply first: splatmerge export drops those rows when it reads the file."
    )


def opacities(gaussians: Piece) -> np.ndarray:
    return sigmoid(gaussians.opacity_logits)


def from_arrays(
    means: np.ndarray,
    log_scales: np.ndarray,
    quats: np.ndarray,
    alphas: np.ndarray,
    sh: np.ndarray,
    origin: Origin | None,
) -> Piece:
    """A model from decoded values in the user's frame. `alphas` [N] are opacities in [0,1].

    Its means count from `origin`, or else from one that is chosen if they are far out.
    """
    arrays = (log_scales, quats, logit(alphas), sh)
    log_scales_, quats_, logits, sh_ = (np.asarray(a, np.float32) for a in arrays)
    means_, origin = split_origin(means, log_scales_, FAR_FOR_FLOATS, origin)
    return Gaussians(means_, log_scales_, quats_, logits, sh_, origin=origin)


def morton_keys(means: np.ndarray, extremes: np.ndarray) -> np.ndarray:
    """The Morton keys [N] of points [N,3], which lie within the bounds of `extremes` [M,3].

    The cells are cubes: the KD-tree's quantile cells make longer chunks, which round positions more coarsely.
    """
    low = extremes.min(axis=0).astype(np.float64)
    offsets, extent = means - low, (extremes.max(axis=0) - low).max()
    cells = (offsets / (extent or 1.0) * (2**MORTON_BITS - 1)).astype(np.int64)
    part_bits = MORTON_BITS // 3
    parts = np.arange(1 << part_bits)
    spread = np.sum([((parts >> bit) & 1) << (3 * bit) for bit in range(part_bits)], axis=0)
    keys = np.zeros(len(means), np.int64)
    for shift in range(0, MORTON_BITS, part_bits):
        for axis in range(3):
            keys |= spread[(cells[:, axis] >> shift) & parts[-1]] << (3 * shift + axis)
    return keys


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Round and clip to uint8."""
    return np.rint(values).clip(0, 255).astype(np.uint8)


def pack_bits(fields: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """Pack whole numbers [N,F] of these bit `widths` into 32-bit words [N], the first in the top bits."""
    words = np.zeros(len(fields), "<u4")
    for column, width in enumerate(widths):
        words <<= width
        words |= fields[:, column].astype(np.uint32)
    return words


def unpack_bits(words: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """The inverse of `pack_bits`."""
    shifts = (32 - np.cumsum(widths)).astype(np.uint32)
    masks = np.array([(1 << width) - 1 for width in widths], np.uint32)
    return ((words >> shifts[:, None]) & masks[:, None]).T


def drop_largest(quats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit quaternions as their largest component's index [N], and the rest [N,3] once it is positive."""
    columns = np.ascontiguousarray(quats.T)
    sizes = np.abs(columns)
    earlier = np.logical_and.accumulate(sizes[:3] < sizes.max(axis=0))  # [3,N] it comes before the largest
    largest = earlier.sum(axis=0)
    signs = np.sign(columns[largest, np.arange(len(largest))])
    return largest, (np.where(earlier, columns[:3], columns[1:]) * signs).T


def restore_largest(largest: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The inverse of `drop_largest`."""
    a, b, c = others.T
    count, quats = len(a), np.empty((4, len(a)), others.dtype)
    rows, flat = np.arange(count), quats.reshape(-1)
    flat[rows + count * largest.astype(np.intp)] = np.sqrt((1 - (a * a + b * b + c * c)).clip(min=0))
    for index, values in enumerate((a, b, c)):
        flat[rows + count * (index + (largest <= index))] = values
    return quats.T
