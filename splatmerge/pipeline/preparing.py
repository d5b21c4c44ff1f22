"""Bringing a job's model and its views together: seed points, photos, or renders of the model itself."""

from dataclasses import replace
from pathlib import Path

from splatmerge.evaluation.input_check import SETTINGS
from splatmerge.options.parser import Command
from splatmerge.options.recipes import Source
from splatmerge.options.settings import Settings
from splatmerge.options.stored import BEFORE_OPTIONS
from splatmerge.photo_free.teacher import Placed, placed_among, position_rates, teacher_views
from splatmerge.pipeline.checking import checked_settings, fixed_options
from splatmerge.pipeline.colours import field_start, recolour
from splatmerge.pipeline.job import Interrupted, Job
from splatmerge.pipeline.models import INHERITED, Input, Provenance, load, provenance_of
from splatmerge.pipeline.resolving import Values, resolve
from splatmerge.pipeline.same_views import moved_camera, require_same_views
from splatmerge.pipeline.scenes import Scene
from splatmerge.pipeline.screen_filter import (
    as_trained,
    log_filter,
    with_filter,
    with_filter_of,
)
from splatmerge.pipeline.task import Task
from splatmerge.scene.cameras import Views
from splatmerge.scene.exposures import EXPOSURES, Exposures, read_exposures, with_exposures
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import to_dataset_frame
from splatmerge.scene.primitives import PRIMITIVES
from splatmerge.scene.tidy import tidied_with_lineage
from splatmerge.scene.views import Split
from splatmerge.training.colour_model import with_new_field
from splatmerge.training.recipe import initial_gaussians
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import begin_phase

EFFORT = ("teacher_views", "teacher_size", "iterations")  # what a CPU has less of
# A merge keeps its input's exposures, so that its figures before and after differ by the model alone.
HELD_EXPOSURES = {"exposure_lr_init": 0.0, "exposure_lr_final": 0.0}


def prepare(job: Job, source: Input | None) -> Task:
    """The task of a new run. Without photos the model is tidied first, as its renders are the views."""
    if source is None:
        assert job.scene is not None
        return from_seed_points(job.command, job.given, job.scene)
    if job.scene is None:
        model, tidying = tidied_with_lineage(source.whole(), job.tidy)
        task = without_photos(job.command, job.given, model)
        task.tidying = tidying
        return task
    return with_photos(job.command, job.given, source.whole(), job.scene)


def prepare_resumed(job: Job, stopped: Interrupted) -> Task:
    """A run that goes on. All its options are given, as they were resolved when it began."""
    if job.scene is None:
        assert isinstance(job.model, Path)
        model = load(job.model, device="cpu", **job.hints._asdict())
        first = without_photos(job.command, job.given, model)
        if moved_camera(first.split.user_cameras, stopped.cameras):  # another device places them otherwise
            first = without_photos(job.command, job.given, model, placed_among(stopped.cameras, model.origin))
        settings, split, device = first.settings, first.split, first.gaussians.device
    else:
        settings = resolve(job.command, job.given, None)
        device = choose_device(settings.pipeline.device)
        split = job.scene.split(settings, device, preload=True)
    split = split.relative_to(stopped.gaussians.origin).with_options(settings.scene)
    if settings.scene.train_test_exp and not split.teacher:
        split = with_exposures(split, None, device)  # the loop's state has their values
    require_same_views(split, stopped.state, stopped.cameras, settings.scene.source_path)
    return Task(settings, stopped.gaussians.to(device), split, history=stopped.history, recoloured=True)


def from_seed_points(command: Command, given: Values, data: Scene) -> Task:
    """A new model of `data`."""
    settings = resolve(command, given, None)
    if settings.colours.fit_field:
        raise UserError(
            "--fit_field is for a model given as --start_checkpoint. For a new one, give --method."
        )
    if settings.scene.scene_transform:
        raise UserError("--scene_transform is for a given model. A new one has the scene's coordinates.")
    device, pipeline = choose_device(settings.pipeline.device), settings.pipeline
    dataset = data.dataset(settings, device)
    xyz, rgb = (values.to(device) for values in dataset.seed_points())
    primitive, degree = PRIMITIVES[settings.colours.primitive], settings.scene.sh_degree
    gaussians = initial_gaussians(xyz, rgb, degree, pipeline.antialiasing, primitive, pipeline.seed)
    gaussians = replace(with_filter(gaussians, settings), origin=dataset.origin)
    split = data.split(settings, device, preload=True)
    split = split.relative_to(gaussians.origin).with_options(settings.scene)
    if settings.scene.train_test_exp:
        split = with_exposures(split, None, device)
    if settings.colours.method != "sh" and not field_start(settings):
        gaussians = with_new_field(gaussians, settings.colours, split.train.cameras, pipeline.seed)
    return Task(settings, gaussians, split, Provenance(saw_test_views=False), recoloured=True)


