"""A model that a command starts from, and what its folder says about how it was made."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from splatmerge.arguments.field import FIELD_SHAPE, FieldOptions
from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.arguments.stored import read_stored
from splatmerge.runs.folder import SUMMARY
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import LoadedModel, load_model, to_dataset_frame
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

# How the model saw its scene. The scene's path and the split are the new run's own.
INHERITED = ("images", "resolution", "white_background", "antialiasing", "ignore_principal_point")


def load_input(path: Path, config: Configuration) -> tuple[LoadedModel, Configuration]:
    """The model in the scene's frame, and `config` with the model's own settings where the user gave none."""
    source = Path(config[ModelOptions].source_path)
    model = to_dataset_frame(load_model(path, need_colours=not config[FieldOptions].fit_field), source)
    stored = stored_options(model)
    if model.colourless:
        if not config[ModelOptions].source_path:
            raise UserError(
                f"{path} has no colours, so only photos can give it some. Name the scene with -s."
            )
        # As Compact-3DGS trains. It is too late to find that out by trial once the colours are fitted.
        stored = {"ignore_principal_point": True} | stored
    inherited = {name: stored[name] for name in INHERITED if name in stored}
    if not (source / str(inherited.get("images", ""))).is_dir():
        inherited.pop("images", None)  # another copy of the scene
    result = _with_colour_model(with_model_settings(config, model, inherited), model)
    taken = [
        f"{name} {result.values[name]}" for name in INHERITED if result.values[name] != config.values[name]
    ]
    if taken:
        log.info(f"As for the input model: {', '.join(taken)}.")
    if model.gaussians.antialiased or "antialiasing" in stored:
        # Not open to trial: on smaller photos than its own, any model scores higher with antialiasing.
        result = replace(result, given=result.given | {"antialiasing"})
    return model, result


def _with_colour_model(config: Configuration, model: LoadedModel) -> Configuration:
    """With the model's own colour model. The user may ask for harmonics instead, or for a new field."""
    field, refit = model.gaussians.field, config[FieldOptions].fit_field
    own = {name: getattr(field.config, name) for name in FIELD_SHAPE} if field else {"method": "sh"}
    if refit:
        own = own | {"cat_coarse2fine": False} if field else {"method": "baseline"}
    config = config.with_stored(own, model.path)
    if config[FieldOptions].method == "sh":
        if refit:
            raise UserError("--fit_field fits a field, not harmonics. Give --method baseline, add or cat.")
    elif not refit and (name := next((n for n in own if config.values[n] != own[n]), None)):
        raise UserError(
            f"{model.path} has {name} {own[name]}, not {config.values[name]}. Leave out --{name}, or add "
            "--fit_field to replace its colours by a new field."
        )
    return config


def stored_options(model: LoadedModel) -> dict[str, Any]:
    return {} if model.folder is None else read_stored(model.folder)


def with_model_settings(config: Configuration, model: LoadedModel, stored: dict[str, Any]) -> Configuration:
    """`stored` under the user's options, except that the model's file outranks it."""
    own: dict[str, Any] = {}
    if model.gaussians.field is None and not model.colourless and model.field_mark is None:
        own["sh_degree"] = model.gaussians.sh_degree
    if model.antialiasing_recorded:
        own["antialiasing"] = model.gaussians.antialiased
    return config.with_stored(stored | own, model.folder or model.path)


def as_configured(gaussians: Gaussians, config: Configuration) -> Gaussians:
    """The model at the configured SH degree and antialiasing mode."""
    degree = config[ModelOptions].sh_degree
    gaussians = gaussians if degree == gaussians.sh_degree else gaussians.with_sh_degree(degree)
    return replace(gaussians, antialiased=config[PipelineOptions].antialiasing)


def check_test_views(model: LoadedModel, config: Configuration) -> bool | None:
    """Whether the model was trained on test views (None if nothing says), with a warning under --eval."""
    seen = _saw_test_views(model)
    if config[ModelOptions].eval and seen:
        log.warning(
            "The input model has seen the test views, so its scores on them, and those of models made from "
            "it, are too high. For figures to report, start from a model that was trained with --eval."
        )
    elif config[ModelOptions].eval and seen is None:
        log.info(
            "Nothing records whether the input model has seen the test views. If so, its scores are too high."
        )
    return seen


def _saw_test_views(model: LoadedModel) -> bool | None:
    stored = stored_options(model)
    if model.folder is None or "eval" not in stored:
        return None
    if not stored["eval"] or stored.get("train_test_exp"):
        return True
    try:
        summary = json.loads((model.folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return False
    # The model that it was made from may have seen them.
    seen = summary.get("input_saw_test_views", False) if isinstance(summary, dict) else False
    return None if seen is None else bool(seen)
