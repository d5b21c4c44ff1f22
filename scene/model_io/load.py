"""Reading a model from any supported file or folder."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import compact, field_files, folders, foreign, trainers
from splatmerge.scene.model_io.formats import BY_SUFFIX, find_format
from splatmerge.scene.model_io.limits import FormatError, MissingColours, peek, reading
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.sanitise import sanitise
from splatmerge.scene.model_io.unpickle import ZIP_MAGIC
from splatmerge.utils.errors import UserError

_LFS_START = b"version https://git-lfs"
_PICKLE_START = b"\x80"
# The formats of other tools that splat-transform converts, by suffix.
_CONVERTIBLE = {".ksplat": "a KSPLAT file", ".lcc": "an XGRIDS LCC scene", ".lcc2": "an XGRIDS LCC scene"}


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


def decode(data: bytes, suffix: str) -> Gaussians:
    """The Gaussians that `load_gaussians` finds in a file of these bytes, such as those of `encode`."""
    entry = find_format(suffix)
    name = Path(f"<{entry.suffix} data>")
    with reading(name), np.errstate(all="ignore"):
        return sanitise(entry.read(io.BytesIO(data), name).gaussians, name)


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
    with path.open("rb") as file:
        start = peek(file)
        if not start:
            raise FormatError("is empty. Copy, download or export it again.")
        if start.startswith(_LFS_START):
            raise FormatError("is a Git LFS pointer, not the model itself. Run git lfs pull.")
        for entry in BY_SUFFIX.values():
            recognised = entry.recognises(file, path)
            file.seek(0)
            if recognised:
                return replace(entry.read(file, path), format_name=entry.name)
    if path.suffix.lower() == ".npz" and path.name.startswith("point_cloud"):
        raise foreign.packed_compact()
    if start.startswith((ZIP_MAGIC, _PICKLE_START)):
        return trainers.read(path)
    if kind := _CONVERTIBLE.get(path.suffix.lower()):
        raise FormatError(f"is {kind}, which is not read. Convert it to PLY first, as splat-transform can.")
    raise FormatError("is not a PLY, SOG, SPZ, glTF, .splat or checkpoint file. Convert it to PLY first.")
