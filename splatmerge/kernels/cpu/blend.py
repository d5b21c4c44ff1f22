"""Alpha blending, its gradient, and scores. Kernel twin: rasterizer/blend.cu.

A tile is cut into sixteen patches of 4×4 pixels. The lanes first stand for the patches, to find those that a
Gaussian reaches, and then for the pixels of each such patch. A tile belongs to one thread, which writes only
its own pixels and entries.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from splatmerge.kernels.cpu.compiler import inline, kernel
from splatmerge.kernels.cpu.lanes import (
    WIDTH,
    Batch,
    Lanes,
    Mask,
    Vec3,
    bits,
    floor,
    gather,
    lane_numbers,
    lanes,
    lowest_bit,
    maximum,
    minimum,
    on_stack,
    prefetch,
    scatter,
    total,
    vec3,
    where,
)
from splatmerge.kernels.cpu.maths import dot
from splatmerge.kernels.cpu.project import GATE, OPACITY, REACH, RED, SLACK, X_PER_Y, Y_PER_X, A, B, C, U, V
from splatmerge.kernels.cpu.threads import share
from splatmerge.kernels.rasterizer.interface import MAX_ALPHA, MIN_TRANSMITTANCE, TILE, Colour

SIDE = 4  # pixels along a patch, and patches along a tile
PATCHES = SIDE * SIDE
assert PATCHES == WIDTH and SIDE * SIDE == TILE
GROUP = 32  # entries that are sifted together, after a look at which patches have stopped
AHEAD = 16  # entries between asking for a row of the table and needing it

# Columns of a Gaussian's sums over its pixels, with h = falloff · ∂L/∂α and (x, y) the whitened offset:
# Σh, then Σh·x and so on as if no falloff were lowered, and the gradient of its colour.
MASS, BY_X, BY_Y, BY_XX, BY_XY, BY_YY, BY_RED = range(7)
SUMS = 9

# The coefficients of a polynomial that is within 3e-7 of exp(−x/8), the fourth root of the falloff.
_ROOT_OF_FALLOFF = tuple(
    Chebyshev.interpolate(lambda x: np.exp(-x / 8), 6, (0, 12)).convert(kind=Polynomial).coef
)


class Lists(NamedTuple):
    """For each tile, nearest first, an entry for every Gaussian that may be drawn in it."""

    width: int
    height: int
    drop: float  # taken from every falloff
    table: np.ndarray  # [N,COLUMNS]
    starts: np.ndarray  # [tiles + 1] int64: where each tile's entries begin
    rows: np.ndarray  # [E] uint32
    patches: np.ndarray  # [E] uint16: a bit for each patch that the entry counts in, which `blend` sets


class Shape(NamedTuple):
    """A row of the table, the same in every lane, with its centre counted from a tile's corner."""

    u: Lanes
    v: Lanes
    a: Lanes
    b: Lanes
    c: Lanes
    opacity: Lanes
    gate: Lanes
    reach: Lanes
    colour: Vec3


class Hit(NamedTuple):
    """One Gaussian in the pixels of a patch."""

    inside: Mask  # it is blended, or it stops the pixel
    blended: Mask
    falloff: Lanes  # before it is lowered
    alpha: Lanes  # 0 unless it is blended
    after: Lanes  # the transmittance, negated once the pixel has stopped
    x: Lanes  # the whitened offset from the centre
    y: Lanes


@inline
def _grid() -> tuple[Lanes, Lanes]:
    """Each lane's column and row in a square of 4×4."""
    row = floor(lane_numbers() * (1 / SIDE))
    return lane_numbers() - SIDE * row, row


