"""Training while the values are fixed to their codes, a few at a time, so that the rest make up for them."""

import math

import torch

from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.merging.round import MergeRound
from splatmerge.packing.quantiser import Quantiser
from splatmerge.scene.cameras import Views
from splatmerge.scene.rows import Rows
from splatmerge.submodules.adam import Rates
from splatmerge.training.loop import Loop, Record, Setup
from splatmerge.training.step import Step
from splatmerge.utils.progress import progress_bar

# The shares of the run over which each part is fixed. What is fixed last makes up for the most.
WINDOWS = {
    "labels": (0.0, 0.4),
    "means": (0.05, 0.6),
    "quats": (0.1, 0.65),
    "log_scales": (0.3, 0.75),
    "opacity": (0.4, 0.8),
    "colour": (0.8, 0.97),
}
SIZE_TOLERANCES = {"log_scales": 0.005, "colour": 0.002}  # before these, the price is corrected by the size
GROWTH = 0.01  # of a file's size, as training spreads the values that are still free
STAGES = 60
MIN_STAGE_STEPS = 8  # Adam takes about this long to follow a change
SHARING_STEPS = 16  # between updates of the palette; its rows drift apart meanwhile
FIRST_RATE, LAST_RATE = 0.4, 0.1  # as shares of the options' learning rates
POSITION_RATE = 0.005  # of a Gaussian's width along each of its axes
REST_RATE = 0.6  # of --feature_lr: an entry averages the noise of many rows, so it can go fast
FROZEN = 1e36  # as Adam's second moment, this makes a value's steps vanish in every stepper


class Freezing:
    """The loop's plan. The steps are cut into stages, before each of which some more values are fixed."""

    round: MergeRound | None = None

    def __init__(
        self, quantiser: Quantiser, options: OptimizationOptions, steps: int, size: float | None
    ) -> None:
        self.quantiser, self.options, self.size = quantiser, options, size
        self.rows = Rows.fresh(quantiser.gaussians)
        self.total_steps = self.stage_end = steps
        self.stride = max(steps // STAGES, MIN_STAGE_STEPS)
        count, device = len(self.rows), self.rows.gaussians.device
        self.turns = {
            name: torch.randperm(count, generator=quantiser.random, device=device) for name in WINDOWS
        }
        self.fixed = dict.fromkeys(WINDOWS, 0)  # how many rows, from the start of their turns
        self.learns_entries = quantiser.palette is not None

    def act(self, step: int) -> list[Record]:
        if step % self.stride == 0:
            self.freeze((step + self.stride) / self.total_steps)
        return []

    def end_stage(self) -> tuple[list[Record], bool]:
        self.freeze(1.0)
        return [], True

    def next_action(self, step: int) -> int:
        return step + self.stride - step % self.stride

    def freeze(self, progress: float) -> None:
        """Fix what is due by this share of the run."""
        self.share_entries()
        quantiser, second = self.quantiser, self.rows.second
        for name, (start, end) in WINDOWS.items():
            due = math.floor(len(self.rows) * min(1, max(0, (progress - start) / (end - start))))
            if due > self.fixed[name]:
                rows = self.turns[name][self.fixed[name] : due]
                if name == "labels":
                    quantiser.tie(rows)
                else:
                    if not self.fixed[name]:
                        self._begin(name)
                    quantiser.rounders[name].fix(rows)
                self.fixed[name] = due
        for name, rounder in quantiser.rounders.items():  # again each time, as the moments decay
            rounder.attribute.of(second)[self.turns[name][: self.fixed[name]]] = FROZEN
        learned = quantiser.palette.entries.shape[1] if quantiser.palette and self.learns_entries else 0
        second.sh[self.turns["labels"][: self.fixed["labels"]], 1 + learned :] = FROZEN

    def _begin(self, name: str) -> None:
        """Choose an attribute's steps, for the values as they are now."""
        quantiser = self.quantiser
        if name == "colour" and (palette := quantiser.palette):
            coded, self.learns_entries = quantiser.coded(), False
            palette.entries, palette.step = coded.entries * coded.entry_step, coded.entry_step
            quantiser.hand_out(self.turns["labels"])
        if name not in SIZE_TOLERANCES:
            quantiser.set_price(quantiser.price, [name])
            return
        for other, rounder in quantiser.rounders.items():
            rounder.round(self.turns[other][self.fixed[other] :])
        quantiser.reorder()
        if self.size:
            names = [other for other in quantiser.rounders if not self.fixed[other]]
            growth = GROWTH * (self.total_steps > 0 and name != "colour")
            quantiser.fit(self.size * (1 - growth), SIZE_TOLERANCES[name], names)

    def share_entries(self) -> None:
        """Move each entry as Adam would for the summed gradient of its rows, and hand it back to them."""
        palette = self.quantiser.palette
        if palette is None or not self.learns_entries:
            return
        rows, used = self.turns["labels"][: self.fixed["labels"]], slice(1, 1 + palette.entries.shape[1])
        labels, squares = palette.labels[rows], self.rows.second.sh[rows, used]
        pulls = (self.rows.gaussians.sh[rows, used] - palette.entries[labels]) * squares.sqrt()
        pulls, squares = (
            torch.zeros_like(palette.entries).index_add_(0, labels, v) for v in (pulls, squares)
        )
        palette.entries += pulls * (squares + 1 / FROZEN).rsqrt()
        self.rows.gaussians.sh[rows, used] = palette.entries[labels]

    def rates(self, step: int) -> Rates:
        options, factor = self.options, FIRST_RATE + (LAST_RATE - FIRST_RATE) * step / self.total_steps
        return Rates(
            means=0.0,
            log_scales=factor * options.scaling_lr,
            quats=factor * options.rotation_lr,
            opacity_logits=factor * options.opacity_lr,
            sh_dc=factor * options.feature_lr,
            sh_rest=factor * options.feature_lr * REST_RATE,
            means_by_size=factor * POSITION_RATE,
        ).corrected(step, options.adam_beta2)

    def sh_degree(self, step: int) -> int:
        return self.rows.gaussians.sh_degree

    def gathers_stats(self, step: int) -> bool:
        return False

    def state_dict(self) -> Record:
        raise TypeError("packing cannot be saved part way")

    def load_state_dict(self, state: Record) -> None:
        raise TypeError("packing cannot be resumed")


class FreezingLoop(Loop):
    plan: Freezing

    def describe(self, number: int) -> Step:
        """Steppers ask for a step just before they take it, so this is the moment between two steps."""
        if number % SHARING_STEPS == 0:
            self.plan.share_entries()
        return super().describe(number)


def finish(loop: Loop, label: str) -> None:
    """Run a loop to its end, with a progress bar."""
    with progress_bar(label, loop.total_steps, unit="step") as bar:
        while not loop.done:
            before, progress = loop.step, loop.advance(loop.total_steps)
            bar.update(progress.step - before, progress.loss, progress.count)


def tune(
    quantiser: Quantiser,
    views: Views,
    setup: Setup,
    options: OptimizationOptions,
    steps: int,
    size: float | None,
) -> None:
    """Train the quantiser's model until every value has its code, and the file has about `size` bytes."""
    finish(FreezingLoop(Freezing(quantiser, options, steps, size), views, options, setup), "pack")
