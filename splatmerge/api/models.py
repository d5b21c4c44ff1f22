"""Models for the library: saving, tidying, and exchanging them as plain tensors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from splatmerge.options.shipping import TidyOptions
from splatmerge.pipeline.models import Model, PathLike, Provenance, as_path, attributes_of, provenance_of
from splatmerge.scene.attributes import check_attributes, with_columns
from splatmerge.scene.gaussians import MAX_SH_DEGREE, Gaussians
from splatmerge.scene.model_io import (
    decode,
    format_of,
    is_streamed,
    save_gaussians,
    write_streamed,
)
from splatmerge.scene.model_io.origin import FAR_FOR_DOUBLES, split_origin, user_positions
from splatmerge.scene.model_io.sanitise import MAX_POSITION, usable_rows
from splatmerge.scene.model_io.streamed_writer import claim_model
from splatmerge.scene.primitives import FLAT_LOG_SCALE, GAUSSIAN, SURFEL
from splatmerge.scene.tidy import tidied
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

SAVE_WAIT_SECONDS = 10  # for another writer of the same name: each process of a trainer may save its copy


def save(model: Gaussians, path: PathLike, **options: Any) -> int:
    """Write atomically, in the format that the suffix names, and return the file's size in bytes.

    A packed model's own file is written as it is. Otherwise the options are export's `clip`, `spz_version`
    and `sog_version`. A file of that name is replaced, even the one that the model was loaded from.
    Only a plain PLY holds the model's attributes.
    """
    path, model = as_path(path), checked(model, reach=float("inf"))  # a PLY holds any position
    with claim_model(path, wait=SAVE_WAIT_SECONDS):
        return _write(model, path, options)


def _write(model: Gaussians, path: Path, options: dict[str, Any]) -> int:
    packed = provenance_of(model).packed
    suffix = "sog" if is_streamed(path) else format_of(path)
    if (attributes := attributes_of(model)) and suffix == "ply":
        model, packed = with_columns(model, attributes), None
    elif attributes:
        log.warning(f"Only a plain PLY holds attributes, so {path} lacks {', '.join(map(str, attributes))}.")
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
    kept = tidied(checked(model), options).copy()
    return replace(Model.of(kept, replace(provenance_of(model), packed=None)), attributes=attributes_of(kept))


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
