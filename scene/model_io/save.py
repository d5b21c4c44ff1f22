"""Writing a model in the format that a file name asks for."""

import io
from pathlib import Path
from typing import Any

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.formats import BY_SUFFIX, Encoding, find_format
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.errors import UserError

FORMATS = tuple(BY_SUFFIX)  # suffixes; the longer of two that match comes first


def format_of(path: Path) -> str:
    """The member of FORMATS that a file name ends with."""
    for suffix in FORMATS:
        if path.name.lower().endswith(f".{suffix}"):
            return suffix
    known = ", ".join(f".{suffix}" for suffix in FORMATS)
    raise UserError(f"Cannot tell which format to write to {path}. End its name with one of {known}.")


def _writable(gaussians: Gaussians, target: str) -> Gaussians:
    if gaussians.field is not None:
        raise UserError(
            f"{target} cannot hold a colour field. Bake it to harmonics first, as splatmerge export does."
        )
    if not len(gaussians):
        raise UserError(f"There are no Gaussians to write to {target}.")
    return gaussians.map(lambda value: value.detach().float()).to("cpu")


def encode(gaussians: Gaussians, suffix: str, **options: Any) -> bytes:
    """The bytes that `save_gaussians` writes, with the same options."""
    entry, file = find_format(suffix), io.BytesIO()
    entry.write(_writable(gaussians, entry.name), file, Encoding(**options))
    entry.warn_of_losses(gaussians)
    return file.getvalue()


def save_gaussians(
    gaussians: Gaussians, path: Path, *, clip: bool = False, spz_version: int = 3, sog_version: int = 2
) -> None:
    """Write atomically, by suffix. A model that the format cannot hold is a UserError unless `clip`."""
    entry, gaussians = BY_SUFFIX[format_of(path)], _writable(gaussians, str(path))
    with atomic_write(path) as file:
        entry.write(gaussians, file, Encoding(clip, spz_version, sog_version))
    entry.warn_of_losses(gaussians)
