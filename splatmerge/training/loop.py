"""The loop that training and merging share. A `Plan` of `Stage`s says what differs between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from splatmerge.kernels.adam import Rates
from splatmerge.kernels.loader import compile_all
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.merging.round import MergeRound
from splatmerge.options.merge import MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.rendering.audience import Audience
from splatmerge.scene.cameras import Views, inverse_depth_of, mask_of
from splatmerge.scene.gaussians import Gaussians, Look
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.rows import Rows
from splatmerge.scene.views import Surrounded
from splatmerge.training.exposure import ExposureOptimiser, decayed
from splatmerge.training.field_step import FieldOptimiser
from splatmerge.training.perceptual import PerceptualTerm
from splatmerge.training.regulariser import Regulariser
from splatmerge.training.step import AutogradStepper, Outcome, Step, Stepper
from splatmerge.training.steppers import fastest_stepper
from splatmerge.training.user_densify import Densify
from splatmerge.training.user_loss import Loss
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import progress_bar
from splatmerge.utils.seeding import derive

MAX_BAD_STEPS = 50  # non-finite losses in a row: more than a few bad views could explain

Record = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """The settings of a run that are not learning rates or schedules."""

    background: Colour = (0.0, 0.0, 0.0)
    seed: int = 0
    rasterizer: str = "native"
    autograd: bool = False  # use training/step.py even where the fused step could run
    loss: Loss | None = None  # the user's, in place of L1 + SSIM
    perceptual: PerceptualTerm | None = None
    audience: Audience | None = None  # whose viewers draw the steps

    def look(self, model: Gaussians, number: int) -> Look | None:
        """How a viewer draws `model` in step `number`; None for the model's own way."""
        return self.audience.look(model, derive(self.seed, "viewer", number)) if self.audience else None

    densify: Densify | None = None  # the user's, in place of each stage's own rule
    regulariser: Regulariser | None = None  # the user's, added to the loss


class Task(NamedTuple):
    """The views and options that all stages of a run share."""

    views: Views
    options: MergeOptions
    optimization: OptimizationOptions
    setup: Setup


class Progress(NamedTuple):
    """What one call of `Loop.advance` did. `count` is the number of Gaussians after it."""

    step: int
    loss: float  # the mean over the steps just taken
    count: int  # type: ignore[assignment]  # hides tuple.count
    records: list[Record]

    @property
    def loss_record(self) -> Record:
        return {"kind": "loss", "step": self.step, "loss": self.loss, "count": self.count}


class Stage(Protocol):
    """A part of a run with its own rows and optimiser: the work between steps, and each step's settings.

    Steps count from 1, through all stages. A subclass gives `act`, `next_action` and `rates` at least.
    """

    rows: Rows
    last_step: int
    round: MergeRound | None = None

    def act(self, step: int) -> list[Record]:
        """Do what is due once `step` steps have been taken, short of the stage's end."""

    def next_action(self, step: int) -> int:
        """The next step after `step` at which `act` must be called. An earlier one does no harm."""

    def rates(self, step: int) -> Rates:
        """The learning rates of `step`, with Adam's bias correction."""

    def before_step(self, step: int) -> None:
        """Quick work that need not wait for the device. It is done again if the step is."""
        return

    def end(self) -> list[Record]:
        """Do what is due after the last step."""
        return []

    def sh_degree(self, step: int) -> int:
        return self.rows.gaussians.sh_degree

    def gathers_stats(self, step: int) -> bool:
        return False

    def keeps_grain(self, step: int, steps: int) -> bool:
        """Whether the loss of `step` has the perceptual term, in a run that gives it so many `steps`."""
        return step > self.last_step - steps

    def state_dict(self) -> Record:
        raise TypeError(f"{type(self).__name__} cannot be saved part way")

    def load_state_dict(self, state: Record) -> None:
        raise TypeError(f"{type(self).__name__} cannot be resumed")


