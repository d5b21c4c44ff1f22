"""From 3D Gaussians to their ellipses on the screen. Twin: rasterizer/projection.py."""

from typing import NamedTuple

from splatmerge.kernels.cpu.compiler import inline
from splatmerge.kernels.cpu.lanes import Lanes, Vec3, maximum, minimum, sqrt, vec3, where
from splatmerge.kernels.cpu.maths import adjugate, cross, dot, rotated, times
from splatmerge.kernels.cpu.source import Gaussian
from splatmerge.kernels.cpu.view import Axis, View


class Along(NamedTuple):
    """Where points fall along one axis of the image."""

    pixel: Lanes  # with pixels at whole numbers
    slope: Lanes  # the coordinate over the depth
    held_slope: Lanes  # as the Jacobian sees it
    jacobian: Vec3  # its row, from the world


class Footprint(NamedTuple):
    """A covariance on the screen, in px²."""

    xx: Lanes
    xy: Lanes
    yy: Lanes
    determinant: Lanes  # kept apart, as xx·yy − xy² would cancel for needles


@inline
def _along(axis: Axis, forward: Vec3, mean: Vec3, inverse_depth: Lanes) -> Along:
    direction = vec3(*axis.direction)
    slope = (dot(direction, mean) + axis.shift) * inverse_depth
    held = minimum(maximum(slope, axis.least_slope), axis.most_slope)
    pixel = axis.focal * slope + (axis.principal - 0.5)
    return Along(pixel, slope, held, axis.focal * inverse_depth * (direction - held * forward))


@inline
def place(view: View, mean: Vec3) -> tuple[Along, Along, Lanes]:
    """Points along both axes of the image, and their depth."""
    forward = vec3(*view.forward)
    depth = dot(forward, mean) + view.depth_shift
    return _along(view.across, forward, mean, 1 / depth), _along(view.down, forward, mean, 1 / depth), depth


@inline
def onto_axes(gaussian: Gaussian, real: Lanes, imaginary: Vec3, v: Vec3) -> Vec3:
    """`v` times the Gaussian's axes, given its rotation."""
    return gaussian.scales * rotated(-real, imaginary, v)


@inline
def footprint(gaussian: Gaussian, p: Vec3, q: Vec3) -> Footprint:
    """Before dilation. `p` and `q` are the Jacobian's rows times the axes."""
    core, normal = gaussian.core, cross(p, q)
    cored = times(core, q)
    # Rounding can leave a flat covariance slightly indefinite.
    determinant = maximum(dot(normal, times(adjugate(core), normal)), 0)
    return Footprint(
        maximum(dot(p, times(core, p)), 0), dot(p, cored), maximum(dot(q, cored), 0), determinant
    )


@inline
def dilated(f: Footprint, by: float) -> Footprint:
    return Footprint(f.xx + by, f.xy, f.yy + by, f.determinant + by * (f.xx + f.yy + by))


@inline
def largest_variance(f: Footprint, least_discriminant: float) -> Lanes:
    half_gap = 0.5 * (f.xx - f.yy)
    return 0.5 * (f.xx + f.yy) + sqrt(maximum(half_gap * half_gap + f.xy * f.xy, least_discriminant))


@inline
def shrunk(f: Footprint, most: float) -> Footprint:
    """With no variance above `most` along either of its axes."""
    large = largest_variance(f, 0.0)
    small, over = minimum(f.determinant / large, most), large > most
    gain = (most - small) / (large - small)
    return Footprint(
        where(over, small + gain * (f.xx - small), f.xx),
        where(over, gain * f.xy, f.xy),
        where(over, small + gain * (f.yy - small), f.yy),
        where(over, most * small, f.determinant),
    )


@inline
def shrunk_backward(f: Footprint, most: float, grad: Vec3) -> Vec3:
    """From the gradient (xx, xy, yy) of `shrunk` to that of a larger `f`, whose long axis can only turn."""
    large = largest_variance(f, 0.0)
    small = minimum(f.determinant / large, most)
    gain = (most - small) / (large - small)
    onto_long = vec3(f.xx - small, f.xy, f.yy - small) / (large - small)
    along = dot(grad * vec3(1, 2, 1), onto_long)
    across = (1 - gain) * (grad.x + grad.z - along)
    free = gain * grad + across * vec3(1, 0, 1) - (gain * along + across) * onto_long
    return where(small < most, free, 0)
