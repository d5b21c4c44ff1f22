"""Writing a model in the format that a file name asks for."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.formats import BY_SUFFIX, Encoding, Format, find_format
from splatmerge.scene.model_io.limits import MAX_GAUSSIANS
from splatmerge.scene.model_io.pieces import Pieces, sample_slice
from splatmerge.scene.model_io.streamed import INDEX, is_streamed
from splatmerge.scene.model_io.streamed_writer import write_as_leaves
from splatmerge.scene.model_io.wide import Subject, without_strays
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

FORMATS = tuple(BY_SUFFIX)  # suffixes; the longer of two that match comes first
LOSS_MARGIN = 1.01  # a sample of 4,096 rows all but never misses a loss of 1%


class Saved(NamedTuple):
    gaussians: int  # how many were written
    size: int  # in bytes


def format_of(path: Path) -> str:
    """The member of FORMATS that a file name ends with."""
    for suffix in FORMATS:
        if path.name.lower().endswith(f".{suffix}"):
            return suffix
    known = ", ".join(f".{suffix}" for suffix in FORMATS)
    raise UserError(
        f"Cannot tell which format to write to {path}. End its name with one of {known}, or name it {INDEX}."
    )


def writable(
    gaussians: Gaussians[Any] | Pieces, entry: Format, target: str, limit: int | None = None
) -> Pieces:
    """The rows made ready for the format. A field, no rows, or over `limit` rows is a UserError."""
    pieces = Pieces.of(gaussians)
    if pieces.like.field is not None:
        raise UserError(
            f"{target} cannot hold a colour field. Bake it to harmonics first, as splatmerge export does."
        )
    if pieces.like.primitive.flat and not entry.keeps_surfels:
        log.warning(f"{entry.name} has no surfels, so it gets thin Gaussians, which look a little different.")
    pieces, limit = entry.ready(pieces), limit or entry.max_count(pieces.like.sh_degree)
    if pieces.rows > limit and (count := _count(pieces, limit)) > limit:
        raise UserError(
            f"{entry.name} holds at most {limit:,} Gaussians of SH degree {pieces.like.sh_degree}, and this "
            f"model has {count:,}. Merge it further, or write a streamed SOG: FOLDER/{INDEX}."
        )
    if not (len(pieces.take(slice(1))) or pieces.survey.count):
        raise UserError(f"There are no Gaussians to write to {target}.")
    return without_strays(pieces) if entry.rounds_positions else pieces


def _count(pieces: Pieces, limit: int) -> int:
    """The model's count, or its stored count if that is surely over the `limit` too."""
    # If a sample loses no row, nor will the model lose many, and there is no need to wait for the count.
    sample = sample_slice(pieces.rows)
    if pieces.rows > LOSS_MARGIN * limit and len(pieces.take(sample)) == len(range(pieces.rows)[sample]):
        return pieces.rows
    return pieces.survey.count


def encode(gaussians: Gaussians[Any] | Pieces, suffix: str, **options: Any) -> bytes:
    """The bytes of a file in the format `suffix`. `options` are those of `Encoding`."""
    entry, file = find_format(suffix), io.BytesIO()
    pieces = writable(gaussians, entry, entry.name)
    entry.write(pieces, file, Encoding(**options))
    entry.warn_of_losses(pieces.like)
    return file.getvalue()


def check_place(pieces: Pieces, suffix: str) -> None:
    """Refuse at once a model that is too far from the origin for a format, which no merge would change."""
    if any(pieces.like.origin) and pieces.like.field is None:
        subject, entry = Subject.of(pieces).sample, find_format(suffix)
        entry.write(entry.ready(replace(subject, sh=0 * subject.sh[:, :1])), io.BytesIO(), Encoding())


def save_gaussians(gaussians: Gaussians[Any] | Pieces, path: Path, **options: Any) -> Saved:
    """Write atomically in the format of the suffix. A visible loss is a UserError, unless `clip`.

    A path that ends in lod-meta.json gets a streamed SOG of one level. `options` are those of `Encoding`.
    """
    how = Encoding(**options)
    if is_streamed(path):
        entry = BY_SUFFIX["sog"]
        pieces = writable(gaussians, entry, str(path), MAX_GAUSSIANS)
        size = write_as_leaves(pieces, path, how.clip, how.sog_version)
    else:
        entry = BY_SUFFIX[format_of(path)]
        pieces = writable(gaussians, entry, str(path))
        with atomic_write(path) as file:
            entry.write(pieces, file, how)
            size = file.tell()
    entry.warn_of_losses(pieces.like)
    return Saved(pieces.survey.count, size)
