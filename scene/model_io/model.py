"""What the readers return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from splatmerge.scene.gaussians import Gaussians

Frame = Literal["dataset", "original", "unknown"]


class FieldMark(NamedTuple):
    """The PLY comment which says that the file's own colours are only a preview of a field's."""

    step: int
    checksum: str  # of the field's parameters

    @property
    def field_file(self) -> str:
        return f"ngp_{self.step}.pth"


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A model, and what its file and the files around it say about it.

    `frame` is "dataset" where the trainer is known to keep its dataset's coordinates. It is "original" for a
    nerfstudio model taken back to the capture's coordinates, which `to_dataset_frame` matches to a dataset.
    It is "unknown" where nothing records it: the model may or may not line up with a dataset.
    """

    gaussians: Gaussians  # on the CPU, float32, contiguous
    path: Path  # the file that was read
    folder: Path | None = None  # the model folder, which holds cfg_args or cameras.json
    iteration: int | None = None
    frame: Frame = "unknown"
    antialiasing_recorded: bool = False  # if not, `gaussians.antialiased` is False for want of evidence
    dataparser_transform: np.ndarray | None = None  # [4,4] nerfstudio's saved rigid motion, already undone
    parts: tuple[Path, ...] = ()  # the other files that were read: a colour field and features, or images
    colourless: bool = False  # the file has no colours and no field was found, so `gaussians` are grey
    field_mark: FieldMark | None = None
    unread: tuple[str, ...] = ()  # the properties of a PLY's vertices that mean nothing here
    format_name: str = "Checkpoint"

    @property
    def size(self) -> int:
        """The bytes in the model's files."""
        return sum(file.stat().st_size for file in (self.path, *self.parts))

    @property
    def frame_hint(self) -> str:
        """What to tell a user whose model may not line up with the cameras. Empty if it should."""
        if self.frame != "unknown":
            return ""
        return (
            f"Nothing records which coordinates {self.path.name} is in, and many trainers and exporters "
            "move, turn and rescale the scene. If it does not line up with the photos, leave out -s: "
            "the photo-free mode trains on the model's own renders."
        )
