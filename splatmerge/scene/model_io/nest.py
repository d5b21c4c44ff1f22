"""NeST splatting's models: surfels in a PLY or checkpoint, a field in ngp_N.pth, and perhaps features."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from splatmerge.options.optimization import SURFACE_LOSSES
from splatmerge.options.stored import Hints, stored_command
from splatmerge.scene.cameras import NO_SHIFT
from splatmerge.scene.colour_field import FIELD_METHODS, GRID_KEY, MLP_KEY, ColourField, FieldConfig
from splatmerge.scene.model_io import checkpoint, folders
from splatmerge.scene.model_io.field_files import FEATURES_FILE
from splatmerge.scene.model_io.foreign import listed
from splatmerge.scene.model_io.limits import FormatError, MissingColours, damaged, reading
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.nest_settings import RECORD, NestSettings, find_settings
from splatmerge.scene.model_io.unpickle import unpickle
from splatmerge.scene.nest_field import NestConfig, NestField
from splatmerge.utils.errors import UserError

_FIELD_FILE = re.compile(r"ngp_([0-9]{1,18})\.pth")
_GRID, _OFFSETS, _MLP = "hash_encoding.embeddings", "hash_encoding.offsets", "mlp_rgb.params"
# NeST's schedule in all its configurations, for a YAML that leaves it out.
FIELD_START, WARM_UP, STEPS_PER_LEVEL = 10_000, 1000, 3000


def with_field(model: LoadedModel, hints: Hints, need_colours: bool) -> LoadedModel:
    """Attach its NeST field to a model of surfels, if its run had one at the model's step.

    Features that were not saved are an error if `need_colours`. Otherwise they are zeros, and the model is
    marked `colourless`.
    """
    if model.colourless:
        raise MissingColours("holds surfels without colours. Export it with f_dc_0 to 2, or use --fit_field.")
    folder = folders.nest_run_folder(model.path)
    if folder is None or stored_command(folder):
        return model
    files = {int(found[1]): file for file in folder.iterdir() if (found := _FIELD_FILE.fullmatch(file.name))}
    if model.iteration is None and len(files) > 1:
        raise FormatError(
            "lies beside several NeST fields, and does not say which step it is of. Give the run folder."
        )
    step = max(files, default=0) if model.iteration is None else model.iteration
    settings, (features, parts) = find_settings(folder, hints.yaml), _features(model)
    if step not in files:
        if features is not None or min(files, default=step) < step or _has_field(settings, step):
            raise MissingColours(
                f"is a NeST splatting model, whose own colours are out of date, and {folder}/ngp_{step}.pth "
                "with its field is missing. Put that file there, or fit a new field with --fit_field."
            )
        return model
    if settings is None:
        raise FormatError(
            "is a NeST splatting model, whose tensors do not say where its grid lies or how fine it is, and "
            f"there is no {RECORD}. Give the YAML that it was trained with as --yaml, or copy it to {folder}."
        )
    if step < settings.get("ingp_stage.switch_iter", int, 0):
        raise FormatError("is from before its run's switch_iter, and cannot be drawn. Give a later step.")
    with reading(files[step]):
        field = _read_field(files[step], settings, step, hints.method, features)
    model = model.whole()
    config, gaussians = field.config, model.gaussians.rebased(NO_SHIFT)
    lost = features is None and config.feature_width > 0
    if lost and need_colours:
        raise FormatError(
            f"is a NeST splatting model of method {config.method} that was saved without its features: there "
            f"is no {FEATURES_FILE} beside it. Give the run's chkpnt{step}.pth if it has one, or learn them "
            "again from the photos with --fit_field."
        )
    if features is not None and features.shape != (len(gaussians), config.feature_width):
        raise FormatError(
            f"needs {len(gaussians):,} × {config.feature_width} features for method {config.method}, and has "
            f"{tuple(features.shape)}. Use the files of one run and step."
        )
    if floor := _ramped(settings, config, step, "base_opacity", "tg_base_alpha"):
        opacities = floor + (1 - floor) * gaussians.opacity_logits.double().sigmoid()
        gaussians = replace(gaussians, opacity_logits=opacities.logit().float())
    losses = {
        name: settings.find(f"loss.{name}") or settings.find(f"settings.{name}") or 0
        for name in SURFACE_LOSSES
    }
    return replace(
        model,
        gaussians=gaussians.with_field(field, features),
        parts=(files[step], *parts),
        iteration=step,
        frame="dataset",
        colourless=lost,
        loose_features=None,
        recorded=losses | {"ignore_principal_point": True},
    )


def _has_field(settings: NestSettings | None, step: int) -> bool:
    if settings is None or not settings.get("settings.if_ingp", bool, True):
        return False
    return step > settings.get("ingp_stage.initialize", int, FIELD_START)


def _features(model: LoadedModel) -> tuple[Tensor | None, tuple[Path, ...]]:
    """The learned features [N,F] or None, and their file. A checkpoint has zeros if none were learned."""
    if (own := model.loose_features) is not None:
        return own if own.any() else None, ()
    file = model.path.with_name(FEATURES_FILE)
    if not file.is_file():
        return None, ()
    with reading(file):
        match unpickle(file):
            case {"gaussian_features": stored}:
                return checkpoint.float_tensor(stored), (file,)
        raise damaged("it holds no features")


def _read_field(
    path: Path, settings: NestSettings, step: int, hinted: str | None, features: Tensor | None
) -> ColourField:
    match unpickle(path):
        case {"model_state_dict": {"mlp_rgb.params": Tensor() as mlp} as state}:
            pass
        case _:
            raise FormatError(f"is not a NeST splatting field: it has no '{_MLP}'. Copy it again.")
    if others := [str(name) for name in state if name not in (_GRID, _OFFSETS, _MLP, "encoder_dir.params")]:
        raise FormatError(f"has {listed(others)}, so its method is none of {', '.join(FIELD_METHODS)}.")
    shape, stored = _grid_shape(state, settings)
    levels = settings.get("encoding.levels", int, NestConfig.levels)
    method = _method(settings, hinted, levels - stored, features)
    config = _config(settings, method, mlp.numel(), levels=levels, hybrid_levels=levels - stored, **shape)
    gradual = replace(config, cat_coarse2fine=True).active_levels(step) < levels
    if gradual and method == "cat" and settings.find("cat_coarse2fine") is None:
        raise UserError(
            f"Nothing says whether {path} was trained with --cat_coarse2fine, which matters at step {step}. "
            f"Add the line 'cat_coarse2fine: true' or 'false' to {settings.source}."
        )
    config = replace(config, sharpening=_ramped(settings, config, step, "base_beta", "tg_beta"))
    field = checkpoint.checked_field(config, {GRID_KEY: state.get(_GRID, mlp[:0]), MLP_KEY: mlp}, NestField)
    field.active_levels = config.active_levels(step)
    return field


def _grid_shape(state: dict[str, Any], settings: NestSettings) -> tuple[dict[str, int], int]:
    """The settings that the tensors imply, and the number of stored levels. The YAML must agree."""
    if _GRID not in state:  # all levels are features
        return {"level_width": settings.get("encoding.hashgrid.dim", int, NestConfig.level_width)}, 0
    match state[_GRID], state.get(_OFFSETS):
        case Tensor(ndim=2) as grid, Tensor(ndim=1) as offsets if len(offsets) > 1:
            found = {"dim": grid.shape[1], "dict_size": (len(grid) // (len(offsets) - 1)).bit_length() - 1}
        case _:
            raise damaged("its grid lacks its table or its offsets")
    for key, value in found.items():
        if (stated := settings.get(f"encoding.hashgrid.{key}", int, value)) != value:
            raise FormatError(
                f"has a grid of {key} {value}, where {settings.source} says {stated}. "
                "Give the YAML that it was trained with as --yaml."
            )
    return {"level_width": found["dim"], "max_hashmap": found["dict_size"]}, len(offsets) - 1


def _method(settings: NestSettings, hinted: str | None, missing_levels: int, features: Tensor | None) -> str:
    """The run's method. The tensors tell it, except between `baseline` and `add` without its features."""
    shown = "cat" if missing_levels else "add" if features is not None else None
    method = settings.find("method") or shown or (hinted if hinted in FIELD_METHODS else None)
    if method is None:
        raise FormatError(
            "is of method baseline, or of add without its features, and nothing says which. "
            f"Give --method, or add a line such as 'method: baseline' to {settings.source}."
        )
    if method not in FIELD_METHODS:
        raise FormatError(f"is of NeST's method {method!r}. Only {', '.join(FIELD_METHODS)} can be read.")
    if shown not in (None, method):
        raise FormatError(f"has the tensors of method {shown}, and its settings are of {method}.")
    return method


