"""Models in and out: files and plain tensors."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from splatmerge.arguments.optimization import SURFACE_LOSSES
from splatmerge.arguments.stored import BEFORE_OPTIONS, Hints, read_stored, stored_command
from splatmerge.arguments.tidy import TidyOptions
from splatmerge.scene.camera_json import CAMERAS
from splatmerge.scene.datasets.splits import held_out_every_eighth
from splatmerge.scene.exposures import Exposures
from splatmerge.scene.gaussians import MAX_SH_DEGREE, Gaussians
from splatmerge.scene.model_io import (
    LoadedModel,
    decode,
    format_of,
    is_streamed,
    load_model,
    save_gaussians,
    write_streamed,
)
from splatmerge.scene.model_io.folders import SUMMARY as SUMMARY
from splatmerge.scene.model_io.origin import FAR_FOR_DOUBLES, split_origin, user_positions
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.sanitise import usable_rows
from splatmerge.scene.primitives import FLAT_LOG_SCALE, GAUSSIAN, SURFEL
from splatmerge.scene.tidy import tidied
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

PathLike = str | os.PathLike[str]
# How a model saw its scene. The scene's path and the split are the new job's own.
INHERITED = (
    "images",
    "resolution",
    "white_background",
    "antialiasing",
    "ignore_principal_point",
    "train_test_exp",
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
    saw_right_halves: bool | None = True  # stands for a true `saw_test_views` under train_test_exp


@dataclass(eq=False)
class Model(Gaussians):
    """Gaussians that remember where they came from, so that they are drawn as they were trained."""

    provenance: Provenance = Provenance()

    @classmethod
    def of(cls, gaussians: Gaussians, provenance: Provenance) -> "Model":
        return cls(**{f.name: getattr(gaussians, f.name) for f in fields(Gaussians)}, provenance=provenance)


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
    """
    hints = Hints(as_path(yaml) if yaml else None, method)
    place = choose_device(str(device))
    file = load_model(as_path(path), iteration, need_colours=need_colours, level=level, hints=hints)
    return model_of(file).to(place)  # type: ignore[return-value]


def model_of(file: LoadedModel) -> Model:
    """The file's Gaussians with what their folder records. The file outranks the folder."""
    stored, gaussians = stored_options(file), file.gaussians
    names = INHERITED + SURFACE_LOSSES * gaussians.primitive.flat
    settings = {name: stored[name] for name in names if name in stored}
    if stored.get("eval") and file.folder:  # the reference's split, whatever lists the scene has
        settings.setdefault("ignore_split_files", held_out_every_eighth(file.folder / CAMERAS))
    # On smaller photos than its own any model scores higher with antialiasing, so a record of it stands.
    certain = settings.keys() & {"antialiasing"}
    if (
        stored.get("source_path")
        and file.iteration is not None
        and file.folder
        and stored_command(file.folder)
    ):
        certain = set(settings)  # a run of ours has made the model with these very values
    if settings.pop("antialiasing", False) and not file.antialiasing_recorded:
        gaussians = replace(gaussians, antialiased=True)
    if file.colourless:  # as Compact-3DGS trains; once new colours are fitted, no trial can tell
        settings = {"ignore_principal_point": True} | settings
    settings = {**file.recorded, **settings}
    bare = replace(file, gaussians=gaussians.map(lambda value: value[:0].clone()))
    seen = _saw_test_views(file)
    seen_in_part = True if stored.get("train_test_exp") else seen
    provenance = Provenance(
        bare, file.size, settings, frozenset(certain), seen_in_part, saw_right_halves=seen
    )
    return Model.of(gaussians, provenance)


def in_pieces(file: LoadedModel) -> tuple[Provenance, Pieces]:
    """As `model_of`, for a file whose rows are still to be read."""
    model = model_of(file)
    return model.provenance, file.pieces.map(lambda piece: replace(piece, antialiased=model.antialiased))


def stored_options(model: LoadedModel) -> dict[str, Any]:
    return {} if model.folder is None else read_stored(model.folder)


def _saw_test_views(model: LoadedModel) -> bool | None:
    stored = stored_options(model)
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


