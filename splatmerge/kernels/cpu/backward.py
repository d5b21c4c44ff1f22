"""The projection's backward pass: from each Gaussian's sums over its pixels to the gradients of its values.

Twin: autograd through rasterizer/projection.py.
"""

from typing import Any

import numpy as np

from splatmerge.kernels.cpu.blend import BY_RED, BY_XX, MASS
from splatmerge.kernels.cpu.colour import (
    MAX_COEFFICIENTS,
    basis_at,
    coefficient,
    coefficients_used,
    sight_line,
)
from splatmerge.kernels.cpu.compiler import inline, kernel
from splatmerge.kernels.cpu.ellipse import (
    Along,
    dilated,
    footprint,
    largest_variance,
    place,
    shrunk_backward,
)
from splatmerge.kernels.cpu.lanes import (
    WIDTH,
    Batch,
    Lanes,
    Vec3,
    bits,
    gather,
    gather3,
    lanes,
    on_stack,
    scatter,
    vec3,
    where,
)
from splatmerge.kernels.cpu.maths import (
    cross,
    crosswise,
    dot,
    fill,
    fill_consecutive,
    rotated,
    sigmoid,
    times,
)
from splatmerge.kernels.cpu.merged import log_opacity_slopes, merged_at
from splatmerge.kernels.cpu.project import OPACITY, RED, A
from splatmerge.kernels.cpu.source import Gaussian, Source, read_gaussian, read_rotation
from splatmerge.kernels.cpu.threads import share
from splatmerge.kernels.cpu.view import Axis, View
from splatmerge.kernels.rasterizer.interface import MIN_COMPENSATION
from splatmerge.kernels.rasterizer.projection import MAX_BASE

# The first column of each gradient. Covariances take the place of scales and quats, and colours that of the
# harmonics, which run to the end. CENTRE is in pixels, and WEIGHT is the logit of a merged Gaussian's.
MEAN, SCALES, QUAT, OPACITY_VALUE, WEIGHT, CENTRE, GATE_VALUE, SH = 0, 3, 6, 10, 11, 12, 14, 15
COVARIANCE = [SCALES, QUAT + 3, QUAT + 2, SCALES + 1, QUAT + 1, SCALES + 2]  # xx, xy, xz, yy, yz, zz
NUDGE = 2.0**-8  # of a direction. Harmonics are cubic, so central differences are then right to five digits


@inline
def _passed(grad: Vec3, value: Vec3, least: float, most: float) -> Vec3:
    """The gradient through a clamp."""
    return vec3(
        where((value.x > least) & (value.x < most), grad.x, 0),
        where((value.y > least) & (value.y < most), grad.y, 0),
        where((value.z > least) & (value.z < most), grad.z, 0),
    )


@inline
def _turning(direction: Vec3, by_basis: Any, used: int) -> Vec3:
    """The gradient of a direction, of any length, given those of its first `used` harmonics."""
    grad = vec3(0, 0, 0)
    for trial in range(6):
        nudge = vec3(trial % 3 == 0, trial % 3 == 1, trial % 3 == 2) * (NUDGE if trial < 3 else -NUDGE)
        basis, value = basis_at(direction + nudge), lanes(0)
        for k in range(1, used):
            value += by_basis[k] * basis[k]
        grad += nudge * value
    return (grad - dot(grad, direction) * direction) * (0.5 / NUDGE**2)


@inline
def _harmonics_backward(
    view: View,
    source: Source,
    batch: Batch,
    gaussian: Gaussian,
    by_colour: Vec3,
    out: np.ndarray,
    places: Batch,
) -> tuple[Vec3, Lanes]:
    """Write the harmonics' gradients. Returns the colour's share in those of the mean and the weight."""
    (direction, distance), used = sight_line(view, gaussian.mean), coefficients_used(view, source.sh)
    basis, by_basis, by_weight = basis_at(direction), on_stack(distance, MAX_COEFFICIENTS), lanes(0)
    for k in range(used):
        value, grad = coefficient(source, batch, gaussian.change, k), basis[k] * by_colour
        if k == 0 and view.clamps_base:
            grad = _passed(grad, value, -MAX_BASE, MAX_BASE)
        by_basis[k] = dot(value, by_colour)
        if len(source.sh_gaps):
            by_weight += dot(grad, gather3(source.sh_gaps, batch, 3 * k))
        scatter(out, places, SH + 3 * k, grad)
    return _turning(direction, by_basis, used) / distance if used > 1 else vec3(0, 0, 0), by_weight


@inline
def _footprint_backward(
    view: View, gaussian: Gaussian, p: Vec3, q: Vec3, whitening: Vec3, seconds: Vec3, by_log_opacity: Lanes
) -> tuple[Vec3, Vec3]:
    """The pulls on `p` and `q`, which the core turns into their gradients.

    `seconds` are the sums of h·x², h·xy and h·y², times the peak. Where the plain formulas would cancel for
    needles, cross products stand in for them.
    """
    a, b, c, bare = whitening.x, whitening.y, whitening.z, footprint(gaussian, p, q)
    whole, normal = dilated(bare, view.dilation), cross(p, q)
    p_apart = cross(times(gaussian.core, q), normal)  # yy·p − xy·q
    q_apart = cross(normal, times(gaussian.core, p))  # xx·q − xy·p
    white_p, white_q = a * p, c * a * a * (q_apart + view.dilation * q)  # the latter is b·p + c·q
    along_x, along_y = seconds.x * white_p + seconds.y * white_q, seconds.y * white_p + seconds.z * white_q
    pull_p, pull_q = a * along_x + b * along_y, c * along_y
    over = largest_variance(whole, 0.0) > view.max_variance
    if bits(over):
        mixed = a * seconds.y + b * seconds.z
        grad = vec3(a * (a * seconds.x + b * seconds.y) + b * mixed, c * mixed, c * c * seconds.z)
        grad = shrunk_backward(whole, view.max_variance, grad)
        pull_p, pull_q = (
            where(over, grad.x * p + grad.y * q, pull_p),
            where(over, grad.y * p + grad.z * q, pull_q),
        )
    if view.antialiased:
        free = bare.determinant > MIN_COMPENSATION * whole.determinant
        up, down = (
            where(free, by_log_opacity / bare.determinant, 0),
            where(free, by_log_opacity / whole.determinant, 0),
        )
        pull_p += up * p_apart - down * (p_apart + view.dilation * p)
        pull_q += up * q_apart - down * (q_apart + view.dilation * q)
    return pull_p, pull_q


