"""A model together with what its files record of how it was trained."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from splatmerge.options.optimization import SURFACE_LOSSES
from splatmerge.options.stored import BEFORE_OPTIONS, Hints, read_stored, stored_command
from splatmerge.scene.attributes import attributes_in
from splatmerge.scene.camera_json import CAMERAS
from splatmerge.scene.datasets.splits import held_out_every_eighth
from splatmerge.scene.exposures import Exposures
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import (
    LoadedModel,
    load_model,
    other_columns,
)
from splatmerge.scene.model_io.folders import SUMMARY
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.utils.device import choose_device

PathLike = str | os.PathLike[str]
# The options that a job takes from its input model. The scene's path and the split are the new job's own.
INHERITED = (
    "images",
    "resolution",
    "white_background",
    "antialiasing",
    "ignore_principal_point",
    "train_test_exp",
    "scene_transform",
    *BEFORE_OPTIONS,
)


@dataclass(frozen=True)
class Provenance:
    """What a model's files, or the job that made it, say about it."""

    file: LoadedModel | None = None  # with no rows
    size: int = 0  # bytes in its files
    settings: Mapping[str, Any] = field(default_factory=dict)  # some of INHERITED, unchecked
    certain: frozenset[str] = frozenset()  # the settings that need no trial on the photos
    saw_test_views: bool | None = None  # None if nothing says
    packed: tuple[str, bytes] | None = field(default=None, repr=False)  # the format and file that it decodes
    exposures: Exposures | None = field(default=None, repr=False)  # a job's; a file's are read when needed
    saw_right_halves: bool | None = True  # of the test views, which are all that train_test_exp scores


@dataclass(eq=False)
class Model(Gaussians):
    """Gaussians that remember where they came from, so that they are drawn as they were trained."""

    provenance: Provenance = Provenance()
    # The user's own tensors [N,...], such as labels. They are not trained, and come through a merge.
    attributes: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, gaussians: Gaussians, provenance: Provenance) -> "Model":
        return cls(**{f.name: getattr(gaussians, f.name) for f in fields(Gaussians)}, provenance=provenance)

    def with_attributes_of(self, model: Gaussians, function: Callable[[Tensor], Tensor]) -> "Model":
        """With `function` of each attribute of `model`."""
        return replace(
            self, attributes={name: function(values) for name, values in attributes_of(model).items()}
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "Model":
        """It has no attributes, as `function` is meant for stored values."""
        return replace(cast(Model, super().map(function)), attributes={})

    def select(self, rows: Tensor) -> "Model":
        return cast(Model, super().select(rows)).with_attributes_of(
            self, lambda values: values[rows.to(values.device)]
        )

    def to(self, device: torch.device | str) -> "Model":
        return cast(Model, super().to(device)).with_attributes_of(self, lambda values: values.to(device))

    def copy(self, device: torch.device | str | None = None) -> "Model":
        return cast(Model, super().copy(device)).with_attributes_of(
            self, lambda values: values.to(device or values.device, copy=True)
        )


def attributes_of(model: Gaussians | None) -> dict[str, Tensor]:
    return model.attributes if isinstance(model, Model) else {}


def provenance_of(model: Gaussians | None) -> Provenance:
    return model.provenance if isinstance(model, Model) else Provenance()


def as_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def load(
    path: PathLike,
    *,
    iteration: int = -1,
    device: str | torch.device = "auto",
    need_colours: bool = True,
    yaml: PathLike | None = None,
    method: str | None = None,
    level: int | None = None,
) -> Model:
    """Read a model file of any format, or a model folder's `iteration` (−1: the highest).

    `yaml` and `method` are those of a NeST splatting model whose folder does not record them.
    Of a streamed SOG or a run with levels of detail, `level` 0 is the finest and −1 the coarsest.
    A PLY's other columns become the model's `attributes`.
    """
    hints = Hints(as_path(yaml) if yaml else None, method)
    place = choose_device(str(device))
    file = load_model(
        as_path(path), iteration, need_colours=need_colours, level=level, hints=hints, keep_columns=True
    )
    model = model_of(replace(file, gaussians=other_columns.detached(file.gaussians)))
    return replace(model, attributes=attributes_in(file.gaussians)).to(place)


def model_of(file: LoadedModel) -> Model:
    """The file's Gaussians with what their folder records. The file outranks the folder."""
    stored, gaussians = stored_options(file), file.gaussians.in_torch()
    names = INHERITED + SURFACE_LOSSES * gaussians.primitive.flat
    settings = {name: stored[name] for name in names if name in stored}
    if stored.get("eval") and file.folder:  # the reference's split, whatever lists the scene has
        settings.setdefault("ignore_split_files", held_out_every_eighth(file.folder / CAMERAS))
    # On smaller photos than its own any model scores higher with antialiasing, so a record of it stands.
    certain = settings.keys() & {"antialiasing"}
    made_here = file.iteration is not None and file.folder and stored_command(file.folder)
    if made_here and stored.get("source_path"):
        certain = set(settings)  # a run of ours has made the model with these very values
    if settings.pop("antialiasing", False) and not file.antialiasing_recorded:
        gaussians = replace(gaussians, antialiased=True)
    if file.colourless:  # as Compact-3DGS trains; once new colours are fitted, no trial can tell
        settings = {"ignore_principal_point": True} | settings
    settings = {**file.recorded, **settings}
    bare = replace(file, gaussians=gaussians.map(lambda value: value[:0].clone()))
    seen = _saw_test_views(file, stored)
    seen_in_part = True if stored.get("train_test_exp") else seen
    provenance = Provenance(
        bare, file.size, settings, frozenset(certain), seen_in_part, saw_right_halves=seen
    )
    return Model.of(gaussians, provenance)


class Input(NamedTuple):
    """A job's model, which may be too large to hold."""

    provenance: Provenance
    pieces: Pieces
    whole: Callable[[], Gaussians]

    @classmethod
    def of_file(cls, file: LoadedModel) -> "Input":
        """From an open file whose rows may still have to be read."""
        model = model_of(file)
        pieces = file.pieces.map(lambda piece: replace(piece, antialiased=model.antialiased))
        return cls(model.provenance, pieces, lambda: model_of(file.whole()))

    @classmethod
    def of_model(cls, model: Gaussians) -> "Input":
        return cls(provenance_of(model), Pieces.on_demand(model), lambda: model)


def stored_options(model: LoadedModel) -> dict[str, Any]:
    return {} if model.folder is None else read_stored(model.folder)


def _saw_test_views(model: LoadedModel, stored: Mapping[str, Any]) -> bool | None:
    if model.folder is None or "eval" not in stored:
        return None
    if not stored["eval"]:
        return True
    try:
        summary = json.loads((model.folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return False
    # The model that it was made from may have seen them.
    seen = summary.get("input_saw_test_views", False) if isinstance(summary, dict) else False
    return None if seen is None else bool(seen)