def save(model: Gaussians, path: PathLike, **options: Any) -> int:
    """Write atomically, in the format that the suffix names, and return the file's size in bytes.

    A packed model's own file is written as it is. Otherwise the options are export's `clip`, `spz_version`
    and `sog_version`.
    """
    path, packed = as_path(path), provenance_of(checked(model)).packed
    suffix = "sog" if is_streamed(path) else format_of(path)
    if packed and packed[0] == suffix and not options and _decodes_to(*packed, model):
        if is_streamed(path):
            with write_streamed(path, 1) as writer:
                writer.add_leaf([packed[1]])
            return writer.size
        with atomic_write(path) as file:
            return file.write(packed[1])
    saved = save_gaussians(model, path, **options)
    if packed:
        log.warning(
            f"The model was packed to {len(packed[1]):,} bytes of {packed[0]}, but {path} is written anew."
        )
    return saved.size


def _decodes_to(suffix: str, data: bytes, model: Gaussians) -> bool:
    """Whether the model is still what its file says: the caller may have changed it."""
    decoded = decode(data, suffix).rebased(model.origin)
    same = all(torch.equal(value, getattr(model, name).cpu()) for name, value in decoded.tensors().items())
    return same and model.antialiased >= decoded.antialiased


def tidy(
    model: Gaussians, *, box: Sequence[float] = (), sphere: Sequence[float] = (), drop_floaters: bool = False
) -> Model:
    """A copy without what lies outside a `box` (two corners) or a `sphere` (centre and radius), or floats."""
    options = TidyOptions(tuple(np.ravel(box).tolist()), tuple(np.ravel(sphere).tolist()), drop_floaters)
    return Model.of(tidied(checked(model), options).copy(), replace(provenance_of(model), packed=None))


def from_tensors(
    means: Tensor,
    log_scales: Tensor,
    quats: Tensor,
    opacity_logits: Tensor,
    sh: Tensor,
    *,
    antialiased: bool = False,
) -> Model:
    """A model from copies of a trainer's stored values, on their device.

    They are means [N,3], log_scales [N,3] (for surfels [N,2]), quats [N,4] as w, x, y, z, opacity_logits [N]
    or [N,1], and sh [N,K,3] with the constant term first.
    """
    given = (means, log_scales, quats, opacity_logits, sh)
    values = [torch.as_tensor(value).detach() for value in given]
    values[3] = values[3].squeeze(1) if values[3].ndim == 2 else values[3]
    try:
        primitive = SURFEL if values[1].shape[1:] == (2,) else GAUSSIAN
        values[1] = pad(values[1], (0, 3 - primitive.axes), value=FLAT_LOG_SCALE)
        model = Gaussians(
            values[0], values[1], values[2], values[3], values[4], antialiased, primitive=primitive
        )
    except (ValueError, IndexError, TypeError) as error:
        raise UserError(f"These tensors are not a model: {error}.") from error
    model = model.map(lambda value: value.to(values[0].device, torch.float32, copy=True).contiguous())
    if values[0].dtype == torch.float64:
        means, origin = split_origin(values[0].cpu().numpy(), model.log_scales, FAR_FOR_DOUBLES)
        model = replace(model, means=means.to(model.device), origin=origin)
    return Model.of(checked(model), Provenance(certain=frozenset({"antialiasing"})))


def to_tensors(model: Gaussians) -> dict[str, Tensor]:
    """Copies of the stored values, under the names that `from_tensors` takes."""
    if model.field is not None:
        raise UserError("A colour field has no harmonics to hand out. Bake it first: merge with method='sh'.")
    values = {name: value.detach().clone() for name, value in model.tensors().items()}
    values["log_scales"] = values["log_scales"][:, : model.primitive.axes].contiguous()
    if any(model.origin):
        values["means"] = torch.from_numpy(user_positions(model)).to(model.device, torch.float64)
    return values


def checked(model: Gaussians) -> Gaussians:
    """`model`, if it can be worked on. No row is dropped, as the caller may hold data that goes with it."""
    if not isinstance(model, Gaussians):
        raise UserError(f"A model comes from load or from_tensors, and is not a {type(model).__name__}.")
    if not len(model) or model.sh_degree > MAX_SH_DEGREE:
        raise UserError(f"A model needs at least one Gaussian, and an SH degree of at most {MAX_SH_DEGREE}.")
    if bad := int((~usable_rows(model)).sum()):
        raise UserError(f"{bad:,} of the {len(model):,} Gaussians have NaN, infinity or a zero quaternion.")
    return model
