"""From a model and its views to the first step: the input's figures, the plan for a size, and the loop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from splatmerge.evaluation.renders import Renders
from splatmerge.merging.schedule import final_counts
from splatmerge.options.shipping import TidyOptions
from splatmerge.packing.budget import plan_for
from splatmerge.pipeline.colours import as_configured, field_switch, recolour
from splatmerge.pipeline.job import Job
from splatmerge.pipeline.models import Input
from splatmerge.pipeline.placing import checked_placement
from splatmerge.pipeline.resolving import fitted_to, setup_of
from splatmerge.pipeline.scoring import drawing, figures_of, lpips_of, surface_before
from splatmerge.pipeline.screen_filter import as_trained, with_filter_of
from splatmerge.pipeline.shipping import goal_for, pack_job
from splatmerge.pipeline.task import Observer, Task
from splatmerge.pipeline.to_size import start_to_size
from splatmerge.pipeline.workload import expect_work
from splatmerge.scene.gaussians import method_of
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io import Pieces, read_checkpoint
from splatmerge.scene.tidy import tidied_with_lineage
from splatmerge.training.exposure import ExposureOptimiser
from splatmerge.training.loop import Loop
from splatmerge.training.merge_plan import start_merging
from splatmerge.training.recipe import start_training
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import begin_phase


def look_at_input(job: Job, task: Task, source: Input | None, observers: Sequence[Observer]) -> None:
    """Begin the history with the input as it was given."""
    history, settings = task.history, task.settings
    history.first_step = 0 if settings.merges else _first_step(task)
    history.input_saw_test_views = task.provenance.saw_test_views
    history.surface = surface_before(task.gaussians, task.split, settings)
    model = task.gaussians
    if source and settings.merges:
        model = with_filter_of(model, as_trained(source.pieces.like.in_torch(), source.provenance, settings))
    with task.stopwatch.phase("evaluation"):
        history.before = figures_of(model, task.input_split, settings, task.provenance.size)
    with task.stopwatch.paused():
        history.before["lpips"] = lpips_of(model, task.input_split, settings, task.lpips)
    if source and job.tidy != TidyOptions():
        history.before["points"] = source.pieces.survey.count
    for observer in observers:
        observer.loaded(task, drawing(model, settings))


def start(job: Job, task: Task) -> None:
    """Give the task its loop, unless it is only to be packed."""
    if job.scene is not None:
        task.gaussians, task.tidying = tidied_with_lineage(task.gaussians, job.tidy)
    state = job.resumes.state.pop("loop") if job.resumes else _recipe_state(task)
    photos = task.split if job.scene else None
    task.placement = checked_placement(job, Pieces.on_demand(task.gaussians), photos, task.settings)
    recolour(task)
    expect_work(task, job.only_packs)
    if job.only_packs:
        return
    loop = task.loop = _merging(task, resumed=bool(job.resumes)) if task.settings.merges else _training(task)
    if task.split.exposure_table is not None:
        loop.exposures = ExposureOptimiser(task.split, task.settings.optimization, loop.step)
    if state:
        loop.load_state_dict(state)
    elif job.model is not None and not task.settings.merges:
        log.info(f"Training goes on from step {loop.step}, with the optimiser's moments starting from zero.")
    if state:  # only now is it known how far the loop has come
        expect_work(task)


def _first_step(task: Task) -> int:
    """Training counts on from the step that its input's file records."""
    file, last = task.provenance.file, task.settings.optimization.iterations
    if file is not None and (file.iteration or 0) >= last + task.settings.colours.fit_field:
        raise UserError(
            f"{file.path} is at step {file.iteration or 0} already. To train it further, give more "
            "--iterations than that."
        )
    return (file and file.iteration) or 0


def _recipe_state(task: Task) -> dict[str, Any] | None:
    """The optimiser's state, if plain training goes on from its own checkpoint with the rows unchanged."""
    file, model, colours = task.provenance.file, task.gaussians, task.settings.colours
    if task.settings.merges or file is None or colours.fit_field or colours.method != method_of(model):
        return None
    try:
        stored, _, state = read_checkpoint(file.path)
    except UserError:
        return None  # some other kind of model file
    recut = stored.field is None and stored.sh_degree != task.settings.scene.sh_degree
    by_recipe = state.get("command") == "train" and "growing" not in state["loop"]["plan"]
    if not by_recipe or recut or not torch.equal(stored.means, model.means.cpu()):
        return None
    return state["loop"] | {"done": False, "lineage": Lineage.start(len(model), model.device).state_dict()}


def _training(task: Task) -> Loop:
    settings, views, step = task.settings, task.split.train, task.history.first_step
    switch = field_switch(task, step)
    with task.stopwatch.phase("optimisation"):
        if settings.trains_to_size:
            return start_to_size(task.gaussians, views, settings)
        setup = replace(setup_of(settings), audience=None)  # the recipe is the reference's
        return start_training(task.gaussians, views, settings.optimization, setup, step, field_switch=switch)


def _merging(task: Task, resumed: bool) -> Loop:
    settings, views, count = task.settings, task.split.train, None
    if resumed:  # the loop's state has the real counts
        count = len(task.gaussians) if settings.shipping.max_bytes or settings.merge.targets else None
    else:
        count = _plan_budget(task, settings.shipping.max_bytes) if settings.shipping.max_bytes else None
        if _fits_to_photos(task):
            largest = count or final_counts(settings.merge, len(task.gaussians))[0]
            task.settings = fitted_to(task.settings, views.cameras, largest, task.gaussians.device.type)
    settings = task.settings
    expect_work(task, budgeted=count)
    options = replace(settings.merge, target_points=count or settings.merge.target_points)
    with task.stopwatch.phase("optimisation"):
        if isinstance(views, Renders) and settings.optimization.iterations:
            begin_phase("render")
            views.preload()
        goal = goal_for(task.split, settings, task.placement)
        return start_merging(task.gaussians, views, options, settings.optimization, setup_of(settings), goal)


def _fits_to_photos(task: Task) -> bool:
    """Whether a merge's steps follow from its photos and its count. A search has no count yet."""
    settings = task.settings
    searches = settings.merge.max_psnr_drop is not None
    return bool(settings.optimization.iterations) and not (task.split.teacher or searches)


def _plan_budget(task: Task, max_bytes: int) -> int:
    """Cut the model to the SH bands that make the most of `max_bytes`, and return the count that does."""
    settings, model, (suffix, *_) = task.settings, task.gaussians, task.settings.merge_run.export
    begin_phase("plan")
    with task.stopwatch.phase("planning"):
        placed, views = task.placement.with_views(model, task.split.train)
        plan = plan_for(placed, pack_job(views, suffix, settings), max_bytes, not task.split.teacher)
    log.info(f"For {max_bytes:,} bytes of {suffix}: {plan.points:,} Gaussians at SH degree {plan.sh_degree}.")
    if (plan.points, plan.sh_degree) == (len(model), model.sh_degree):  # there is nothing to merge
        settings = settings.with_defaults({"iterations": 0})
    task.settings = settings.changed(sh_degree=plan.sh_degree)
    task.gaussians = as_configured(model, task.settings)
    return plan.points
