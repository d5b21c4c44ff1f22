"""Gaps between a SOG's colour codes, and values for them that make up for how Babylon.js misreads codes.

It reads the images through a 2D canvas, which multiplies each code by the pixel's alpha, the opacity, and
divides it again. The fainter a Gaussian, the further off its codes. No other viewer ever looks into a gap.
"""

import numpy as np

from splatmerge.scene.model_io.sog_codes import CODEBOOK_SIZE
from splatmerge.utils.arrays import Array

RARE_SHARES = (0.005, 0.015, 0.04)  # of the colours, at each end of their range, that may go without gaps
GAP_DECIMALS = 2  # of what is added to a gap's value, which is stored as text; 0.014 is a level of 255
COUNTED_ROWS = 1 << 18  # at once, as counting widens each code to eight bytes


def through_canvas(codes: Array, alphas: Array) -> Array:
    """Bytes as Chromium's canvas gives them back, never higher. Give both in a wider integer type."""
    return (codes * alphas // 255 * 255 + alphas // 2) // alphas.clip(min=1)


def _owners(used: np.ndarray) -> np.ndarray:
    """The code [256] that each stands for, if only those that are `used` [256] were written.

    A browser that rounds both ways reads some codes too high, so a third of a gap goes to the code below.
    """
    (codes,) = used.nonzero()
    return codes[np.searchsorted(2 * codes[:-1] + codes[1:], 3 * np.arange(CODEBOOK_SIZE))]


def nearest_used(codebook: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """A codebook [256] in which each value that none of `codes` names repeats a neighbour that one does."""
    return codebook[_owners(np.bincount(codes.ravel()) > 0)]


def _places(counts: np.ndarray) -> np.ndarray:
    """A new code [256] for each of those that occur `counts` [256] times.

    A few very bright Gaussians stretch a codebook, and a code that is one too low then darkens the scene.
    So the common codes get equal gaps, which compress as well as none, and the rare ones close ranks.
    """
    widths = (counts > 0).astype(int)
    for share in RARE_SHARES:
        low, high = np.searchsorted(counts.cumsum(), np.multiply((share, 1 - share), counts.sum()))
        stride = (CODEBOOK_SIZE - widths[:low].sum() - widths[high + 1 :].sum()) // (high + 1 - low)
        if stride > 1:
            widths[low : high + 1] = stride
            return widths.cumsum() - 1
    return np.arange(CODEBOOK_SIZE)


def _filled(codebook: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`codebook` [256] with values for its gaps, given the `counts` [256,256] of each opacity and code."""
    owners, every = _owners(used := counts.sum(axis=0) > 0), np.arange(CODEBOOK_SIZE)
    values, free = codebook[owners].astype(np.float64), owners > every
    alphas, written = counts.nonzero()
    read, counts = through_canvas(written, alphas), counts[alphas, written]
    errors = values[written] - values[read]
    hits, wrong, lost = (np.bincount(read, counts * v, CODEBOOK_SIZE) for v in (1, errors != 0, errors))
    # A gap's entry takes the mean of the colours that land on it. It also gives back what others lose on the
    # fixed entries just below, so that the picture keeps its brightness: at most the mean of those losses.
    gaps = used.cumsum()
    owed, misread, payers = (np.bincount(gaps, v)[gaps] for v in (lost * ~free, wrong * ~free, hits * free))
    added = lost / hits.clip(min=1) + owed / np.maximum(misread, payers).clip(min=1)
    return values + (free & (hits > 0)) * added.round(GAP_DECIMALS)


def set_apart(
    codebook: np.ndarray, codes: np.ndarray, opacities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same colours by another codebook [256] and uint8 codes [N,3], for uint8 `opacities` [N]."""
    counts = np.zeros((CODEBOOK_SIZE, CODEBOOK_SIZE), int)
    for start in range(0, len(codes), COUNTED_ROWS):
        rows = slice(start, start + COUNTED_ROWS)
        pairs = opacities[rows, None].astype(np.uint16) << 8 | codes[rows]
        counts += np.bincount(pairs.ravel(), minlength=counts.size).reshape(counts.shape)
    places, used = _places(totals := counts.sum(axis=0)), np.flatnonzero(totals)
    spread, moved_counts = np.zeros(CODEBOOK_SIZE), np.zeros_like(counts)
    spread[places[used]], moved_counts[:, places[used]] = codebook[used], counts[:, used]
    return _filled(spread, moved_counts), places.astype(np.uint8)[codes]
