"""A PLY file as a model: the reference's point_cloud.ply, and what its header says about the Gaussians."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from splatmerge.kernels.rasterizer.interface import DILATION
from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import MIP_VARIANCE, Gaussians, Piece
from splatmerge.scene.metadata import CAMERA_TABLES, Metadata, Table
from splatmerge.scene.model_io import (
    comments,
    compressed_ply,
    folders,
    foreign,
    other_columns,
    ply_columns,
    quantise,
)
from splatmerge.scene.model_io import ply_container as container
from splatmerge.scene.model_io.limits import FormatError, check_count, size_of
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.model_io.pieces import Pieces, sample_slice
from splatmerge.scene.model_io.ply_columns import DC, NORMAL, POSITION, ROTATION, SCALE, Layout, rest_names
from splatmerge.scene.model_io.ply_container import Element, Header
from splatmerge.scene.primitives import GAUSSIAN, Primitive
from splatmerge.utils.arrays import NARROW
from splatmerge.utils.log import log

STARTS = (b"ply\n", b"ply\r\n", b"ply ", b"\xef\xbb\xbfply")
MAX_TABLE_BYTES = 1 << 16  # cameras and settings; a larger element is data that merging would outdate
PADDING_BYTES = 4  # writers end a file with a line break or align it


def _property_names(sh_degree: int, primitive: Primitive = GAUSSIAN) -> list[str]:
    """The reference's vertex properties, in its order."""
    colours = [*DC, *rest_names(sh_degree)]
    return [*POSITION, *NORMAL, *colours, "opacity", *SCALE[: primitive.axes], *ROTATION]


def is_own_property(name: str) -> bool:
    """Whether a column of this name would be taken for one of a Gaussian's own values."""
    return not ply_columns.standard_names([name]).keys().isdisjoint({*_property_names(3)} - {*NORMAL})


def open_file(file: BinaryIO, path: Path) -> LoadedModel:
    """The model in a plain or compressed PLY, with its rows left in the file."""
    header = container.read_header(file)
    start, texts, vertex = file.tell(), header.comments, header.find("vertex")
    if vertex is None:
        raise foreign.without_vertices([element.name for element in header.elements])
    layout = None if compressed_ply.matches(header) else ply_columns.find_layout(vertex)
    if layout:
        pieces = _plain_pieces(file, header, vertex, layout)
    else:
        pieces = compressed_ply.open_pieces(file, header)
    metadata = _read_metadata(file, header, start, ("vertex",) if layout else ("chunk", "vertex", "sh"))
    mark = comments.antialiasing_mark(texts)
    metadata = replace(metadata, plain=mark is False)
    variance = DILATION if _is_early_export(header, pieces.like) else comments.filter_variance(texts)
    if mark is None and layout and "filter" in layout.groups:
        stored = folders.kernel_size(path)
        mark, variance = True, comments.checked_variance(stored) if stored else MIP_VARIANCE
    iteration = folders.saved_iteration(path.absolute())
    if iteration is not None and path.with_name("deformation.pth").is_file():
        log.warning(f"{path} is a 4DGaussians model at rest: the motion in deformation.pth is not applied.")
    primitive = layout.primitive if layout and layout.primitive.flat else comments.marked_primitive(texts)
    marks: dict = {"antialiased": bool(mark) and not primitive.flat, "filter_variance": variance}
    pieces = pieces.map(partial(replace, metadata=metadata, primitive=primitive, **marks))
    return LoadedModel(
        pieces.like,
        path,
        stored=pieces,
        iteration=iteration,
        frame="unknown" if iteration is None else "dataset",
        antialiasing_recorded=mark is not None,
        colourless=layout is not None and "sh" not in layout.groups,
        field_mark=comments.find_field_mark(texts),
        unread=tuple(layout.unread) if layout else (),
    )


def _is_early_export(header: Header, gaussians: Piece) -> bool:
    """Whether an early splatmerge wrote the file: its lone MIP_MARK stands for the reference's filter.

    Brush and splat-transform add comments of their own, or order the properties differently.
    """
    texts = header.comments[:-1] if comments.find_field_mark(header.comments) else header.comments
    ours = list(header.elements[0].properties) == _property_names(gaussians.sh_degree)
    return texts == [comments.MIP_MARK] and (ours or compressed_ply.matches(header))