class Plan:
    """The stages of a run: just the one that it is given, unless a subclass starts others."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    @property
    def total_steps(self) -> int:
        """The run's length so far as it is known: a search by quality adds steps as it goes."""
        return self.stage.last_step

    def after_stage(self, step: int) -> list[Record]:
        """Put another stage in place of the one that has ended, or leave the run to end."""
        return []

    def state_dict(self) -> Record:
        return self.stage.state_dict()

    def load_state_dict(self, state: Record) -> None:
        self.stage.load_state_dict(state)


@lru_cache(maxsize=4)
def _view_order(seed: int, epoch: int, views: int) -> list[int]:
    return np.random.default_rng(derive(seed, "views", epoch)).permutation(views).tolist()


def position_rate(options: OptimizationOptions, extent: float, progress: float) -> float:
    """The positions' learning rate, which decays log-linearly as `progress` runs from 0 to 1."""
    return extent * decayed(options.position_lr_init, options.position_lr_final, progress)


class Loop:
    """Trains a plan's rows on `views`. All randomness follows from the seed and the step's number."""

    stepper: Stepper
    exposures: ExposureOptimiser | None = None  # without it, the cameras' exposures are held still

    def __init__(
        self, plan: Plan, views: Views, options: OptimizationOptions, setup: Setup, first_step: int = 0
    ) -> None:
        self.plan, self.views, self.options, self.setup = plan, views, options, setup
        self.step, self.done, self._bad_steps = first_step, False, 0
        self._alone = views.alone if isinstance(views, Surrounded) else ()
        self._choose_stepper()
        compile_all(self.gaussians.device)

    def _choose_stepper(self) -> None:
        """Take the fastest step, unless the run's settings need the autograd step."""
        model, field, views, setup = self.gaussians, self.gaussians.field, self.views, self.setup
        fused = setup.rasterizer == "native" and not setup.autograd
        fused &= not setup.regulariser or model.features is None  # their kernel takes no other gradient
        self._field = FieldOptimiser(field) if field else None
        around = views.surroundings if isinstance(views, Surrounded) else None
        if fused:
            self.stepper = fastest_stepper(model, self._field, around)
        else:
            self.stepper = AutogradStepper(setup.rasterizer, self._field, around)

    @property
    def gaussians(self) -> Gaussians:
        """The model as it stands; during a round, with none of its pairs merged yet."""
        return self.plan.stage.rows.gaussians

    @property
    def lineage(self) -> Lineage | None:
        """How `gaussians` descend from those that the loop began with, if it follows them."""
        return self.plan.stage.rows.lineage

    @property
    def total_steps(self) -> int:
        return self.plan.total_steps

    @property
    def count(self) -> int:
        return len(self.plan.stage.rows)

    def advance(self, until: int) -> Progress:
        """Take some steps, at least one if any are left, but none past step `until` or the end of a stage.

        What is due after a step is done just before the next, so a model that is saved or tested in
        between has not had its opacities reset or untrained Gaussians added.
        """
        stage, records, loss = self.plan.stage, [], 0.0
        if self.step < stage.last_step:
            records += stage.act(self.step)
            if self.gaussians.field and not self._field:
                self._choose_stepper()
            last = min(until, stage.last_step, self.step + self.stepper.STRIDE, stage.next_action(self.step))
            numbers = range(self.step + 1, max(last, self.step + 1) + 1)
            outcome = self.stepper.run(stage.rows, stage.round, numbers, self.describe)
            self.step = numbers[-1]
            loss = self._checked_loss(outcome, records)
        if self.step >= stage.last_step and not self.done:
            records += stage.end() + self.plan.after_stage(stage.last_step)
            self.done = self.plan.stage is stage
        return Progress(self.step, loss, self.count, records)

    def describe(self, number: int) -> Step:
        """The view and settings of step `number`. Each epoch takes every view once, in random order."""
        cameras, options, seed, stage = self.views.cameras, self.options, self.setup.seed, self.plan.stage
        stage.before_step(number)
        epoch, place = divmod(number - 1, len(cameras))
        view = _view_order(seed, epoch, len(cameras))[place]
        background = self.setup.background
        if options.random_background:
            red, green, blue, _ = derive(seed, "background", number).to_bytes(4, "little")
            background = (red / 255, green / 255, blue / 255)
        progress = number / max(options.iterations, 1)
        depth_weight = decayed(options.depth_l1_weight_init, options.depth_l1_weight_final, progress)
        learns = options.exposure_lr_init and self.exposures
        return Step(
            number,
            cameras[view],
            self.views.image(view),
            background,
            stage.rates(number),
            stage.sh_degree(number),
            options.lambda_dssim,
            catch_up=options.optimizer_type == "default",
            gather_stats=stage.gathers_stats(number),
            beta2=options.adam_beta2,
            loss=self.setup.loss,
            mask=mask_of(self.views, view),
            normal_weight=options.lambda_normal * (number > options.normal_iter),
            distortion_weight=options.lambda_dist * (number > options.dist_iter),
            depth_ratio=options.depth_ratio,
            alone=view in self._alone,
            inverse_depth=inverse_depth_of(self.views, view) if depth_weight else None,
            depth_weight=depth_weight,
            learn_exposure=partial(learns.update, view, number) if learns else None,
            rms_share=options.rms_share,
            look=self.setup.look(self.gaussians, number),
            regulariser=self.setup.regulariser,
            perceptual=self.setup.perceptual if stage.keeps_grain(number, options.perceptual_steps) else None,
        )

    def _checked_loss(self, outcome: Outcome, records: list[Record]) -> float:
        """The mean finite loss. Adds a record of skipped steps, and raises if too many come in a row."""
        good = [loss for loss in outcome.losses if math.isfinite(loss)]
        skipped, rejected = len(outcome.losses) - len(good), outcome.rejected_rows
        if skipped or rejected:
            records.append({"kind": "skipped", "step": self.step, "steps": skipped, "rows": rejected})
        for loss in outcome.losses:
            self._bad_steps = 0 if math.isfinite(loss) else self._bad_steps + 1
        if self._bad_steps >= MAX_BAD_STEPS:
            self._bad_steps = 0
            advice = (
                "Look for extreme colours in the model, or lower the learning rates."
                if self.setup.loss is None and self.setup.regulariser is None
                else "Your function or its gradient may divide by zero, or take the root or logarithm of it."
            )
            raise UserError(
                f"The loss has not been finite for {MAX_BAD_STEPS} steps, up to step {self.step}; they "
                f"changed nothing. {advice}"
            )
        return sum(good) / max(len(good), 1)

    def state_dict(self) -> Record:
        """All that is needed to resume, besides the Gaussians and the options."""
        return {
            "step": self.step,
            "done": self.done,
            "rows": self.plan.stage.rows.optimiser_state(),
            "lineage": self.lineage and self.lineage.state_dict(),
            "plan": self.plan.state_dict(),
            "field": self._field and self._field.state_dict(),
            "exposures": self.exposures and self.exposures.state_dict(),
        }

    def load_state_dict(self, state: Record) -> None:
        self.step, self.done = state["step"], state["done"]
        if state["rows"]:  # the checkpoint of a finished merge has none
            self.plan.stage.rows.load_optimiser_state(state["rows"])
        lineage = state.get("lineage")
        self.plan.stage.rows.lineage = lineage and Lineage.from_state(lineage, self.gaussians.device)
        self.plan.load_state_dict(state["plan"])
        if self._field:
            self._field.load_state_dict(state["field"])
        if self.exposures and state.get("exposures"):
            self.exposures.load_state_dict(state["exposures"])


def stepping(loop: Loop, label: str) -> Iterator[Progress]:
    """Run `loop` to its end under a progress bar."""
    with progress_bar(label, loop.total_steps, unit="step", initial=loop.step) as bar:
        while not loop.done:
            progress = loop.advance(loop.total_steps)
            bar.total = loop.total_steps
            bar.update(progress.step - bar.n, progress.loss, progress.count)
            yield progress


def finish(loop: Loop, label: str) -> float:
    """As `stepping`, for a caller that has nothing to do between steps. Returns the last loss."""
    losses = [progress.loss for progress in stepping(loop, label)]
    return losses[-1] if losses else 0.0
