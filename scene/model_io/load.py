"""Reading a model from any supported file or folder."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import (
    compact,
    field_files,
    folders,
    foreign,
    ply_model,
    splat,
    spz,
    spz_container,
    trainers,
)
from splatmerge.scene.model_io.limits import FormatError, MissingColours, reading
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.sanitise import sanitise
from splatmerge.scene.model_io.unpickle import ZIP_MAGIC
from splatmerge.utils.errors import UserError

_LFS_START = b"version https://git-lfs"
_PICKLE_START = b"\x80"


def load_model(path: Path, iteration: int = -1, *, need_colours: bool = True) -> LoadedModel:
    """Read a model file, or a model folder's `iteration` (−1: the highest). All values come back finite.

    A missing colour field or features file is an error, unless the caller does not `need_colours`.
    """
    with reading(path):
        file = folders.find_model_file(path, iteration) if path.is_dir() else path
    with reading(file), np.errstate(all="ignore"):  # NaN and overflow are dealt with row by row, below
        model = _read_model(file, need_colours)
        gaussians = sanitise(model.gaussians, file)
        model = replace(model, gaussians=gaussians, folder=folders.find_model_folder(file))
    if iteration != -1 and file == path and model.iteration not in (None, iteration):
        raise UserError(f"{file} is of iteration {model.iteration}, not {iteration}. Give its model folder.")
    return model


def load_gaussians(path: Path) -> Gaussians:
    """The Gaussians of `load_model(path)`."""
    return load_model(path).gaussians


def _read_model(path: Path, need_colours: bool) -> LoadedModel:
    """A file's model, with the colour field that belongs to it."""
    model = _read_file(path)
    if model.colourless:
        model = replace(model, gaussians=compact.stored_values(model.gaussians))
    try:
        if model.field_mark is not None:
            return field_files.with_saved_field(model, model.field_mark)
        return compact.with_field(model) if model.colourless else model
    except MissingColours:
        if need_colours:
            raise
        return model


def _read_file(path: Path) -> LoadedModel:
    """Choose the reader by content, as files get renamed. Only .splat has no signature."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_START))
        file.seek(0)
        if not start:
            raise FormatError("is empty. Copy, download or export it again.")
        if start == _LFS_START:
            raise FormatError("is a Git LFS pointer, not the model itself. Run git lfs pull.")
        if start.startswith(ply_model.STARTS):
            return ply_model.read(file, path)
        if path.suffix.lower() == ".splat":
            return LoadedModel(splat.read(file), path)
        if start.startswith((spz_container.MAGIC, spz_container.GZIP_MAGIC)):
            gaussians = spz.read(file)
            # Converters clear the flag when they do not know, so only a set flag is evidence.
            return LoadedModel(gaussians, path, antialiasing_recorded=gaussians.antialiased)
    if path.suffix.lower() == ".npz" and path.name.startswith("point_cloud"):
        raise foreign.packed_compact()
    if start.startswith((ZIP_MAGIC, _PICKLE_START)):
        return trainers.read(path)
    raise FormatError("is not a PLY, .splat, SPZ or checkpoint file. Convert it to PLY first.")