def _plain_pieces(file: BinaryIO, header: Header, vertex: Element, layout: Layout) -> Pieces:
    """The rows of an uncompressed PLY whose header has just been read. They are grey if it has no colours."""
    source = container.name_of(file)
    check_count(vertex.count)
    table = container.open_tables(file, header, ["vertex"])["vertex"]
    end = file.tell()
    count = vertex.count - quantise.zeroed_rows(table, file, "are lost")
    check_count(count)
    sample = table[sample_slice(count)]
    others = {name: (name, vertex.properties[name]) for name in layout.unread}  # as they will be written
    if layout.normals and (np.abs(container.columns(sample, layout.normals)) > 0).any():
        others = {own: (name, "f4") for own, name in zip(layout.normals, NORMAL, strict=True)} | others
    groups, names = layout.groups, list(vertex.properties)
    all_floats = header.byte_order == "<" and set(vertex.properties.values()) == {"f4"}

    def arrays(stored: np.ndarray) -> dict[str, np.ndarray]:
        if all_floats:
            floats = stored.view("<f4").reshape(len(stored), -1)
            places = {key: [*map(names.index, group)] for key, group in groups.items()}
            # The default mode of `take` would go through a buffer; no index is out of range.
            return {
                key: floats.take(own, 1, mode="clip") if len(own) > NARROW else floats.T[own].T
                for key, own in places.items()
            }
        return {  # positions may have more digits than float32 holds
            key: container.columns(stored, group, np.float64 if key == "means" else np.float32)
            for key, group in groups.items()
        }

    def decode(rows: slice, origin: Origin | None) -> Piece:
        stored = sample if rows == sample_slice(count) else table[rows]
        gaussians = ply_columns.to_gaussians(arrays(stored), layout, source, units, origin)
        if not others:
            return gaussians
        kept = stored[[*others]].astype(other_columns.row_type(tuple(others.values())))
        return other_columns.attached(gaussians, kept)

    units = ply_columns.find_units(arrays(sample), layout, count, source)
    pieces = Pieces.decoded(count, decode)
    file.seek(end)
    return pieces


def _read_metadata(file: BinaryIO, header: Header, start: int, own: Collection[str]) -> Metadata:
    """Read the comments and the elements other than `own`, the Gaussians', which `file` stands after.

    The first element begins at byte `start`. Warns of elements that are dropped, and of rows that the header
    does not declare.
    """
    places = [index for index, element in enumerate(header.elements) if element.name in own]
    name, count = container.name_of(file), header.elements[places[-1]].count
    tables, whole = _read_tables(file, header, header.elements[places[-1] + 1 :], count)
    if whole and _warn_of_extra_rows(file, header):
        tables = []  # they were read from the wrong place
    file.seek(start)
    tables = _read_tables(file, header, header.elements[: places[0]], count)[0] + tables
    kept = {*own, *(table.name for table in tables)}
    if lost := [repr(other.name) for other in header.elements if other.count and other.name not in kept]:
        log.warning(f"The elements {', '.join(lost)} of {name} are not read, and no output will have them.")
    users = tuple(filter(comments.is_users_own, header.comments))
    for comment in users:
        if comment.lower().startswith("splatrendermode:"):
            log.warning(f"{name} asks for the unknown {comment!r}, and is drawn as plain 3D Gaussians.")
    return Metadata(users, tuple(tables))


def _read_tables(
    file: BinaryIO, header: Header, elements: Sequence[Element], gaussians: int
) -> tuple[list[Table], bool]:
    """Read `elements`. Returns those that are kept with a model, and whether all of them could be read."""
    tables: list[Table] = []
    for element in elements:
        if not element.count or not element.properties:
            continue
        try:
            small = element.count * header.row_type(element).itemsize <= MAX_TABLE_BYTES
            blocks = [rows for rows in container.read_blocks(file, header, element) if small]
        except FormatError:  # a mesh's faces, or a file that ends early; the Gaussians are whole
            return tables, False
        if small and (element.count != gaussians or element.name in CAMERA_TABLES):
            rows = np.concatenate(blocks).astype([(n, "<" + code) for n, code in element.properties.items()])
            tables.append(Table(element.name, tuple(element.properties.items()), rows.tobytes()))
    return tables, True


