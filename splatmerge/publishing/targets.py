"""What the name of an output asks for: a model file, a streamed SOG, a page or a tileset."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from splatmerge.options.publishing import PlacingOptions, PublishingOptions
from splatmerge.publishing import globe
from splatmerge.scene.cameras import NO_SHIFT, Camera
from splatmerge.scene.model_io import FORMATS, decode, encode, format_of, save_gaussians
from splatmerge.scene.model_io.formats import find_format
from splatmerge.scene.model_io.leaves import TILESET, LeafWriter, even_leaves
from splatmerge.scene.model_io.limits import MAX_GAUSSIANS
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.save import Saved, writable
from splatmerge.scene.model_io.streamed import INDEX
from splatmerge.scene.model_io.streamed_writer import write_streamed
from splatmerge.scene.model_io.tileset import SPZ_OPTIONS, write_tileset
from splatmerge.scene.placement import Capture, Placement, placement_of
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

LEAST_MODEL_BYTES = 2000  # a SOG of a few Gaussians
NEAR_ZERO = 1000.0  # metres; tiles further out count from their middle, as SPZ is fine only within ±2048


class Target:
    """One model file. Call `place` before the work, as it makes the checks that need the model."""

    streams = False  # it takes levels of detail, through `leaves`
    viewer: ClassVar[str | None] = None  # the only one that will draw it, if there is such
    takes: ClassVar[tuple[str, ...]] = ()  # of the PublishingOptions
    required_options: ClassVar[dict[str, Any]] = {}  # beside those of its format

    def __init__(self, path: Path, options: PublishingOptions) -> None:
        self.path, self.options = path, options
        for name, value in vars(options).items():
            if value and name not in self.takes:
                use = "NAME.html" if name in PageTarget.takes else f"FOLDER/{TILESET}"
                raise UserError(f"--{name} does nothing for {path}. It goes with the output {use}.")

    @property
    def suffix(self) -> str:
        """The format that the Gaussians are packed in."""
        return format_of(self.path)

    def place(self, options: PlacingOptions, model: Pieces, capture: Capture) -> Placement:
        """The motion to apply to the `model` before it is written here."""
        return placement_of(options, model, capture)

    def room(self, max_bytes: int) -> int:
        """The part of `max_bytes` that is left for the packed model."""
        return max_bytes

    def save(self, model: Pieces, **encoding: Any) -> Saved:
        """Write a placed model by plain rounding. The keywords are those of `Encoding`."""
        return save_gaussians(model, self.path, **encoding)

    def write(self, data: bytes) -> int:
        """Write a packed model as it is, and return the size of the output in bytes."""
        with atomic_write(self.path) as file:
            return file.write(data)

    def leaves(self, levels: int) -> AbstractContextManager[LeafWriter]:
        raise NotImplementedError


class StreamedTarget(Target):
    streams, suffix = True, "sog"

    def write(self, data: bytes) -> int:
        with self.leaves(1) as writer:
            writer.add_leaf([data])
        return writer.size

    def leaves(self, levels: int) -> AbstractContextManager[LeafWriter]:
        return write_streamed(self.path, levels)


class PageTarget(Target):
    suffix, viewer, takes = "sog", "supersplat", ("viewer_package",)
    _cameras: Sequence[Camera] = ()  # the capture's, placed, and counting from zero

    def __init__(self, path: Path, options: PublishingOptions) -> None:
        from splatmerge.publishing.page import Page  # only a page needs torch
        from splatmerge.publishing.stock_viewer import stock_viewer

        super().__init__(path, options)
        package = Path(options.viewer_package).expanduser() if options.viewer_package else None
        self._page = Page(stock_viewer(package), path.stem)

    def place(self, options: PlacingOptions, model: Pieces, capture: Capture) -> Placement:
        """Nobody sees a page's coordinates, so a model that is far out is also brought to the origin."""
        capture = cache(capture)
        placement = placement_of(options, model, capture, stand_up=True)
        if any(model.like.origin):
            placement = placement.centred_on(placement.middle_of(model))
        motion = placement.between(model.like.origin, NO_SHIFT)
        self._cameras = [camera.moved(motion) for camera in capture()]
        return placement

    def room(self, max_bytes: int) -> int:
        if (room := self._page.room(max_bytes)) < LEAST_MODEL_BYTES:
            raise UserError(
                f"--max_bytes is for the whole page, whose viewer alone takes {self._page.own_bytes:,}. "
                "Raise it, or write a .sog."
            )
        log.info(
            f"--max_bytes is for the whole page. The viewer takes {self._page.own_bytes:,} bytes, and as "
            f"text the model grows by a third, so it gets {room:,}."
        )
        return room

    def save(self, model: Pieces, **encoding: Any) -> Saved:
        data = encode(model, self.suffix, **encoding)
        return Saved(len(decode(data, self.suffix)), self.write(data))

    def write(self, data: bytes) -> int:
        from splatmerge.publishing.first_view import first_view

        model = decode(data, self.suffix)
        cameras = [camera.relative_to(model.origin) for camera in self._cameras]
        return super().write(self._page.around(data, first_view(model, cameras)))


