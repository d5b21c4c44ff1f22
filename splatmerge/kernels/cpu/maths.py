"""Elementary functions and three-dimensional algebra on Lanes."""

import math
from typing import Any, NamedTuple

import numpy as np

from splatmerge.kernels.cpu.compiler import inline
from splatmerge.kernels.cpu.lanes import (
    WIDTH,
    Batch,
    Lanes,
    Mask,
    Vec3,
    exponent,
    floor,
    maximum,
    minimum,
    power_of_two,
    vec3,
)

LARGEST = float(np.finfo(np.float32).max)
_LN2, _ROOT2 = math.log(2), math.sqrt(2)


class Symmetric(NamedTuple):
    """A symmetric 3×3 matrix."""

    diagonal: Vec3  # xx, yy, zz
    others: Vec3  # yz, xz, xy


@inline
def fill(batch: Batch, listed: Any, start: int, count: int) -> None:
    """Take the next of `count` `listed` rows. Lanes that are left over repeat the last."""
    for lane in range(WIDTH):
        batch[lane] = listed[min(start + lane, count - 1)]


@inline
def fill_consecutive(batch: Batch, start: int, end: int) -> None:
    for lane in range(WIDTH):
        batch[lane] = min(start + lane, end - 1)


@inline
def finite(x: Lanes) -> Mask:
    return abs(x) <= LARGEST


@inline
def exp(x: Lanes) -> Lanes:
    """eˣ = 2ⁿ·eʳ with a small r, by Taylor's series. It saturates at the ends of float32's range."""
    octaves = minimum(maximum(x * (1 / _LN2), -126), 127)
    whole = floor(octaves + 0.5)
    r = (octaves - whole) * _LN2
    return power_of_two(whole) * (
        1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    )


@inline
def log(x: Lanes) -> Lanes:
    """ln x = n·ln 2 + ln m with m near 1, by the series of 2·artanh((m − 1)/(m + 1)). x must be positive."""
    whole = exponent(x * _ROOT2)
    m = x * power_of_two(-whole)
    s = (m - 1) / (m + 1)
    ss = s * s
    return whole * _LN2 + s * (2 + ss * (2 / 3 + ss * (2 / 5 + ss * (2 / 7 + ss * (2 / 9)))))


@inline
def sigmoid(x: Lanes) -> Lanes:
    return 1 / (1 + exp(-x))


@inline
def dot(a: Vec3, b: Vec3) -> Lanes:
    return a.x * b.x + a.y * b.y + a.z * b.z


@inline
def cross(a: Vec3, b: Vec3) -> Vec3:
    return vec3(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x)


@inline
def crosswise(a: Vec3, b: Vec3) -> Vec3:
    """As `cross`, with sums in place of the differences."""
    return vec3(a.y * b.z + a.z * b.y, a.z * b.x + a.x * b.z, a.x * b.y + a.y * b.x)


@inline
def times(matrix: Symmetric, v: Vec3) -> Vec3:
    return matrix.diagonal * v + crosswise(matrix.others, v)


@inline
def adjugate(matrix: Symmetric) -> Symmetric:
    diagonal, others = matrix
    return Symmetric(
        0.5 * crosswise(diagonal, diagonal) - others * others,
        0.5 * crosswise(others, others) - diagonal * others,
    )


@inline
def rotated(real: Lanes, imaginary: Vec3, v: Vec3) -> Vec3:
    """`v`, turned by a unit quaternion. Negating either of its parts turns the other way."""
    once = cross(imaginary, v)
    return v + 2 * (real * once + cross(imaginary, once))