def _warn_of_extra_rows(file: BinaryIO, header: Header) -> bool:
    vertex = header.find("vertex")
    assert vertex is not None
    size = size_of(file) - file.tell()
    if header.byte_order:
        rows, extra = size // header.row_type(vertex).itemsize, size > PADDING_BYTES
    else:
        lines = iter(lambda: file.readline(container.BLOCK_BYTES), b"")
        rows = sum(1 for line in lines if line.strip())
        extra = rows > 0
    if extra:
        log.warning(
            f"{container.name_of(file)} goes on for {size:,} bytes after the {vertex.count:,} Gaussians "
            f"that its header declares, which is room for {rows:,} more rows. They are not read. If the "
            "model looks incomplete, correct the count after 'element vertex', or export it again."
        )
    return extra


def write(gaussians: Gaussians[Any] | Pieces, file: BinaryIO, extra_comments: Sequence[str] = ()) -> None:
    """Write an uncompressed PLY as the reference does. Positions are doubles only if they need to be.

    To read the model only once, its rows go behind a header that is guessed from its first row and its stored
    count. If the true header then has another length, they are written again.
    """
    pieces, start = Pieces.of(gaussians), file.tell()
    like = pieces.like
    if doubles := any(like.origin) and pieces.survey.doubles:
        log.info(
            "The model is far from the origin, so its positions are written as doubles. "
            "Viewers that read only floats cannot open such a file."
        )
    names, code = _property_names(like.sh_degree, like.primitive), "f8" if doubles else "f4"
    properties = dict.fromkeys(names, "f4") | dict.fromkeys(POSITION, code) | dict(like.column_types)

    def header(count: int, corners: Piece) -> bytes:
        tables = _tables_to_write(like, count)
        elements = [Element("vertex", count, properties)]
        elements += [Element(table.name, len(table.rows), dict(table.properties)) for table in tables]
        texts = [*comments.ply_comments(corners), *extra_comments]
        return container.encode_header(elements, like.antialiased, texts)

    first = pieces.take(slice(1))
    guess = header(pieces.rows, first if len(first) else pieces.survey.corners)
    file.write(guess)
    _write_rows(pieces, file, properties)
    end, survey = file.tell(), pieces.survey
    file.seek(start)
    if file.write(header(survey.count, survey.corners)) == len(guess):
        file.seek(end)
    else:
        file.truncate()
        _write_rows(pieces, file, properties)
    file.writelines(table.data for table in _tables_to_write(like, survey.count))


def _write_rows(pieces: Pieces, file: BinaryIO, properties: dict[str, str]) -> None:
    like = pieces.like
    rest, own = like.sh.shape[1] - 1, len(_property_names(like.sh_degree, like.primitive))
    named_type = other_columns.row_type(tuple(properties.items()))
    formats = [("<" + properties["x"], 3), ("<f4", own - 3)]
    row_type = np.dtype(
        {"names": ["position", "others"], "formats": formats, "itemsize": named_type.itemsize}
    )

    def encode(piece: Piece) -> np.ndarray:
        rows, sh = np.zeros(len(piece), row_type), piece.sh
        rows["position"], others = user_positions(piece), rows["others"]
        others[:, 3:6] = sh[:, 0]
        for channel in range(3):
            others[:, 6 + channel * rest : 6 + (channel + 1) * rest] = sh[:, 1:, channel]
        others[:, -5 - like.primitive.axes] = piece.opacity_logits
        others[:, -4 - like.primitive.axes : -4] = piece.log_scales[:, : like.primitive.axes]
        others[:, -4:] = piece.quats
        if like.column_types:
            rows.view(named_type)[[name for name, _ in like.column_types]] = other_columns.rows_of(piece)
        return rows.view(np.uint8)

    file.writelines(rows.data for rows in pieces.each(encode))


def _tables_to_write(gaussians: Piece, count: int) -> list[Table]:
    """The model's other elements. SHARP's `frame` counts the frames and their Gaussians, so it is updated."""
    return [
        table.with_values(np.array((1, count)))
        if table.name == "frame" and table.values[:-1].tolist() == [1]
        else table
        for table in gaussians.metadata.tables
    ]
