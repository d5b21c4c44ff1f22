"""Where a shipped model stands: in its own coordinates, on a page and on the globe."""

from dataclasses import dataclass

from splatmerge.options.option import check_values, option
from splatmerge.utils.errors import UserError


@dataclass(frozen=True)
class PlacingOptions:
    """Placing the result, in this order."""

    upright: bool | None = option(
        None,
        "find up from the cameras, or else the model, and turn it to −y; a page and --geo do so by default "
        "if that is clear and there is no --rotate",
    )
    scale: float = option(1.0, "multiply all lengths by this", minimum=1e-9, maximum=1e9)
    rotate: tuple[float, ...] = option((), "degrees about x, then y, then z: X Y Z")
    translate: tuple[float, ...] = option((), "add this to all positions: X Y Z")

    def __post_init__(self) -> None:
        check_values(self)
        for name in ("rotate", "translate"):
            if (count := len(getattr(self, name))) not in (0, 3):
                raise UserError(f"--{name} takes X Y Z: 3 numbers, not {count}.")


@dataclass(frozen=True)
class PublishingOptions:
    """Pages and 3D Tiles."""

    geo: tuple[float, ...] = option(
        (),
        "put a tileset's origin here, with x to the east: LAT LON HEIGHT, in degrees and metres above the "
        "WGS 84 ellipsoid",
    )
    crs: str | None = option(
        None, "the map coordinates that a tileset's model is in, such as EPSG:32632", metavar="CODE"
    )
    viewer_package: str | None = option(
        None, "the .tgz of a page's viewer, where npm cannot fetch it", metavar="FILE"
    )

    def __post_init__(self) -> None:
        check_values(self)
        if self.geo and not (len(self.geo) == 3 and abs(self.geo[0]) <= 90 and abs(self.geo[1]) <= 180):
            raise UserError("--geo takes LAT LON HEIGHT: a latitude within ±90 and a longitude within ±180.")
        if self.geo and self.crs:
            raise UserError("--geo and --crs each say where the model is: give one, not both.")
