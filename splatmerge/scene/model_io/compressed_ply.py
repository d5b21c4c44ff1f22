"""PlayCanvas's compressed PLY: values as fractions of the bounds of a chunk of neighbours."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np

from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import SH_C0, Gaussians, Piece
from splatmerge.scene.model_io import ply_columns, quantise
from splatmerge.scene.model_io import ply_container as container
from splatmerge.scene.model_io.chunks import CHUNK, in_chunks
from splatmerge.scene.model_io.comments import ply_comments
from splatmerge.scene.model_io.limits import check_count, damaged
from splatmerge.scene.model_io.pieces import Pieces, spans
from splatmerge.scene.model_io.ply_container import Element, Header
from splatmerge.scene.model_io.tables import FileTable, ScratchFile, batched, concatenate, records
from splatmerge.scene.model_io.wide import Subject
from splatmerge.utils.threads import ahead

CHUNKS_AT_ONCE = 256  # as many Gaussians as one piece has
LOG_SCALE_LIMIT = 20.0  # PlayCanvas keeps the bounds of log-scales within ± this
REST_LIMIT = 4.0  # a byte spans ± this in the higher SH bands

_VECTOR_BITS = (11, 10, 11)
_ROTATION_BITS = (2, 10, 10, 10)
_COLOUR_BITS = (8, 8, 8, 8)
_PACKED = ["packed_position", "packed_rotation", "packed_scale", "packed_color"]
# The packed values of a row that only fills a chunk: transparent, and turned in a way that marks it.
_FILLER = (0, 0x25596A59, 0, 0)
_POSITION_BOUNDS, _SCALE_BOUNDS, _COLOUR_BOUNDS = (
    [f"{end}_{axis}" for end in ("min", "max") for axis in axes]
    for axes in ("xyz", ("scale_x", "scale_y", "scale_z"), "rgb")
)


def matches(header: Header) -> bool:
    """Whether a PLY's header is that of a compressed PLY."""
    vertex = header.find("vertex")
    return vertex is not None and _PACKED[0] in vertex.properties


def _levels(bits: Sequence[int]) -> np.ndarray:
    return 2.0 ** np.array(bits) - 1


