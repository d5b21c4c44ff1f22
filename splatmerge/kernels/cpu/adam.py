"""Adam for the rows that have a gradient. Twin: kernels/adam, and `_update_rows` in training/step.py."""

import math
from typing import NamedTuple

import numpy as np

from splatmerge.kernels.adam import BETA1, EPSILON, Rates
from splatmerge.kernels.cpu.backward import CENTRE, MEAN, OPACITY_VALUE, QUAT, SCALES, SH, WEIGHT
from splatmerge.kernels.cpu.colour import sight_line
from splatmerge.kernels.cpu.compiler import inline, kernel
from splatmerge.kernels.cpu.lanes import (
    WIDTH,
    Batch,
    Lanes,
    Mask,
    Vec3,
    gather,
    gather3,
    lane_numbers,
    lane_of,
    lanes,
    load,
    load_some,
    maximum,
    minimum,
    on_stack,
    scatter,
    sqrt,
    store,
    total,
    vec3,
    where,
)
from splatmerge.kernels.cpu.maths import exp, fill, rotated
from splatmerge.kernels.cpu.source import Source, read_rotation, read_scales
from splatmerge.kernels.cpu.threads import share
from splatmerge.kernels.cpu.view import View
from splatmerge.kernels.fused_step import MAX_WEIGHT_LOGIT, MIN_WEIGHT_LOGIT

LEAST_DECAY = -40.0  # as a logarithm: moments that decay further would only become slow, denormal numbers


class Update(NamedTuple):
    """One step's settings."""

    rates: Rates
    step: int
    catch_up: bool
    beta2: float
    regularised: bool  # every row's geometry moves in every step, and so has no steps to catch up on


class State(NamedTuple):
    """N rows of stored values, with Adam's moments."""

    values: Source
    first: Source
    second: Source
    last_step: np.ndarray  # [N] int32


class Decay(NamedTuple):
    """What becomes of the moments in the steps since a row's last update."""

    first: Lanes
    second: Lanes
    coasting: Lanes  # the moves that its momentum would have made meanwhile
    second_gain: float


@inline
def _decay_after(missed: Lanes, beta2: float) -> Decay:
    coast = BETA1 / math.sqrt(beta2)  # how a step shrinks from one gradient-free step to the next
    return Decay(
        BETA1 * _power(BETA1, missed),
        beta2 * _power(beta2, missed),
        coast / (1 - coast) * (1 - _power(coast, missed)),
        1 - beta2,
    )


@inline
def _power(base: float, times: Lanes) -> Lanes:
    return exp(maximum(times * math.log(base), LEAST_DECAY))


