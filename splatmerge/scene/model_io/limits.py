"""Limits on the sizes that a model file may claim, and the errors and checks that readers share."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_input

ZIP_MAGIC = b"PK\x03\x04"
MAX_GAUSSIANS = 2_000_000_000  # in a file that is read in pieces: other tools count rows in 32 bits
MAX_HELD = 200_000_000  # in memory at once, 47 GB at SH degree 3: beyond what one GPU can train
MAX_HEADER_BYTES = 1 << 20  # real PLY headers take under 2 kB
MAX_PICKLE_BYTES = 16 << 20  # a checkpoint's structure, without its tensors; real ones take under 1 MB
MAX_JSON_BYTES = 16 << 20  # of a SOG's or glTF's description; real ones take under 100 kB
MAX_EXPANSION = 100  # real models deflate by a factor below 10
SMALL_BYTES = 64 << 20  # streams up to this size are harmless, however well they compress


class FormatError(UserError):
    """A fault in a model file. The message continues a sentence that `reading` starts with its path."""


class MissingColours(FormatError):
    """A model's shapes were read, but a file that its colours come from is missing."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem} Or fit a new field to the photos: add --fit_field to splatmerge train or merge."
        )


def damaged(detail: str) -> FormatError:
    """The error for a broken file. `detail` is a clause such as "its header has no end"."""
    return FormatError(f"is truncated or damaged: {detail}. Copy, download or export it again.")


def size_of(file: BinaryIO) -> int:
    """The size in bytes of a file on disk or in memory. Its position is left unchanged."""
    place, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(place)
    return size


def peek(file: BinaryIO) -> bytes:
    """A file's first bytes, enough for any signature. The file is left at its start."""
    file.seek(0)
    start = file.read(64)
    file.seek(0)
    return start


def check_count(count: int) -> None:
    if count == 0:
        raise FormatError("holds no Gaussians. Export it again.")
    if count > MAX_GAUSSIANS:
        raise FormatError(
            f"claims {count:,} Gaussians, above the limit of {MAX_GAUSSIANS:,}. "
            "If the file is not damaged, split the scene."
        )


def check_expansion(packed_bytes: int, unpacked_bytes: int) -> None:
    """Refuse data that claims to unpack to far more than a real model would."""
    if unpacked_bytes > max(SMALL_BYTES, MAX_EXPANSION * packed_bytes):
        raise damaged(
            f"its {packed_bytes:,} bytes claim to unpack to {unpacked_bytes:,}, "
            f"over {MAX_EXPANSION} times as many"
        )


def _whole_or_float(text: str) -> int | float:
    """A JSON number. To the viewers, which run JavaScript, a count of 2.0 is 2."""
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    """Parse the JSON object that describes a model. `name` is what errors call this part of the file."""
    if len(data) > MAX_JSON_BYTES:
        raise FormatError(
            f"has a {name} of over {MAX_JSON_BYTES >> 20} MiB, the limit. Convert it to PLY first."
        )
    try:
        found = json.loads(data, parse_float=_whole_or_float)
    except (ValueError, RecursionError) as error:
        raise damaged(f"its {name} does not parse") from error
    if not isinstance(found, dict):
        raise damaged(f"its {name} holds no object")
    return found


def json_numbers(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """A value from `parse_json` as finite float64 of `shape`. Anything else means a damaged file."""
    try:
        numbers = np.array(value, np.float64)
    except (ValueError, TypeError, OverflowError):
        numbers = np.array(np.nan)
    if numbers.shape != shape or not np.isfinite(numbers).all():
        raise damaged(f"its {name} is not {f'{shape[0]} finite numbers' if shape else 'a finite number'}")
    return numbers


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what goes wrong while `path` is read into a UserError that names it."""
    note_input(path)
    try:
        yield
    except FormatError as error:
        raise UserError(f"{path} {error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


@contextmanager
def well_formed(name: str) -> Iterator[None]:
    """Report the errors of walking JSON of an unexpected shape as damage to the file's part `name`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise damaged(f"its {name} does not hold together ({error!r:.80})") from error
