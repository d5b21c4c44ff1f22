"""Where on Earth a model is: by a place that the user gives, or by its map coordinates."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from splatmerge.scene.metadata import Metadata
from splatmerge.utils.errors import UserError

EARTH_CENTRED, GEODETIC = "EPSG:4978", "EPSG:4979"  # of WGS 84
EARTH_RADII = (6.34e6, 6.40e6)  # metres: from below the pole's sea floor to above the equator's peaks
MAX_OFFSET = 100_000.0  # metres from the place given; a model further out is in some other coordinates

_EPSG = re.compile(r"epsg[ :=]+([1-9][0-9]{3,8})", re.IGNORECASE)
_OFFSET = re.compile(r"offset_?([xyz])[ :=]+([-+]?[0-9]+\.?[0-9]*(?:e[-+]?[0-9]{1,2})?)", re.IGNORECASE)


class MapCoordinates(NamedTuple):
    """A model's positions plus `offset` [3] are in the coordinate system `crs`."""

    crs: str
    offset: np.ndarray


def map_coordinates(metadata: Metadata, middle: np.ndarray, crs: str | None) -> MapCoordinates | None:
    """By the `crs` given, by a PLY's comments, or because the model's `middle` [3] lies on the Earth."""
    comments = [comment.strip() for comment in metadata.comments]
    offsets = {found[1].lower(): float(found[2]) for found in map(_OFFSET.fullmatch, comments) if found}
    offset = np.array([offsets.get(axis, 0.0) for axis in "xyz"])
    crs = crs or next((f"EPSG:{found[1]}" for found in map(_EPSG.fullmatch, comments) if found), None)
    if crs is None and EARTH_RADII[0] < np.linalg.norm(middle + offset) < EARTH_RADII[1]:
        crs = EARTH_CENTRED
    return MapCoordinates(crs, offset) if crs else None


def from_map(coordinates: MapCoordinates, middle: np.ndarray) -> np.ndarray:
    """The matrix [4,4] from the model's coordinates to Earth-centred ones that is exact about its `middle`.

    The map's grid and unit are heeded, and the Earth's curve is not: that is 8 cm at 1 km from the middle.
    """
    import pyproj

    try:
        crs = pyproj.CRS(coordinates.crs)
        if not (crs.is_projected or crs.is_geocentric):
            raise UserError(f"{coordinates.crs} does not measure x and y in lengths, as a model must.")
        heights = crs.axis_info[0].unit_conversion_factor if len(crs.axis_info) == 2 else 1
        convert = _converter(crs.to_3d().to_wkt(), EARTH_CENTRED)
        steps = np.vstack((np.zeros(3), np.eye(3), -np.eye(3)))
        points = np.array(
            [convert(*point) for point in (middle + coordinates.offset + steps) * (1, 1, heights)]
        )
    except pyproj.exceptions.ProjError as error:
        raise UserError(f"Cannot use the coordinate system {coordinates.crs}: {error}") from error
    if not EARTH_RADII[0] < np.linalg.norm(points[0]) < EARTH_RADII[1]:
        raise UserError(f"In {coordinates.crs} the model does not lie on the Earth. Give --crs or --geo.")
    linear = (points[1:4] - points[4:]).T / 2
    return _matrix(linear, points[0] - linear @ middle)


def from_place(place: Sequence[float], middle: np.ndarray) -> np.ndarray:
    """Like `from_map`, for a model whose origin is at a latitude, longitude and height, with a PLY's axes."""
    if (distance := np.linalg.norm(middle)) > MAX_OFFSET:
        raise UserError(
            f"--geo places the model's origin, and the model lies {distance:,.0f} from that. If it is in map "
            "coordinates, name them with --crs instead. Otherwise add --translate."
        )
    latitude, longitude = math.radians(place[0]), math.radians(place[1])
    east = np.array((-math.sin(longitude), math.cos(longitude), 0))
    up = np.append(
        math.cos(latitude) * np.array((math.cos(longitude), math.sin(longitude))), math.sin(latitude)
    )
    origin = _converter(GEODETIC, EARTH_CENTRED)(place[1], place[0], place[2])
    return _matrix(np.column_stack((east, -up, np.cross(up, east))), np.array(origin))


def in_words(point: np.ndarray) -> str:
    """The latitude, longitude and height of an Earth-centred `point` [3]."""
    longitude, latitude, height = _converter(EARTH_CENTRED, GEODETIC)(*point)
    return f"latitude {latitude:.6f}, longitude {longitude:.6f}, height {height:.1f} m"


def _converter(source: str, target: str) -> Callable[..., tuple[float, ...]]:
    import pyproj  # only a tileset needs it

    return pyproj.Transformer.from_crs(source, target, always_xy=True).transform


def _matrix(linear: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return np.vstack((np.column_stack((linear, shift)), (0, 0, 0, 1)))
