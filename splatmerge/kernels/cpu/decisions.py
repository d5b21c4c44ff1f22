"""Sampling and learning the merge-or-keep decisions of a round. Twin: merging/decision.py."""

from typing import Any

import numpy as np

from splatmerge.kernels.cpu.compiler import inline, kernel
from splatmerge.kernels.cpu.lanes import (
    WIDTH,
    gather,
    gather3,
    lane_numbers,
    maximum,
    minimum,
    on_stack,
    scatter,
    sqrt,
    total,
    vec3,
    where,
)
from splatmerge.kernels.cpu.maths import fill_consecutive, finite, log, sigmoid
from splatmerge.kernels.fused_step import MAX_LOGIT, MAX_SHIFT, MOMENTUM_DECAY, SQUARE_DECAY, TINY

SLOPE = 3  # the column of the state after the logit and its two moments


@inline
def _scramble(bits: int) -> int:
    for _ in range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return bits ^ bits >> 16


@inline
def _quota_shift(draw: Any, totals: np.ndarray) -> float:
    merging, spread = totals[draw.step % 3, 0], totals[draw.step % 3, 1]
    return (
        min(max((draw.quota - merging) / max(spread, TINY), -MAX_SHIFT), MAX_SHIFT)
        if draw.quota >= 0
        else 0.0
    )


@kernel
def sample(
    draw: Any,
    state: np.ndarray,
    totals: np.ndarray,
    parents: np.ndarray,
    gates: np.ndarray,
    merging: np.ndarray,
) -> None:
    """Sample the merged Gaussians' gates `merging` [M], and set their parents' in `gates` [N]."""
    batch, shift = on_stack(0, WIDTH), _quota_shift(draw, totals)
    for pair in range(len(state)):
        merging[pair] = ((_scramble(_scramble(pair) ^ draw.key) >> 9) + 0.5) / (1 << 23)
    for start in range(0, len(state), WIDTH):
        fill_consecutive(batch, start, len(state))
        uniform = gather(merging, batch, 0)
        gate = sigmoid((gather(state, batch, 0) + shift + log(uniform / (1 - uniform))) / draw.temperature)
        scatter(state, batch, SLOPE, gate * (1 - gate) / draw.temperature)
        scatter(merging, batch, 0, gate)
    for pair in range(len(state)):
        gates[parents[pair, 0]] = gates[parents[pair, 1]] = 1 - merging[pair]


@kernel
def learn(
    draw: Any,
    state: np.ndarray,
    totals: np.ndarray,
    parents: np.ndarray,
    by_gates: np.ndarray,
    by_merging: np.ndarray,
) -> None:
    """Update the decisions, given the gradients of what `sample` wrote. `by_merging` is overwritten."""
    batch, shift, mean_rms = (
        on_stack(0, WIDTH),
        _quota_shift(draw, totals),
        totals[draw.step % 3, 2] / len(state),
    )
    gain = draw.rate / (1 - MOMENTUM_DECAY ** (draw.step + 1.0))
    square_gain = 1 / (1 - SQUARE_DECAY ** (draw.step + 1.0))
    for pair in range(len(state)):
        greater, lesser = parents[pair, 0], parents[pair, 1]
        by_merging[pair] -= by_gates[greater] + (by_gates[lesser] if lesser != greater else 0)
    merges = spread = sum_rms = 0.0
    for start in range(0, len(state), WIDTH):
        fill_consecutive(batch, start, len(state))
        grad = gather(state, batch, SLOPE) * (gather(by_merging, batch, 0) - draw.price)
        grad, old = where(finite(grad * grad), grad, 0), gather3(state, batch, 0)
        momentum = MOMENTUM_DECAY * old.y + (1 - MOMENTUM_DECAY) * grad
        mean_square = SQUARE_DECAY * old.z + (1 - SQUARE_DECAY) * grad * grad
        rms, logit = sqrt(mean_square * square_gain), old.x + shift
        if mean_rms > 0:
            logit -= gain * momentum / (rms + mean_rms)
        logit = minimum(maximum(logit, -MAX_LOGIT), MAX_LOGIT)
        scatter(state, batch, 0, vec3(logit, momentum, mean_square))
        chance = sigmoid(logit)
        sums = where(lane_numbers() < len(state) - start, vec3(chance, chance * (1 - chance), rms), 0)
        merges, spread, sum_rms = merges + total(sums.x), spread + total(sums.y), sum_rms + total(sums.z)
    following = totals[(draw.step + 1) % 3]
    following[0], following[1], following[2] = merges, spread, sum_rms
    for column in range(totals.shape[1]):
        totals[(draw.step + 2) % 3, column] = 0
