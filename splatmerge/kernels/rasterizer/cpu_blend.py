"""Tile binning and blending on CPU threads, compiled by Numba.

The kernels release the GIL and run on plain Python threads, so no second OpenMP runtime meets torch's.
A tile belongs to one thread and writes only its own pixels and entries, which are summed in a fixed order:
results do not depend on the number of threads. The pixel loops have no branches, so that they vectorise.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from splatmerge.kernels.rasterizer.cpu_compile import compiled
from splatmerge.kernels.rasterizer.interface import (
    MAX_ALPHA,
    MIN_ALPHA,
    MIN_TRANSMITTANCE,
    TILE,
    Colour,
    Rules,
)

# Columns of the float32 table [M,10] that describes the Gaussians, nearest first. See Projection.
U, V, A, B, C, OPACITY, GATE, RED, GREEN, BLUE = range(10)
COLUMNS = 10

# Rows of a tile's working array. T is the transmittance, negated once the pixel has stopped.
_X, _Y, _T, _R, _G, _B, _BEHIND = range(7)
_PIXELS = TILE * TILE
_CHECK_EVERY = 32  # entries between looks at whether the whole tile has stopped
_SLACK = 0.01  # px added to an ellipse's bounds, so that rounding never hides a pixel from the exact test
_ENTRIES_PER_THREAD = 1000  # less work than this does not pay for starting a thread

_f32 = np.float32
_ZERO, _ONE = _f32(0), _f32(1)
# Sums over pixels may be reordered. The tests that pick the pixels may not: all passes must agree.
_kernel = compiled(nogil=True, fastmath={"contract", "reassoc", "nsz"})
_inline = compiled(forceinline=True, fastmath={"contract"})


class Bins(NamedTuple):
    """For each tile, in depth order, an entry for every Gaussian whose visible ellipse touches it."""

    width: int
    height: int
    starts: np.ndarray  # [tiles + 1] int64: where each tile's entries begin
    gaussians: np.ndarray  # [E] int32 rows of the table
    spans: np.ndarray  # [E,2] uint8: the first pixel row touched in the tile, and one past the last
    reach: (
        np.ndarray
    )  # [M] float32: the squared whitened distance at which α falls to MIN_ALPHA, or is cut off
    drop: np.float32 | None  # taken from every falloff. The kernels are compiled apart for None


def bin_gaussians(
    table: np.ndarray, tiles: np.ndarray, width: int, height: int, rules: Rules | None = None
) -> Bins:
    """Sort the Gaussians into tiles, each within its rectangle of `tiles` [M,4]."""
    reach = 2 * np.log(np.maximum(table[:, OPACITY] / _f32(MIN_ALPHA), _f32(0.5)))
    drop = _f32(rules.drop) if rules and rules.lowered else None
    if rules:
        reach = np.minimum(-2 * np.log(np.exp(reach / -2) + _f32(rules.drop)), _f32(rules.cutoff))
    starts, gaussians, spans = _bin(table, tiles, reach, -(-width // TILE), -(-height // TILE))
    return Bins(width, height, starts, gaussians, spans, reach, drop)


def blend(table: np.ndarray, bins: Bins, background: Colour) -> tuple[np.ndarray, np.ndarray]:
    """The image [3,H,W] and its alpha [H,W]."""
    image = np.empty((3, bins.height, bins.width), np.float32)
    alpha = np.empty((bins.height, bins.width), np.float32)
    _over_tiles(_blend, table, bins, np.array(background, np.float32), image, alpha)
    return image, alpha


def gradients(table: np.ndarray, bins: Bins, image: np.ndarray, upstream: np.ndarray) -> np.ndarray:
    """The gradient [M,10] of the table, given the blended image and its gradient, both [3,H,W]."""
    entries = np.zeros((len(bins.gaussians), COLUMNS), np.float32)
    _over_tiles(_gradients, table, bins, image, upstream, entries)
    return _sum_entries(entries, bins.gaussians, len(table))


def scores(table: np.ndarray, bins: Bins, image: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Sensitivity and removal error [M,2] over the pixels of `mask` [H,W], given the image [3,H,W]."""
    mask = np.ones(image.shape[1:], bool) if mask is None else mask
    entries = np.zeros((len(bins.gaussians), 2), np.float32)
    _over_tiles(_scores, table, bins, image, mask, entries)
    return _sum_entries(entries, bins.gaussians, len(table))


