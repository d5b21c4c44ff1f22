"""The work that a job has before it, for the estimate of its time.

The unit is the drawing of one Gaussian in one view. The factors say how much more there is to do in other
work. They are rough, and serve only until that kind of work has been timed in the run itself.
"""

import math
from collections.abc import Iterator, Sequence
from time import perf_counter

import numpy as np
import torch

from splatmerge.blocks.blocked_scene import BlockedScene
from splatmerge.blocks.cutting import PATCH_ROWS
from splatmerge.blocks.phases import SCORED_VIEWS, SURVEY_VIEWS
from splatmerge.blocks.reducing import TUNING_STEPS
from splatmerge.blocks.views import PIXELS_EACH
from splatmerge.evaluation.renders import Renders
from splatmerge.merging.schedule import final_counts, plan_rounds
from splatmerge.options.recipes import BYTES_EACH
from splatmerge.options.settings import Settings
from splatmerge.packing.containers import CONTAINERS
from splatmerge.packing.pack import MEASURED_VIEWS
from splatmerge.photo_free.scoring_views import PLACED_COUNT, PLACED_SIDE
from splatmerge.pipeline.audiences import audience_of
from splatmerge.pipeline.scoring import drawing
from splatmerge.pipeline.shipping import SIZE_TRIALS
from splatmerge.pipeline.task import Task
from splatmerge.scene.cameras import Camera, evenly, pixel_count
from splatmerge.utils.forecast import Phase
from splatmerge.utils.progress import watched_job

PIXEL = {"cuda": 1.0, "cpu": 0.2}  # blending one, which a CPU does in vectors
STEP = 3.0  # renders: with the loss, the backward pass and Adam
SCORE = 2.0  # renders: with the PSNR and SSIM
MERGING, CODING = 600.0, 2500.0  # one Gaussian, by searching for its partner; and by choosing its codes
TRIAL_SHARE = 0.5  # of that work on the whole model, in the trial that plans a byte budget
RECODING = 1.5  # times CODING: the codes are fitted again as the steps of packing move the values
LEARNED_ROWS = 2  # that a round draws for each that it leaves, at most: the others are merged before it
SEARCH_TRIALS = 6  # counts that a search by quality usually tries
TRIAL_VIEWS = 3  # that are drawn to time the rasteriser


def _blending(cameras: Sequence[Camera], device: torch.device) -> float:
    """The work of blending one of these views."""
    return PIXEL[device.type] * pixel_count(cameras) / len(cameras)


def _scoring(settings: Settings) -> float:
    """The renders that a result's score in one view is worth: a mix of viewers adds one for each."""
    audience = audience_of(settings)
    return SCORE + (len(audience.viewers) if audience and audience.is_mixed else 0)


def time_drawing(task: Task) -> None:
    """Time a few renders, once the kernels have been loaded."""
    if job := watched_job():
        cameras, start = evenly(task.split.train.cameras, TRIAL_VIEWS), perf_counter()
        drawing(task.gaussians, task.settings)(cameras, task.settings.scene.background)[-1].cpu()
        each_view = len(task.gaussians) + _blending(cameras, task.gaussians.device)
        job.measured(perf_counter() - start, len(cameras) * each_view)


def expect_work(task: Task, only_packs: bool = False, budgeted: int | None = None) -> None:
    """Plan the rest of a job on a whole model. A byte budget's count is a guess until it is `budgeted`."""
    if watched := watched_job():
        counts = _final_counts(task, only_packs, budgeted)
        steps = () if only_packs else _stepping(task, counts, budgeted is None and not task.loop)
        watched.expect([*steps, *_deliveries(task, counts[len(task.history.levels) :])])


def _final_counts(task: Task, only_packs: bool, budgeted: int | None) -> list[int]:
    settings, count = task.settings, len(task.gaussians)
    if max_bytes := settings.shipping.max_bytes:
        return [budgeted or min(count, math.ceil(max_bytes / BYTES_EACH))]
    if only_packs or not settings.merges:
        return [count]
    if settings.merge.targets:
        return [min(count, target) for target in settings.merge.targets]
    return [
        min(count, target or count) for target in final_counts(settings.merge, task.history.before["points"])
    ]


def _drawn_counts(task: Task, count: int, target: int) -> np.ndarray:
    """The Gaussians [steps] that each step draws on the way from `count` to `target`."""
    steps = task.settings.optimization.iterations
    counts = np.full(steps, target, float)
    for slot in plan_rounds(task.settings.merge, steps, count, target):
        left = slot.count or count
        counts[slot.start : slot.commit], counts[slot.commit :] = min(count, LEARNED_ROWS * left), left
        count = left
    return counts


