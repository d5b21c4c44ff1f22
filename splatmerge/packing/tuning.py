"""Training while values are held at what a file will store, so that the others make up for the rounding."""

import math
from abc import abstractmethod
from dataclasses import replace

import torch

from splatmerge.evaluation.quality import evaluate
from splatmerge.kernels.adam import Rates
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.packing.budget import TRIAL_VIEWS, PackJob
from splatmerge.packing.quantiser import Quantiser
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import compressed_ply, decode
from splatmerge.scene.rows import Rows
from splatmerge.scene.views import sample_views
from splatmerge.training.loop import Loop, Plan, Record, Stage, finish

FREEZINGS = 60
MIN_STRIDE, MAX_STRIDE = 8, 200  # Adam takes about 8 steps to follow a change; FROZEN outlasts 200
FIRST_RATE, LAST_RATE = 0.4, 0.1  # as shares of the options' learning rates
POSITION_RATE = 0.005  # of a Gaussian's width along each of its axes
REST_RATE = 0.6  # of --feature_lr: a palette entry averages the noise of many rows, so it can go fast
FROZEN = 1e36  # as Adam's second moment, this makes a value's steps vanish in every stepper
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
SHARING_STEPS = 16  # between updates of the palette; its rows drift apart meanwhile


class FreezingStage(Stage):
    """Gentle training in which, every few steps, `freeze` chooses the values that may no longer move."""

    def __init__(self, gaussians: Gaussians, options: OptimizationOptions, steps: int) -> None:
        self.rows, self.options = Rows.fresh(gaussians), options
        self.last_step = steps
        self.stride = min(max(steps // FREEZINGS, MIN_STRIDE), MAX_STRIDE)

    @abstractmethod
    def freeze(self, progress: float) -> None:
        """Hold still the values that are due at this share of the run: set their second moments to FROZEN."""

    def act(self, step: int) -> list[Record]:
        if step % self.stride == 0:
            self.freeze((step + self.stride) / self.last_step)
        return []

    def end(self) -> list[Record]:
        self.freeze(1.0)
        return []

    def next_action(self, step: int) -> int:
        return step + self.stride - step % self.stride

    def keeps_grain(self, step: int, steps: int) -> bool:
        """Always: steps without the term would smooth the grain away, and freeze the shapes that way."""
        return steps > 0

    def rates(self, step: int) -> Rates:
        options, factor = self.options, FIRST_RATE + (LAST_RATE - FIRST_RATE) * step / self.last_step
        return Rates(
            means=0.0,
            log_scales=factor * options.scaling_lr,
            quats=factor * options.rotation_lr,
            opacity_logits=factor * options.opacity_lr,
            sh_dc=factor * options.feature_lr,
            sh_rest=factor * options.feature_lr * REST_RATE,
            means_by_size=factor * POSITION_RATE,
        ).corrected(step, options.adam_beta2)


class Freezing(FreezingStage):
    """Fixes each attribute to its codes over that attribute's share of the run, rows in random order."""

    def __init__(
        self, quantiser: Quantiser, options: OptimizationOptions, steps: int, size: float | None
    ) -> None:
        super().__init__(quantiser.gaussians, options, steps)
        self.quantiser, self.size = quantiser, size
        count, random, device = len(self.rows), quantiser.random, self.rows.gaussians.device
        self.orders = {name: torch.randperm(count, generator=random, device=device) for name in WINDOWS}
        self.fixed = dict.fromkeys(WINDOWS, 0)  # how many rows, from the start of their order
        self.learns_entries = quantiser.palette is not None

    def freeze(self, progress: float) -> None:
        self.share_entries()
        quantiser, second = self.quantiser, self.rows.second
        for name, (start, end) in WINDOWS.items():
            due = math.floor(len(self.rows) * min(1, max(0, (progress - start) / (end - start))))
            if due > self.fixed[name]:
                rows = self.orders[name][self.fixed[name] : due]
                if name == "labels":
                    quantiser.assign_labels(rows)
                else:
                    if not self.fixed[name]:
                        self._begin(name)
                    quantiser.rounders[name].fix(rows)
                self.fixed[name] = due
        for name, rounder in quantiser.rounders.items():
            rounder.attribute.of(second)[self.orders[name][: self.fixed[name]]] = FROZEN
        learned = quantiser.palette.entries.shape[1] if quantiser.palette and self.learns_entries else 0
        second.sh[self.orders["labels"][: self.fixed["labels"]], 1 + learned :] = FROZEN

    def _begin(self, name: str) -> None:
        """Choose an attribute's steps, for the values as they are now."""
        quantiser = self.quantiser
        if name == "colour" and (palette := quantiser.palette):
            coded, self.learns_entries = quantiser.coded(), False
            palette.entries, palette.step = coded.entries * coded.entry_step, coded.entry_step
            quantiser.apply_palette(self.orders["labels"])
        if name not in SIZE_TOLERANCES:
            quantiser.set_price(quantiser.price, [name])
            return
        for other, rounder in quantiser.rounders.items():
            rounder.round(self.orders[other][self.fixed[other] :])
        quantiser.reorder()
        if self.size:
            names = [other for other in quantiser.rounders if not self.fixed[other]]
            growth = GROWTH * (self.last_step > 0 and name != "colour")
            quantiser.fit(self.size * (1 - growth), SIZE_TOLERANCES[name], names)

    def before_step(self, step: int) -> None:
        if step % SHARING_STEPS == 0:
            self.share_entries()

    def share_entries(self) -> None:
        """Move each entry as Adam would for the summed gradient of its rows, and hand it back to them."""
        palette = self.quantiser.palette
        if palette is None or not self.learns_entries:
            return
        rows, used = self.orders["labels"][: self.fixed["labels"]], slice(1, 1 + palette.entries.shape[1])
        labels, squares = palette.labels[rows], self.rows.second.sh[rows, used]
        pulls = (self.rows.gaussians.sh[rows, used] - palette.entries[labels]) * squares.sqrt()
        pulls, squares = (
            torch.zeros_like(palette.entries).index_add_(0, labels, v) for v in (pulls, squares)
        )
        palette.entries += pulls * (squares + 1 / FROZEN).rsqrt()
        self.rows.gaussians.sh[rows, used] = palette.entries[labels]


def tune(job: PackJob, quantiser: Quantiser, steps: int, size: float | None) -> None:
    """Train the quantiser's model until every value has its code, and the file has about `size` bytes."""
    stage = Freezing(quantiser, job.options, steps, size)
    finish(Loop(Plan(stage), job.views, job.options, job.setup), "pack")


class _HeldPositionsAndBands(FreezingStage):
    """For compressed PLY: positions and higher bands keep the file's rounding, and the rest adapt."""

    def freeze(self, progress: float) -> None:
        self.rows.second.means.fill_(FROZEN)
        self.rows.second.sh[:, 1:] = FROZEN


def tuned_for_chunks(job: PackJob, gaussians: Gaussians, steps: int) -> Gaussians:
    """The model trained with its positions and higher bands as the file rounds them, if that is better."""

    def as_read(model: Gaussians) -> Gaussians:
        stored = decode(job.written(model), job.suffix).rebased(model.origin).to(model.device)
        screen_filter: dict = {"antialiased": model.antialiased, "filter_variance": model.filter_variance}
        return replace(stored, metadata=model.metadata, **screen_filter)

    def error(model: Gaussians) -> float:
        views = sample_views(job.views, TRIAL_VIEWS[model.device.type])
        stored, audience = as_read(model), job.setup.audience
        shown = [viewer.shown(stored, job.suffix) for viewer in audience.viewers] if audience else [stored]
        return sum(evaluate(one, views, job.setup.background, job.setup.rasterizer).l1 for one in shown)

    # Written with these same positions, in this same order, it keeps its chunks and their codes.
    stage = _HeldPositionsAndBands(as_read(gaussians), job.options, steps)
    finish(Loop(Plan(stage), job.views, job.options, job.setup), "pack")
    places = torch.from_numpy(compressed_ply.file_order(gaussians).argsort()).to(gaussians.device)
    return min(gaussians, replace(stage.rows.gaussians.select(places), means=gaussians.means), key=error)