def _over_tiles(kernel: Callable, table: np.ndarray, bins: Bins, *arrays: np.ndarray) -> None:
    """Deal the tiles out in order of their load, which gives each thread about the same work."""
    threads = min(torch.get_num_threads(), 1 + len(bins.gaussians) // _ENTRIES_PER_THREAD)
    order = np.argsort(np.diff(bins.starts))
    shares = [order[thread::threads].copy() for thread in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(kernel, share, table, bins, *arrays) for share in shares[1:]]
        kernel(shares[0], table, bins, *arrays)
        for other in others:
            other.result()


@_inline
def _rows_touched(gaussian: np.ndarray, reach: float, column: int) -> tuple[float, float]:
    """The first pixel row, and one past the last, of an ellipse's part in one column of tiles."""
    a, b, c = np.float64(gaussian[A]), np.float64(gaussian[B]), np.float64(gaussian[C])
    half_width = math.sqrt(reach) / a + _SLACK
    left = max(column * TILE - gaussian[U], -half_width)
    right = min(column * TILE + TILE - 1 - gaussian[U], half_width)
    if not left <= right:
        return 0.0, 0.0
    peak = half_width * b / math.sqrt(a * a + b * b)  # the x of the ellipse's top; its bottom is opposite
    top_x, bottom_x = min(max(peak, left), right), min(max(-peak, left), right)
    top = (-b * top_x - math.sqrt(max(reach - (a * top_x) ** 2, 0.0))) / c
    bottom = (-b * bottom_x + math.sqrt(max(reach - (a * bottom_x) ** 2, 0.0))) / c
    return np.ceil(gaussian[V] + top - _SLACK), np.floor(gaussian[V] + bottom + _SLACK) + 1


@_kernel
def _bin(
    table: np.ndarray, tiles: np.ndarray, reach: np.ndarray, columns: int, rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A counting sort by tile, which keeps the depth order: one pass counts, the next fills."""
    starts = np.zeros(columns * rows + 1, np.int64)
    cursors = np.zeros(columns * rows, np.int64)
    gaussians, spans = np.empty(0, np.int32), np.empty((0, 2), np.uint8)
    for filling in (False, True):
        if filling:
            for tile in range(len(cursors)):
                starts[tile + 1] = starts[tile] + cursors[tile]
                cursors[tile] = starts[tile]
            gaussians, spans = np.empty(starts[-1], np.int32), np.empty((starts[-1], 2), np.uint8)
        for index in range(len(table)):
            if reach[index] < 0:
                continue
            for column in range(tiles[index, 0], tiles[index, 2]):
                top, bottom = _rows_touched(table[index], reach[index], column)
                top, bottom = max(top, tiles[index, 1] * TILE), min(bottom, tiles[index, 3] * TILE)
                if not top < bottom:
                    continue
                for row in range(int(top) // TILE, (int(bottom) - 1) // TILE + 1):
                    entry = cursors[row * columns + column]
                    cursors[row * columns + column] += 1
                    if filling:
                        gaussians[entry] = index
                        spans[entry, 0] = max(int(top) - row * TILE, 0)
                        spans[entry, 1] = min(int(bottom) - row * TILE, TILE)
    return starts, gaussians, spans


@_kernel
def _sum_entries(entries: np.ndarray, gaussians: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, entries.shape[1]), np.float32)
    for entry in range(len(entries)):
        for column in range(entries.shape[1]):
            sums[gaussians[entry], column] += entries[entry, column]
    return sums


@_inline
def _start_tile(tile: int, bins: Bins, work: np.ndarray) -> None:
    """Reset `work`. Pixels beyond the image's edge start out stopped."""
    row, column = divmod(tile, (bins.width + TILE - 1) // TILE)
    for p in range(_PIXELS):
        x, y = column * TILE + p % TILE, row * TILE + p // TILE
        work[_X, p], work[_Y, p] = x, y
        work[_T, p] = 1 if x < bins.width and y < bins.height else -1
        work[_R, p] = work[_G, p] = work[_B, p] = work[_BEHIND, p] = 0


@_inline
def _tile_has_stopped(entry: int, work: np.ndarray) -> bool:
    if entry % _CHECK_EVERY:
        return False
    running = 0
    for p in range(_PIXELS):
        running += work[_T, p] > 0
    return running == 0


@_inline
def _read_entry(entry: int, table: np.ndarray, bins: Bins) -> tuple:
    """An entry's shape for `_step`, its colour, and its pixels (unsigned, which spares the index checks)."""
    i = bins.gaussians[entry]
    shape = table[i, U], table[i, V], table[i, A], table[i, B], table[i, C], table[i, OPACITY], table[i, GATE]
    colour = table[i, RED], table[i, GREEN], table[i, BLUE]
    first, end = np.uint64(bins.spans[entry, 0] * TILE), np.uint64(bins.spans[entry, 1] * TILE)
    return (*shape, bins.reach[i], bins.drop), colour, first, end


@_inline
def _falloff(squared_distance: np.float32) -> np.float32:
    """exp(−d²/2) for d² up to 2·ln 255, as (eˣ)⁸ by Taylor's series. np.exp would not vectorise."""
    x = squared_distance * _f32(-1 / 16)
    y = _f32(1 / 720) + x * (_f32(1 / 5040) + x * _f32(1 / 40320))
    y = _f32(1 / 6) + x * (_f32(1 / 24) + x * (_f32(1 / 120) + x * y))
    y = _ONE + x * (_ONE + x * (_f32(1 / 2) + x * y))
    y *= y
    y *= y
    return y * y


@_inline
def _lowered(falloff: np.float32, drop: np.float32 | None) -> np.float32:
    if drop is None:
        return falloff
    return falloff - drop


@_inline
def _with_drop(h: np.float32, falloff: np.float32, slope: np.float32, drop: np.float32 | None) -> np.float32:
    """h = falloff · slope as if nothing were lowered, which is what moves with the Gaussian's shape."""
    if drop is None:
        return h
    return h + (drop if falloff > _ZERO else _ZERO) * slope


@_inline
def _step(shape: tuple, x: np.float32, y: np.float32, before: np.float32) -> tuple:
    """One Gaussian at one pixel whose transmittance is `before`.

    Returns the lowered falloff and α, both 0 unless it is blended; the transmittance after; and the offset
    from the centre, plain and whitened.
    """
    u, v, a, b, c, opacity, gate, reach, drop = shape
    dx, dy = x - u, y - v
    wx, wy = a * dx, b * dx + c * dy
    squared_distance = wx * wx + wy * wy
    inside = (squared_distance <= reach) & (before > _ZERO)
    falloff = _lowered(_falloff(squared_distance if inside else _ZERO), drop)
    alpha = gate * min(opacity * falloff, _f32(MAX_ALPHA))
    after = before * (_ONE - alpha)
    blended = inside & (after >= _f32(MIN_TRANSMITTANCE))
    after = after if blended else (-before if inside else before)
    return (falloff if blended else _ZERO), (alpha if blended else _ZERO), after, (dx, dy, wx, wy)


@_kernel
def _blend(
    share: np.ndarray,
    table: np.ndarray,
    bins: Bins,
    background: np.ndarray,
    image: np.ndarray,
    cover: np.ndarray,
) -> None:
    work = np.empty((_BEHIND + 1, _PIXELS), np.float32)
    for tile in share:
        _start_tile(tile, bins, work)
        for entry in range(bins.starts[tile], bins.starts[tile + 1]):
            if _tile_has_stopped(entry, work):
                break
            shape, (red, green, blue), first, end = _read_entry(entry, table, bins)
            for p in range(first, end):
                before = work[_T, p]
                _, alpha, work[_T, p], _ = _step(shape, work[_X, p], work[_Y, p], before)
                weight = alpha * before
                work[_R, p] += weight * red
                work[_G, p] += weight * green
                work[_B, p] += weight * blue
        for pixel in range(_PIXELS):
            x, y, clear = int(work[_X, pixel]), int(work[_Y, pixel]), abs(work[_T, pixel])
            if x < bins.width and y < bins.height:
                cover[y, x] = _ONE - clear
                for channel in range(3):
                    image[channel, y, x] = work[_R + channel, pixel] + clear * background[channel]


@_inline
def _load_colours(image: np.ndarray, work: np.ndarray) -> None:
    for p in range(_PIXELS):
        if work[_T, p] > 0:
            for channel in range(3):
                work[_R + channel, p] = image[channel, int(work[_Y, p]), int(work[_X, p])]


@_kernel
def _gradients(
    share: np.ndarray, table: np.ndarray, bins: Bins, image: np.ndarray, upstream: np.ndarray, out: np.ndarray
) -> None:
    """Walks front to back again. What lies behind a Gaussian is the pixel less what has been passed."""
    work = np.empty((_BEHIND + 1, _PIXELS), np.float32)
    for tile in share:
        _start_tile(tile, bins, work)
        _load_colours(upstream, work)
        for pixel in range(_PIXELS):
            if work[_T, pixel] > 0:
                x, y = int(work[_X, pixel]), int(work[_Y, pixel])
                for channel in range(3):
                    work[_BEHIND, pixel] += work[_R + channel, pixel] * image[channel, y, x]
        for entry in range(bins.starts[tile], bins.starts[tile + 1]):
            if _tile_has_stopped(entry, work):
                break
            shape, (red, green, blue), first, end = _read_entry(entry, table, bins)
            _, _, a, b, c, opacity, gate, _, drop = shape
            total = by_wx = by_wy = by_a = by_b = by_c = d_red = d_green = d_blue = _ZERO
            for p in range(first, end):
                before = work[_T, p]
                falloff, alpha, work[_T, p], (dx, dy, wx, wy) = _step(shape, work[_X, p], work[_Y, p], before)
                weight = alpha * before
                d_red += weight * work[_R, p]
                d_green += weight * work[_G, p]
                d_blue += weight * work[_B, p]
                own = red * work[_R, p] + green * work[_G, p] + blue * work[_B, p]
                work[_BEHIND, p] -= weight * own
                slope = before * own - work[_BEHIND, p] / (_ONE - alpha)  # ∂L/∂α
                h = falloff * slope
                total += h
                h = _with_drop(h, falloff, slope, drop)
                by_wx += h * wx
                by_wy += h * wy
                by_a += h * wx * dx
                by_b += h * wy * dx
                by_c += h * wy * dy
            peak = gate * opacity
            out[entry, U], out[entry, V] = peak * (a * by_wx + b * by_wy), peak * c * by_wy
            out[entry, A], out[entry, B], out[entry, C] = -peak * by_a, -peak * by_b, -peak * by_c
            out[entry, OPACITY], out[entry, GATE] = gate * total, opacity * total
            out[entry, RED], out[entry, GREEN], out[entry, BLUE] = d_red, d_green, d_blue


@_kernel
def _scores(
    share: np.ndarray, table: np.ndarray, bins: Bins, image: np.ndarray, mask: np.ndarray, out: np.ndarray
) -> None:
    work = np.empty((_BEHIND + 1, _PIXELS), np.float32)
    for tile in share:
        _start_tile(tile, bins, work)
        for pixel in range(_PIXELS):
            if work[_T, pixel] > 0 and not mask[int(work[_Y, pixel]), int(work[_X, pixel])]:
                work[_T, pixel] = -1
        _load_colours(image, work)
        for entry in range(bins.starts[tile], bins.starts[tile + 1]):
            if _tile_has_stopped(entry, work):
                break
            shape, (red, green, blue), first, end = _read_entry(entry, table, bins)
            sensitivity = removal = _ZERO
            for p in range(first, end):
                before = work[_T, p]
                falloff, alpha, work[_T, p], _ = _step(shape, work[_X, p], work[_Y, p], before)
                work[_R, p] -= alpha * before * red
                work[_G, p] -= alpha * before * green
                work[_B, p] -= alpha * before * blue
                uncover = _ONE / (_ONE - alpha)
                d_red = before * red - work[_R, p] * uncover
                d_green = before * green - work[_G, p] * uncover
                d_blue = before * blue - work[_B, p] * uncover
                d_sum = d_red + d_green + d_blue if falloff > _ZERO else _ZERO
                sensitivity += d_sum * d_sum
                removal += alpha * alpha * (d_red * d_red + d_green * d_green + d_blue * d_blue)
            out[entry, 0], out[entry, 1] = shape[OPACITY] * shape[OPACITY] * sensitivity, removal
