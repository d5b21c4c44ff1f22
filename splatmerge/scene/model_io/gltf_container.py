"""Binary glTF (.glb): a JSON document, and one buffer of which its accessors are typed views."""

import io
import json
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from splatmerge.scene.model_io.limits import MAX_JSON_BYTES, FormatError, damaged, parse_json, size_of
from splatmerge.scene.model_io.tables import FileTable, write_columns
from splatmerge.utils.errors import UserError

MAGIC = b"glTF"
MAX_FILE_BYTES = (1 << 32) - 1  # the header's length field

_HEADER = struct.Struct("<4sII")  # magic, version, length
_CHUNK = struct.Struct("<I4s")  # length, type
_JSON, _BINARY = b"JSON", b"BIN\0"
_COMPONENTS = {5120: "<i1", 5121: "<u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
_VERTEX_DATA = 34962  # a buffer view's target


def _whole_number(value: Any) -> int:
    """Check that an index, count or offset from the document is a whole number."""
    if type(value) not in (int, float) or not 0 <= value < 1 << 63 or value % 1:
        raise damaged("its glTF document has an index or size that is no whole number")
    return int(value)


@dataclass(frozen=True)
class Glb:
    """An open .glb file. A document of the wrong shape raises errors that `well_formed` reports."""

    document: dict[str, Any]
    buffer: FileTable  # the binary chunk, a byte a row

    def item(self, kind: str, index: Any) -> dict[str, Any]:
        return self.document[kind][_whole_number(index)]

    def count(self, index: Any) -> int:
        """The rows of an accessor."""
        return _whole_number(self.item("accessors", index)["count"])

    def reader(self, index: Any, width: int) -> Callable[[slice], np.ndarray]:
        """A function that reads an accessor's rows [n,width]: as stored, or float32 if it is normalised."""
        accessor = self.item("accessors", index)
        if _WIDTHS.get(accessor["type"]) != width:
            raise damaged(f"its accessor {index} is of type {accessor['type']!r}, not {width} wide")
        count, kind = _whole_number(accessor["count"]), np.dtype(_COMPONENTS[accessor["componentType"]])
        stored = "bufferView" in accessor
        table = self._rows(accessor, count, width, kind) if stored else np.zeros((count, width), kind)
        if sparse := accessor.get("sparse"):
            changed = _whole_number(sparse["count"])
            index_kind = _COMPONENTS[sparse["indices"]["componentType"]]
            places = self._rows(sparse["indices"], changed, 1, np.dtype(index_kind))[:][:, 0]
            table = table[:]
            table[places] = self._rows(sparse["values"], changed, width, kind)[:]
        if accessor.get("normalized") and kind.kind != "f":
            return lambda rows: (table[rows].astype(np.float32) / np.iinfo(kind).max).clip(min=-1)
        return table.__getitem__

    def _rows(self, place: dict[str, Any], count: int, width: int, kind: np.dtype) -> FileTable:
        view = self.item("bufferViews", place["bufferView"])
        if view["buffer"] != 0 or "uri" in self.item("buffers", 0):
            raise FormatError("keeps its data outside its binary chunk. Export it as a self-contained .glb.")
        start, length = _whole_number(view.get("byteOffset", 0)), _whole_number(view["byteLength"])
        offset, row_bytes = _whole_number(place.get("byteOffset", 0)), width * kind.itemsize
        stride = _whole_number(view.get("byteStride", row_bytes))
        end = offset + (count - 1) * stride + row_bytes
        if stride < row_bytes or not 0 < end <= length <= len(self.buffer) - start:
            raise damaged("one of its accessors reaches past its data")
        row_type = np.dtype((kind, (width,)))
        return FileTable(self.buffer.file, self.buffer.offset + start + offset, count, row_type, stride)


def open_glb(file: BinaryIO) -> Glb:
    """Read the JSON document, and leave the binary buffer in the file."""
    start, size = file.read(_HEADER.size), size_of(file)
    if len(start) < _HEADER.size or not start.startswith(MAGIC):
        raise damaged("it has no glTF header")
    _, version, length = _HEADER.unpack(start)
    if version != 2:
        raise FormatError(
            f"is binary glTF version {version}; version 2 can be read. Convert it to PLY first."
        )
    if length > size:
        raise damaged(f"its header promises {length:,} bytes, and it has {size:,}")

    def next_chunk(wanted: bytes) -> FileTable:
        chunk_bytes, kind = 0, b""
        if file.tell() + _CHUNK.size <= length:
            chunk_bytes, kind = _CHUNK.unpack(file.read(_CHUNK.size))
            if file.tell() + chunk_bytes > length:
                raise damaged("one of its chunks reaches past its end")
        offset = file.seek(chunk_bytes, io.SEEK_CUR) - chunk_bytes
        return FileTable(file, offset, chunk_bytes if kind == wanted else 0, np.dtype("u1"))

    text, buffer = next_chunk(_JSON), next_chunk(_BINARY)  # the order that glTF prescribes
    return Glb(parse_json(text[: MAX_JSON_BYTES + 1].tobytes().rstrip(b"\0"), "glTF document"), buffer)


def header(document: dict[str, Any], buffer_bytes: int) -> bytes:
    """All of a file that comes before its buffer, whose size is a multiple of four."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    text += b" " * (-len(text) % 4)
    length = _HEADER.size + 2 * _CHUNK.size + len(text) + buffer_bytes
    if length > MAX_FILE_BYTES:
        raise UserError(
            "A .glb file cannot be over 4 GiB. Merge the model further, or lower its --sh_degree."
        )
    start = _HEADER.pack(MAGIC, 2, length) + _CHUNK.pack(len(text), _JSON)
    return start + text + _CHUNK.pack(buffer_bytes, _BINARY)


def write(
    file: BinaryIO,
    document: dict[str, Any],
    count: int,
    extremes: Mapping[str, np.ndarray],
    parts: Iterable[Mapping[str, np.ndarray]],
) -> None:
    """Write `document`, with an accessor of `count` rows for each attribute in `parts`.

    Each part holds the next rows [n,C] of every attribute. `extremes` is like a part, and its positions reach
    the model's bounds. Attributes of bytes are marked as normalised.
    """
    views: list[dict[str, int]] = []
    accessors, offset = [], 0
    for name, rows in extremes.items():
        accessor = {
            "bufferView": len(views),
            "componentType": next(code for code, kind in _COMPONENTS.items() if rows.dtype == kind),
            "count": count,
            "type": next(kind for kind, width in _WIDTHS.items() if width == rows.shape[1]),
        }
        if rows.dtype == np.uint8:
            accessor["normalized"] = True
        if name == "POSITION":
            accessor |= {"min": rows.min(axis=0).tolist(), "max": rows.max(axis=0).tolist()}
        accessors.append(accessor)
        size = count * rows[0].nbytes
        views.append({"buffer": 0, "byteOffset": offset, "byteLength": size, "target": _VERTEX_DATA})
        offset += size
    tables = {"buffers": [{"byteLength": offset}], "bufferViews": views, "accessors": accessors}
    file.write(header(document | tables, offset))
    write_columns(file, [view["byteLength"] for view in views], ([*part.values()] for part in parts))
