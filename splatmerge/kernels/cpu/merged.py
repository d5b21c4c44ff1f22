"""How a merged Gaussian depends on its pair's weight. Twin: merging/merged.py, which explains the terms."""

from typing import NamedTuple

import numpy as np

from splatmerge.kernels.cpu.compiler import inline
from splatmerge.kernels.cpu.lanes import Batch, Lanes, Vec3, gather, gather3, maximum, sqrt, vec3
from splatmerge.kernels.cpu.maths import Symmetric, adjugate, crosswise, dot, exp, log, sigmoid
from splatmerge.kernels.fused_step import MIN_SQUARED_AREA

OFFSET, START_WEIGHT, SHAPE_GAP, WHITENED_OFFSET, AREA_SHARES = 0, 3, 4, 10, 13  # columns of the terms


class Merged(NamedTuple):
    weight: Lanes
    change: Lanes  # since the round began
    offset: Vec3  # the mean's derivative by the weight
    core: Symmetric
    core_slope: Symmetric  # its derivative by the weight


class MergedOpacity(NamedTuple):
    opacity: Lanes
    depth: Lanes  # optical
    inverse_area: Lanes  # relative to the start
    area_shares: Vec3


@inline
def merged_at(terms: np.ndarray, weights: np.ndarray, batch: Batch) -> Merged:
    weight, start = sigmoid(gather(weights, batch, 0)), gather(terms, batch, START_WEIGHT)
    upper, lower = gather3(terms, batch, SHAPE_GAP), gather3(terms, batch, SHAPE_GAP + 3)
    gap_diagonal, gap_others = vec3(upper.x, lower.x, lower.z), vec3(lower.y, upper.z, upper.y)
    apart = gather3(terms, batch, WHITENED_OFFSET)
    outer_diagonal, outer_others = apart * apart, 0.5 * crosswise(apart, apart)
    change, spread, spread_slope = weight - start, 1 - weight - start, 1 - 2 * weight
    core = Symmetric(
        1 + change * (gap_diagonal + spread * outer_diagonal), change * (gap_others + spread * outer_others)
    )
    slope = Symmetric(gap_diagonal + spread_slope * outer_diagonal, gap_others + spread_slope * outer_others)
    return Merged(weight, change, gather3(terms, batch, OFFSET), core, slope)


@inline
def merged_opacity(terms: np.ndarray, batch: Batch, core: Symmetric, logit: Lanes) -> MergedOpacity:
    shares = gather3(terms, batch, AREA_SHARES)
    inverse_area = 1 / sqrt(maximum(dot(shares, adjugate(core).diagonal), MIN_SQUARED_AREA))
    depth = (maximum(logit, 0) + log(1 + exp(-abs(logit)))) * inverse_area
    return MergedOpacity(1 - exp(-depth), depth, inverse_area, shares)


@inline
def log_opacity_slopes(terms: np.ndarray, batch: Batch, merged: Merged, logit: Lanes) -> tuple[Lanes, Lanes]:
    """The derivatives of the opacity's logarithm by the stored `logit`, and by the weight."""
    core, slope = merged.core, merged.core_slope
    opacity, depth, inverse_area, shares = merged_opacity(terms, batch, core, logit)
    by_depth = exp(-depth) / opacity
    minor_slopes = crosswise(core.diagonal, slope.diagonal) - 2 * core.others * slope.others
    by_weight = -0.5 * depth * inverse_area * inverse_area * dot(shares, minor_slopes)
    return by_depth * inverse_area * sigmoid(logit), by_depth * by_weight