@inline
def _along_backward(
    axis: Axis, forward: Vec3, along: Along, depth: Lanes, by_pixel: Lanes, by_jacobian: Vec3
) -> Vec3:
    """The mean acts through the centre, through the Jacobian's 1 / depth, and through an unclamped slope."""
    by_slope = by_pixel - where(along.slope == along.held_slope, dot(by_jacobian, forward) / depth, 0)
    through_slope = axis.focal * by_slope * (vec3(*axis.direction) - along.slope * forward)
    return (through_slope - dot(by_jacobian, along.jacobian) * forward) * (1 / depth)


@inline
def _backward_batch(
    view: View,
    source: Source,
    table: np.ndarray,
    sums: np.ndarray,
    batch: Batch,
    out: np.ndarray,
    places: Batch,
) -> None:
    gaussian = read_gaussian(source, batch)
    real, imaginary, inverse_length = read_rotation(source, batch)
    x, y, depth = place(view, gaussian.mean)
    local_x, local_y = rotated(-real, imaginary, x.jacobian), rotated(-real, imaginary, y.jacobian)
    p, q = gaussian.scales * local_x, gaussian.scales * local_y

    whitening, strength = gather3(table, batch, A), gather3(table, batch, OPACITY)
    peak, firsts = strength.x * strength.y, gather3(sums, batch, MASS)  # the opacity as drawn, times the gate
    by_log_opacity = peak * firsts.x
    by_u, by_v = peak * (whitening.x * firsts.y + whitening.y * firsts.z), peak * whitening.z * firsts.z
    scatter(out, places, CENTRE, vec3(by_u, by_v, strength.x * firsts.x))
    seconds = peak * gather3(sums, batch, BY_XX)
    pull_p, pull_q = _footprint_backward(view, gaussian, p, q, whitening, seconds, by_log_opacity)

    by_diagonal, by_others = (
        0.5 * (p * pull_p + q * pull_q),
        0.5 * (crosswise(p, pull_p) + crosswise(q, pull_q)),
    )
    by_p, by_q = times(gaussian.core, pull_p), times(gaussian.core, pull_q)
    by_local_x, by_local_y = gaussian.scales * by_p, gaussian.scales * by_q
    torque = (2 * inverse_length) * (cross(by_local_x, local_x) + cross(by_local_y, local_y))
    by_scales = by_p * p + by_q * q if source.stored else by_p * local_x + by_q * local_y
    scatter(out, places, SCALES, by_diagonal if len(source.covariances) else by_scales)
    scatter(out, places, QUAT, -dot(imaginary, torque))
    by_imaginary = real * torque + cross(imaginary, torque)
    scatter(out, places, QUAT + 1, by_others if len(source.covariances) else by_imaginary)

    forward = vec3(*view.forward)
    by_mean = _along_backward(view.across, forward, x, depth, by_u, rotated(real, imaginary, by_local_x))
    by_mean += _along_backward(view.down, forward, y, depth, by_v, rotated(real, imaginary, by_local_y))
    by_colour, by_weight = gather3(sums, batch, BY_RED), lanes(0)
    if len(source.colours):
        scatter(out, places, SH, by_colour)
    else:
        by_colour = _passed(by_colour, gather3(table, batch, RED), 0.0, view.max_colour)
        turning, by_weight = _harmonics_backward(view, source, batch, gaussian, by_colour, out, places)
        by_mean += turning
    scatter(out, places, MEAN, by_mean)

    value = gather(source.opacities, batch, 0)
    slope = sigmoid(-value) if source.stored else 1 / value  # of the opacity's logarithm
    if len(source.terms):
        merged = merged_at(source.terms, source.weights, batch)
        slope, weight_slope = log_opacity_slopes(source.terms, batch, merged, value)
        by_weight += dot(by_mean, merged.offset) + by_log_opacity * weight_slope
        by_weight += dot(by_diagonal, merged.core_slope.diagonal) + dot(by_others, merged.core_slope.others)
        by_weight *= merged.weight * (1 - merged.weight)
    scatter(out, places, OPACITY_VALUE, by_log_opacity * slope)
    scatter(out, places, WEIGHT, by_weight)


@kernel
def backward(
    part: int,
    parts: int,
    view: View,
    source: Source,
    table: np.ndarray,
    sums: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """The gradients `out` [T,C] of a part of `rows` [T], from the frame's `table` and `sums`."""
    first, end = share(part, parts, len(rows))
    batch, places = on_stack(0, WIDTH), on_stack(0, WIDTH)
    for start in range(first, end, WIDTH):
        fill(batch, rows, start, end)
        fill_consecutive(places, start, end)
        _backward_batch(view, source, table, sums, batch, out, places)
