"""The real spherical harmonics, with the reference's signs."""

import math

from splatmerge.kernels.rasterizer.interface import SH_C0
from splatmerge.utils.arrays import Array, library_of


def _first_band(x: Array, y: Array, z: Array) -> tuple[Array, ...]:
    return -0.4886025119029199 * y, 0.4886025119029199 * z, -0.4886025119029199 * x


def _second_band(x: Array, y: Array, z: Array) -> tuple[Array, ...]:
    xx, yy, zz = x * x, y * y, z * z
    return (
        1.0925484305920792 * x * y,
        -1.0925484305920792 * y * z,
        0.31539156525252005 * (2 * zz - xx - yy),
        -1.0925484305920792 * x * z,
        0.5462742152960396 * (xx - yy),
    )


def _third_band(x: Array, y: Array, z: Array) -> tuple[Array, ...]:
    xx, yy, zz = x * x, y * y, z * z
    return (
        -0.5900435899266435 * y * (3 * xx - yy),
        2.890611442640554 * x * y * z,
        -0.4570457994644658 * y * (4 * zz - xx - yy),
        0.3731763325901154 * z * (2 * zz - 3 * xx - 3 * yy),
        -0.4570457994644658 * x * (4 * zz - xx - yy),
        1.445305721320277 * z * (xx - yy),
        -0.5900435899266435 * x * (xx - 3 * yy),
    )


SH_BANDS = _first_band, _second_band, _third_band  # the CPU's kernels compile these too


def sh_basis(directions: Array, count: int) -> Array:
    """The first `count` (1, 4, 9 or 16) real spherical harmonics [N,count] of unit vectors [N,3]."""
    x, y, z = (directions[:, axis] * 1 for axis in range(3))  # copies, as strided rows are slow
    terms: list[Array] = [term for band in SH_BANDS[: math.isqrt(count) - 1] for term in band(x, y, z)]
    library = library_of(directions)
    return library.stack((library.full_like(x, SH_C0), *terms), axis=-1)
