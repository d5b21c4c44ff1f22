"""The columns of a PLY that are not drawn, such as normals or labels, on their way to another PLY."""

from dataclasses import replace

import numpy as np

from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.arrays import Array, moved_to, to_numpy

_NORMALS = (("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z"), ("normal_0", "normal_1", "normal_2"))


def row_type(types: tuple[tuple[str, str], ...]) -> np.dtype:
    return np.dtype([(name, "<" + code) for name, code in types])


def attached(gaussians: Gaussians[Array], rows: np.ndarray) -> Gaussians[Array]:
    """The model with structured, little-endian `rows` [N] as its other columns."""
    types = tuple((name, rows.dtype[name].str[1:]) for name in rows.dtype.names or ())
    data = rows.view(np.uint8).reshape(len(rows), rows.itemsize)
    return replace(gaussians, columns=moved_to(gaussians.means, data), column_types=types)


def detached(gaussians: Gaussians[Array]) -> Gaussians[Array]:
    return replace(gaussians, columns=None, column_types=())


def rows_of(gaussians: Gaussians[Array]) -> np.ndarray:
    """A copy of the model's other columns, as structured rows [N]."""
    assert gaussians.columns is not None
    return to_numpy(gaussians.columns).astype(np.uint8).ravel().view(row_type(gaussians.column_types))


def turned(gaussians: Gaussians[Array], turn: np.ndarray) -> Gaussians[Array]:
    """The model with its normals, if it has any, multiplied by the orthogonal matrix `turn` [3,3]."""
    for names in _NORMALS:
        if set(names) <= dict(gaussians.column_types).keys():
            rows = rows_of(gaussians)
            for name, values in zip(names, turn @ np.stack([rows[name] for name in names]), strict=True):
                rows[name] = values
            gaussians = attached(gaussians, rows)
    return gaussians