def _config(settings: NestSettings, method: str, mlp_size: int, **fixed: int) -> NestConfig:
    get, (middle, radius) = settings.get, settings.cube()
    if get("settings.dir_out", bool, False):
        raise UserError(f"{settings.source} sets dir_out, and rays that are reflected cannot be drawn.")
    gradual = get("encoding.coarse2fine.enabled", bool, True)
    if method != "cat":
        fixed["hybrid_levels"] = min(NestConfig.hybrid_levels, fixed["levels"])  # for a later --fit_field
    config = NestConfig(
        method,
        cat_coarse2fine=method == "cat" and get("cat_coarse2fine", bool, False),
        centre=(middle, middle, middle),
        radius=radius,
        min_logres=get("encoding.hashgrid.min_logres", int),
        max_logres=get("encoding.hashgrid.max_logres", int),
        contract=get("settings.contract", bool),
        hidden_layers=get("rgb.mlp.num_layers", int, NestConfig.hidden_layers),
        direction_bands=get("rgb.encoding_view.degree", int, NestConfig.direction_bands),
        first_levels=get("encoding.coarse2fine.init_active_level", int, NestConfig.first_levels),
        warm_until=get("ingp_stage.initialize", int, FIELD_START) + get("encoding.warm_up", int, WARM_UP),
        steps_per_level=gradual * get("encoding.coarse2fine.step", int, STEPS_PER_LEVEL),
        **fixed,  # type: ignore[arg-type]
    )
    widths = [replace(config, hidden_width=2**power) for power in range(4, 10)]
    fitting = next(
        (trial.hidden_width for trial in widths if trial.mlp_size == mlp_size), config.hidden_width
    )
    return replace(config, hidden_width=get("rgb.mlp.hidden_dim", int, fitting))


def _ramped(settings: NestSettings, config: FieldConfig, step: int, start: str, gain: str) -> float:
    """The surfel setting `start` at `step`. Once all levels are open, it rises by `gain` in stages."""
    first, total = (settings.get(f"surfel.{key}", float, 0.0) for key in (start, gain))
    if not settings.get("surfel.tg_beta", float, 0.0):
        return first
    interval = max(1, settings.get("surfel.update_interval", int, 500))
    stages = max(1, settings.get("surfel.update_interations", int, 5000) // interval)  # NeST's spelling
    updates = range(step // interval * interval, config.warm_until - 1, -interval)[:stages]
    return first + total * sum(config.active_levels(at) == config.levels for at in updates) / stages
