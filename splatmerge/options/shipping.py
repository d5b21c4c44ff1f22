"""The file that is shipped: what is cut from the model, its size and its precision."""

from dataclasses import dataclass
from typing import Any

from splatmerge.options.option import Bytes, check_values, option
from splatmerge.utils.errors import UserError

FORMAT_NAMES = ("compressed.ply", "ply", "splat", "spz", "sog", "glb")
DEFAULT_FORMAT = "sog"  # the smallest that stock viewers open


@dataclass(frozen=True)
class ShippingOptions:
    """The shipped file."""

    max_bytes: Bytes | None = option(
        None,
        "its size, as 2MB, 500kB or a number; count, SH bands and precision are chosen to fill it",
        minimum=1,
    )
    pack_iterations: int | None = option(
        None,
        "steps of training through the format's rounding; the default depends on the device, and is 0 with "
        "--iterations 0",
        minimum=0,
    )
    sog_version: int = option(2, "the most viewers read 2; 3 is the newest", choices=(2, 3))
    spz_version: int = option(3, "3 is gzip, which older viewers read too; 4 is zstd", choices=(3, 4))
    spz_axes: str | None = option(
        None,
        "rub is the format's own, with y up; ply suits Babylon.js and splat-transform; by default rub, "
        "unless the input is an SPZ that does not name its axes",
        choices=("rub", "ply"),
    )

    @property
    def versions(self) -> dict[str, Any]:
        """As keywords for writing a file."""
        return {"sog_version": self.sog_version, "spz_version": self.spz_version, "spz_axes": self.spz_axes}


@dataclass(frozen=True)
class TidyOptions:
    """Tidying, in the input's coordinates."""

    box: tuple[float, ...] = option((), "keep the centres between two opposite corners: X Y Z X Y Z")
    sphere: tuple[float, ...] = option((), "keep the centres within a sphere: X Y Z RADIUS")
    drop_floaters: bool = option(False, "drop small clusters that touch nothing else")

    def __post_init__(self) -> None:
        check_values(self)
        if len(self.box) not in (0, 6):
            raise UserError(f"--box takes two corners, X Y Z X Y Z: 6 numbers, not {len(self.box)}.")
        if self.sphere and (len(self.sphere) != 4 or self.sphere[3] <= 0):
            raise UserError("--sphere takes a centre and a radius above 0: X Y Z RADIUS.")
