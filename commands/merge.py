"""train_merge.py: a smaller model from a trained one."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from splatmerge.arguments.merge import MergeOptions
from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.run import MergeRunOptions, PhotoFreeOptions, RunOptions
from splatmerge.commands.input_model import as_configured, check_test_views, load_input
from splatmerge.commands.launch import Job, Start, launch, setup_of
from splatmerge.evaluation.input_check import settle
from splatmerge.photo_free.teacher import Renders, teacher_views, with_position_rates, with_teacher_defaults
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.views import Split, load_photos, open_dataset
from splatmerge.training.loop import Loop
from splatmerge.training.merge_plan import start_merging
from splatmerge.utils.errors import UserError


@dataclass(frozen=True)
class _Start(Start):
    frame_hint: str = ""  # for the message, should the model not look like the photos


def merge(config: Configuration) -> int:
    return launch(Job(_check_options, _load_start, _load_views, _make_loop, _settle), config)


def _check_options(config: Configuration) -> None:
    if not config[RunOptions].start_checkpoint:
        raise UserError(
            "Name the model to merge with --start_checkpoint: a model folder, a PLY or a checkpoint."
        )
    chosen = [name for name, value in vars(config[PhotoFreeOptions]).items() if value]
    if config[ModelOptions].source_path and chosen:
        raise UserError(f"--{chosen[0]} is for merging without photos. Leave out either it or -s.")
    if not config[ModelOptions].source_path and config[MergeOptions].max_psnr_drop is not None:
        raise UserError(
            "--max_psnr_drop needs photos (-s), as the input agrees perfectly with its own renders. "
            "Give one or more sizes with --keep, and compare their agreement."
        )


def _load_views(config: Configuration, device: torch.device) -> Split:
    """The views of a run that goes on from a checkpoint."""
    if config[ModelOptions].source_path:
        return load_photos(open_dataset(config, device))
    model, _ = load_input(Path(str(config[RunOptions].start_checkpoint)), config)
    return teacher_views(as_configured(model.gaussians, config).to(device), config)


def _load_start(config: Configuration, device: torch.device) -> Start:
    model, config = load_input(Path(str(config[RunOptions].start_checkpoint)), config)
    if not config[OptimizationOptions].iterations and "merge_rounds" not in config.given:
        config = config.with_values(merge_rounds=1)  # nothing is learned between rounds
    gaussians = as_configured(model.gaussians, config).to(device)
    if config[ModelOptions].source_path:
        seen, split = check_test_views(model, config), _load_views(config, device)
    else:
        config = with_teacher_defaults(config, model.folder, device)
        seen, split = None, teacher_views(gaussians, config)
        config = with_position_rates(config, gaussians, split.train)
    return _Start(config, split, gaussians, model.size, 0, seen, frame_hint=model.frame_hint)


def _settle(start: Start) -> Start:
    if start.split.teacher:
        return start
    allow_mismatch = start.config[MergeRunOptions].allow_mismatch
    hint = start.frame_hint if isinstance(start, _Start) else ""
    config = settle(start.gaussians, start.split.train, start.config, allow_mismatch, hint)
    return replace(start, config=config, gaussians=as_configured(start.gaussians, config))


def _make_loop(gaussians: Gaussians, split: Split, config: Configuration, _first_step: int) -> Loop:
    if isinstance(split.train, Renders) and config[OptimizationOptions].iterations:
        split.train.preload()  # here, so that it counts in the run's time
    return start_merging(
        gaussians, split.train, config[MergeOptions], config[OptimizationOptions], setup_of(config)
    )
