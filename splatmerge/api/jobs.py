"""Training, merging, scoring and rendering, from models to models."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from splatmerge.api.keywords import SCENE_KEYWORDS, checked_keywords, taken
from splatmerge.api.models import checked, moved_away
from splatmerge.evaluation.input_check import SETTINGS
from splatmerge.evaluation.quality import Quality
from splatmerge.evaluation.surface import SurfaceChange
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.merging.score import Score
from splatmerge.merging.strategies import Strategy
from splatmerge.options.merge import COUNT_OPTIONS
from splatmerge.options.optimization import SURFACE_LOSSES
from splatmerge.options.parser import Command
from splatmerge.options.publishing import PlacingOptions
from splatmerge.options.settings import Settings
from splatmerge.options.shipping import DEFAULT_FORMAT
from splatmerge.options.train import MERGE, TRAIN
from splatmerge.options.vgg import VggOptions
from splatmerge.options.viewing import RENDER
from splatmerge.pipeline.audiences import audience_for, shown_by
from splatmerge.pipeline.job import Job
from splatmerge.pipeline.models import INHERITED, Model, Provenance, provenance_of
from splatmerge.pipeline.preparing import with_photos, without_photos
from splatmerge.pipeline.resolving import Values
from splatmerge.pipeline.run import run
from splatmerge.pipeline.scenes import Scene
from splatmerge.pipeline.scoring import job_lpips, shipped_quality
from splatmerge.pipeline.screen_filter import drawn_beside
from splatmerge.pipeline.task import Task
from splatmerge.rendering import BLACK, WHITE
from splatmerge.rendering import render as rasterise
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import decode
from splatmerge.scene.model_io.formats import find_format
from splatmerge.training.loop import Record
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import Listener, whole_job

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
    surface: SurfaceChange | None = None  # in a merge of surfels
    # For each level, the row [I] in which each row of the input model has ended, or −1.
    destinations: list[Tensor] = field(default_factory=list, repr=False)
    account: dict[str, int] | None = None  # what took the input's count to the result's

    @property
    def destination(self) -> Tensor | None:
        """The last of `destinations`, which is that of `model`. None for training from seed points."""
        return self.destinations[-1] if self.destinations else None


def merge(
    model: Gaussians,
    data: Scene | None = None,
    *,
    keep: float | str | tuple[float, ...] | list[float] | None = None,
    target_points: int | None = None,
    max_bytes: int | str | None = None,
    min_psnr: float | None = None,
    format: str | None = None,
    score: Score | str | None = None,
    loss: Loss | str | None = None,
    strategy: Strategy | str | None = None,
    progress: Listener | None = None,
    **options: Any,
) -> Result:
    """A smaller copy of `model`, fitted to the photos of `data`, or without them to its own renders.

    `score(gaussians, views)` returns [N], and the lowest go first. `loss(image, target)` takes two float
    [3,H,W] and returns a scalar. With `max_bytes` or a `format`, the result is packed: see `pack`.
    The other options are those of `place`, for the result, and the merge command's, with its defaults.
    """
    size = {"keep": keep, "target_points": target_points, "max_bytes": max_bytes, "min_psnr": min_psnr}
    placing = taken(PlacingOptions, options)
    code = {"loss": loss, "strategy": strategy, "merge_score": score}
    given = _given(MERGE, size | code | options, model, data, format)
    return _result(Job(MERGE, given, model, data, placing=placing), progress)


def pack(
    model: Gaussians,
    data: Scene | None = None,
    *,
    max_bytes: int | str | None = None,
    format: str = DEFAULT_FORMAT,
    progress: Listener | None = None,
    **options: Any,
) -> Result:
    """A copy of `model` that is trained through a format's rounding, and merged as far as `max_bytes` needs.

    The result's model is the file decoded, and `save` writes that very file.
    """
    if max_bytes is not None or options.keys() & COUNT_OPTIONS:
        return merge(model, data, max_bytes=max_bytes, format=format, progress=progress, **options)
    placing = taken(PlacingOptions, options)
    given = _given(MERGE, options, model, data, format)
    return _result(Job(MERGE, given, model, data, placing=placing, only_packs=True), progress)


def train(
    data: Scene,
    model: Gaussians | None = None,
    *,
    target_points: int | None = None,
    max_bytes: int | str | None = None,
    format: str | None = None,
    loss: Loss | str | None = None,
    progress: Listener | None = None,
    **options: Any,
) -> Result:
    """A model of `data` by the reference recipe: from its seed points, or from a copy of `model`.

    With `target_points` or `max_bytes` it instead grows past that size and merges down to it.
    With `max_bytes` or a `format`, the result is packed: see `pack`.
    The options are the train command's. Steps count on from those that `model`'s file records.
    """
    named = {"target_points": target_points, "max_bytes": max_bytes, "loss": loss}
    given = _given(TRAIN, named | options, model, data, format)
    return _result(Job(TRAIN, given, model, data), progress)


def evaluate(
    model: Gaussians, data: Scene | Gaussians, *, viewer: str | None = None, **options: Any
) -> Quality:
    """PSNR, SSIM and L1 on the scene's test views, or if it has none on an eighth of its training views.

    With a model for `data`, they are the agreement with it, on the views that a merge of it is scored on.
    LPIPS is measured on a GPU, or with `lpips=True`. A `viewer` draws `model`; "any" adds the PSNR in each.
    """
    vgg = checked_keywords(MERGE, {name: options.pop(name, None) for name in vars(VggOptions())}, "evaluate")
    audience = audience_for(model, viewer)
    with torch.no_grad():
        if isinstance(data, Gaussians):
            task = without_photos(MERGE, _given(MERGE, options, data, None), data)
            drawn = drawn_beside(checked(model), provenance_of(model), task.gaussians, task.settings)
        else:
            only = {*SCENE_KEYWORDS, "antialiasing", "filter_variance", "rasterizer"}
            given = _given(RENDER, checked_keywords(RENDER, options, "evaluate", only), model, data)
            task = with_photos(RENDER, given, model, data)
            drawn = task.gaussians
        device, settings = task.gaussians.device, replace(task.settings, vgg=VggOptions(**vgg))
        lpips = job_lpips(task.split, settings, device)
        return shipped_quality(drawn.to(device), task.split, settings, audience, lpips)


def render(
    model: Gaussians, camera: Camera, background: Colour | None = None, *, viewer: str | None = None
) -> Tensor:
    """The image [3,H,W] on the model's device, unclamped, and differentiable in its stored values.

    The background is by default the one that the model was trained over. A `viewer` draws it its way.
    """
    if background is None:
        background = WHITE if provenance_of(model).settings.get("white_background") else BLACK
    return rasterise(camera.relative_to(model.origin), shown_by(viewer, model, model), background).image


def _given(
    command: Command, options: Values, model: Gaussians | None, data: Scene | None, format: str | None = None
) -> Values:
    """A job's options, checked. It runs on the model's GPU unless they name a device."""
    if not isinstance(data, Scene) and (data is not None or command is not MERGE):
        raise UserError(
            f"A scene comes from load_scene or scene_from_tensors, and is not a {type(data).__name__}."
        )
    given = checked_keywords(command, options, command.name)
    if model is not None and checked(model).device.type == "cuda":
        given = {"device": str(model.device)} | given
    return given if format is None else given | find_format(format).required_options


def _result(job: Job, progress: Listener | None) -> Result:
    given = job.model if isinstance(job.model, Gaussians) else None
    with whole_job(progress):  # the attributes stay behind, as the rows' lineage brings them
        outcome = run(replace(job, model=replace(given, attributes={})) if isinstance(given, Model) else job)
    task, surface = outcome.task, outcome.details.get("surface")
    device = (given or task.gaussians).device
    models, destinations, provenance = [], [], _provenance(task)
    for level in outcome.levels:
        assert level.gaussians is not None
        own = replace(provenance, size=level.figures["bytes"], packed=level.packed)
        model = level.gaussians
        if task.placement:  # it was scored where its views are
            own = moved_away(own)
            model = decode(level.packed[1], level.packed[0]) if level.packed else task.placement.of(model)
            model = replace(model, antialiased=level.gaussians.antialiased)
        models.append(Model.of(model.to(device), own))
        if given and level.lineage:
            models[-1] = models[-1].with_attributes_of(given, level.lineage.carry)
            destinations.append(level.lineage.destination.to(device, torch.int64))
    before, after = (
        Quality(**{measure.name: figures[measure.name] for measure in fields(Quality)})
        for figures in (task.history.before, outcome.result.figures)
    )
    seconds = sum(task.history.phase_seconds.values())
    return Result(
        *(models[-1], before, after, task.split.scored_name, task.settings, seconds, outcome.records, models),
        SurfaceChange(**surface) if surface else None,
        destinations,
        outcome.account,
    )


def _provenance(task: Task) -> Provenance:
    """Of the models that `task` makes."""
    if task.split.teacher:  # no photo has told us more than the input's records did
        file = task.provenance.file
        return replace(task.provenance, file=file and replace(file, iteration=None))
    settings = {name: task.settings.values[name] for name in INHERITED if name != "antialiasing"}
    settings |= {name: task.settings.values[name] for name in SURFACE_LOSSES if task.gaussians.primitive.flat}
    seen = task.provenance.saw_test_views if task.split.test.cameras else True
    made = Provenance(settings=settings, certain=frozenset(SETTINGS), saw_test_views=seen)
    if not task.split.exposures:
        return made
    exposures = {name: exposure.to("cpu", copy=True) for name, exposure in task.split.exposures.items()}
    return replace(made, exposures=exposures, saw_test_views=True, saw_right_halves=seen)
