"""The SPZ container: six byte arrays, in one gzip stream (versions 2, 3) or in zstd frames (version 4)."""

import gzip
import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import zstandard

from splatmerge.scene.model_io.limits import (
    MAX_HEADER_BYTES,
    FormatError,
    check_count,
    check_expansion,
    damaged,
    size_of,
)
from splatmerge.scene.model_io.tables import READ_BYTES, FileTable, ScratchFile, batched
from splatmerge.utils.threads import ahead, thread_count

MAGIC = b"NGSP"
GZIP_MAGIC = b"\x1f\x8b"
VERSIONS = (2, 3, 4)
MAX_STORED_DEGREE = 4
POSITION_BITS = 24
GZIP_LEVEL = 6  # zlib's default, as in Niantic's library
ZSTD_LEVEL = 12  # as in Niantic's library
DEFLATE_BYTES = 4 << 20  # a thread's share; starting afresh this seldom costs under 0.1% of the size

_ANTIALIASED, _EXTENSIONS = 1, 2  # flags
_KNOWN_FLAGS = {0x80: "Spark's levels of detail"}  # of other tools, which are not read
_STREAMS = 6
_BYTE = np.dtype("u1")
_GZIP_HEADER = GZIP_MAGIC + b"\x08\0\0\0\0\0\0\x03"  # deflated, with no name and no date
_CONVERT = "Convert it to PLY first."
_HEADER = struct.Struct("<4sIIBBBB")  # magic, version, count, degree, fractional bits, flags, streams
_HEADER_TAIL = struct.Struct("<I12x")  # version 4: where the table starts
_TABLE_ROW = struct.Struct("<QQ")  # a stream's packed and unpacked size
_EXTENSION = struct.Struct("<II")  # its type, and the size of the data that follow


@dataclass(frozen=True)
class Header:
    version: int
    count: int
    sh_degree: int
    fractional_bits: int
    antialiased: bool
    extended: bool = False  # has vendor extensions
    extensions: tuple[tuple[int, bytes], ...] = ()  # the type and data of each, once they are read

    def sizes(self) -> list[int]:
        """Bytes of positions, alphas, colours, scales, rotations and higher SH bands."""
        rotation, rest = 3 if self.version == 2 else 4, 3 * ((self.sh_degree + 1) ** 2 - 1)
        return [self.count * width for width in (9, 1, 3, 3, rotation, rest)]


