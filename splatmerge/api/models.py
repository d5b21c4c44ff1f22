"""Models for the library: saving, tidying, placing, joining, and exchanging them as plain tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from splatmerge.api.keywords import taken
from splatmerge.options.publishing import PlacingOptions, PublishingOptions
from splatmerge.options.shipping import TidyOptions
from splatmerge.pipeline.models import Model, PathLike, Provenance, as_path, attributes_of, provenance_of
from splatmerge.pipeline.screen_filter import records_filter
from splatmerge.publishing.capture import recorded_cameras
from splatmerge.publishing.targets import Target, target_of
from splatmerge.scene.attributes import check_attributes, with_columns
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import MAX_SH_DEGREE, Gaussians
from splatmerge.scene.model_io import (
    Pieces,
    decode,
    joining,
)
from splatmerge.scene.model_io.leaves import claim_model
from splatmerge.scene.model_io.origin import FAR_FOR_DOUBLES, split_origin, user_positions
from splatmerge.scene.model_io.sanitise import MAX_POSITION, usable_rows
from splatmerge.scene.placement import placement_of
from splatmerge.scene.primitives import FLAT_LOG_SCALE, GAUSSIAN, SURFEL
from splatmerge.scene.tidy import tidied
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

SAVE_WAIT_SECONDS = 10  # for another writer of the same name: each process of a trainer may save its copy


def save(model: Gaussians, path: PathLike, **options: Any) -> int:
    """Write atomically, in the format that the suffix names, and return the file's size in bytes.

    A packed model's own file is written as it is. Otherwise the options are export's `clip`, `spz_version`,
    `spz_axes` and `sog_version`. A page or a tileset also takes `viewer_package`, or `geo` or `crs`.
    A file of that name is replaced, even the one that the model was loaded from.
    Only a plain PLY holds the model's attributes.
    """
    path, model = as_path(path), checked(model, reach=float("inf"))  # a PLY holds any position
    target = target_of(path, taken(PublishingOptions, options))
    with claim_model(path, wait=SAVE_WAIT_SECONDS):
        return _write(model, target, options)


def _write(model: Gaussians, target: Target, options: dict[str, Any]) -> int:
    packed = provenance_of(model).packed
    if (attributes := attributes_of(model)) and target.suffix == "ply":
        model, packed = with_columns(model, attributes), None
    elif attributes:
        names = ", ".join(map(str, attributes))
        log.warning(f"Only a plain PLY holds attributes, so {target.path} lacks {names}.")
    pieces = Pieces.of(model)
    fits = packed and packed[0] == target.suffix and not (options or target.required_options)
    kept = packed[1] if packed and fits and _decodes_to(*packed, model) else None
    placing = PlacingOptions(upright=False if kept else None)
    placement = target.place(placing, pieces, partial(_cameras, model))
    if kept and not placement:
        return target.write(kept)
    saved = target.save(placement.of_pieces(pieces), **options)
    if packed:
        log.warning(
            f"The model was packed to {len(packed[1]):,} bytes of {packed[0]}, but {target.path} is written "
            "anew."
        )
    return saved.size


def _cameras(model: Gaussians) -> list[Camera]:
    file = provenance_of(model).file
    return recorded_cameras(model, None, file.folder if file else None)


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
    kept = tidied(checked(model), options).copy()
    return replace(Model.of(kept, replace(provenance_of(model), packed=None)), attributes=attributes_of(kept))


def place(model: Gaussians, cameras: Sequence[Camera] | None = None, **options: Any) -> Model:
    """A copy that is stood `upright`, and then moved by `scale`, `rotate` (degrees) and `translate`.

    Up is found from the `cameras`, by default those that the model's files record, or else from its shape.
    """
    placing, model = taken(PlacingOptions, options), checked(model)
    for name in options:
        raise UserError(f"place() does not take {name}.")

    def capture() -> list[Camera]:
        return _cameras(model) if cameras is None else [c.relative_to(model.origin) for c in cameras]

    placement = placement_of(placing, Pieces.on_demand(model), capture)
    placement.warn_of_losses(model)
    provenance = replace(provenance_of(model), packed=None)
    placed = Model.of(placement.of(model).copy(), moved_away(provenance) if placement else provenance)
    return placed.with_attributes_of(model, Tensor.clone)


def moved_away(provenance: Provenance) -> Provenance:
    """Of a model that has left the coordinates of its folder's cameras."""
    file = provenance.file and replace(
        provenance.file, folder=None, frame="unknown", dataparser_transform=None
    )
    settings = {name: value for name, value in provenance.settings.items() if name != "scene_transform"}
    return replace(provenance, file=file, settings=settings)


def join(*models: Gaussians) -> Model:
    """The rows of all in order, on the first one's device, as `splatmerge export` joins them.

    It has the attributes that all of them have.
    """
    if not models:
        raise UserError("join() needs at least one model.")
    names = [f"model {number}" for number, _ in enumerate(models, 1)]
    joined = joining.join([Pieces.on_demand(checked(model)) for model in models], names).joined()
    known = all(records_filter(model, provenance_of(model)) for model in models)
    own = [attributes_of(model) for model in models]
    shared = [name for name in own[0] if all(name in one for one in own)]
    attributes = {name: torch.cat([one[name].cpu() for one in own]) for name in shared}
    result = Model.of(joined, Provenance(certain=frozenset(["antialiasing"] * known)))
    return replace(result, attributes=attributes).to(models[0].device)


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
        means, log_scales, quats, opacity_logits, sh = values
        model = Gaussians(means, log_scales, quats, opacity_logits, sh, antialiased, primitive=primitive)
    except (ValueError, IndexError, TypeError) as error:
        raise UserError(f"These tensors are not a model: {error}.") from error
    model = model.map(lambda value: value.to(values[0].device, torch.float32, copy=True).contiguous())
    if values[0].dtype == torch.float64:
        near, origin = split_origin(values[0].cpu().numpy(), model.log_scales.cpu().numpy(), FAR_FOR_DOUBLES)
        model = replace(model, means=torch.from_numpy(near).to(model.device), origin=origin)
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


def checked(model: Gaussians, reach: float = MAX_POSITION) -> Gaussians:
    """`model`, if it can be worked on. No row is dropped, as the caller may hold data that goes with it."""
    if not isinstance(model, Gaussians):
        raise UserError(f"A model comes from load or from_tensors, and is not a {type(model).__name__}.")
    if not len(model) or model.sh_degree > MAX_SH_DEGREE:
        raise UserError(f"A model needs at least one Gaussian, and an SH degree of at most {MAX_SH_DEGREE}.")
    check_attributes(attributes_of(model), len(model))
    if bad := int((~usable_rows(model, reach)).sum()):
        raise UserError(
            f"{bad:,} of the {len(model):,} Gaussians have NaN, infinity or a zero quaternion, "
            "or are too far out."
        )
    return model
