"""train.py: a model from a scene's seed points, or more steps for a model, by the reference recipe."""

from pathlib import Path

import torch

from splatmerge.arguments.field import FieldOptions
from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.arguments.run import RunOptions
from splatmerge.commands.input_model import as_configured, check_test_views, load_input
from splatmerge.commands.launch import Job, Start, launch, setup_of
from splatmerge.scene.gaussians import Gaussians, method_of
from splatmerge.scene.model_io import LoadedModel, read_checkpoint
from splatmerge.scene.views import Split, load_photos, open_dataset
from splatmerge.training.colour_model import with_new_field
from splatmerge.training.loop import Loop
from splatmerge.training.recipe import initial_gaussians, start_training
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log


def train(config: Configuration) -> int:
    return launch(Job(_check_options, _load_start, _load_views, _make_loop, continues_input=True), config)


def _check_options(config: Configuration) -> None:
    if not config[ModelOptions].source_path:
        raise UserError("Name the scene with -s: a COLMAP, nerfstudio or Blender folder.")
    if config[FieldOptions].fit_field and not config[RunOptions].start_checkpoint:
        raise UserError(
            "--fit_field is for a model given as --start_checkpoint. For a new one, give --method."
        )


def _load_views(config: Configuration, device: torch.device) -> Split:
    return load_photos(open_dataset(config, device))


def _load_start(config: Configuration, device: torch.device) -> Start:
    if path := config[RunOptions].start_checkpoint:
        return _from_model(Path(path), config, device)
    dataset = open_dataset(config, device)
    xyz, rgb = dataset.seed_points()
    degree, antialiased = config[ModelOptions].sh_degree, config[PipelineOptions].antialiasing
    gaussians = initial_gaussians(xyz.to(device), rgb.to(device), degree, antialiased)
    if config[FieldOptions].method != "sh":
        seed = config[PipelineOptions].seed
        gaussians = with_new_field(gaussians, config[FieldOptions], dataset.train.cameras, seed)
    return Start(config, load_photos(dataset), gaussians)


def _from_model(path: Path, config: Configuration, device: torch.device) -> Start:
    model, config = load_input(path, config)
    step, last = model.iteration or 0, config[OptimizationOptions].iterations
    if step >= last:
        raise UserError(
            f"{path} is at step {step} already. To train it further, give more --iterations than that."
        )
    gaussians = as_configured(model.gaussians, config)
    colours = config[FieldOptions]
    recoloured = colours.fit_field or colours.method != method_of(gaussians)
    state = None if recoloured else _loop_state(model, gaussians)
    if state is None:
        log.info(f"Training goes on from step {step}, with the optimiser's moments starting from zero.")
    seen = check_test_views(model, config)
    return Start(config, _load_views(config, device), gaussians.to(device), model.size, step, seen, state)


def _loop_state(model: LoadedModel, gaussians: Gaussians) -> dict | None:
    """The optimiser's state, if the input is a checkpoint of this command and its rows are unchanged."""
    try:
        stored, _, state = read_checkpoint(model.path)
    except UserError:
        return None  # some other kind of model file
    if state.get("command") != "train" or stored.sh.shape != gaussians.sh.shape:
        return None
    return state["loop"] | {"done": False}


def _make_loop(gaussians: Gaussians, split: Split, config: Configuration, first_step: int) -> Loop:
    return start_training(gaussians, split.train, config[OptimizationOptions], setup_of(config), first_step)
