"""Projecting Gaussians into a frame's table. Twin: rasterizer/projection.py."""

from typing import NamedTuple

import numpy as np

from splatmerge.kernels.cpu.colour import unclamped_colour
from splatmerge.kernels.cpu.compiler import inline, kernel
from splatmerge.kernels.cpu.ellipse import dilated, footprint, largest_variance, onto_axes, place, shrunk
from splatmerge.kernels.cpu.lanes import (
    WIDTH,
    Batch,
    Lanes,
    Mask,
    bits,
    ceil,
    floor,
    gather,
    gather3,
    lanes,
    maximum,
    minimum,
    on_stack,
    scatter,
    sqrt,
    vec3,
    where,
)
from splatmerge.kernels.cpu.maths import dot, fill, fill_consecutive, finite, log
from splatmerge.kernels.cpu.source import Source, read_gaussian, read_opacity, read_rotation
from splatmerge.kernels.cpu.threads import share
from splatmerge.kernels.cpu.view import Axis, View
from splatmerge.kernels.rasterizer.interface import MIN_ALPHA, MIN_COMPENSATION, TILE
from splatmerge.kernels.rasterizer.projection import MAX_RADIUS, MIN_DISCRIMINANT

# Columns of the table. `Projection` explains the centre (U, V) and the whitening (A, B, C). A Gaussian is
# drawn within the squared whitened distance REACH. Along a column of pixels it peaks at y = Y_PER_X·x,
# and along a row at x = X_PER_Y·y.
U, V, DEPTH, A, B, C, OPACITY, GATE, REACH, RED, GREEN, BLUE, Y_PER_X, X_PER_Y = range(14)
COLUMNS = 16  # a row fills one line of the cache
SLACK = 0.01  # px added to bounds, so that rounding never hides a pixel from the exact test
CHUNK = 512  # rows that are sifted and then projected, while they are still in the cache


class Screen(NamedTuple):
    """N rows on the screen. Only `radii` means anything for those out of view."""

    table: np.ndarray  # [N,COLUMNS] float32
    tiles: np.ndarray  # [N,4] uint16: the first column and row that it may be drawn in, then the ends
    radii: np.ndarray  # [N] int32, 0 if out of view
    keys: np.ndarray  # [N] int64, room for those of the rows to draw: the depth's bits, and then the row


@inline
def _square_span(axis: Axis, centre: Lanes, radius: Lanes) -> tuple[Lanes, Lanes]:
    """The first tile that the reference's square touches, and one past the last."""
    first, end = floor((centre - radius) * (1 / TILE)), floor((centre + radius + (TILE - 1)) * (1 / TILE))
    return maximum(first, 0), minimum(end, axis.tiles)


@inline
def _spans(
    axis: Axis, margin: float, centre: Lanes, radius: Lanes, extent: Lanes
) -> tuple[Mask, Lanes, Lanes]:
    """Whether the square is in view along `axis`, and its tiles with a pixel within `extent` of `centre`."""
    first, end = _square_span(axis, centre, radius)
    seen = (first < end) & (abs(centre + (0.5 - axis.size / 2)) <= margin * axis.size / 2)
    first = maximum(first, floor(ceil(centre - extent - SLACK) * (1 / TILE)))
    return seen, first, minimum(end, floor((centre + extent + SLACK) * (1 / TILE)) + 1)


@inline
def _may_be_seen(view: View, source: Source, batch: Batch) -> Mask:
    """A quick test that passes all rows in view, by a bound on their radius that needs no rotation."""
    gaussian = read_gaussian(source, batch)
    x, y, depth = place(view, gaussian.mean)
    trace = dot(gaussian.scales * gaussian.scales, abs(gaussian.core.diagonal))
    variance = trace * (dot(x.jacobian, x.jacobian) + dot(y.jacobian, y.jacobian))
    radius = 3 * sqrt(variance + (view.dilation + MIN_DISCRIMINANT**0.5)) + 1
    (left, right), (top, bottom) = (
        _square_span(view.across, x.pixel, radius),
        _square_span(view.down, y.pixel, radius),
    )
    return (depth > view.near) & (left < right) & (top < bottom)


