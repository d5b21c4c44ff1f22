"""train_merge.py: a smaller model from a trained one."""

from dataclasses import replace
from pathlib import Path

import torch

from arguments.merge import MergeOptions
from arguments.model import ModelOptions
from arguments.optimization import OptimizationOptions
from arguments.parser import Configuration
from arguments.run import MergeRunOptions, RunOptions
from scene.gaussians import Gaussians
from training.input_check import settle
from training.input_model import as_configured, check_test_views, load_input
from training.launch import Job, Start, launch, setup_of
from training.loop import Loop
from training.merge_plan import start_merging
from training.views import Split, load_photos, open_dataset
from utils.errors import UserError


def merge(config: Configuration) -> int:
    return launch(Job(_check_options, _load_start, _load_views, _make_loop, _settle), config)


def _check_options(config: Configuration) -> None:
    if not config[RunOptions].start_checkpoint:
        raise UserError(
            "Name the model to merge with --start_checkpoint: a model folder, a PLY or a checkpoint."
        )
    if not config[ModelOptions].source_path:
        raise UserError("Name the scene that the model was trained on with -s.")


def _load_views(config: Configuration, device: torch.device) -> Split:
    """The views that merging learns from and is scored on."""
    return load_photos(open_dataset(config, device))


def _load_start(config: Configuration, device: torch.device) -> Start:
    model, config = load_input(Path(str(config[RunOptions].start_checkpoint)), config)
    seen = check_test_views(model, config)
    gaussians = as_configured(model.gaussians, config).to(device)
    return Start(config, _load_views(config, device), gaussians, model.path.stat().st_size, 0, seen)


def _settle(start: Start) -> Start:
    allow_mismatch = start.config[MergeRunOptions].allow_mismatch
    config = settle(start.gaussians, start.split.train, start.config, allow_mismatch)
    return replace(start, config=config, gaussians=as_configured(start.gaussians, config))


def _make_loop(gaussians: Gaussians, split: Split, config: Configuration, _first_step: int) -> Loop:
    return start_merging(
        gaussians, split.train, config[MergeOptions], config[OptimizationOptions], setup_of(config)
    )