@inline
def _advance(decay: Decay, first: Lanes, second: Lanes, grad: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The move against the gradient at a rate of 1, and the new moments. It also takes a Vec3."""
    coasted = decay.coasting * first / sqrt(second + EPSILON**2)
    first = decay.first * first + (1 - BETA1) * grad
    second = decay.second * second + decay.second_gain * grad * grad
    return coasted + first / sqrt(second + EPSILON**2), first, second


@inline
def _move(
    decay: Decay, firsts: np.ndarray, seconds: np.ndarray, batch: Batch, column: int, grad: Lanes
) -> Lanes:
    """`_advance` for one column of the moments, in place."""
    move, first, second = _advance(decay, gather(firsts, batch, column), gather(seconds, batch, column), grad)
    scatter(firsts, batch, column, first)
    scatter(seconds, batch, column, second)
    return move


@inline
def _update_means(view: View, state: State, rates: Rates, decay: Decay, batch: Batch, grad: Vec3) -> None:
    """With `means_by_size`, along each Gaussian's own axes, in proportion to its drawn width on each."""
    means, (real, imaginary, _) = gather3(state.values.means, batch, 0), read_rotation(state.values, batch)
    along_axes, firsts, seconds = rates.means_by_size > 0, state.first.means, state.second.means
    grad = rotated(-real, imaginary, grad) if along_axes else grad
    move, first, second = _advance(decay, gather3(firsts, batch, 0), gather3(seconds, batch, 0), grad)
    scatter(firsts, batch, 0, first)
    scatter(seconds, batch, 0, second)
    if along_axes:
        scales, pixel = read_scales(state.values, batch), sight_line(view, means)[1] / view.across.focal
        widths = sqrt(scales * scales + view.dilation * pixel * pixel)
        move = rotated(real, imaginary, move * (rates.means + rates.means_by_size * widths))
    else:
        move *= rates.means
    scatter(state.values.means, batch, 0, means - move)


@inline
def _update_shapes(
    state: State, rates: Rates, decay: Decay, batch: Batch, grads: np.ndarray, places: Batch
) -> None:
    value, first, second, _ = state
    for values, firsts, seconds, grad_column, rate in (
        (value.scales, first.scales, second.scales, SCALES, rates.log_scales),
        (value.quats, first.quats, second.quats, QUAT, rates.quats),
        (value.opacities, first.opacities, second.opacities, OPACITY_VALUE, rates.opacity_logits),
    ):
        for column in range(values.shape[1]):
            move = _move(decay, firsts, seconds, batch, column, gather(grads, places, grad_column + column))
            scatter(values, batch, column, gather(values, batch, column) - rate * move)


@inline
def _update_row_harmonics(
    state: State, rates: Rates, decay: Decay, row: int, grads: np.ndarray, place: int, columns: int
) -> None:
    """The first `columns` of one row, a multiple of WIDTH, with the lanes across them."""
    values, firsts, seconds = state.values.sh, state.first.sh, state.second.sh
    for column in range(0, columns, WIDTH):
        moments = load(firsts, row, column), load(seconds, row, column)
        move, first, second = _advance(decay, *moments, load(grads, place, SH + column))
        move *= where(lane_numbers() < 3 - column, rates.sh_dc, rates.sh_rest)
        store(values, row, column, load(values, row, column) - move)
        store(firsts, row, column, first)
        store(seconds, row, column, second)


@inline
def _update_column_harmonics(
    state: State, rates: Rates, decay: Decay, batch: Batch, grad: Lanes, column: int, seen: Mask
) -> None:
    """One column of the batch's rows that were `seen`."""
    values, firsts, seconds = state.values.sh, state.first.sh, state.second.sh
    old_first, old_second = gather(firsts, batch, column), gather(seconds, batch, column)
    move, first, second = _advance(decay, old_first, old_second, grad)
    move *= rates.sh_dc if column < 3 else rates.sh_rest
    scatter(values, batch, column, gather(values, batch, column) - where(seen, move, 0))
    scatter(firsts, batch, column, where(seen, first, old_first))
    scatter(seconds, batch, column, where(seen, second, old_second))


@inline
def _squared_norm(grads: np.ndarray, place: int) -> float:
    """Of the gradients that Adam takes. They are squared because its second moment must stay finite too."""
    grad = load_some(grads, place, 0, lane_numbers() < CENTRE)
    squares = grad * grad
    for column in range(SH, grads.shape[1], WIDTH):
        grad = load_some(grads, place, column, lane_numbers() < grads.shape[1] - column)
        squares += grad * grad
    return total(squares)


@inline
def _update_batch(
    view: View,
    state: State,
    update: Update,
    grads: np.ndarray,
    seen: np.ndarray,
    batch: Batch,
    places: Batch,
    count: int,
) -> None:
    rates, weights = update.rates, state.values.weights
    missed = (
        maximum((update.step - 1) - gather(state.last_step, batch, 0), 0) if update.catch_up else lanes(0)
    )
    late = _decay_after(missed, update.beta2)
    decay = _decay_after(lanes(0), update.beta2) if update.regularised else late
    _update_means(view, state, rates, decay, batch, gather3(grads, places, MEAN))  # before the axes change
    _update_shapes(state, rates, decay, batch, grads, places)
    shown, width = gather(seen, places, 0) > 0, grads.shape[1] - SH
    if len(weights):
        old = gather3(weights, batch, 0)  # the logit and its two moments
        move, first, second = _advance(late, old.y, old.z, gather(grads, places, WEIGHT))
        logit = minimum(maximum(old.x - rates.merge_weights * move, MIN_WEIGHT_LOGIT), MAX_WEIGHT_LOGIT)
        scatter(weights, batch, 0, where(shown, vec3(logit, first, second), old))
    whole = width - width % WIDTH  # many processors are very slow to store a part of a vector
    for column in range(whole, width):
        _update_column_harmonics(state, rates, late, batch, gather(grads, places, SH + column), column, shown)
    for lane in range(count):
        if seen[places[lane]]:
            own = Decay(
                lanes(lane_of(late.first, lane)),
                lanes(lane_of(late.second, lane)),
                lanes(lane_of(late.coasting, lane)),
                late.second_gain,
            )
            _update_row_harmonics(state, rates, own, batch[lane], grads, places[lane], whole)
            state.last_step[batch[lane]] = update.step


@kernel
def adam(
    part: int,
    parts: int,
    view: View,
    state: State,
    update: Update,
    rows: np.ndarray,
    grads: np.ndarray,
    seen: np.ndarray,
) -> int:
    """Update a part of `rows` [T] by their `grads` [T,C]. Returns how many were refused as not finite.

    The harmonics and the weight wait in those that were not `seen` [T] uint8.
    """
    place, end = share(part, parts, len(rows))
    listed, batch, places, refused = on_stack(0, WIDTH), on_stack(0, WIDTH), on_stack(0, WIDTH), 0
    while place < end:
        count = 0
        while count < WIDTH and place < end:
            norm, listed[count] = _squared_norm(grads, place), place
            refused += not norm < math.inf
            count += norm < math.inf and (norm > 0 or update.regularised)
            place += 1
        if count:
            fill(places, listed, 0, count)
            for lane in range(WIDTH):
                batch[lane] = rows[places[lane]]
            _update_batch(view, state, update, grads, seen, batch, places, count)
    return refused
