"""Functions of release 0.1 that pass a `Configuration` about, on top of the library. No command uses them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.settings import Settings
from splatmerge.commands.launch import launched, run_config
from splatmerge.commands.render import SCENE_RECORDS
from splatmerge.evaluation.input_check import find_settings
from splatmerge.library import resolving
from splatmerge.library.models import INHERITED, Provenance, model_of
from splatmerge.library.task import Task, resumed, warn_of_seen_test_views
from splatmerge.photo_free import teacher
from splatmerge.scene.cameras import Views
from splatmerge.scene.datasets import Dataset
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import LoadedModel, load_model, to_dataset_frame
from splatmerge.scene.model_io.limits import FormatError
from splatmerge.scene.views import Split
from splatmerge.training.loop import Loop, Setup

STORED = (*INHERITED, *SCENE_RECORDS)
NO_EXPOSURE, NO_DEPTH = "there is no exposure compensation", "there is no depth regularisation"


def surfels() -> FormatError:
    """The error for a model of surfels, in code that takes only 3D Gaussians."""
    return FormatError("holds flat surfels (2DGS or NeST splatting). Give a 3D Gaussian model.")


@dataclass(frozen=True)
class Start:
    config: Configuration
    split: Split
    gaussians: Gaussians
    size: int = 0
    first_step: int = 0
    input_saw_test_views: bool | None = False
    loop_state: dict | None = None


@dataclass(frozen=True)
class Job:
    check_options: Callable[[Configuration], None]
    load_start: Callable[[Configuration, torch.device], Start]
    load_views: Callable[[Configuration, torch.device], Split]
    make_loop: Callable[[Gaussians, Split, Configuration, int], Loop]
    settle: Callable[[Start], Start] | None = None
    continues_input: bool = False


def launch(job: Job, config: Configuration) -> int:
    config = run_config(config)
    job.check_options(config)
    with launched(config, job.continues_input) as run:
        if run is None:
            return 0
        if run.checkpoint:
            task = resumed(_settings(config), run.checkpoint.gaussians, job.load_views(config, run.device))
            step = run.checkpoint.state["run"]["first_step"]
            return run.go_on(task, job.make_loop(task.gaussians, task.split, config, step))
        start = job.load_start(config, run.device)
        start = job.settle(start) if job.settle else start
        settings, known = (
            _settings(start.config),
            Provenance(None, start.size, saw_test_views=start.input_saw_test_views),
        )
        task = Task(settings, start.gaussians, start.split.as_seen_with(settings.scene), known)
        task.recolour()
        before = run.look_at_input(task)
        loop = job.make_loop(task.gaussians, task.split, start.config, start.first_step)
        if start.loop_state is not None:
            loop.load_state_dict(start.loop_state)
        return run.begin(task, before, loop, start.first_step)


def setup_of(config: Configuration) -> Setup:
    return resolving.setup_of(_settings(config))


def load_input(path: Path, config: Configuration) -> tuple[LoadedModel, Configuration]:
    file = load_model(path, need_colours=not config.values["fit_field"])
    if source := config.values["source_path"]:
        file = to_dataset_frame(file, Path(source))
    model = model_of(file)
    config = config.with_stored(resolving.recorded(config.command, config.chosen, model), path)
    fixed = {"antialiasing"} if model.antialiased else model.provenance.certain & {"antialiasing"}
    return file, replace(config, given=config.given | fixed)


def with_model_settings(config: Configuration, model: LoadedModel, stored: dict[str, Any]) -> Configuration:
    own: dict[str, Any] = {"antialiasing": model.gaussians.antialiased} if model.antialiasing_recorded else {}
    if model.gaussians.field is None and not model.colourless and model.field_mark is None:
        own["sh_degree"] = model.gaussians.sh_degree
    return config.with_stored(stored | own, model.folder or model.path)


def check_test_views(model: LoadedModel, config: Configuration) -> bool | None:
    seen = model_of(model).provenance.saw_test_views
    warn_of_seen_test_views(seen, _settings(config))
    return seen


def settle(
    gaussians: Gaussians, train: Views, config: Configuration, allow_mismatch: bool, hint: str = ""
) -> Configuration:
    return config.with_values(
        **find_settings(gaussians, train, config.values, config.given, allow_mismatch, hint)
    )


def load_photos(dataset: Dataset) -> Split:
    dataset.train.preload()
    dataset.test.preload()
    return Split(dataset.train, dataset.test)


def with_teacher_defaults(config: Configuration, folder: Path | None, device: torch.device) -> Configuration:
    defaults = teacher.teacher_defaults(_settings(config), folder, device)
    unset = {name for name, value in config.values.items() if name not in config.given or value is None}
    return config.with_values(**{n: v for n, v in defaults.items() if n in unset or "cameras" in n})


def teacher_views(gaussians: Gaussians, config: Configuration) -> Split:
    return teacher.teacher_views(gaussians, _settings(config))


def with_position_rates(config: Configuration, gaussians: Gaussians, train: Views) -> Configuration:
    return config.with_stored(teacher.position_rates(gaussians, train), "the model")


def _settings(config: Configuration) -> Settings:
    return Settings.of(config.command, config.values)
