"""Compact-3DGS's models: shapes in a PLY or checkpoint, and a colour field in point_cloud.pth."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from splatmerge.kernels.hashgrid.layout import grid_size
from splatmerge.scene.cameras import NO_SHIFT
from splatmerge.scene.colour_field import GRID_KEY, MAX_HASHMAP, MIN_HASHMAP, ColourField, FieldConfig
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import checkpoint
from splatmerge.scene.model_io.activation import OPACITY_SLACK
from splatmerge.scene.model_io.foreign import listed
from splatmerge.scene.model_io.limits import FormatError, MissingColours, reading
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.unpickle import unpickle
from splatmerge.utils.geometry import principal_axes, quats_to_matrices

FIELD_FILE = "point_cloud.pth"


def undo_activation(gaussians: Gaussians) -> Gaussians:
    """Convert opacities and scales to logits and logarithms, if they look activated.

    Compact-3DGS's last save holds activated values and does not say so. No trained model has every logit in
    [0,1] and most of its Gaussians wider than one unit.
    """
    opacities, scales = gaussians.opacity_logits, gaussians.log_scales
    if ((opacities - 0.5).abs() > 0.5 + OPACITY_SLACK).any() or not scales.nanmedian() > 0:
        return gaussians
    log_scales, quats = _principal_axes(scales, gaussians.quats)
    return replace(
        gaussians, log_scales=log_scales, quats=quats, opacity_logits=opacities.clamp(0, 1).logit()
    )


def _principal_axes(scales: Tensor, quats: Tensor) -> tuple[Tensor, Tensor]:
    """Log-scales [N,3] and unit quaternions [N,4] of the shapes that Compact-3DGS draws.

    Its quantised scales may be negative. Its quaternions q are not quite unit and are used as they are,
    which gives the matrix (1 − |q|²)·I + |q|²·R, where R is q's rotation.
    """
    squares = quats.double().square().sum(1)[:, None, None]
    matrices = torch.lerp(torch.eye(3).double(), quats_to_matrices(quats.double()), squares)
    log_scales, units = principal_axes((matrices.where(squares > 0, torch.nan) * scales[:, None]).numpy())
    return torch.from_numpy(log_scales), torch.from_numpy(units)


def with_field(model: LoadedModel) -> LoadedModel:
    """Attach to a colourless model the field that was saved at its step, or else the one beside it."""
    files = []
    for place in (model.path, model.path.resolve()):  # the model's file alone may be a link
        if model.iteration is not None and place.suffix != ".ply":
            files.append(place.parent / "point_cloud" / f"iteration_{model.iteration}" / FIELD_FILE)
        files.append(place.with_name(FIELD_FILE))
    file = next(filter(Path.is_file, files), None)
    if file is None and model.unread:
        raise MissingColours(
            f"holds Gaussians without known colours: in their place it has {listed(model.unread)}. "
            "Export it with f_dc_0 to 2, or red, green and blue."
        )
    if file is None:
        raise MissingColours(
            "holds Gaussians without colours, as Compact-3DGS saves them, and their colour field is missing: "
            f"there is no {files[0]}. Put that file there."
        )
    with reading(file):
        field = _read_field(file)
    gaussians = replace(model.gaussians.rebased(NO_SHIFT), sh=model.gaussians.sh[:, :0], field=field)
    return replace(model, gaussians=gaussians, parts=(file,), colourless=False)


def _read_field(path: Path) -> ColourField:
    """Read point_cloud.pth. It records no settings, but the grid's size tells the only one that varies."""
    state = unpickle(path)
    grid = state.get(GRID_KEY) if isinstance(state, dict) else None
    if not isinstance(grid, Tensor):
        raise FormatError(f"is not a Compact-3DGS colour field: it has no '{GRID_KEY}'. Copy it again.")
    for max_hashmap in range(MIN_HASHMAP, MAX_HASHMAP + 1):
        if grid_size(max_hashmap) == grid.numel():
            return checkpoint.checked_field(FieldConfig("baseline", max_hashmap), state, ColourField)
    raise FormatError(
        f"has a grid of {grid.numel():,} parameters, which no max_hashmap gives, so it may come from a fork "
        "with another kind of field. Move it away and use --fit_field."
    )