def with_photos(command: Command, given: Values, model: Gaussians, data: Scene, detect: bool = True) -> Task:
    """`model` with the scene's views in its frame. Settings that nothing records are tried on a few photos.

    With `detect` the best settings are taken. Otherwise a warning names them.
    """
    given, provenance = {**data.options, **given}, provenance_of(model)
    settings = resolve(command, given, model)
    _log_inherited(settings)
    device, learns = choose_device(settings.pipeline.device), "iterations" in command.options
    split, file = data.split(settings, device, preload=learns), provenance.file
    gaussians = model
    if file is not None and settings.scene.source_path:
        whole = replace(file, gaussians=model)
        gaussians = to_dataset_frame(whole, Path(settings.scene.source_path)).gaussians
    gaussians = with_filter(gaussians.copy(device), settings)  # loops work in place
    known = exposures_of(provenance) if settings.scene.train_test_exp else None

    def placed(split: Split) -> Split:
        split = split.relative_to(gaussians.origin)
        return with_exposures(split, known, device) if settings.scene.train_test_exp else split

    def trial(tried: Settings) -> tuple[Gaussians, Views]:
        return task.gaussians, views_of(tried).train

    def views_of(tried: Settings) -> Split:
        same = tried.scene.scene_transform == settings.scene.scene_transform
        return split if same else placed(data.split(tried, device))

    split = placed(split)
    if settings.scene.train_test_exp:
        if provenance.saw_test_views:
            provenance = replace(provenance, saw_test_views=provenance.saw_right_halves)
        if not known:
            effect = "its figures before lack the ones that this run learns" if learns else "none is applied"
            log.warning(f"The model has no learned exposures ({EXPOSURES}), so {effect}.")
        elif settings.merges and not settings.given & HELD_EXPOSURES.keys():
            settings = settings.with_defaults(HELD_EXPOSURES)
    task = Task(settings, gaussians, split.with_options(settings.scene), provenance)
    if file is not None and file.colourless:
        recolour(task)  # the trial needs colours

    fixed = fixed_options(settings, provenance, gaussians)
    strict = "allow_mismatch" in command.options and not settings.merge_run.allow_mismatch
    if strict or learns or settings.scene.scene_transform or SETTINGS.keys() - fixed:
        with task.stopwatch.phase("input check"):
            task.settings = checked_settings(trial, data, settings, provenance, strict, detect)
    task.gaussians = with_filter(task.gaussians, task.settings)
    task.split = views_of(task.settings).with_options(task.settings.scene)
    if learns:
        warn_of_seen_test_views(provenance.saw_test_views, settings)
    return task


def exposures_of(provenance: Provenance) -> Exposures | None:
    """The photos' exposures that the model was trained with, if any."""
    return provenance.exposures or (read_exposures(provenance.file) if provenance.file else None)


def without_photos(command: Command, given: Values, model: Gaussians, placed: Placed | None = None) -> Task:
    """`model` with its own renders as views: from `placed` cameras, if they have been chosen already."""
    provenance = provenance_of(model)
    if provenance.file is not None and provenance.file.colourless:
        raise UserError(
            f"{provenance.file.path} has no colours, so only photos can give it some. Name the scene with -s."
        )
    settings = resolve(command, given, model, Source.RENDERS)
    _log_inherited(settings)
    device = choose_device(settings.pipeline.device)
    gaussians = with_filter(model.copy(device), settings)
    log_filter(model, provenance, settings)
    begin_phase("place")
    split = teacher_views(
        with_filter_of(gaussians, as_trained(model, provenance, settings)), settings, placed
    )
    if settings.scene.train_test_exp:  # the result keeps the input's colours, and so its exposures
        split = replace(split, exposures=exposures_of(provenance))
        if not (split.exposures or provenance.settings.get("train_test_exp")):
            raise UserError("--train_test_exp learns the exposures of photos. Name the scene with -s.")
    counted = {"teacher_views": len(split.train.cameras)}
    settings = settings.with_defaults(position_rates(gaussians, split.train) | counted)
    if device.type == "cpu" and (open_names := [name for name in EFFORT if name not in settings.given]):
        flags = " ".join(f"--{name} {settings.values[name]}" for name in open_names)
        log.info(f"To finish soon on a CPU, the run uses {flags}. Higher values agree better with the input.")
    return Task(settings, gaussians, split, replace(provenance, saw_test_views=None))


def warn_of_seen_test_views(seen: bool | None, settings: Settings) -> None:
    if settings.scene.eval and seen:
        log.warning(
            "The input model has seen the test views, so its scores on them, and those of models made from "
            "it, are too high. For figures to report, start from a model that was trained with --eval."
        )
    elif settings.scene.eval and seen is None:
        log.info(
            "Nothing records whether the input model has seen the test views. If so, its scores are too high."
        )


def _log_inherited(settings: Settings) -> None:
    options, values = settings.command.options, settings.values
    names = [name for name in INHERITED if name not in BEFORE_OPTIONS]  # a scene says when those matter
    changed = [name for name in names if name not in settings.given and values[name] != options[name].default]
    taken = [name if options[name].many else f"{name} {values[name]}" for name in changed]
    if taken:
        log.info(f"As for the input model: {', '.join(taken)}.")
