"""The user's own values for each Gaussian, such as labels, as tensors and as a PLY's other columns."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import other_columns
from splatmerge.scene.model_io.ply import is_own_property
from splatmerge.scene.model_io.tables import records
from splatmerge.utils.errors import UserError

# PLY lacks some of torch's types, and torch can do little with some of PLY's.
_WRITTEN_AS = {
    torch.bool: torch.uint8,
    torch.int64: torch.int32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
_READ_AS = {"u2": "i4", "u4": "i8"}


def check_attributes(attributes: Mapping[str, Tensor], count: int) -> None:
    for name, values in attributes.items():
        if not isinstance(values, Tensor) or values.shape[:1] != (count,):
            found = f"of shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise UserError(
                f"The attribute {name!r} must be a tensor with a row for each of the {count:,} Gaussians, "
                f"not {found}."
            )


def attributes_in(gaussians: Gaussians) -> dict[str, Tensor]:
    """A tensor [N] for each of the model's other columns."""
    if not gaussians.column_types:
        return {}
    rows = other_columns.rows_of(gaussians)
    return {
        name: torch.from_numpy(rows[name].astype(_READ_AS.get(code, code)))
        for name, code in gaussians.column_types
    }


def with_columns(gaussians: Gaussians, attributes: Mapping[str, Tensor]) -> Gaussians:
    """The model with `attributes` as its other columns. A wide one becomes NAME_0, NAME_1 and so on."""
    columns: dict[str, np.ndarray] = {}
    for name, values in attributes.items():
        stored = values.detach().to("cpu", _WRITTEN_AS.get(values.dtype, values.dtype))
        if values.is_complex() or (values.dtype == torch.int64 and not stored.long().equal(values.cpu())):
            raise UserError(f"A PLY holds floats and 32-bit integers, and the attribute {name!r} is neither.")
        for index, column in enumerate(stored.reshape(len(stored), -1).numpy().T):
            own = str(name) if stored.ndim == 1 else f"{name}_{index}"
            if own in columns or is_own_property(own) or not (own.isascii() and own.isidentifier()):
                raise UserError(f"{own!r} cannot name another column of a PLY. Rename that attribute.")
            columns[own] = column
    return other_columns.attached(gaussians, records(**columns)) if columns else gaussians
