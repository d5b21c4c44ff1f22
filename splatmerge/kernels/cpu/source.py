"""Reading a batch of Gaussians, in any of the forms that they come in."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from splatmerge.kernels.cpu.compiler import inline
from splatmerge.kernels.cpu.lanes import Batch, Lanes, Vec3, gather, gather3, lanes, maximum, sqrt, vec3
from splatmerge.kernels.cpu.maths import Symmetric, dot, exp, sigmoid
from splatmerge.kernels.cpu.merged import merged_at, merged_opacity
from splatmerge.kernels.rasterizer.interface import Splats

LEAST_SQUARED_LENGTH = 1e-24  # of a quaternion; a zero one turns nothing


def table_of(tensor: Tensor | None) -> np.ndarray:
    """`tensor` [N,...] as float32 [N,C], in the same memory if it can be. None gives no rows."""
    if tensor is None:
        return np.empty((0, 0), np.float32)
    return tensor.detach().float().contiguous().unsqueeze(-1).flatten(1).numpy()


class Source(NamedTuple):
    """N Gaussians, as tables [N,C]. A table that does not apply has no rows."""

    means: np.ndarray
    scales: np.ndarray
    quats: np.ndarray
    opacities: np.ndarray
    sh: np.ndarray
    # Of a round's merged Gaussians, as in merging/merged.py:
    terms: np.ndarray = table_of(None)
    sh_gaps: np.ndarray = table_of(None)
    weights: np.ndarray = table_of(None)
    # In place of scales and quats, and of harmonics:
    covariances: np.ndarray = table_of(None)
    colours: np.ndarray = table_of(None)
    stored: bool = True  # the scales are logarithms, and the opacities logits

    @classmethod
    def of(cls, splats: Splats) -> "Source":
        names = ("means", "scales", "quats", "opacities", "sh", "covariances", "colours")
        return cls(**{name: table_of(getattr(splats, name)) for name in names}, stored=False)


class Gaussian(NamedTuple):
    """Its covariance is axes·core·axesᵀ, where the axes are the scales, rotated."""

    mean: Vec3
    scales: Vec3
    core: Symmetric
    change: Lanes  # of a merged Gaussian's weight since its round began; else 0


@inline
def read_scales(source: Source, batch: Batch) -> Vec3:
    scales = gather3(source.scales, batch, 0) if len(source.scales) else vec3(1, 1, 1)
    return vec3(exp(scales.x), exp(scales.y), exp(scales.z)) if source.stored else scales


@inline
def read_gaussian(source: Source, batch: Batch) -> Gaussian:
    mean = gather3(source.means, batch, 0)
    core, change = Symmetric(vec3(1, 1, 1), vec3(0, 0, 0)), lanes(0)
    if len(source.covariances):
        upper, lower = gather3(source.covariances, batch, 0), gather3(source.covariances, batch, 3)
        core = Symmetric(vec3(upper.x, lower.x, lower.z), vec3(lower.y, upper.z, upper.y))
    if len(source.terms):
        merged = merged_at(source.terms, source.weights, batch)
        mean, core, change = mean + merged.change * merged.offset, merged.core, merged.change
    return Gaussian(mean, read_scales(source, batch), core, change)


@inline
def read_rotation(source: Source, batch: Batch) -> tuple[Lanes, Vec3, Lanes]:
    """The unit quaternion's real and imaginary parts, and one over the stored one's length."""
    if not len(source.quats):
        return lanes(1), vec3(0, 0, 0), lanes(1)
    real, imaginary = gather(source.quats, batch, 0), gather3(source.quats, batch, 1)
    gain = 1 / sqrt(maximum(real * real + dot(imaginary, imaginary), LEAST_SQUARED_LENGTH))
    return real * gain, imaginary * gain, gain


@inline
def read_opacity(source: Source, batch: Batch, core: Symmetric) -> Lanes:
    value = gather(source.opacities, batch, 0)
    if len(source.terms):
        return merged_opacity(source.terms, batch, core, value).opacity
    return sigmoid(value) if source.stored else value
