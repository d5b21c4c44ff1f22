"""Rays through a grid of optical density, as photo_free/voxels.py builds it."""

import math

import numpy as np

from splatmerge.kernels.cpu.compiler import compiled

OPAQUE = math.log(2)  # the optical depth at which a ray ends: half of its light is gone


@compiled(nogil=True)
def march_rays(
    planes: np.ndarray, density: np.ndarray, rays: np.ndarray, cells: np.ndarray, distances: np.ndarray
) -> None:
    """Walk `rays` [R,7] (start, direction, limit) from cell to cell, and record where they turn opaque."""
    side = planes.shape[1] - 1
    for number in range(len(rays)):
        x, y, z, dx, dy, dz, limit = rays[number]
        i, j, k = (
            np.searchsorted(planes[0, 1:-1], x),
            np.searchsorted(planes[1, 1:-1], y),
            np.searchsorted(planes[2, 1:-1], z),
        )
        to_x = (planes[0, i + (dx > 0)] - x) / dx if dx else math.inf  # how far to the cell's next wall
        to_y = (planes[1, j + (dy > 0)] - y) / dy if dy else math.inf
        to_z = (planes[2, k + (dz > 0)] - z) / dz if dz else math.inf
        travelled = depth = 0.0
        while travelled < limit:
            cell, end = (i * side + j) * side + k, min(to_x, to_y, to_z, limit)
            depth += density[cell] * (end - travelled)
            if depth > OPAQUE:
                cells[number], distances[number] = cell, end - (depth - OPAQUE) / density[cell]
                break
            travelled = end
            if to_x < to_y and to_x < to_z:
                i += 1 if dx > 0 else -1
                if not 0 <= i < side:
                    break
                to_x = (planes[0, i + (dx > 0)] - x) / dx
            elif to_y < to_z:
                j += 1 if dy > 0 else -1
                if not 0 <= j < side:
                    break
                to_y = (planes[1, j + (dy > 0)] - y) / dy
            else:
                k += 1 if dz > 0 else -1
                if not 0 <= k < side:
                    break
                to_z = (planes[2, k + (dz > 0)] - z) / dz
