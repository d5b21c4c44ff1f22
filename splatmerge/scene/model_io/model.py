"""A model as read from its file, with what is known of its source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.comments import FieldMark
from splatmerge.scene.model_io.limits import MAX_HELD
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Frame = Literal["dataset", "original", "unknown"]


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A model, and what its file and the files around it say about it.

    `frame` is "dataset" where the trainer is known to keep its dataset's coordinates. It is "original" for a
    nerfstudio model taken back to the capture's coordinates, which `to_dataset_frame` matches to a dataset.
    It is "unknown" where nothing records it: the model may or may not line up with a dataset.
    """

    gaussians: Gaussians[Any]  # float32 tensors on the CPU; while the rows are `stored`, their `like`
    path: Path  # the file that was read
    folder: Path | None = None  # the model folder, which holds cfg_args or cameras.json
    iteration: int | None = None
    frame: Frame = "unknown"
    antialiasing_recorded: bool = False  # if not, `gaussians.antialiased` is False for want of evidence
    dataparser_transform: np.ndarray | None = None  # [4,4] nerfstudio's saved rigid motion, already undone
    parts: tuple[Path, ...] = ()  # the other files that were read: a colour field and features, or images
    colourless: bool = False  # the colours, field or features are missing, and placeholders stand in
    field_mark: FieldMark | None = None
    unread: tuple[str, ...] = ()  # the vertex properties of a PLY that were not read
    format_name: str = "Checkpoint"
    stored: Pieces | None = None  # the rows, while they are still in the file
    level: int = 0  # the level of detail that was read
    level_counts: tuple[int, ...] = ()  # the Gaussians of each level, finest first, if there are several
    missing_levels: tuple[int, ...] = ()  # those of a streamed SOG that lack some of their files
    loose_features: Tensor | None = None  # [N,F] features from a NeST checkpoint, until its field is read
    recorded: Mapping[str, Any] = field(default_factory=dict)  # options that another trainer's files imply

    @property
    def pieces(self) -> Pieces:
        return self.stored or Pieces.of(self.gaussians)

    def with_pieces(self, pieces: Pieces) -> LoadedModel:
        return replace(self, gaussians=pieces.like, stored=pieces)

    def whole(self) -> LoadedModel:
        """This model with all its rows read into memory. Over MAX_HELD rows is a UserError."""
        if self.stored is None:
            return self
        if self.stored.rows > MAX_HELD:
            raise UserError(
                f"{self.path} has {self.stored.rows:,} Gaussians, above the limit of {MAX_HELD:,} for work "
                "on a whole model. splatmerge shrink and export --box take it in pieces."
            )
        return replace(self, gaussians=self.stored.joined(), stored=None)

    @property
    def size(self) -> int:
        """The total size of the model's files, in bytes."""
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