@inline
def _corner(lists: Lists, tile: int) -> tuple[int, int]:
    row, column = divmod(tile, (lists.width + TILE - 1) // TILE)
    return column * TILE, row * TILE


@inline
def _find_pixels(lists: Lists, left: int, top: int, patch: int, pixels: Batch) -> Mask:
    """Put a patch's pixels in `pixels`. Returns those within the image; the others repeat its edge."""
    left, top = left + patch % SIDE * SIDE, top + patch // SIDE * SIDE
    for lane in range(WIDTH):
        x, y = min(left + lane % SIDE, lists.width - 1), min(top + lane // SIDE, lists.height - 1)
        pixels[lane] = y * lists.width + x
    across, down = _grid()
    return (across < lists.width - left) & (down < lists.height - top)


@inline
def _colours_at(image: np.ndarray, pixels: Batch) -> Vec3:
    return vec3(gather(image[0], pixels, 0), gather(image[1], pixels, 0), gather(image[2], pixels, 0))


@inline
def _read_shape(table: np.ndarray, row: int, left: int, top: int) -> Shape:
    return Shape(
        lanes(table[row, U]) - left,
        lanes(table[row, V]) - top,
        lanes(table[row, A]),
        lanes(table[row, B]),
        lanes(table[row, C]),
        lanes(table[row, OPACITY]),
        lanes(table[row, GATE]),
        lanes(table[row, REACH]),
        vec3(table[row, RED], table[row, RED + 1], table[row, RED + 2]),
    )


@inline
def _whitened(shape: Shape, dx: Lanes, dy: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """An offset from the centre in standard deviations, and its squared length."""
    x, y = shape.a * dx, shape.b * dx + shape.c * dy
    return x, y, x * x + y * y


@inline
def _patches_reached(shape: Shape, y_per_x: float, x_per_y: float) -> int:
    """A bit for each. A Gaussian is strongest on one of the two edges of a patch that face its centre."""
    across, down = _grid()
    left, top = SIDE * across - SLACK - shape.u, SIDE * down - SLACK - shape.v
    right, bottom = left + (SIDE - 1 + 2 * SLACK), top + (SIDE - 1 + 2 * SLACK)
    dx, dy = minimum(maximum(left, 0), right), minimum(maximum(top, 0), bottom)
    on_column = _whitened(shape, dx, minimum(maximum(y_per_x * dx, top), bottom))[2]
    on_row = _whitened(shape, minimum(maximum(x_per_y * dy, left), right), dy)[2]
    return bits(minimum(on_column, on_row) <= shape.reach)


@inline
def _sift(lists: Lists, first: int, end: int, left: int, top: int, running: int, sifted: Any) -> int:
    """Put the entries that reach `running` patches in `sifted`, with those patches. Returns how many.

    Nothing here branches, so the processor works on several entries at once.
    """
    table, count = lists.table, 0
    for entry in range(np.uint64(first), np.uint64(end)):
        prefetch(table, lists.rows[entry + np.uint64(AHEAD)])
        row = lists.rows[entry]
        reached = _patches_reached(
            _read_shape(table, row, left, top), table[row, Y_PER_X], table[row, X_PER_Y]
        )
        sifted[count] = entry, reached & running
        count += reached & running != 0
    return count


@inline
def _place_patches(places: Any) -> None:
    """Fill in each patch's pixel coordinates within its tile."""
    across, down = _grid()
    for patch in range(PATCHES):
        places[patch] = across + patch % SIDE * SIDE, down + patch // SIDE * SIDE


@inline
def _falloff(x: Lanes) -> Lanes:
    """exp(−x/2) for x up to 2·ln 255. Blending waits for this, and `exp` takes three times as many steps."""
    c, xx = _ROOT_OF_FALLOFF, x * x
    root = (c[0] + c[1] * x) + xx * (c[2] + c[3] * x) + (xx * xx) * (c[4] + c[5] * x + c[6] * xx)
    return (root * root) * (root * root)


@inline
def _hit(shape: Shape, drop: float, place: tuple[Lanes, Lanes], before: Lanes) -> Hit:
    """The Gaussian at pixels whose transmittance is `before`.

    It is written so that what is the same in every patch can be worked out once. Two conditions are joined
    by their lesser margin, as `&` on masks is slow without AVX-512.
    """
    centre_x, centre_y, _ = _whitened(shape, shape.u, shape.v)
    x, y = shape.a * place[0] - centre_x, shape.b * place[0] + (shape.c * place[1] - centre_y)
    squared_distance, peak = x * x + y * y, shape.gate * shape.opacity
    falloff = _falloff(minimum(shape.reach, squared_distance))
    alpha = minimum(peak * falloff - peak * drop, shape.gate * MAX_ALPHA)
    after = before - before * alpha
    margin = shape.reach - squared_distance
    inside, blended = minimum(margin, before) >= 0, minimum(margin, after - MIN_TRANSMITTANCE) >= 0
    after = where(blended, after, where(inside, -before, before))
    return Hit(inside, blended, falloff, where(blended, alpha, 0), after, x, y)


@kernel
def blend(
    part: int, parts: int, lists: Lists, background: Colour, image: np.ndarray, cover: np.ndarray
) -> None:
    """Draw a part of the tiles into `image` [3,H·W] and its alpha `cover` [H·W]."""
    table, rows, pixels = lists.table, lists.rows, on_stack(0, WIDTH)
    places, clear, light = (
        on_stack(_grid(), PATCHES),
        on_stack(lanes(0), PATCHES),
        on_stack(vec3(0, 0, 0), PATCHES),
    )
    sifted = on_stack((np.uint64(0), 0), GROUP)
    _place_patches(places)
    for tile in range(part, len(lists.starts) - 1, parts):
        left, top = _corner(lists, tile)
        for patch in range(PATCHES):
            clear[patch], light[patch] = (
                where(_find_pixels(lists, left, top, patch, pixels), 1, -1),
                vec3(0, 0, 0),
            )
        end = lists.starts[tile + 1]
        for first in range(lists.starts[tile], end, GROUP):
            running = 0
            for patch in range(PATCHES):
                running |= (bits(clear[patch] > 0) != 0) << patch
            if not running:
                break
            for index in range(_sift(lists, first, min(first + GROUP, end), left, top, running, sifted)):
                entry, waiting = sifted[index]
                shape, counted = _read_shape(table, rows[entry], left, top), 0
                while waiting:
                    patch = lowest_bit(waiting)
                    waiting &= waiting - 1
                    before = clear[patch]
                    hit = _hit(shape, lists.drop, places[patch], before)
                    clear[patch] = hit.after
                    light[patch] += hit.alpha * before * shape.colour
                    counted |= (bits(hit.inside) != 0) << patch
                lists.patches[entry] = counted
        for patch in range(PATCHES):
            if bits(_find_pixels(lists, left, top, patch, pixels)):
                colour = light[patch] + abs(clear[patch]) * vec3(*background)
                scatter(image[0], pixels, 0, colour.x)
                scatter(image[1], pixels, 0, colour.y)
                scatter(image[2], pixels, 0, colour.z)
                scatter(cover, pixels, 0, 1 - abs(clear[patch]))


@kernel
def gradients(
    part: int, parts: int, lists: Lists, image: np.ndarray, upstream: np.ndarray, out: np.ndarray
) -> None:
    """Each entry's sums `out` [E,SUMS], given the blended image and its gradient, both [3,H·W].

    It walks front to back again. What lies behind a Gaussian is the pixel less what has been passed.
    """
    table, rows, pixels, places = lists.table, lists.rows, on_stack(0, WIDTH), on_stack(_grid(), PATCHES)
    clear, behind, pulls = (
        on_stack(lanes(0), PATCHES),
        on_stack(lanes(0), PATCHES),
        on_stack(vec3(0, 0, 0), PATCHES),
    )
    _place_patches(places)
    for tile in range(part, len(lists.starts) - 1, parts):
        left, top = _corner(lists, tile)
        for patch in range(PATCHES):
            clear[patch] = where(_find_pixels(lists, left, top, patch, pixels), 1, -1)
            pulls[patch] = _colours_at(upstream, pixels)
            behind[patch] = dot(pulls[patch], _colours_at(image, pixels))
        for entry in range(np.uint64(lists.starts[tile]), np.uint64(lists.starts[tile + 1])):
            if lists.patches[entry + np.uint64(AHEAD)]:
                prefetch(table, rows[entry + np.uint64(AHEAD)])
            waiting = np.int64(lists.patches[entry])
            if not waiting:
                continue
            shape = _read_shape(table, rows[entry], left, top)
            firsts = seconds = by_colour = vec3(0, 0, 0)
            while waiting:
                patch = lowest_bit(waiting)
                waiting &= waiting - 1
                before, pull = clear[patch], pulls[patch]
                hit = _hit(shape, lists.drop, places[patch], before)
                weight, own = hit.alpha * before, dot(shape.colour, pull)
                clear[patch] = hit.after
                behind[patch] -= weight * own
                slope = where(hit.blended, before * own - behind[patch] / (1 - hit.alpha), 0)  # ∂L/∂α
                h = hit.falloff * slope
                firsts += vec3(h - lists.drop * slope, h * hit.x, h * hit.y)
                seconds += vec3(h * hit.x * hit.x, h * hit.x * hit.y, h * hit.y * hit.y)
                by_colour += weight * pull
            _store_totals(out[entry], MASS, firsts)
            _store_totals(out[entry], BY_XX, seconds)
            _store_totals(out[entry], BY_RED, by_colour)


@inline
def _store_totals(out: np.ndarray, column: int, value: Vec3) -> None:
    out[column], out[column + 1], out[column + 2] = total(value.x), total(value.y), total(value.z)


@kernel
def scores(part: int, parts: int, lists: Lists, image: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    """Each entry's sensitivity and removal error `out` [E,2], over the pixels that `mask` [H·W] keeps."""
    table, rows, pixels = lists.table, lists.rows, on_stack(0, WIDTH)
    places, clear, behind = (
        on_stack(_grid(), PATCHES),
        on_stack(lanes(0), PATCHES),
        on_stack(vec3(0, 0, 0), PATCHES),
    )
    _place_patches(places)
    for tile in range(part, len(lists.starts) - 1, parts):
        left, top = _corner(lists, tile)
        for patch in range(PATCHES):
            within = _find_pixels(lists, left, top, patch, pixels)
            clear[patch], behind[patch] = (
                where(within & (gather(mask, pixels, 0) > 0), 1, -1),
                _colours_at(image, pixels),
            )
        for entry in range(np.uint64(lists.starts[tile]), np.uint64(lists.starts[tile + 1])):
            if lists.patches[entry + np.uint64(AHEAD)]:
                prefetch(table, rows[entry + np.uint64(AHEAD)])
            waiting = np.int64(lists.patches[entry])
            if not waiting:
                continue
            shape = _read_shape(table, rows[entry], left, top)
            sensitivity = removal = lanes(0)
            while waiting:
                patch = lowest_bit(waiting)
                waiting &= waiting - 1
                before = clear[patch]
                hit = _hit(shape, lists.drop, places[patch], before)
                clear[patch] = hit.after
                behind[patch] -= hit.alpha * before * shape.colour
                slopes = before * shape.colour - behind[patch] * (1 / (1 - hit.alpha))  # ∂colour/∂α
                together = where(hit.blended, shape.opacity * (slopes.x + slopes.y + slopes.z), 0)
                sensitivity += together * together
                removal += hit.alpha * hit.alpha * dot(slopes, slopes)
            out[entry, 0], out[entry, 1] = total(sensitivity), total(removal)


@kernel
def sum_entries(
    part: int, parts: int, lists: Lists, entries: np.ndarray, sums: np.ndarray, touched: np.ndarray
) -> None:
    """Sum `entries` [E,C] in order for a part of the rows of `sums` [N,C], and mark those `touched`."""
    first, end = share(part, parts, len(sums))
    for entry in range(np.uint64(lists.starts[-1])):
        row = lists.rows[entry]
        if lists.patches[entry] and first <= row < end:
            prefetch(sums, lists.rows[entry + np.uint64(AHEAD)])
            for column in range(np.uint64(sums.shape[1])):
                sums[row, column] = entries[entry, column] + (
                    sums[row, column] if touched[row] else np.float32(0)
                )
            touched[row] = True
