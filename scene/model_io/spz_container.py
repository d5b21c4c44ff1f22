"""The SPZ container: six byte arrays, in one gzip stream (versions 2, 3) or in zstd frames (version 4)."""

import gzip
import struct
import zlib
from dataclasses import dataclass
from types import ModuleType
from typing import BinaryIO

from splatmerge.scene.model_io.limits import FormatError, check_count, check_expansion, damaged, size_of
from splatmerge.utils.errors import UserError

MAGIC = b"NGSP"
GZIP_MAGIC = b"\x1f\x8b"
VERSIONS = (2, 3, 4)
MAX_STORED_DEGREE = 4
POSITION_BITS = 24
GZIP_LEVEL = 6  # zlib's default, as in Niantic's library
ZSTD_LEVEL = 12  # as in Niantic's library

_ANTIALIASED, _EXTENSIONS = 1, 2  # flags
_LEVELS_OF_DETAIL = 0x80  # Spark's flag
_STREAMS = 6
_CONVERT = "Convert it to PLY first."
_HEADER = struct.Struct("<4sIIBBBB")  # magic, version, count, degree, fractional bits, flags, streams
_HEADER_TAIL = struct.Struct("<I12x")  # version 4: where the table starts
_TABLE_ROW = struct.Struct("<QQ")  # a stream's packed and unpacked size


@dataclass(frozen=True)
class Header:
    version: int
    count: int
    sh_degree: int
    fractional_bits: int
    antialiased: bool
    extended: bool = False  # has vendor extensions

    def sizes(self) -> list[int]:
        """Bytes of positions, alphas, colours, scales, rotations and higher SH bands."""
        rotation, rest = 3 if self.version == 2 else 4, 3 * ((self.sh_degree + 1) ** 2 - 1)
        return [self.count * width for width in (9, 1, 3, 3, rotation, rest)]


def _zstandard() -> ModuleType:
    try:
        import zstandard
    except ImportError as error:
        raise UserError("SPZ version 4 needs the zstandard package: pip install zstandard") from error
    return zstandard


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
        kind = (
            "Spark's levels of detail"
            if unknown == _LEVELS_OF_DETAIL
            else f"the unknown flags {unknown:#04x}"
        )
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


def read(file: BinaryIO) -> tuple[Header, list[bytes]]:
    """The header and the six arrays. No more is unpacked than the header gives."""
    file_bytes = size_of(file)
    start = file.read(_HEADER.size)
    if start.startswith(MAGIC):
        header = _parse_header(start, file_bytes)
        if header.version == 4:
            return header, _read_frames(file, header, file_bytes)
        return header, [_exactly(file.read(size), size) for size in header.sizes()]
    file.seek(0)
    try:
        with gzip.GzipFile(fileobj=file) as stream:
            header = _parse_header(stream.read(_HEADER.size), file_bytes)
            arrays = [_exactly(stream.read(size), size) for size in header.sizes()]
            if not header.extended:
                _exactly(stream.read(1), 0)  # reaching the end also verifies the checksum
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged("its gzip stream is broken") from error
    return header, arrays


def _read_frames(file: BinaryIO, header: Header, file_bytes: int) -> list[bytes]:
    zstandard = _zstandard()
    file.seek(_HEADER_TAIL.unpack(_exactly(file.read(_HEADER_TAIL.size), _HEADER_TAIL.size))[0])
    sizes = [size for size in header.sizes() if size]
    table_bytes = len(sizes) * _TABLE_ROW.size
    packed_sizes, raw_sizes = zip(
        *_TABLE_ROW.iter_unpack(_exactly(file.read(table_bytes), table_bytes)), strict=True
    )
    if list(raw_sizes) != sizes or file.tell() + sum(packed_sizes) > file_bytes:
        raise damaged("its table of streams does not match its header and length")
    arrays = []
    for packed_size, size in zip(packed_sizes, sizes, strict=True):
        try:
            with zstandard.ZstdDecompressor().stream_reader(file.read(packed_size)) as stream:
                arrays.append(_exactly(stream.read(size + 1), size))
        except zstandard.ZstdError as error:
            raise damaged("one of its zstd streams is broken") from error
    return arrays if header.sh_degree else [*arrays, b""]


def write(file: BinaryIO, header: Header, arrays: list[bytes]) -> None:
    arrays = [array for array in arrays if array]
    flags = _ANTIALIASED if header.antialiased else 0
    fields = (MAGIC, header.version, header.count, header.sh_degree, header.fractional_bits, flags)
    if header.version < 4:
        file.write(gzip.compress(b"".join([_HEADER.pack(*fields, 0), *arrays]), GZIP_LEVEL, mtime=0))
        return
    frames = [_zstandard().ZstdCompressor(level=ZSTD_LEVEL).compress(array) for array in arrays]
    file.write(_HEADER.pack(*fields, len(frames)) + _HEADER_TAIL.pack(_HEADER.size + _HEADER_TAIL.size))
    file.writelines(_TABLE_ROW.pack(len(frame), len(raw)) for frame, raw in zip(frames, arrays, strict=True))
    file.writelines(frames)
