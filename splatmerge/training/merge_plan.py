"""The plans that merge: to each size asked for, to a size found by quality, or after growing past a size."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from splatmerge.evaluation.quality import evaluate
from splatmerge.merging.schedule import final_counts
from splatmerge.merging.strategies import learned, strategy_of
from splatmerge.options.merge import MERGE_DEFAULTS, MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.rows import Rows
from splatmerge.scene.views import Surrounded, sample_views
from splatmerge.training.growth import Growth
from splatmerge.training.loop import Loop, Plan, Record, Setup, Task
from splatmerge.training.merge_stage import MergeStage
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

SCORING_VIEWS = 64  # enough to tell a tenth of a dB between two models on the same views
FINEST_RATIO = 1.2  # the search stops once a count that passed is this close to one that failed
FINEST_GOAL_RATIO = 1.1  # for a goal, which is measured without the noise of photos
SELF_AGREEMENT = 55.0  # dB; above this, the views are the model's own renders


class Goal(NamedTuple):
    """The least PSNR that a search by quality must keep, and the function that measures it."""

    least: float
    psnr: Callable[[Gaussians], float]


def _prepare(gaussians: Gaussians, task: Task) -> None:
    """Give the model, and any surroundings, the form that suits the viewers, if steps will follow."""
    if (audience := task.setup.audience) and task.optimization.iterations:
        audience.prepare(gaussians, task.views.cameras)
        if isinstance(task.views, Surrounded):
            audience.prepare(task.views.surroundings, task.views.cameras)


class MergePlan(Plan):
    """A plan whose stages merge, each with a fresh optimiser."""

    task: Task

    def _first(self, gaussians: Gaussians, target: int | None) -> None:
        _prepare(gaussians, self.task)
        self.stage = MergeStage(Rows.followed(gaussians), 0, target, self.task)

    def _start(self, gaussians: Gaussians, step: int, target: int | None) -> None:
        """A later stage, on the rows with which the current one has ended."""
        self.stage = MergeStage(Rows.fresh(gaussians, step, self.stage.rows.lineage), step, target, self.task)


class Levels(MergePlan):
    """Levels of detail: one stage for each count, largest first, each reducing the result of the last."""

    def __init__(self, gaussians: Gaussians, task: Task) -> None:
        self._counts, self._level = final_counts(task.options, len(gaussians)), 0
        self.task = task
        self._first(gaussians, self._counts[0])

    @property
    def total_steps(self) -> int:
        return len(self._counts) * self.task.optimization.iterations

    def after_stage(self, step: int) -> list[Record]:
        keep = self.task.options.keep
        if self._level + 1 == len(self._counts):
            return []
        size = {"keep": keep[self._level]} if keep else {}
        record = {"kind": "level", "step": step, **size, "count": len(self.stage.rows)}
        self._level += 1
        self._start(self.stage.rows.gaussians, step, self._counts[self._level])
        return [record]

    def state_dict(self) -> Record:
        return {"counts": self._counts, "level": self._level, "stage": self.stage.state_dict()}

    def load_state_dict(self, state: Record) -> None:
        self._counts, self._level = state["counts"], state["level"]
        self.stage.load_state_dict(state["stage"])


class QualitySearch(MergePlan):
    """Halves the count until the PSNR falls too far, then bisects. A stage that fails is rolled back.

    Unless it is given a `goal`, it judges on training views. The input has fitted those closely, so they
    show a loss sooner than new views would, and the size found errs on the large side.
    """

    def __init__(self, gaussians: Gaussians, task: Task, max_drop: float, goal: Goal | None = None) -> None:
        self.task, self._goal = task, goal
        self._floor = goal.least if goal else self._on_training_views(gaussians) - max_drop
        self._first(gaussians, max(1, len(gaussians) // 2))
        if goal is None and self._floor + max_drop > SELF_AGREEMENT:
            raise UserError(
                "--max_psnr_drop needs photos (-s), and these views are as good as the model's own renders. "
                "Use --keep, with several values to compare."
            )
        self._failed_count = 0  # the largest that fell too far
        self._passed = self._copy()

    def _psnr(self) -> float:
        model, audience = self.stage.rows.gaussians, self.task.setup.audience
        if self._goal:
            return self._goal.psnr(model)
        return self._on_training_views(audience.shown(model) if audience and not model.field else model)

    def _on_training_views(self, model: Gaussians) -> float:
        views, setup = sample_views(self.task.views, SCORING_VIEWS), self.task.setup
        return evaluate(model, views, setup.background, setup.rasterizer).psnr

    def _copy(self) -> Record:
        model, lineage = self.stage.rows.gaussians.copy("cpu"), self.stage.rows.lineage
        field = model.field.state_dict() if model.field else {}
        return {"rows": model.tensors(), "field": field, "lineage": lineage and lineage.state_dict()}

    def _roll_back(self, step: int) -> None:
        model = self.stage.rows.gaussians
        for name, value in self._passed["rows"].items():
            setattr(model, name, value.to(model.device, copy=True))
        for name, value in model.field.state_dict().items() if model.field else ():
            value.copy_(self._passed["field"][name])
        lineage = self._passed.get("lineage")
        self.stage.rows = Rows.fresh(model, step, lineage and Lineage.from_state(lineage, model.device))

    def after_stage(self, step: int) -> list[Record]:
        psnr, tried = self._psnr(), len(self.stage.rows)
        if passed := psnr >= self._floor:
            self._passed = self._copy()
        else:
            self._failed_count = tried
            self._roll_back(step)
        count, failed = len(self.stage.rows), self._failed_count
        target = round(math.sqrt(count * failed)) if failed else count // 2
        if failed < target < count and count > (FINEST_GOAL_RATIO if self._goal else FINEST_RATIO) * failed:
            self._start(self.stage.rows.gaussians, step, target)
        figures = {"count": tried, "psnr": psnr, "required_psnr": self._floor, "accepted": passed}
        return [{"kind": "trial", "step": step} | figures]

    def state_dict(self) -> Record:
        search = {"floor": self._floor, "failed_count": self._failed_count, "passed": self._passed}
        return search | {"stage": self.stage.state_dict()}

    def load_state_dict(self, state: Record) -> None:
        self._floor, self._failed_count, self._passed = state["floor"], state["failed_count"], state["passed"]
        self.stage.load_state_dict(state["stage"])


class Size(NamedTuple):
    """What to merge a model to. With its own count and degree, it needs no merging."""

    points: int
    sh_degree: int


class ToSize(MergePlan):
    """Grows `gaussians` to `peak`, and merges them to the size that `choose` gives for the grown model."""

    def __init__(
        self, gaussians: Gaussians, peak: int, choose: Callable[[Gaussians], Size], task: Task
    ) -> None:
        _prepare(gaussians, task)
        self.stage, self._choose = Growth(Rows.followed(gaussians), peak, task), choose
        self._growth_steps = self.stage.last_step
        rest = replace(task.optimization, iterations=task.optimization.iterations - self._growth_steps)
        self.task = task._replace(optimization=rest)

    @property
    def total_steps(self) -> int:
        return self._growth_steps + self.task.optimization.iterations

    def after_stage(self, step: int) -> list[Record]:
        if not isinstance(self.stage, Growth):
            return []
        model = self.stage.rows.gaussians
        size = self._choose(model)
        if size.points > len(model):
            log.warning(f"The model has grown to only {len(model):,} of the {size.points:,} Gaussians.")
            size = size._replace(points=len(model))
        self._start(model.with_sh_degree(size.sh_degree), step, size.points)
        return [{"kind": "grown", "step": step, "count": len(model)} | size._asdict()]

    def state_dict(self) -> Record:
        return {"growing": isinstance(self.stage, Growth), "stage": self.stage.state_dict()}

    def load_state_dict(self, state: Record) -> None:
        if not state["growing"]:
            self.stage = MergeStage(self.stage.rows, self._growth_steps, len(self.stage.rows), self.task)
        self.stage.load_state_dict(state["stage"])


def start_merging(
    gaussians: Gaussians,
    views: Views,
    options: MergeOptions,
    optimization: OptimizationOptions | None = None,
    setup: Setup | None = None,
    goal: Goal | None = None,
) -> Loop:
    """A loop that reduces `gaussians` in place; by default with the merge command's steps and rates."""
    optimization, setup = optimization or OptimizationOptions(**MERGE_DEFAULTS), setup or Setup()
    if setup.rasterizer != "native" and strategy_of(options, optimization.iterations) is learned:
        raise UserError(f"--rasterizer {setup.rasterizer} has no gates, which learned merging needs.")
    task = Task(views, options, optimization, setup)
    if options.max_psnr_drop is None and goal is None:
        return Loop(Levels(gaussians, task), views, optimization, setup)
    return Loop(QualitySearch(gaussians, task, options.max_psnr_drop or 0, goal), views, optimization, setup)
