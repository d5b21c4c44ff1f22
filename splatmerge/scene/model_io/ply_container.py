"""The PLY container: a header, then tables. Sizes are checked first, and rows stream in blocks."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from splatmerge.scene.model_io.comments import MIP_MARK
from splatmerge.scene.model_io.limits import MAX_HEADER_BYTES, FormatError, damaged, size_of
from splatmerge.scene.model_io.tables import FileTable, ScratchFile

BLOCK_BYTES = 1 << 19  # a block stays in the CPU's cache while its columns are shuffled
MAX_COUNT_DIGITS = 20  # those of 2⁶⁴
MAX_ASCII_VALUE_BYTES = 400  # the largest double, written out in full

_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"},
    **{"int8": "i1", "uint8": "u1", "int16": "i2", "uint16": "u2", "int32": "i4", "uint32": "u4"},
    **{"half": "f2", "float": "f4", "double": "f8", "float16": "f2", "float32": "f4", "float64": "f8"},
    **{"int64": "i8", "uint64": "u8"},
}
_LIST = "list"
_OTHER_BYTES = "surrogateescape"  # PLY names no encoding, so what is not UTF-8 is written back as it came


@dataclass
class Element:
    """One table of a PLY file."""

    name: str
    count: int
    properties: dict[str, str] = field(default_factory=dict)  # name → NumPy type code, or _LIST


@dataclass
class Header:
    byte_order: str  # "<", ">", or "" for ASCII
    elements: list[Element]
    comments: list[str]

    def find(self, name: str) -> Element | None:
        return next((element for element in self.elements if element.name == name), None)

    def row_type(self, element: Element) -> np.dtype:
        """The dtype of a row as `read_blocks` yields it: as stored, or doubles if the file is ASCII."""
        if _LIST in element.properties.values():
            raise FormatError(
                f"has a list property in its {element.name!r} element, which Gaussian models do not use. "
                "Export it again without that property."
            )
        order = self.byte_order
        return np.dtype(
            [(name, order + code if order else "f8") for name, code in element.properties.items()]
        )


def name_of(file: BinaryIO) -> str:
    """The name that warnings give a file, which may be in memory."""
    return str(getattr(file, "name", "the PLY"))


def read_header(file: BinaryIO) -> Header:
    """Parse the header and leave `file` at the first row."""
    file.readline(MAX_HEADER_BYTES)  # the magic word, by which the caller knew the format
    byte_order = None
    elements: list[Element] = []
    comments, element_names = [], set()
    while True:
        line = file.readline(max(0, MAX_HEADER_BYTES - file.tell()))
        if not line.endswith(b"\n"):
            raise damaged("its PLY header has no end")
        match [word.decode(errors="backslashreplace") for word in line.split()]:
            case ["end_header"] if byte_order is not None:
                return Header(byte_order, elements, comments)
            case ["format", encoding, _] if encoding in _BYTE_ORDERS:
                byte_order = _BYTE_ORDERS[encoding]
            case ["comment" | "obj_info" as word, *_]:
                comments.append(line.strip()[len(word) :].strip().decode(errors=_OTHER_BYTES))
            case ["element", name, count] if count.isdecimal() and len(count) <= MAX_COUNT_DIGITS:
                if name in element_names:
                    raise damaged(f"its PLY header has two elements named {name!r}")
                element_names.add(name)
                elements.append(Element(name, int(count)))
            case ["property", "list", _, _, name] if elements:
                elements[-1].properties[name] = _LIST
            case ["property", kind, name] if elements and kind in _TYPES:
                if name in elements[-1].properties:
                    raise damaged(f"its PLY header has two properties named {name!r}")
                elements[-1].properties[name] = _TYPES[kind]
            case ["format" as what, word, _] | ["property" as what, word, _] if word not in _TYPES:
                raise FormatError(
                    f"has a PLY {what} of type {word[:60]!r}, which is not read. "
                    "Export it again as a standard 3DGS PLY."
                )
            case []:
                pass
            case _:
                raise damaged(f"its PLY header has the line {line[:60]!r}")


def open_tables(file: BinaryIO, header: Header, names: Sequence[str]) -> dict[str, FileTable]:
    """The non-empty tables up to the last of `names`, by name. Leaves `file` after them.

    Binary rows stay in the file. Text rows are parsed into a scratch file.
    """
    last = max(index for index, element in enumerate(header.elements) if element.name in names)
    elements = [element for element in header.elements[: last + 1] if element.count and element.properties]
    needed = 0
    for element in elements:
        row_bytes = header.row_type(element).itemsize
        needed += element.count * (row_bytes if header.byte_order else 2 * len(element.properties) - 1)
    present = size_of(file) - file.tell()
    if needed > present:
        raise damaged(f"its header promises {needed:,} bytes of rows, and {present:,} follow")
    tables = {}
    for element in elements:
        row_type = header.row_type(element)
        if header.byte_order:
            tables[element.name] = FileTable(file, file.tell(), element.count, row_type)
            file.seek(element.count * row_type.itemsize, io.SEEK_CUR)
        else:
            blocks = read_blocks(file, header, element)
            tables[element.name] = ScratchFile().table((rows.data for rows in blocks), row_type)
    return tables


def read_blocks(file: BinaryIO, header: Header, element: Element) -> Iterator[np.ndarray]:
    """Read `element` from the file's current position, and yield its rows in structured arrays."""
    row_type = header.row_type(element)
    block_rows = max(1, BLOCK_BYTES // row_type.itemsize)
    for start in range(0, element.count, block_rows):
        rows = min(block_rows, element.count - start)
        if header.byte_order:
            data = file.read(rows * row_type.itemsize)
        else:
            data = _parse_ascii(file, rows, len(element.properties))
        if len(data) != rows * row_type.itemsize:
            raise damaged(f"its {element.name!r} rows do not match its header")
        yield np.frombuffer(data, row_type)


def _parse_ascii(file: BinaryIO, rows: int, columns: int) -> bytes:
    lines = iter(lambda: file.readline(columns * MAX_ASCII_VALUE_BYTES), b"")
    text = b"".join(itertools.islice((line for line in lines if line.strip()), rows)).decode("latin-1")
    if not text.strip():
        return b""
    try:
        return np.loadtxt(io.StringIO(text), dtype="f8", comments=None).tobytes()
    except ValueError as error:
        raise damaged(f"one of its text rows is not {columns} numbers") from error


def columns(rows: np.ndarray, names: Sequence[str], dtype: type = np.float32) -> np.ndarray:
    """The named properties [n,C] of structured rows [n]."""
    return np.array([rows[name] for name in names], dtype).T


def encode_header(elements: Sequence[Element], antialiased: bool, comments: Sequence[str]) -> bytes:
    """The header of a little-endian file. Comments come last: the SIBR viewer takes line 3 for the count."""
    type_names = {code: name for name, code in reversed(_TYPES.items())}
    lines = ["ply", "format binary_little_endian 1.0"]
    for element in elements:
        lines.append(f"element {element.name} {element.count}")
        lines += [f"property {type_names[code]} {name}" for name, code in element.properties.items()]
    if antialiased:
        lines.append(f"comment {MIP_MARK}")
    lines += [f"comment {line}" for comment in comments for line in re.split(r"[\r\n]+", comment)]
    return "\n".join([*lines, "end_header", ""]).encode(errors=_OTHER_BYTES)
