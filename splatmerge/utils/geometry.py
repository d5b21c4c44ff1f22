"""Rotations and covariances. Quaternions are (w, x, y, z); packed covariances are xx xy xz yy yz zz."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from splatmerge.utils.arrays import Array, library_of

if TYPE_CHECKING:
    from torch import Tensor

GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))  # spreads any number of turns, and every 8th of them, evenly
MIN_NORM = 1e-12  # the least length that a vector is divided by, as in torch's `normalize`
SWEEPS = 5  # Jacobi's method converges quadratically; 3×3 matrices reach float32 precision in four
_PACKED = (0, 1, 2, 4, 5, 8)
_UNPACKED = (0, 1, 2, 1, 3, 4, 2, 4, 5)


def normalised(vectors: Array) -> Array:
    """Vectors [...,D] of unit length. Those shorter than MIN_NORM stay short."""
    return vectors / library_of(vectors).linalg.norm(vectors, axis=-1, keepdims=True).clip(min=MIN_NORM)


def _rotation_entries(w: Any, x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    return (
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    )


def quats_to_matrices(quats: Array) -> Array:
    """Rotation matrices [N,3,3] of quaternions [N,4] of any non-zero length."""
    library = library_of(quats)
    entries = _rotation_entries(*library.moveaxis(normalised(quats), -1, 0))
    return library.stack(entries, axis=-1).reshape(*quats.shape[:-1], 3, 3)


def multiply_quats(a: Array, b: Array) -> Array:
    """The products [N,4] whose rotation is b's followed by a's."""
    library, shape = library_of(a), np.broadcast_shapes(a.shape, b.shape)
    a, b = library.broadcast_to(a, shape), library.broadcast_to(b, shape)
    real = a[..., :1] * b[..., :1] - (a[..., 1:] * b[..., 1:]).sum(-1)[..., None]
    across = library.cross(a[..., 1:], b[..., 1:], axis=-1)
    return library.concatenate((real, a[..., :1] * b[..., 1:] + b[..., :1] * a[..., 1:] + across), axis=-1)


def relative_quats(frames: Tensor, quats: Tensor) -> Tensor:
    """The rotations `quats` [N,4] as seen from the rotated `frames` [N,4]."""
    return multiply_quats(frames * frames.new_tensor((1, -1, -1, -1)), quats)


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """Products of [N,3,3] matrices. Elementwise, as batched GEMM is slow on millions of tiny ones."""
    return a[..., :1] * b[..., :1, :] + a[..., 1:2] * b[..., 1:2, :] + a[..., 2:] * b[..., 2:, :]


def transposed_times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Mᵀ·v [N,3]. For rotations [N,3,3], that is `vectors` [N,3] in the rotated frames' coordinates."""
    return (matrices * vectors[:, :, None]).sum(1)


def covariance_matrices(scales: Tensor, quats: Tensor) -> Tensor:
    """R·diag(scales²)·Rᵀ [N,3,3] from standard deviations [N,3] and quaternions [N,4]."""
    axes = quats_to_matrices(quats) * scales[..., None, :]
    return multiply_matrices(axes, axes.mT)


def principal_axes(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Float32 log-scales [N,3] and unit quaternions [N,4] for the covariances M·Mᵀ of doubles M [N,3,3].

    A matrix that is not finite gives NaN and a quaternion of zeros.
    """
    usable = np.isfinite(matrices).all(axis=(1, 2))
    log_scales, units = np.full((len(matrices), 3), np.nan), np.zeros((len(matrices), 4))
    if usable.any():
        axes, lengths, _ = np.linalg.svd(matrices[usable])
        axes *= np.sign(np.linalg.det(axes))[:, None, None]
        with np.errstate(divide="ignore"):
            log_scales[usable] = np.log(lengths)
        units[usable] = scipy.spatial.transform.Rotation.from_matrix(axes).as_quat(scalar_first=True)
    return log_scales.astype(np.float32), units.astype(np.float32)


def pack_symmetric(matrices: Tensor) -> Tensor:
    """The upper triangles [N,6] of matrices [N,3,3]."""
    return matrices.flatten(-2)[..., _PACKED]


def unpack_symmetric(packed: Tensor) -> Tensor:
    """Symmetric matrices [N,3,3] from upper triangles [N,6]."""
    return packed[..., _UNPACKED].unflatten(-1, (3, 3))


def fibonacci_sphere(count: int) -> np.ndarray:
    """Unit vectors [count,3] that cover the sphere evenly."""
    index = np.arange(count)
    z = 1 - (2 * index + 1) / max(count, 1)
    ring, angle = np.sqrt(1 - z * z), index * GOLDEN_ANGLE
    return np.stack((ring * np.cos(angle), ring * np.sin(angle), z), axis=1)


def diagonalise(matrices: Tensor, quats: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues [N,3] and the frames [N,4] in which symmetric `matrices` [N,3,3] are diagonal.

    The matrices are given in the frames `quats` [N,4]. Each Jacobi turn is at most 45°, so a nearly diagonal
    matrix keeps its axes in their order and sense, and optimiser moments that refer to them stay valid.
    """
    diagonal = [matrices[:, axis, axis] for axis in range(3)]
    across = [matrices[:, (axis + 1) % 3, (axis + 2) % 3] for axis in range(3)]  # the entry without `axis`
    real, *imaginary = quats.unbind(1)
    for turn in range(3 * SWEEPS):
        r, p, q = turn % 3, (turn + 1) % 3, (turn + 2) % 3
        angle = 0.5 * (2 * across[r] / (diagonal[p] - diagonal[q])).nan_to_num(0).atan()
        cos, sin, moved = angle.cos(), angle.sin(), angle.tan() * across[r]
        diagonal[p], diagonal[q] = diagonal[p] + moved, diagonal[q] - moved
        across[q], across[p] = cos * across[q] + sin * across[p], cos * across[p] - sin * across[q]
        across[r] = moved.new_zeros(moved.shape)
        cos, sin = (0.5 * angle).cos(), (0.5 * angle).sin()
        real, imaginary[r] = cos * real - sin * imaginary[r], cos * imaginary[r] + sin * real
        along_p, along_q = imaginary[p], imaginary[q]
        imaginary[p], imaginary[q] = cos * along_p + sin * along_q, cos * along_q - sin * along_p
    stack = library_of(quats).stack
    return stack(diagonal, axis=1), stack((real, *imaginary), axis=1)
