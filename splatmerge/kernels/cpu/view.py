"""A camera and a render's settings, as the kernels take them."""

import math
from typing import NamedTuple

from splatmerge.kernels.rasterizer.interface import FOV_CLAMP, TILE, Pinhole, Rules, Settings

Triple = tuple[float, float, float]

_REFERENCE = Rules(cutoff=math.inf)


class Axis(NamedTuple):
    """One axis of the image."""

    direction: Triple  # in the world
    shift: float
    size: float
    focal: float
    principal: float
    least_slope: float  # the Jacobian is taken between these two
    most_slope: float
    tiles: float

    @classmethod
    def of(cls, pose_row: list[float], size: int, focal: float, principal: float) -> "Axis":
        x, y, z, shift = pose_row
        middle, reach = (size / 2 - principal) / focal, FOV_CLAMP * size / (2 * focal)
        numbers = (size, focal, principal, middle - reach, middle + reach, -(-size // TILE))
        return cls((x, y, z), shift, *map(float, numbers))


class View(NamedTuple):
    across: Axis
    down: Axis
    forward: Triple
    depth_shift: float
    centre: Triple
    near: float
    coefficients: int  # of the harmonics, at most
    antialiased: bool
    dilation: float
    # See Rules.
    by_distance: bool
    clamps_base: bool
    cutoff: float
    drop: float
    min_variance: float
    max_variance: float
    margin: float
    max_colour: float

    @classmethod
    def of(cls, camera: Pinhole, settings: Settings) -> "View":
        right, down, (x, y, z, depth_shift) = camera.world_to_camera[:3].astype(float).tolist()
        rules = settings.rules or _REFERENCE
        widest = rules.max_variance(camera) if settings.rules else math.inf
        limits = (rules.cutoff, rules.drop, rules.min_variance, widest, rules.margin, rules.max_colour)
        return cls(
            Axis.of(right, camera.width, camera.fx, camera.cx),
            Axis.of(down, camera.height, camera.fy, camera.cy),
            (x, y, z),
            depth_shift,
            tuple(camera.centre.astype(float).tolist()),
            float(camera.near),
            int(settings.sh_degree + 1) ** 2,
            bool(settings.antialiased),
            float(settings.dilation),
            bool(rules.by_distance),
            bool(rules.clamps_base),
            *map(float, limits),
        )