@inline
def _project_batch(view: View, source: Source, gates: np.ndarray, screen: Screen, batch: Batch) -> Mask:
    """Fill in the batch's rows. Returns those that have pixels to draw."""
    gaussian = read_gaussian(source, batch)
    real, imaginary, _ = read_rotation(source, batch)
    x, y, depth = place(view, gaussian.mean)
    p, q = onto_axes(gaussian, real, imaginary, x.jacobian), onto_axes(gaussian, real, imaginary, y.jacobian)
    bare = footprint(gaussian, p, q)
    whole = dilated(bare, view.dilation)
    drawn = shrunk(whole, view.max_variance)
    radius = ceil(3 * sqrt(largest_variance(whole, MIN_DISCRIMINANT)))

    opacity = read_opacity(source, batch, gaussian.core) / (1 - view.drop)
    if view.antialiased:
        opacity *= sqrt(maximum(bare.determinant / whole.determinant, MIN_COMPENSATION))
    reach = minimum(-2 * log(MIN_ALPHA / maximum(opacity, MIN_ALPHA / 2) + view.drop), view.cutoff)
    gate = gather(gates, batch, 0) if len(gates) else lanes(1)
    if len(source.colours):
        colour = unclamped = gather3(source.colours, batch, 0)
    else:
        unclamped = unclamped_colour(view, source, batch, gaussian)
        colour = minimum(maximum(unclamped, 0), view.max_colour)
    if view.by_distance:
        depth *= sqrt(1 + x.slope * x.slope + y.slope * y.slope)

    # One NaN or infinity makes this sum non-finite.
    everything = x.pixel + y.pixel + depth + radius + whole.determinant + opacity + gate
    usable = finite(everything + unclamped.x + unclamped.y + unclamped.z)
    radius = minimum(radius, MAX_RADIUS)
    seen_across, left, right = _spans(view.across, view.margin, x.pixel, radius, sqrt(reach * drawn.xx))
    seen_down, top, bottom = _spans(view.down, view.margin, y.pixel, radius, sqrt(reach * drawn.yy))
    seen = usable & seen_across & seen_down & (largest_variance(bare, 0.0) >= view.min_variance)
    draws = seen & (reach >= 0) & (left < right) & (top < bottom)

    c = sqrt(drawn.xx / drawn.determinant)
    y_per_x = drawn.xy / drawn.xx
    scatter(screen.table, batch, U, vec3(x.pixel, y.pixel, depth))
    scatter(screen.table, batch, A, vec3(1 / sqrt(drawn.xx), -c * y_per_x, c))
    scatter(screen.table, batch, OPACITY, vec3(opacity, gate, reach))
    scatter(screen.table, batch, RED, colour)
    scatter(screen.table, batch, Y_PER_X, y_per_x)
    scatter(screen.table, batch, X_PER_Y, drawn.xy / drawn.yy)
    scatter(screen.tiles, batch, 0, where(draws, vec3(left, top, right), 0))
    scatter(screen.tiles, batch, 3, where(draws, bottom, 0))
    scatter(screen.radii, batch, 0, where(seen, radius, 0))
    return draws


@kernel
def project(
    part: int, parts: int, view: View, source: Source, gates: np.ndarray, screen: Screen, offset: int
) -> tuple[int, int]:
    """Project a part of the rows. Returns where in `screen.keys` their keys begin and end.

    `gates` [N,1] may be empty. The keys name rows of the whole frame, in which these begin at `offset`.
    """
    first, end = share(part, parts, len(source.means))
    batch, listed, keys_end = on_stack(0, WIDTH), on_stack(0, CHUNK), first
    for chunk in range(first, end, CHUNK):
        count, chunk_end = 0, min(chunk + CHUNK, end)
        for start in range(chunk, chunk_end, WIDTH):
            fill_consecutive(batch, start, chunk_end)
            passed = bits(_may_be_seen(view, source, batch))
            for lane in range(min(WIDTH, chunk_end - start) if passed else 0):
                listed[count] = start + lane
                count += passed >> lane & 1
        for start in range(0, count, WIDTH):
            fill(batch, listed, start, count)
            draws = bits(_project_batch(view, source, gates, screen, batch))
            for lane in range(min(WIDTH, count - start)):
                row = listed[start + lane]
                # Positive floats sort as their bits do.
                depth_bits = np.float32(screen.table[row, DEPTH]).view(np.int32)
                screen.keys[keys_end] = np.int64(depth_bits) << 32 | offset + row
                keys_end += draws >> lane & 1
    return first, keys_end