def _read_tables(file: BinaryIO, header: Header) -> dict[str, FileTable]:
    chunk, vertex, sh = (header.find(name) for name in ("chunk", "vertex", "sh"))
    if chunk is None or vertex is None:
        raise damaged("it has packed vertices but no chunks")
    check_count(vertex.count)
    ply_columns.require(vertex, _PACKED)
    ply_columns.require(chunk, _POSITION_BOUNDS + _SCALE_BOUNDS)
    if "min_r" in chunk.properties:  # early files have no colour bounds
        ply_columns.require(chunk, _COLOUR_BOUNDS)
    if chunk.count != -(-vertex.count // CHUNK) or (sh is not None and sh.count != vertex.count):
        raise damaged("its chunk, vertex and sh counts disagree")
    if {vertex.properties[name] for name in _PACKED} != {"u4"} or (
        sh and set(sh.properties.values()) - {"u1"}
    ):
        raise damaged("its packed properties have the wrong types")
    return container.open_tables(file, header, ["chunk", "vertex", "sh"])


def _runs(vertices: FileTable, count: int) -> list[tuple[int, int]]:
    """The start and end of each run of Gaussians between fillers, among the first `count` rows."""

    def fillers(rows: slice) -> np.ndarray:
        return (container.columns(vertices[rows], _PACKED, np.uint32) == _FILLER).all(axis=1)

    runs, start = [], 0
    for end in ((1 + np.flatnonzero(fillers(slice(CHUNK - 1, count, CHUNK)))) * CHUNK).tolist():
        runs.append((start, end - int(fillers(slice(end - CHUNK, end))[::-1].cumprod().sum())))
        start = end
    return [*runs, (start, count)]


def open_pieces(file: BinaryIO, header: Header) -> Pieces:
    """The rows of a compressed PLY whose header has just been read. Leaves `file` after them."""
    tables, end = _read_tables(file, header), file.tell()
    count = len(tables["vertex"]) - quantise.zeroed_rows(tables["vertex"], file, "are lost")
    runs = _runs(tables["vertex"], count)
    starts = [0, *itertools.accumulate(end - start for start, end in runs)]
    check_count(starts[-1])
    element = header.find("sh")
    names = ply_columns.rest_names_by_coefficient(element) if element else []
    if names:
        whole = len(tables["sh"]) - quantise.zeroed_rows(tables["sh"], file, "have no view-dependent colour")
    values = ((np.arange(256, dtype=np.float32) + 0.5) / 128 - 1) * REST_LIMIT
    values[[0, -1]] = -REST_LIMIT, REST_LIMIT

    def decode(rows: slice, origin: Origin | None) -> Piece:
        stored = [
            slice(runs[n][0] + own.start, runs[n][0] + own.stop, own.step) for n, own in spans(starts, rows)
        ]
        places = np.concatenate([np.arange(own.start, own.stop, own.step) for own in stored])
        first = places[0] // CHUNK
        owners = places // CHUNK - first
        chunks = tables["chunk"][first : places[-1] // CHUNK + 1]

        def between_bounds(fractions: np.ndarray, ends: list[str]) -> np.ndarray:
            bounds = container.columns(chunks, ends).T.take(owners, axis=1).T
            return bounds[:, :3] * (1 - fractions) + bounds[:, 3:] * fractions

        vertices = concatenate([tables["vertex"][own] for own in stored])
        position, rotation, scale, colour = container.columns(vertices, _PACKED, np.uint32).T
        means, log_scales = (
            between_bounds(quantise.unpack_bits(words, _VECTOR_BITS) / _levels(_VECTOR_BITS), ends)
            for words, ends in ((position, _POSITION_BOUNDS), (scale, _SCALE_BOUNDS))
        )
        fields = quantise.unpack_bits(rotation, _ROTATION_BITS)
        quats = quantise.restore_largest(fields[:, 0], (fields[:, 1:] / 1023 - 0.5) * np.sqrt(2))
        rgba = quantise.unpack_bits(colour, _COLOUR_BITS) / 255
        rgb = rgba[:, :3]
        if "min_r" in (chunks.dtype.names or ()):
            rgb = between_bounds(rgb, _COLOUR_BOUNDS)
        sh = constant = ((rgb - 0.5) / SH_C0).astype(np.float32)[:, None]
        if names:
            codes = concatenate([tables["sh"][own] for own in stored])
            order = [0, 0, 0, *map((codes.dtype.names or ()).index, names)]  # with room for the constant term
            codes = codes.view(np.uint8).reshape(len(codes), -1).take(order, axis=1, mode="clip")
            sh = values.take(codes).reshape(len(codes), -1, 3)
            sh[places >= whole] = 0
            sh[:, :1] = constant
        return quantise.from_arrays(means, log_scales, quats, rgba[:, 3], sh, origin)

    pieces = Pieces.decoded(starts[-1], decode)
    file.seek(end)
    return pieces


def _within_chunks(values: np.ndarray, bits: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's float32 bounds [C,6], and the levels [N,3] of values [N,3] between them."""
    starts, values = np.arange(0, len(values), CHUNK), np.asfortranarray(values)
    exact = np.hstack((np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)))
    bounds, outwards = exact.astype(np.float32), np.repeat(np.array([-np.inf, np.inf], np.float32), 3)
    bounds = np.where((exact - bounds) * np.sign(outwards) > 0, np.nextafter(bounds, outwards), bounds)
    low, high = np.hsplit(bounds.astype(np.float64).T.repeat(CHUNK, axis=1).T[: len(values)], 2)
    return bounds, np.rint((values - low) / np.where(high > low, high - low, 1) * _levels(bits))


def _rounded(piece: Piece, ranges: quantise.Ranges, keys: np.ndarray) -> np.ndarray:
    """Records with sorting keys. Values that do not depend on a chunk's bounds are quantised already."""
    sh = ranges.sh(piece, np.inf, REST_LIMIT)
    rest = np.floor(128 * (sh[:, 1:] / REST_LIMIT + 1)).clip(0, 255).astype(np.uint8)
    largest, others = quantise.drop_largest(piece.quats)
    rotation = np.column_stack((largest, np.rint((others / np.sqrt(2) + 0.5) * 1023).clip(0, 1023)))
    return records(
        key=keys,
        means=piece.means,
        log_scales=ranges.log_scales(piece, -LOG_SCALE_LIMIT, LOG_SCALE_LIMIT),
        rgb=0.5 + SH_C0 * sh[:, 0],
        rotation=quantise.pack_bits(rotation, _ROTATION_BITS),
        alpha=quantise.to_bytes(255 * quantise.opacities(piece)),
        filler=np.zeros(len(piece), bool),
        rest=rest.transpose(0, 2, 1).reshape(len(sh), -1),
    )


def _chunked(rows: np.ndarray, origin: Origin) -> list[np.ndarray]:
    """The chunk, vertex and sh tables for sorted records, the first of which starts a chunk."""
    means = rows["means"] + np.array(origin) if any(origin) else rows["means"]
    position_bounds, position = _within_chunks(means, _VECTOR_BITS)
    scale_bounds, scale = _within_chunks(rows["log_scales"], _VECTOR_BITS)
    colour_bounds, rgb = _within_chunks(rows["rgb"], _COLOUR_BITS[:3])
    words = (
        quantise.pack_bits(position, _VECTOR_BITS),
        rows["rotation"],
        quantise.pack_bits(scale, _VECTOR_BITS),
        quantise.pack_bits(np.column_stack((rgb, rows["alpha"])), _COLOUR_BITS),
    )
    vertices = np.column_stack(words)
    vertices[rows["filler"]] = _FILLER
    return [np.hstack((position_bounds, scale_bounds, colour_bounds)), vertices, rows["rest"]]


def sort_keys(pieces: Pieces, subject: Subject | None = None) -> Callable[[Piece], np.ndarray]:
    """The function that gives the keys [N] by which a piece's rows are stored."""
    around, extremes = subject or Subject.of(pieces), pieces.survey.corners.means
    return lambda piece: around.keys(piece.means, extremes)


def file_order(gaussians: Gaussians[Any]) -> np.ndarray:
    """The rows [N] of a model in the order in which `write` stores them."""
    pieces = Pieces.of(gaussians)
    return sort_keys(pieces)(pieces.take(slice(None))).argsort(kind="stable")


def write(gaussians: Gaussians[Any] | Pieces, file: BinaryIO, clip: bool) -> None:
    """Write a finite model with unit quaternions, by way of a scratch file, as fillers add to the count."""
    pieces, ranges = Pieces.of(gaussians), quantise.Ranges("Compressed PLY", clip)
    like, corners, subject = pieces.like, pieces.survey.corners, Subject.of(pieces)
    if any(like.origin):
        ranges.float_positions(subject.sample)
    keys = sort_keys(pieces, subject)
    rows = in_chunks(pieces.in_order(lambda piece: _rounded(piece, ranges, keys(piece))))
    scratch, parts, count = ScratchFile(), [], 0
    for part in ahead(lambda part: _chunked(part, like.origin), batched(rows, CHUNK * CHUNKS_AT_ONCE)):
        parts.append([scratch.table([table.tobytes()], np.dtype("u1")) for table in part])
        count += len(part[1])
    bounds = _POSITION_BOUNDS + _SCALE_BOUNDS + _COLOUR_BOUNDS
    elements = [
        Element("chunk", -(-count // CHUNK), dict.fromkeys(bounds, "f4")),
        Element("vertex", count, dict.fromkeys(_PACKED, "u4")),
        Element("sh", count, dict.fromkeys(ply_columns.rest_names(like.sh_degree), "u1")),
    ]
    elements = [element for element in elements if element.properties]
    file.write(container.encode_header(elements, like.antialiased, ply_comments(corners)))
    file.writelines(table[:].data for tables in zip(*parts, strict=True) for table in tables)
