"""The table of the model formats that are both read and written."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from splatmerge.kernels.rasterizer.interface import DILATION
from splatmerge.scene.gaussians import Gaussians, Piece
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import compressed_ply, gltf, ply, sog, sog_reader, sog_writer, splat, spz
from splatmerge.scene.model_io.limits import MAX_GAUSSIANS, peek
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.ply_container import read_header
from splatmerge.scene.model_io.quantise import ready_to_round
from splatmerge.scene.primitives import GAUSSIAN, Primitive
from splatmerge.utils.arrays import Array
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log


@dataclass(frozen=True)
class Encoding:
    """The options for writing a file. Each format uses those that apply to it."""

    clip: bool = False  # write a model that the format cannot hold, as closely as it can
    spz_version: int = 3
    spz_axes: str | None = None  # see `spz.write`
    sog_version: int = 2
    chunk_degree: int | None = None  # the file is a chunk, among others of up to this SH degree


@dataclass(frozen=True)
class Format:
    """How to recognise, read and write one file format, and what it can hold."""

    suffix: str
    name: str
    recognises: Callable[[BinaryIO, Path], bool]  # by content, as files get renamed
    open: Callable[[BinaryIO, Path], LoadedModel]  # may leave the rows in the file
    write: Callable[[Pieces, BinaryIO, Encoding], None]  # takes what `ready` returns
    keeps_comments: bool = True  # and with them the variance of the antialiasing filter
    keeps_tables: bool = False
    marks_antialiasing: bool = True  # in a way that viewers understand
    max_sh_degree: int = 3
    rounds: bool = True  # it quantises, so it needs finite values and unit quaternions
    rounds_positions: bool = False  # between bounds, which far Gaussians widen
    max_count: Callable[[int], int] = lambda _: MAX_GAUSSIANS  # at an SH degree
    keeps_surfels: bool = True  # if not, they are written as thin Gaussians
    # If `write` sorts the rows: for a whole model, the function that gives a piece's keys [N].
    sort_keys: Callable[[Pieces], Callable[[Piece], np.ndarray]] | None = None

    @property
    def required_options(self) -> dict[str, Any]:
        """The options that a job must have for its result to be a file of this format."""
        primitive = {} if self.keeps_surfels else {"primitive": GAUSSIAN.name}
        return {"export": (self.suffix,), "method": "sh"} | primitive

    def primitive_for(self, primitive: Primitive) -> Primitive:
        return primitive if self.keeps_surfels else GAUSSIAN

    def storable(self, gaussians: Gaussians[Array]) -> Gaussians[Array]:
        """The model, converted to a primitive that this format holds."""
        return gaussians.with_primitive(self.primitive_for(gaussians.primitive))

    def ready(self, gaussians: Gaussians[Any] | Pieces) -> Pieces:
        """The rows as `write` needs them: finite and with unit quaternions, if the format rounds."""
        pieces = Pieces.of(gaussians)
        return pieces.map(lambda piece: ready_to_round(self.storable(piece))) if self.rounds else pieces

    def warn_of_losses(self, gaussians: Gaussians[Any]) -> None:
        """Warn of the metadata and antialiasing settings that this format cannot store."""
        comments, tables = gaussians.metadata.comments, gaussians.metadata.tables
        lost = Metadata(() if self.keeps_comments else comments, () if self.keeps_tables else tables).names()
        if gaussians.dilation != DILATION and not self.keeps_comments:
            lost.append(
                f"the antialiasing filter's {gaussians.dilation:g} px² (it will be read as {DILATION:g})"
            )
        if lost:
            log.warning(f"{self.name} has no room for {', '.join(lost)}.")
        if gaussians.antialiased and not self.marks_antialiasing:
            log.warning(
                f"{self.name} has no antialiasing mark: viewers will draw small Gaussians too opaque."
            )


def _starts(*signatures: bytes) -> Callable[[BinaryIO, Path], bool]:
    return lambda file, _: peek(file).startswith(signatures)


def _is_compressed_ply(file: BinaryIO, _: Path) -> bool:
    return peek(file).startswith(ply.STARTS) and compressed_ply.matches(read_header(file))


def _as_model(open_pieces: Callable[[BinaryIO], Pieces]) -> Callable[[BinaryIO, Path], LoadedModel]:
    def open_file(file: BinaryIO, path: Path) -> LoadedModel:
        pieces = open_pieces(file)
        # Converters clear the mark when they do not know, so only a set mark is evidence.
        return LoadedModel(pieces.like, path, antialiasing_recorded=pieces.like.antialiased, stored=pieces)

    return open_file


# Of two that match a name or a file, the first counts. Only .splat has no signature, and may start with any.
_FORMATS = (
    Format(
        "compressed.ply",
        "Compressed PLY",
        _is_compressed_ply,
        ply.open_file,
        lambda pieces, file, how: compressed_ply.write(pieces, file, how.clip),
        sort_keys=compressed_ply.sort_keys,
        rounds_positions=True,
    ),
    Format(
        "ply",
        "PLY",
        _starts(*ply.STARTS),
        ply.open_file,
        lambda pieces, file, _: ply.write(pieces, file),
        keeps_tables=True,
        rounds=False,
    ),
    Format(
        "splat",
        ".splat",
        lambda _, path: path.suffix.lower() == ".splat",
        _as_model(splat.open_pieces),
        lambda pieces, file, how: splat.write(pieces, file, how.clip),
        sort_keys=lambda _: splat.keys_of,
        keeps_comments=False,
        marks_antialiasing=False,
        max_sh_degree=0,
        keeps_surfels=False,
    ),
    Format(
        "spz",
        "SPZ",
        _starts(*spz.STARTS),
        _as_model(spz.open_pieces),
        lambda pieces, file, how: spz.write(
            pieces, file, how.clip, how.spz_version, how.spz_axes, how.chunk_degree
        ),
        rounds_positions=True,
        keeps_comments=False,
        keeps_surfels=False,
    ),
    Format(
        "sog",
        "SOG",
        sog_reader.recognises,
        sog_reader.open_file,
        lambda pieces, file, how: sog.write(pieces, file, how.clip, how.sog_version, how.chunk_degree),
        sort_keys=sog.sort_keys,
        rounds_positions=True,
        max_count=lambda _: sog_writer.MAX_COUNT,
    ),
    Format(
        "glb",
        "glTF",
        _starts(*gltf.STARTS),
        _as_model(gltf.open_pieces),
        lambda pieces, file, _: gltf.write(pieces, file),
        max_count=gltf.max_count,
        keeps_surfels=False,
        marks_antialiasing=False,
    ),
)
BY_SUFFIX = {entry.suffix: entry for entry in _FORMATS}


def find_format(suffix: str) -> Format:
    """The entry for a suffix, in any case and with or without its dot."""
    if entry := BY_SUFFIX.get(suffix.lower().removeprefix(".")):
        return entry
    raise UserError(f"There is no format {suffix!r}. Choose from {', '.join(BY_SUFFIX)}.")