class TilesetTarget(StreamedTarget):
    suffix, viewer, takes, required_options = "spz", "cesium", ("geo", "crs"), SPZ_OPTIONS
    _to_earth: np.ndarray  # [4,4] from the placed model's coordinates

    def place(self, options: PlacingOptions, model: Pieces, capture: Capture) -> Placement:
        placement = placement_of(options, model, capture, stand_up=bool(self.options.geo))
        middle = placement.middle_of(model)
        if self.options.geo:
            to_earth = globe.from_place(self.options.geo, middle)
        elif options.upright:
            raise UserError("--upright goes with --geo: map coordinates say themselves which way is up.")
        elif coordinates := globe.map_coordinates(model.like.metadata, middle, self.options.crs):
            to_earth = globe.from_map(coordinates, middle)
        else:
            raise UserError(
                "Nothing says where on Earth the model is. Give --geo LAT LON HEIGHT, or name its map "
                "coordinates with --crs."
            )
        log.info(f"The model's middle is at {globe.in_words(to_earth[:3] @ (*middle, 1))}.")
        centred = placement.centred_on(middle.round()) if abs(middle).max() > NEAR_ZERO else placement
        self._to_earth = to_earth @ placement.matrix @ np.linalg.inv(centred.matrix)
        return centred

    def save(self, model: Pieces, **encoding: Any) -> Saved:
        model = writable(model, find_format(self.suffix), str(self.path), MAX_GAUSSIANS)
        with write_tileset(self.path, 1, self._to_earth, encoding.get("clip", False)) as writer:
            for leaf in even_leaves(model):
                writer.add_leaf([leaf])
        return Saved(writer.counts[0], writer.size)

    def leaves(self, levels: int) -> AbstractContextManager[LeafWriter]:
        return write_tileset(self.path, levels, self._to_earth)


_BY_NAME: dict[str, type[Target]] = {INDEX: StreamedTarget, TILESET: TilesetTarget}
_BY_SUFFIX: dict[str, type[Target]] = {"html": PageTarget} | dict.fromkeys(FORMATS, Target)


def kind_of(path: Path) -> type[Target] | None:
    """None if the name is that of no output, and so perhaps of a folder."""
    endings = (kind for suffix, kind in _BY_SUFFIX.items() if path.name.lower().endswith(f".{suffix}"))
    return _BY_NAME.get(path.name) or next(endings, None)


def target_of(path: Path, options: PublishingOptions) -> Target:
    if (kind := kind_of(path)) is None:
        raise UserError(
            f"Cannot tell which format to write to {path}. End its name with one of "
            f"{', '.join(f'.{suffix}' for suffix in _BY_SUFFIX)}, or name it {' or '.join(_BY_NAME)}."
        )
    return kind(path, options)
