"""Reading a model from any supported file or folder."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from splatmerge.options.stored import NO_HINTS, Hints
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import folders, foreign, other_columns, page_reader, streamed
from splatmerge.scene.model_io.formats import BY_SUFFIX, find_format
from splatmerge.scene.model_io.limits import ZIP_MAGIC, FormatError, MissingColours, peek, reading
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.sanitise import sanitise
from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_input
from splatmerge.utils.log import log

_LFS_START = b"version https://git-lfs"
_PICKLE_START = b"\x80"
# The formats of other tools that splat-transform converts, by suffix.
_CONVERTIBLE = {".ksplat": "a KSPLAT file", ".lcc": "an XGRIDS LCC scene", ".lcc2": "an XGRIDS LCC scene"}


def load_model(path: Path, iteration: int = -1, **options: Any) -> LoadedModel:
    """As `open_model`, with all the rows read into memory."""
    with open_model(path, iteration, **options) as model:
        return model.whole()


@contextmanager
def open_model(
    path: Path,
    iteration: int = -1,
    *,
    need_colours: bool = True,
    level: int | None = None,
    hints: Hints = NO_HINTS,
    keep_columns: bool = False,
) -> Iterator[LoadedModel]:
    """Open a model file, or a model folder's `iteration` (−1: the highest). All values come back finite.

    The rows stay in the file, and are read through the model's `pieces`. A missing colour field or features
    file is an error, unless the caller does not `need_colours`. `level` 0 is the finest and −1 the coarsest;
    the default is a streamed SOG's finest whole one, or a run's last. A PLY's other columns are dropped with
    a warning, unless the caller will `keep_columns`.
    """
    levels = folders.run_levels(path)
    if levels and level is not None:
        iteration = _iteration_of(level, levels, iteration, path)
    with reading(path):
        name = folders.find_model_file(path, iteration) if path.is_dir() else path
    with ExitStack() as stack:
        with _decoding(name):
            model = _with_colours(
                _open_file(stack.enter_context(name.open("rb")), name, level), need_colours, hints
            )
            model = replace(model, folder=folders.find_model_folder(name))
        note_input(*model.parts)
        if iteration != -1 and name == path and model.iteration not in (None, iteration):
            raise UserError(
                f"{name} is of iteration {model.iteration}, not {iteration}. Give its model folder."
            )
        steps = [step for step, _ in levels]
        if model.iteration in steps:
            model = replace(
                model, level=steps.index(model.iteration), level_counts=tuple(n for _, n in levels)
            )
        if level not in (None, 0, -1) and not model.level_counts:
            raise UserError(f"{name} has only one level, so no level {level}.")
        pieces = _sanitised(model.pieces, name)
        keep_columns &= pieces.like.field is None and not model.colourless
        yield model.with_pieces(pieces if keep_columns else _without_columns(pieces, name))


def _without_columns(pieces: Pieces, path: Path) -> Pieces:
    if not (names := [name for name, _ in pieces.like.column_types]):
        return pieces
    log.warning(
        f"The properties {foreign.listed(names)} of {path} are not read, and the output will lack them. "
        "Only splatmerge export to .ply and the library keep them."
    )
    return pieces.map(other_columns.detached)


def _iteration_of(level: int, levels: list[tuple[int, int]], iteration: int, run: Path) -> int:
    if iteration != -1:
        raise UserError("--level and --iteration each choose a model of the run: give one, not both.")
    if not -len(levels) <= level < len(levels):
        raise UserError(f"{run} has the levels 0 to {len(levels) - 1}, and no level {level}.")
    return levels[level][0]


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    with reading(path), np.errstate(all="ignore"):  # NaN and overflow are dealt with row by row
        yield


def _with_named_errors(pieces: Pieces, path: Path) -> Pieces:
    """Make faults that show only when the rows are read name the file too."""
    return replace(pieces, read=_decoding(path)(pieces.read))


def _sanitised(pieces: Pieces, path: Path) -> Pieces:
    return _with_named_errors(pieces, path).map(lambda piece: sanitise(piece, path))


def load_gaussians(path: Path) -> Gaussians:
    """Read only the Gaussians of a model file or folder; see `load_model`."""
    return load_model(path).gaussians


def decode(data: bytes, suffix: str) -> Gaussians:
    """Read Gaussians from the bytes of a file in the format `suffix`. The inverse of `encode`."""
    entry = find_format(suffix)
    name = Path(f"<{entry.suffix} data>")
    with _decoding(name):
        pieces = entry.open(io.BytesIO(data), name).pieces
    return _without_columns(_sanitised(pieces, name), name).joined()


def _with_colours(model: LoadedModel, need_colours: bool, hints: Hints) -> LoadedModel:
    """Attach the model's colour field, if it has one. Such a model is loaded whole."""
    may_be_nest = model.gaussians.primitive.flat and folders.nest_run_folder(model.path)
    if not (model.colourless or model.field_mark or may_be_nest):
        return model
    from splatmerge.scene.model_io import compact, field_files, nest  # only these need torch

    if model.colourless or model.field_mark is not None:
        model = model.with_pieces(_with_named_errors(model.pieces, model.path)).whole()
    if model.colourless:
        model = replace(model, gaussians=compact.undo_activation(model.gaussians))
    try:
        if model.field_mark is not None:
            return field_files.with_saved_field(model, model.field_mark)
        if model.gaussians.primitive.flat and not model.gaussians.field:
            return nest.with_field(model, hints, need_colours)
        return compact.with_field(model) if model.colourless else model
    except MissingColours:
        if need_colours:
            raise
        return model


def _open_file(file: BinaryIO, path: Path, level: int | None) -> LoadedModel:
    start = peek(file)
    if not start:
        raise FormatError("is empty. Copy, download or export it again.")
    if start.startswith(_LFS_START):
        raise FormatError("is a Git LFS pointer, not the model itself. Run git lfs pull.")
    if start.startswith(page_reader.START):
        return page_reader.open_file(file, path)
    if streamed.recognises(file, path):
        return streamed.open_level(file, path, level)
    for entry in BY_SUFFIX.values():
        recognised = entry.recognises(file, path)
        file.seek(0)
        if recognised:
            return replace(entry.open(file, path), format_name=entry.name)
    if path.suffix.lower() == ".npz" and path.name.startswith("point_cloud"):
        raise foreign.packed_compact()
    if start.startswith((ZIP_MAGIC, _PICKLE_START)):
        from splatmerge.scene.model_io import trainers  # only checkpoints need torch

        return trainers.read(path)
    if kind := _CONVERTIBLE.get(path.suffix.lower()):
        raise FormatError(f"is {kind}, which is not read. Convert it to PLY first, as splat-transform can.")
    raise FormatError("is not a PLY, SOG, SPZ, glTF, .splat or checkpoint file. Convert it to PLY first.")
