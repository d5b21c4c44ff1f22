"""Model files: PLY, SOG, SPZ, glTF, .splat and checkpoints. docs/formats.md describes them."""

import pkgutil
from typing import TYPE_CHECKING, Any

from splatmerge.scene.model_io.load import decode, load_gaussians, load_model, open_model
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.save import FORMATS, encode, format_of, save_gaussians
from splatmerge.scene.model_io.streamed import is_streamed
from splatmerge.scene.model_io.streamed_writer import write_streamed
from splatmerge.scene.model_io.transform import transform_gaussians

# These need torch, which converting a file does not, so they are imported when they are first used.
_ON_DEMAND = {
    "read_checkpoint": "checkpoint",
    "write_checkpoint": "checkpoint",
    "to_dataset_frame": "trainers",
}

if TYPE_CHECKING:
    from splatmerge.scene.model_io.checkpoint import read_checkpoint, write_checkpoint
    from splatmerge.scene.model_io.trainers import to_dataset_frame
else:

    def __getattr__(name: str) -> Any:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{__name__}.{_ON_DEMAND[name]}:{name}")


__all__ = [
    "FORMATS",
    "LoadedModel",
    "Pieces",
    "decode",
    "encode",
    "format_of",
    "is_streamed",
    "load_gaussians",
    "load_model",
    "open_model",
    "read_checkpoint",
    "save_gaussians",
    "to_dataset_frame",
    "transform_gaussians",
    "write_checkpoint",
    "write_streamed",
]
