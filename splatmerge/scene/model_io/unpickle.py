"""Reading torch.save files without running anything that they ask for."""

import pickle
import pickletools
import struct
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatmerge.scene.model_io.limits import (
    MAX_PICKLE_BYTES,
    ZIP_MAGIC,
    FormatError,
    check_expansion,
    damaged,
)

CHECKSUM_BLOCK_BYTES = 1 << 20

_NUMBER_CODES = {"b1", "f2", "f4", "f8", *(kind + size for kind in "iu" for size in "1248")}
_STORAGES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
# Neither zipfile nor torch has one error type for a malformed file.
_MALFORMED = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, struct.error, EOFError, OSError),
    *(RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError, OverflowError),
)


class _NumberType:
    """Stands in for numpy.dtype, so that no pickled state reaches NumPy, and only numbers are made."""

    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMBER_CODES:
            raise _refused(f"a NumPy value of type {code!r:.40}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


def _number(number_type: _NumberType, data: bytes) -> float | int | bool:
    return np.frombuffer(data, number_type.dtype).item()


_STAND_INS: dict[str, Any] = {
    "numpy.dtype": _NumberType,
    "numpy.core.multiarray.scalar": _number,  # NumPy 1
    "numpy._core.multiarray.scalar": _number,  # NumPy 2
}
# Narrower than torch's own list, some of whose members allocate whatever the file asks for.
_ALLOWED = {
    *_STAND_INS,
    *(f"torch.{name}Storage" for name in _STORAGES),
    *("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter", "torch.Size"),
    *("collections.OrderedDict", "collections.Counter"),
    "_codecs.encode",  # how pickle spells a bytes literal
}


def _refused(what: str) -> FormatError:
    return FormatError(
        f"asks for {what}. Only tensors and plain data are loaded, as anything else could run code. "
        "Export a PLY from the program that wrote it."
    )


def _check_names(program: bytes) -> None:
    for opcode, argument, _ in pickletools.genops(program):
        if opcode.name in ("GLOBAL", "INST") and (name := str(argument).replace(" ", ".")) not in _ALLOWED:
            raise _refused(f"{name!r:.100}")
        if opcode.name == "PROTO" and argument != 2:
            raise _refused(f"pickle protocol {argument}, where torch.save uses 2")


def _check_archive(archive: zipfile.ZipFile, file_bytes: int) -> None:
    entries = archive.infolist()
    check_expansion(file_bytes, sum(entry.file_size for entry in entries))
    programs = [entry for entry in entries if entry.filename.lower().endswith("/data.pkl")]
    if len(programs) != 1:
        raise FormatError("is a zip archive, but not a PyTorch checkpoint. Unpack it, or convert it to PLY.")
    if programs[0].file_size > MAX_PICKLE_BYTES:
        raise FormatError(
            f"has over {MAX_PICKLE_BYTES:,} bytes of data outside its tensors. Give a PLY instead."
        )
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise damaged("it is packed in a way that torch does not read")
    with archive.open(programs[0]) as stream:
        _check_names(stream.read(MAX_PICKLE_BYTES))
    for entry in entries:  # torch does not verify checksums; zipfile does so at the end of each entry
        with archive.open(entry) as stream:
            while entry.CRC and stream.read(CHECKSUM_BLOCK_BYTES):
                pass


def unpickle(path: Path) -> Any:
    """The content of a torch.save file, with tensors on the CPU and NumPy scalars as Python numbers."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # ours say what is wrong
        if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            raise FormatError(
                "is not a checkpoint in the zip format of PyTorch 1.6 and later; bare pickles are never "
                "loaded, as they can run code. Export a PLY from the program that wrote it."
            )
        try:
            with zipfile.ZipFile(file) as archive:
                _check_archive(archive, path.stat().st_size)
            file.seek(0)
            stand_ins = [(function, name) for name, function in _STAND_INS.items()]
            with torch.serialization.safe_globals(list(stand_ins)):
                return torch.load(file, map_location="cpu", weights_only=True)
        except _MALFORMED as error:
            raise damaged("its archive cannot be read") from error