def _exactly(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise damaged("its data do not have the length that its header gives")
    return data


def _parse_header(data: bytes, file_bytes: int) -> Header:
    if not data.startswith(MAGIC):
        raise FormatError("is a gzip file, but not SPZ. Unpack it first.")
    _, version, count, degree, bits, flags, streams = _HEADER.unpack(_exactly(data, _HEADER.size))
    if version not in VERSIONS:
        raise FormatError(f"is SPZ version {version}; versions 2 to 4 can be read. {_CONVERT}")
    check_count(count)
    if unknown := flags & ~(_ANTIALIASED | _EXTENSIONS):
        kind = _KNOWN_FLAGS.get(unknown, f"the unknown flags {unknown:#04x}")
        raise FormatError(f"is an SPZ file with {kind}, which are not read. {_CONVERT}")
    if degree > MAX_STORED_DEGREE:
        raise FormatError(
            f"is an SPZ file of SH degree {degree}; up to {MAX_STORED_DEGREE} can be read. {_CONVERT}"
        )
    if version == 4 and streams > _STREAMS:
        raise FormatError(
            f"is an SPZ file with {streams} streams, of which only {_STREAMS} are known. {_CONVERT}"
        )
    if bits > POSITION_BITS:
        raise damaged(f"its header gives {bits} fractional bits")
    header = Header(version, count, degree, bits, bool(flags & _ANTIALIASED), bool(flags & _EXTENSIONS))
    check_expansion(file_bytes, sum(header.sizes()))
    return header


def _with_extensions(header: Header, data: bytes) -> Header:
    found, place = [], 0
    while header.extended and place + _EXTENSION.size <= len(data):
        kind, size = _EXTENSION.unpack_from(data, place)
        place += _EXTENSION.size + size
        found.append((kind, data[place - size : place]))
    return replace(header, extensions=tuple(found))


def open_tables(file: BinaryIO) -> tuple[Header, list[FileTable]]:
    """The header and the six arrays [N,C] of bytes, unpacked into a scratch file."""
    file_bytes, scratch = size_of(file), ScratchFile()
    start = file.read(_HEADER.size)
    if start.startswith(MAGIC):
        header = _parse_header(start, file_bytes)
        if header.version == 4:
            table_start = _HEADER_TAIL.unpack(_exactly(file.read(_HEADER_TAIL.size), _HEADER_TAIL.size))[0]
            extensions = file.read(min(max(0, table_start - file.tell()), MAX_HEADER_BYTES))
            file.seek(table_start)
            scratch.table(_frames(file, header, file_bytes), _BYTE)
        else:
            scratch.table(_blocks(file, sum(header.sizes())), _BYTE)
            extensions = file.read(MAX_HEADER_BYTES)
    else:
        file.seek(0)
        try:
            with gzip.GzipFile(fileobj=file) as stream:
                header = _parse_header(stream.read(_HEADER.size), file_bytes)
                scratch.table(_blocks(stream, sum(header.sizes())), _BYTE)
                extensions = stream.read(MAX_HEADER_BYTES)  # reaching the end also verifies the checksum
                _exactly(stream.read(1) if header.extended else extensions, 0)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise damaged("its gzip stream is broken") from error
    return _with_extensions(header, extensions), [
        FileTable(scratch, end - size, header.count, np.dtype((_BYTE, (size // header.count,))))
        for size, end in zip(header.sizes(), itertools.accumulate(header.sizes()), strict=True)
    ]


def _blocks(stream: Any, size: int) -> Iterator[bytes]:
    """Yield exactly the next `size` bytes in blocks, so no more is unpacked than the header states."""
    for start in range(0, size, READ_BYTES):
        wanted = min(READ_BYTES, size - start)
        yield _exactly(stream.read(wanted), wanted)


def _frames(file: BinaryIO, header: Header, file_bytes: int) -> Iterator[bytes]:
    sizes = [size for size in header.sizes() if size]
    table_bytes = len(sizes) * _TABLE_ROW.size
    table = _exactly(file.read(table_bytes), table_bytes)
    packed_sizes, raw_sizes = zip(*_TABLE_ROW.iter_unpack(table), strict=True)
    if list(raw_sizes) != sizes or file.tell() + sum(packed_sizes) > file_bytes:
        raise damaged("its table of streams does not match its header and length")
    for packed_size, size in zip(packed_sizes, sizes, strict=True):
        packed = _blocks(file, packed_size)
        source: Any = SimpleNamespace(read=lambda _, packed=packed: next(packed, b""))  # ends with the frame
        try:
            stream = zstandard.ZstdDecompressor().stream_reader(source)
            yield from _blocks(stream, size)
            _exactly(stream.read(1), 0)
        except zstandard.ZstdError as error:
            raise damaged("one of its zstd streams is broken") from error
        for _ in packed:
            pass


def write(file: BinaryIO, header: Header, parts: Iterable[Sequence[bytes]]) -> None:
    """Write the six arrays, by way of a scratch file, as each of `parts` has the next rows of all six."""
    scratch = ScratchFile()
    columns = zip(*([scratch.table([rows], _BYTE) for rows in part] for part in parts), strict=True)
    arrays = [tables for tables in columns if len(tables[0])]
    flags = _ANTIALIASED * header.antialiased | _EXTENSIONS * header.extended
    extensions = b"".join(_EXTENSION.pack(kind, len(data)) + data for kind, data in header.extensions)
    fields = (MAGIC, header.version, header.count, header.sh_degree, header.fractional_bits, flags)
    if header.version < 4:
        start, tail = (np.frombuffer(data, _BYTE) for data in (_HEADER.pack(*fields, 0), extensions))
        _write_gzip(
            file, itertools.chain([start], (table[:] for tables in arrays for table in tables), [tail])
        )
        return
    table_start = _HEADER.size + _HEADER_TAIL.size + len(extensions)
    file.write(_HEADER.pack(*fields, len(arrays)) + _HEADER_TAIL.pack(table_start) + extensions)
    row = file.tell()
    end = row + len(arrays) * _TABLE_ROW.size
    for tables in arrays:
        begin, size = file.seek(end), sum(map(len, tables))
        frame = zstandard.ZstdCompressor(level=ZSTD_LEVEL, threads=thread_count()).compressobj(size)
        file.writelines(frame.compress(table[:]) for table in tables)
        file.write(frame.flush())
        end = file.tell()
        file.seek(row)
        row += file.write(_TABLE_ROW.pack(end - begin, size))
    file.seek(end)


def _write_gzip(file: BinaryIO, arrays: Iterable[np.ndarray]) -> None:
    """Write one gzip stream, deflating its blocks in parallel. The gzip module would use one thread."""

    def deflate(block: np.ndarray) -> tuple[np.ndarray, bytes]:
        packer = zlib.compressobj(GZIP_LEVEL, wbits=-zlib.MAX_WBITS)
        return block, packer.compress(block.data) + packer.flush(zlib.Z_SYNC_FLUSH)

    file.write(_GZIP_HEADER)
    checksum = size = 0
    for block, packed in ahead(deflate, batched(arrays, DEFLATE_BYTES)):
        checksum, size = zlib.crc32(block.data, checksum), size + len(block)
        file.write(packed)
    file.write(zlib.compress(b"", wbits=-zlib.MAX_WBITS) + struct.pack("<II", checksum, size % (1 << 32)))
