"""Writing a model in the format that a file name asks for."""

from pathlib import Path

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import compressed_ply, ply_model, splat, spz
from splatmerge.scene.model_io.quantise import ready_to_round
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.errors import UserError

FORMATS = ("compressed.ply", "ply", "splat", "spz")  # suffixes; the longer of two that match comes first


def format_of(path: Path) -> str:
    """The member of FORMATS that a file name ends with."""
    for suffix in FORMATS:
        if path.name.lower().endswith(f".{suffix}"):
            return suffix
    known = ", ".join(f".{suffix}" for suffix in FORMATS)
    raise UserError(f"Cannot tell which format to write to {path}. End its name with one of {known}.")


def save_gaussians(gaussians: Gaussians, path: Path, *, clip: bool = False, spz_version: int = 3) -> None:
    """Write atomically, by suffix. A model that the format cannot hold is a UserError unless `clip`."""
    suffix = format_of(path)
    if gaussians.field is not None:
        raise UserError(f"{path} cannot hold a colour field. Bake it to harmonics first, as export.py does.")
    if not len(gaussians):
        raise UserError(f"There are no Gaussians to write to {path}.")
    gaussians = gaussians.map(lambda value: value.detach().float()).to("cpu")
    with atomic_write(path) as file:
        if suffix == "ply":
            ply_model.write(gaussians, file)
        elif suffix == "compressed.ply":
            compressed_ply.write(ready_to_round(gaussians), file, clip)
        elif suffix == "splat":
            splat.write(ready_to_round(gaussians), file, clip)
        else:
            spz.write(ready_to_round(gaussians), file, clip, spz_version)
