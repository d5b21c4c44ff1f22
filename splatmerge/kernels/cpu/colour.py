"""From harmonics to the colour that is blended. Twin: sh_colours in rasterizer/projection.py."""

import numpy as np

from splatmerge.kernels.cpu.compiler import inline
from splatmerge.kernels.cpu.lanes import Batch, Lanes, Vec3, gather3, lanes, maximum, minimum, sqrt, vec3
from splatmerge.kernels.cpu.maths import dot
from splatmerge.kernels.cpu.source import Gaussian, Source
from splatmerge.kernels.cpu.view import View
from splatmerge.kernels.rasterizer.harmonics import SH_BANDS
from splatmerge.kernels.rasterizer.interface import SH_C0
from splatmerge.kernels.rasterizer.projection import MAX_BASE

MAX_COEFFICIENTS = 16
LEAST_DISTANCE = 1e-12  # from the camera, as in torch's normalize

_first_band, _second_band, _third_band = map(inline, SH_BANDS)


@inline
def sight_line(view: View, mean: Vec3) -> tuple[Vec3, Lanes]:
    """The unit vector from the camera to `mean`, and the distance."""
    offset = mean - vec3(*view.centre)
    distance = maximum(sqrt(dot(offset, offset)), LEAST_DISTANCE)
    return offset * (1 / distance), distance


@inline
def basis_at(d: Vec3) -> tuple[Lanes, ...]:
    """All sixteen harmonics in the direction `d`."""
    x, y, z = d.x, d.y, d.z
    return lanes(SH_C0), *_first_band(x, y, z), *_second_band(x, y, z), *_third_band(x, y, z)


@inline
def coefficients_used(view: View, sh: np.ndarray) -> int:
    return min(view.coefficients, sh.shape[1] // 3)


@inline
def coefficient(source: Source, batch: Batch, change: Lanes, k: int) -> Vec3:
    """The red, green and blue of harmonic `k`."""
    own = gather3(source.sh, batch, 3 * k)
    return own + change * gather3(source.sh_gaps, batch, 3 * k) if len(source.sh_gaps) else own


@inline
def unclamped_colour(view: View, source: Source, batch: Batch, gaussian: Gaussian) -> Vec3:
    basis, colour = basis_at(sight_line(view, gaussian.mean)[0]), vec3(0.5, 0.5, 0.5)
    for k in range(coefficients_used(view, source.sh)):
        value = coefficient(source, batch, gaussian.change, k)
        if k == 0 and view.clamps_base:  # the product lets an infinity still spoil the row
            value = minimum(maximum(value, -MAX_BASE), MAX_BASE) + 0 * value
        colour += basis[k] * value
    return colour
