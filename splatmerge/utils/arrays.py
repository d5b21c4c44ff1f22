"""For code that takes NumPy arrays and torch tensors alike, and does not import torch.

Loading torch takes longer than converting a million Gaussians, so model files are read and written with
NumPy. The two libraries share most names, and torch also takes NumPy's `axis` and `keepdims`.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", "Tensor", np.ndarray, default="Tensor")

# NumPy is several times as fast on a table of up to this many columns if each column is contiguous, as its
# inner loop is then long. So readers make such tables, by way of their transposes.
NARROW = 4


def library_of(array: Array) -> Any:
    """The module numpy or torch, whichever made `array`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def matching(array: Array, values: ArrayLike) -> Array:
    """`values` in the library, type and device of `array`."""
    return np.asarray(values, array.dtype) if isinstance(array, np.ndarray) else array.new_tensor(values)


def moved_to(array: Array, values: np.ndarray) -> Array:
    """`values` in the library and on the device of `array`, in their own type."""
    return values if isinstance(array, np.ndarray) else library_of(array).from_numpy(values).to(array.device)


def cast(array: Array, dtype: str) -> Array:
    """`array` in the type that both libraries call `dtype`, such as "float64"."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.to(getattr(library_of(array), dtype))


def to_numpy(array: Array) -> np.ndarray:
    """The values on the CPU, which share memory with `array` if that is there already."""
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Its exponential is taken in double precision, so that every processor gives the same bits."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits, dtype=np.float64).astype(logits.dtype))


def logit(fractions: np.ndarray) -> np.ndarray:
    """The inverse of `sigmoid`, in double precision: infinite at 0 and 1."""
    fractions = fractions.astype(np.float64, copy=False)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(fractions / (1 - fractions))


def stable_order(keys: np.ndarray) -> np.ndarray:
    """`np.argsort(keys, kind="stable")` for keys [N] without NaN, by NumPy's quicker, unstable sorts."""
    keys = np.ascontiguousarray(keys)
    order = keys.argsort()
    ordered = keys[order]
    if (rises := ordered[1:] != ordered[:-1]).all():
        return order
    bits, ranks = len(keys).bit_length(), np.append(0, np.cumsum(rises))
    return np.sort(ranks << bits | order) & (1 << bits) - 1  # by rank, and among equals by row


def low_median(values: np.ndarray) -> float:
    """The middle one of the values that are not NaN, or the lower of two; NaN if there is none."""
    values = values[~np.isnan(values)]
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle]) if len(values) else np.nan
