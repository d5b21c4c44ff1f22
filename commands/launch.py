"""Getting a training or merging run under way. Nothing is replaced until the inputs have been read."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from splatmerge.arguments.field import FieldOptions
from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.arguments.run import RunOptions
from splatmerge.arguments.run_name import tagged
from splatmerge.arguments.stored import stored_command, write_cfg_args, write_config
from splatmerge.runs.folder import CAMERAS, LOG, RunFolder
from splatmerge.runs.levels import check_levels
from splatmerge.runs.logs import TextLog, text_log
from splatmerge.runs.resume import NOT_STORED, Checkpoint, newest_checkpoint, resumed_config
from splatmerge.runs.run import History, Run
from splatmerge.runs.saved_models import score
from splatmerge.runs.tensorboard_log import require_tensorboard
from splatmerge.scene.camera_json import write_cameras_json
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.folders import find_model_file
from splatmerge.scene.views import Split
from splatmerge.training.colour_model import bake_and_compare, fit_field, with_new_field
from splatmerge.training.loop import Loop, Setup
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.stopwatch import Stopwatch


@dataclass(frozen=True)
class Start:
    """The inputs of a new run."""

    config: Configuration  # with what the input model says about itself
    split: Split
    gaussians: Gaussians
    size: int = 0  # bytes in the input model's file; 0 if there is none
    first_step: int = 0
    input_saw_test_views: bool | None = False  # None if nothing says
    loop_state: dict | None = None


@dataclass(frozen=True)
class Job:
    """What sets one kind of run apart from the other."""

    check_options: Callable[[Configuration], None]
    load_start: Callable[[Configuration, torch.device], Start]
    load_views: Callable[[Configuration, torch.device], Split]  # for a run that goes on from a checkpoint
    make_loop: Callable[[Gaussians, Split, Configuration, int], Loop]  # the last argument is the first step
    settle: Callable[[Start], Start] | None = None  # work on the inputs that counts as part of the run
    continues_input: bool = False  # steps count on from the input's, so it may lie in the run folder


def launch(job: Job, config: Configuration) -> int:
    """Start or resume a run, and see it through. Returns the exit status."""
    config = _with_absolute_paths(config)
    if config.values.get("tag_output"):
        config = config.with_values(model_path=tagged(config.values, config.given))
    options, folder = config[RunOptions], RunFolder(Path(config[ModelOptions].model_path))
    if options.resume and options.overwrite:
        raise UserError("--resume goes on with a run and --overwrite replaces it. Give only one of them.")
    resuming = options.resume and stored_command(folder.path) is not None
    if resuming:
        config = resumed_config(config, folder)
    elif options.resume and not (config[ModelOptions].source_path or options.start_checkpoint):
        raise UserError(f"There is no run to resume in {folder.path}. Name its folder with -m.")
    else:
        config = _with_input_file(config)
    job.check_options(config)
    check_levels(config)
    if config.values.get("tensorboard"):
        require_tensorboard()
    device = choose_device(config[PipelineOptions].device)
    with folder.locked(), text_log() as lines:
        if resuming and folder.finished:
            log.info(f"The run in {folder.path} has finished already.")
            return 0
        input_step = _input_step(job, config, folder)
        if not resuming and not options.overwrite:
            folder.require_free(input_step)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        checkpoint = newest_checkpoint(folder, config, input_step) if resuming else None
        if checkpoint is None:
            run, loop = _begin(job, job.load_start(config, device), folder, input_step, lines)
        else:
            run, loop = _go_on(job, checkpoint, config, folder, device, lines)
        del checkpoint
        return run.complete(loop)


def setup_of(config: Configuration) -> Setup:
    pipeline = config[PipelineOptions]
    return Setup(
        config[ModelOptions].background, pipeline.seed, pipeline.rasterizer, config[RunOptions].autograd
    )


def _begin(job: Job, start: Start, folder: RunFolder, input_step: int, lines: TextLog) -> tuple[Run, Loop]:
    stopwatch = Stopwatch(start.gaussians.device, {})
    has_colours = start.gaussians.field is not None or bool(start.gaussians.sh.any())
    # The input check needs colours. Where there are some, new ones are made with the settings that it finds.
    if has_colours:
        start = _recoloured(_settled(job, start, stopwatch), stopwatch)
    else:
        start = _settled(job, _recoloured(start, stopwatch), stopwatch)
    config, split = start.config, start.split.as_seen_with(start.config[ModelOptions])
    _log_inputs(f"Starting in {folder.path} with", start.gaussians, split)
    with stopwatch.phase("optimisation"):
        loop = job.make_loop(start.gaussians, split, config, start.first_step)
        if start.loop_state is not None:
            loop.load_state_dict(start.loop_state)
    with stopwatch.phase("evaluation"):
        before = score(start.gaussians, split, config) | {"bytes": start.size}
    folder.clear(input_step)
    _write_configuration(folder, config, split, lines)
    history = History(
        start.first_step, before, start.input_saw_test_views, kept_checkpoints=folder.checkpoint_steps()
    )
    return Run(config, folder, split, history, stopwatch), loop


def _settled(job: Job, start: Start, stopwatch: Stopwatch) -> Start:
    if job.settle is None:
        return start
    with stopwatch.phase("input check"):
        return job.settle(start)


def _recoloured(start: Start, stopwatch: Stopwatch) -> Start:
    """With a newly fitted field, or with harmonics in place of a field, if the options ask for that."""
    config, gaussians = start.config, start.gaussians
    options, views = config[FieldOptions], start.split.as_seen_with(config[ModelOptions]).train
    if options.fit_field:
        with stopwatch.phase("fitting the field"):
            gaussians = with_new_field(
                gaussians.map(torch.clone), options, views.cameras, config[PipelineOptions].seed
            )
            gaussians = fit_field(
                gaussians, views, options.fit_iterations, config[OptimizationOptions], setup_of(config)
            )
    elif options.method == "sh" and gaussians.field is not None:
        with stopwatch.phase("baking"):
            gaussians, _ = bake_and_compare(gaussians, views.cameras, config[ModelOptions].sh_degree, steps=0)
    return replace(start, gaussians=gaussians)


def _go_on(
    job: Job,
    checkpoint: Checkpoint,
    config: Configuration,
    folder: RunFolder,
    device: torch.device,
    lines: TextLog,
) -> tuple[Run, Loop]:
    history = History(**checkpoint.state["run"])
    split = job.load_views(config, device).as_seen_with(config[ModelOptions])
    if split.fingerprint() != checkpoint.state["views"]:
        if not config[ModelOptions].source_path:
            raise UserError(
                "The input model or the cameras file is not the one that this run began with. "
                "Restore it, or start a new run."
            )
        raise UserError(
            f"The views of {config[ModelOptions].source_path} are not those that this run began with: photos "
            "were added, removed or resized. Give the original scene with -s, or start a new run."
        )
    gaussians = checkpoint.gaussians.to(device)
    _log_inputs(f"Resuming from step {checkpoint.step} with", gaussians, split)
    stopwatch = Stopwatch(device, history.phase_seconds)
    with stopwatch.phase("optimisation"):
        loop = job.make_loop(gaussians, split, config, history.first_step)
        loop.load_state_dict(checkpoint.state["loop"])
    _write_configuration(folder, config, split, lines)
    return Run(config, folder, split, history, stopwatch), loop


def _log_inputs(opening: str, gaussians: Gaussians, split: Split) -> None:
    log.info(
        f"{opening} {len(gaussians):,} Gaussians, {len(split.train.cameras)} training views and "
        f"{len(split.test.cameras)} test views, on {gaussians.device}."
    )


def _write_configuration(folder: RunFolder, config: Configuration, split: Split, lines: TextLog) -> None:
    """config.yaml comes first: it marks the other files as ours."""
    folder.remove_partial_files()
    values = {name: value for name, value in config.values.items() if name not in NOT_STORED}
    write_config(folder.path, config.command.name, values)
    # The reference's programs insist on the PLY's own degree, and a field model's has one colour a row.
    write_cfg_args(folder.path, values if values["method"] == "sh" else values | {"sh_degree": 0})
    write_cameras_json(folder.path / CAMERAS, [*split.test.cameras, *split.train.cameras])
    lines.append_to(folder.path / LOG)


def _with_absolute_paths(config: Configuration) -> Configuration:
    """Stored paths must hold from any working directory."""
    if not config.values["model_path"]:
        if config[RunOptions].resume:
            raise UserError("--resume needs the run's folder: name it with -m.")
        config = config.with_values(model_path=f"output/{uuid.uuid4().hex[:10]}")
    names = ("source_path", "model_path", "start_checkpoint", "cameras")
    paths = {name: config.values.get(name) for name in names}
    return config.with_values(**{name: _absolute(path) for name, path in paths.items() if path})


def _absolute(path: str) -> str:
    """A folder with its links resolved. A file keeps its own name, which may say what it is."""
    given = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)
    return str(given.parent.resolve() / given.name if given.is_file() else given.resolve())


def _with_input_file(config: Configuration) -> Configuration:
    """With the very file in place of a model folder, which may gain newer models later."""
    model = config[RunOptions].start_checkpoint
    if model and Path(model).is_dir():
        return config.with_values(start_checkpoint=str(find_model_file(Path(model), -1)))
    if model and not Path(model).exists():
        raise UserError(
            f"There is no model at {model}. Give a folder, PLY or checkpoint as --start_checkpoint."
        )
    return config


def _input_step(job: Job, config: Configuration, folder: RunFolder) -> int:
    """The step of the input model if it is an output of the run folder, else -1."""
    model = config[RunOptions].start_checkpoint
    step = folder.step_of(Path(model)) if model else None
    if step is not None and not job.continues_input:
        raise UserError(
            f"The input model is in {folder.path}, and would be replaced. Choose another folder with -m."
        )
    return -1 if step is None else step