def _stepping(task: Task, counts: Sequence[int], may_plan: bool) -> Iterator[Phase]:
    settings, views, count = task.settings, task.split.train, len(task.gaussians)
    steps, pixels = settings.optimization.iterations, _blending(views.cameras, task.gaussians.device)
    taken = task.loop.step if task.loop else task.history.first_step
    if not settings.merges:  # how far it will grow is not known
        yield Phase("train", 0, [STEP * (count + pixels)] * (steps - taken))
        return
    if settings.shipping.max_bytes and may_plan:
        yield Phase("plan", TRIAL_SHARE * (MERGING * count + CODING * counts[0]))
    if isinstance(views, Renders) and steps and not task.loop:
        yield Phase("render", 0, [count + pixels] * views.kept)
    searches = settings.merge.min_psnr is not None or settings.merge.max_psnr_drop is not None
    for level, after in [*enumerate(counts)][len(task.history.levels) :]:
        drawn = np.tile(_drawn_counts(task, count, after), SEARCH_TRIALS if searches else 1)
        own = max(0, taken - level * steps)
        yield Phase("merge", MERGING * count * (own == 0), (STEP * (drawn[own:] + pixels)).tolist())
        count = after


def _deliveries(task: Task, counts: Sequence[int]) -> Iterator[Phase]:
    settings, scored, device = task.settings, task.split.scored.cameras, task.gaussians.device
    pixels = _blending(scored, device)
    trials = SIZE_TRIALS if settings.merge.min_psnr is not None else 1
    steps = trials * (settings.shipping.pack_iterations or 0)
    targets = len(scored) * (len(task.gaussians) + pixels) * bool(task.split.teacher)
    for count in counts:
        step = STEP * (count + _blending(task.split.train.cameras, device))
        for suffix in dict.fromkeys(settings.merge_run.export):
            if suffix in CONTAINERS:
                measuring = MEASURED_VIEWS[device.type] * step
                coding = trials * CODING * count
                yield Phase(
                    "pack", coding + trials * measuring, [step] * steps, RECODING * coding * bool(steps)
                )
        yield Phase("score", 0, [targets + len(scored) * _scoring(settings) * (count + pixels)])
        targets = 0  # the input's own renders are drawn once, when they are first needed


def expect_blocks(blocked: BlockedScene, packs_whole: bool) -> None:
    """Plan a merge in blocks, from its survey on. Blocks that are finished already are left out."""
    if watched := watched_job():
        watched.expect(_in_blocks(blocked, packs_whole))


def _in_blocks(blocked: BlockedScene, packs_whole: bool) -> Iterator[Phase]:
    settings, sizes, total = blocked.settings, blocked.plan.sizes, sum(blocked.plan.sizes)
    steps, photos = settings.optimization.iterations, blocked.photos
    pixel, side = PIXEL[blocked.device.type], blocked.patch["teacher_size"]
    pixels = _blending(photos.train.cameras, blocked.device) if photos else pixel * side**2
    if max_bytes := settings.shipping.max_bytes:
        shares = [min(1, max_bytes / BYTES_EACH / total)]
    else:
        shares = [(count or total) / total for count in final_counts(settings.merge, total)]

    def each(name: str, renders: float, drawn: float = 1, other: float = 0) -> Phase:
        """So many `renders` of a share of each patch, and `other` work on each Gaussian."""
        patches = [1 if photos else math.ceil(size / PATCH_ROWS) for size in sizes]
        due = blocked.unfinished(name, blocked.blocks)
        return Phase(
            name, 0, [renders * (drawn * sizes[b] + patches[b] * pixels) + other * sizes[b] for b in due]
        )

    mean, stepping = float(np.mean(shares)), STEP * steps * len(shares)
    yield each("survey", SCORE * min(SURVEY_VIEWS, blocked.patch["teacher_views"]))
    yield each("merge", stepping, min(1, LEARNED_ROWS * mean), MERGING)
    if photos and steps:
        yield each("heal", TUNING_STEPS * stepping, mean)
    if blocked.streamed:
        yield each(
            "pack",
            STEP * (MEASURED_VIEWS[blocked.device.type] + blocked.patch["pack_iterations"]),
            mean,
            CODING * sum(shares),
        )
    elif packs_whole:
        yield Phase("pack", (1 + RECODING * bool(steps)) * CODING * total * sum(shares))
    yield each("score", SCORE * SCORED_VIEWS * (1 + len(shares)))
    views = len(photos.scored.cameras) if photos else PLACED_COUNT
    each_view = pixels if photos else pixel * min(PLACED_SIDE**2, PIXELS_EACH * total)
    results = _scoring(settings) * (
        total * sum(shares) + each_view * (1 if blocked.streamed else len(shares))
    )
    yield Phase("score", 0, [views * (SCORE * (total + each_view) + results)])
