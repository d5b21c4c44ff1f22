"""Converting between positions in the user's frame and float32 means that count from an origin."""

import math
from typing import Any

import numpy as np

from splatmerge.scene.cameras import NO_SHIFT, Origin
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.arrays import low_median, to_numpy

# How far from zero a model gets an origin, in units of its own radius.
FAR_FOR_DOUBLES = 10  # nearer, float32 keeps a millionth of the radius
FAR_FOR_FLOATS = 1000  # nothing more is lost by loading, but from here drawing and merging round visibly
SAMPLE_ROWS = 4096  # enough for a median
MAX_COORDINATE = 1e30  # a row beyond this is damaged, and says nothing of the model's place


def split_origin(
    positions: np.ndarray, log_scales: np.ndarray, far: float, origin: Origin | None = None
) -> tuple[np.ndarray, Origin]:
    """Split positions [N,3] into float32 means [N,3] and an origin, which is chosen unless it is given."""
    origin = origin or _chosen_origin(positions, log_scales, far)
    means = positions - np.array(origin) if any(origin) else positions
    return means.astype(np.float32, copy=False), origin


@np.errstate(over="ignore")
def _chosen_origin(positions: np.ndarray, log_scales: np.ndarray, far: float) -> Origin:
    """A round point amid the model, or zero if the model lies within `far` times its radius of zero."""
    every = -(-len(positions) // SAMPLE_ROWS) or 1
    sample = positions[::every].astype(np.float64)
    sample = sample[(np.abs(sample) < MAX_COORDINATE).all(axis=1)]
    if len(sample):
        middle = np.median(sample, axis=0)
        size = float(np.nan_to_num(np.exp(np.float32(low_median(log_scales[::every])))))
        radius = max(float(np.median(np.abs(sample - middle).max(axis=1))), size)
        if np.abs(middle).max() > far * radius > 0:
            # Subtracting a multiple of a power of two from nearby values is exact.
            step = 2.0 ** math.floor(math.log2(radius))
            x, y, z = (np.round(middle / step) * step + 0.0).tolist()
            return x, y, z
    return NO_SHIFT


def user_positions(gaussians: Gaussians[Any]) -> np.ndarray:
    """The means [N,3] in the user's coordinates: float32 if that is exact, and otherwise float64."""
    means = to_numpy(gaussians.means)
    return float32_if_exact(means + np.array(gaussians.origin)) if any(gaussians.origin) else means


def float32_if_exact(positions: np.ndarray) -> np.ndarray:
    """`positions` as float32 if that loses nothing, and otherwise unchanged."""
    floats = positions.astype(np.float32, copy=False)
    return floats if floats is positions or np.array_equal(floats, positions, equal_nan=True) else positions
