"""Training, merging, scoring and rendering, from models to models."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from splatmerge.arguments.parser import Command
from splatmerge.arguments.render import RENDER
from splatmerge.arguments.settings import Settings
from splatmerge.arguments.train import MERGE, TRAIN
from splatmerge.evaluation.input_check import SETTINGS
from splatmerge.evaluation.quality import Quality
from splatmerge.gaussian_renderer import BLACK, WHITE
from splatmerge.gaussian_renderer import render as rasterise
from splatmerge.library.keywords import SCENE_KEYWORDS, checked_keywords
from splatmerge.library.models import INHERITED, Model, Provenance, checked, provenance_of
from splatmerge.library.scenes import Scene
from splatmerge.library.task import Task, from_seed_points, prepare, quality, with_photos, without_photos
from splatmerge.merging.custom_score import Score
from splatmerge.merging.strategies import Strategy
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.submodules.rasterizer import Colour
from splatmerge.training.loop import Loop, Record
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import Listener, progress_bar, reporting_to

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Result:
    """What `merge` and `train` return."""

    model: Model
    before: Quality  # of the input as it was given
    after: Quality
    views: str  # what those were scored on: "test", "train" or "agreement" with the input
    settings: Settings
    seconds: float
    records: list[Record] = field(repr=False)  # the rounds and trials, as in a run's metrics.jsonl
    levels: list[Model] = field(repr=False)  # one for each value of `keep`, largest first


def merge(
    model: Gaussians,
    data: Scene | None = None,
    *,
    keep: float | str | tuple[float, ...] | list[float] | None = None,
    target_points: int | None = None,
    score: Score | str | None = None,
    loss: Loss | str | None = None,
    strategy: Strategy | str | None = None,
    progress: Listener | None = None,
    **options: Any,
) -> Result:
    """A smaller copy of `model`, fitted to the photos of `data`, or without them to its own renders.

    `score(gaussians, views)` returns [N], and the lowest go first. `loss(image, target)` takes two float
    [3,H,W] and returns a scalar. The other options are the merge command's, with its defaults and checks.
    """
    named = {"keep": keep, "target_points": target_points, "loss": loss, "strategy": strategy}
    given = _given(MERGE, named | {"merge_score": score} | options, model, data)
    with reporting_to(progress), torch.no_grad():
        task = prepare(MERGE, given, model, data)
        return _complete(task, task.start_merging, model.device)


def train(
    data: Scene,
    model: Gaussians | None = None,
    *,
    loss: Loss | str | None = None,
    progress: Listener | None = None,
    **options: Any,
) -> Result:
    """A model of `data` by the reference recipe: from its seed points, or from a copy of `model`.

    The options are the train command's. Steps count on from those that `model`'s file records.
    """
    given = _given(TRAIN, {"loss": loss} | options, model, data)
    with reporting_to(progress), torch.no_grad():
        if model is None:
            task = from_seed_points(TRAIN, given, data)
        else:
            task = with_photos(TRAIN, given, model, data)
        step = first_step(task)
        return _complete(task, lambda: task.start_training(step), (model or task.gaussians).device)


def evaluate(model: Gaussians, data: Scene | Gaussians, **options: Any) -> Quality:
    """PSNR, SSIM and L1 on the scene's test views, or if it has none on an eighth of its training views.

    With a model for `data`, they are the agreement with it, on the views that a merge of it is scored on.
    """
    with torch.no_grad():
        if isinstance(data, Gaussians):
            task = without_photos(MERGE, _given(MERGE, options, data, None), data)
            drawn = checked(model)
            if task.gaussians.antialiased and not model.antialiased:
                drawn = replace(drawn, antialiased=True, filter_variance=task.gaussians.filter_variance)
            return quality(drawn.to(task.gaussians.device), task.split, task.settings)
        only = {*SCENE_KEYWORDS, "antialiasing", "filter_variance", "rasterizer"}
        given = _given(RENDER, checked_keywords(RENDER, options, "evaluate", only), model, data)
        task = with_photos(RENDER, given, model, data)
        return quality(task.gaussians, task.split, task.settings)


def render(model: Gaussians, camera: Camera, background: Colour | None = None) -> Tensor:
    """The image [3,H,W] on the model's device, unclamped, and differentiable in its stored values.

    The background is by default the one that the model was trained over.
    """
    if background is None:
        background = WHITE if provenance_of(model).settings.get("white_background") else BLACK
    return rasterise(camera.relative_to(model.origin), model, background).image


def first_step(task: Task) -> int:
    """The step from which training counts on."""
    file, last = task.provenance.file, task.settings.optimization.iterations
    if file is not None and (file.iteration or 0) >= last:
        raise UserError(
            f"{file.path} is at step {file.iteration or 0} already. To train it further, give more "
            "--iterations than that."
        )
    return (file and file.iteration) or 0


def _given(
    command: Command, options: dict[str, Any], model: Gaussians | None, data: Scene | None
) -> dict[str, Any]:
    if not isinstance(data, Scene) and (data is not None or command is not MERGE):
        raise UserError(
            f"A scene comes from load_scene or scene_from_tensors, and is not a {type(data).__name__}."
        )
    given = checked_keywords(command, options, command.name)
    if model is not None and checked(model).device.type == "cuda":
        given = {"device": str(model.device)} | given
    return given


def _complete(task: Task, start: Callable[[], Loop], device: torch.device) -> Result:
    before = quality(task.gaussians, task.split, task.settings)
    loop, records, levels = start(), [], []
    with progress_bar(task.settings.command.name, loop.total_steps, unit="step", initial=loop.step) as bar:
        while not loop.done:
            progress = loop.advance(loop.total_steps)
            bar.total = loop.total_steps
            bar.update(progress.step - bar.n, progress.loss, progress.count)
            records += progress.records
            if any(record["kind"] == "level" for record in progress.records):
                levels.append(made_by(task, loop.gaussians.copy(device)))
    seconds = sum(task.stopwatch.read().values())
    after, model = (
        quality(loop.gaussians, task.split, task.settings),
        made_by(task, loop.gaussians.to(device)),
    )
    return Result(
        model, before, after, task.split.scored_name, task.settings, seconds, records, [*levels, model]
    )


def made_by(task: Task, gaussians: Gaussians) -> Model:
    """`gaussians` with the settings of the job that made them."""
    if task.split.teacher:  # no photo has told us more than the input's records did
        file = task.provenance.file
        return Model.of(
            gaussians, replace(task.provenance, file=file and replace(file, iteration=None), size=0)
        )
    values, seen = task.settings.values, task.provenance.saw_test_views
    settings = {name: values[name] for name in INHERITED if name != "antialiasing"}
    seen = seen if task.split.test.cameras else True
    return Model.of(
        gaussians, Provenance(settings=settings, certain=frozenset(SETTINGS), saw_test_views=seen)
    )
