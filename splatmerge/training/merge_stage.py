"""One stage of a merging run: rounds of merging, optional densifying after each, and the final tuning."""

from splatmerge.evaluation.renders import Renders, are_renders
from splatmerge.kernels.adam import Rates
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.merging.round import MergeRound
from splatmerge.merging.schedule import RoundSlot, plan_rounds
from splatmerge.merging.strategies import MERGING, STRATEGIES, Request, strategy_of
from splatmerge.merging.trace import trace, traced_steps
from splatmerge.merging.unseen import unframed_share
from splatmerge.options.functions import with_functions
from splatmerge.options.merge import MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.scene.cameras import camera_extent
from splatmerge.scene.rows import Rows
from splatmerge.scene.views import Surrounded
from splatmerge.training.damping import damp, next_damping, warmth
from splatmerge.training.densify import densify, sort_in_space
from splatmerge.training.field_step import field_rate
from splatmerge.training.loop import Record, Setup, Stage, Task, position_rate
from splatmerge.training.user_densify import densify_by
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import quats_to_matrices, transposed_times
from splatmerge.utils.seeding import generator

SH_REST_SLOWDOWN = 5  # against the reference's 20: fewer Gaussians need more view dependence, and soon
# Over this last share of the steps the rates fall to that share of their value, to quiet Adam's noise.
COOLING_SHARE, COOLED = 0.3, 0.05
# The perceptual term needs some steps at the full rates, so cooling then takes only this share of its steps.
# But in fewer steps than this the noise does not die down, which would cost more than the term gains.
PERCEPTUAL_COOLING, LEAST_COOLING_STEPS = 0.6, 450
ROW_LIMIT = 1.1  # rendered rows per input row: merging should fit wherever training the input did
GREY = (0.5, 0.5, 0.5)  # scores are taken over this when the background is random
FREE_PAIR_SHARE = 0.1  # candidate pairs per Gaussian, when neither a target nor their number is given
REGROWTH_SHARE = 0.5  # of a round's merges, the most that densifying adds back, so the count still falls
# With more of the model than this outside a typical render, the views may miss what people will look at.
# With less, they surround an object, and what they do not show is inside it.
PLACE_SHARE = 0.45


def scoring_background(optimization: OptimizationOptions, setup: Setup) -> Colour:
    return GREY if optimization.random_background else setup.background


def merge_rates(
    options: MergeOptions, optimization: OptimizationOptions, step: int, means: float, factor: float = 1.0
) -> Rates:
    """A merge's learning rates at a stage's own `step`. `factor` scales those of the model but `means`."""
    return Rates(
        means=means,
        log_scales=factor * optimization.scaling_lr,
        quats=factor * optimization.rotation_lr,
        opacity_logits=factor * optimization.opacity_lr,
        sh_dc=factor * optimization.feature_lr,
        sh_rest=factor * optimization.sh_rest_lr(SH_REST_SLOWDOWN),
        merge_weights=options.merge_weight_lr,
        features=factor * optimization.feature_lr,
        field=factor * field_rate(step, optimization.net_lr, optimization.net_lr_step),
        means_by_size=factor * options.position_lr_by_size,
    ).corrected(step, optimization.adam_beta2)


def turn_moments(rows: Rows) -> None:
    """Convert the positions' moments from the world's axes to each Gaussian's own."""
    axes = quats_to_matrices(rows.gaussians.quats)
    rows.first.means = transposed_times(axes, rows.first.means)
    rows.second.means = transposed_times(axes.square(), rows.second.means)


class MergeStage(Stage):
    """Takes `rows` to `target` in the `--iterations` steps after step `origin`, with a fresh optimiser."""

    def __init__(self, rows: Rows, origin: int, target: int | None, task: Task) -> None:
        self.rows = rows
        self.views, options, self.optimization, self.setup = task
        self.options = with_functions(options, self.optimization.params)
        self.extent, self.steps = camera_extent(self.views.cameras), self.optimization.iterations
        self.strategy = strategy_of(self.options, self.steps)
        reduces_renders = target != len(rows) and are_renders(self.views)
        self._guessed = reduces_renders and unframed_share(rows.gaussians, self.views.cameras) > PLACE_SHARE
        self._begun = 0  # rounds
        self._count_before = len(rows)  # the latest round
        self._regrowth = 0  # rows that the current densify phase may still add
        self._schedule(origin, len(rows), target)

    def _schedule(self, origin: int, count: int, target: int | None) -> None:
        self.origin, self.last_step = origin, origin + self.steps
        self._starting_count, self._target = count, target
        self.slots = [slot.after(origin) for slot in plan_rounds(self.options, self.steps, count, target)]

    def act(self, step: int) -> list[Record]:
        records = self._traces(step)
        if step == self.origin:
            sort_in_space(self.rows)
        if self.round is not None and step == self.round.rules.last_step:
            learned, self.round = self.round.commit(self.rows), None
            records.append(self._close(step, learned))
        if step in self._densify_steps():
            records.append(self._densify(step))
        while self._begun < len(self.slots) and self.slots[self._begun].start == step:
            self._begun += 1
            self._begin(self.slots[self._begun - 1])
            if self.round is None:
                records.append(self._close(step, {}))
            records += self._traces(step)
        if self._guessed and step > self.origin and step == self._next_damping(step - 1):
            for rows in self._all_rows():
                damp(rows, step, self.origin)
        return records

    def end(self) -> list[Record]:
        return self.act(self.last_step)

    def _traced_steps(self) -> list[int]:
        return traced_steps(self.round.rules) if self.round and self.options.trace_pairs else []

    def _traces(self, step: int) -> list[Record]:
        if self.round is None or step not in self._traced_steps():
            return []
        record = {"kind": "pairs", "round": self._begun, "step": step}
        return [record | trace(self.round, step, self.options.trace_pairs)]

    def _all_rows(self) -> tuple[Rows, ...]:
        return (self.rows, self.round.merged_rows) if self.round else (self.rows,)

    def _next_damping(self, step: int) -> int:
        return self.origin + next_damping(step - self.origin)

    def _begin(self, slot: RoundSlot) -> None:
        self._count_before = count = len(self.rows)
        if slot.count is None:
            wanted = self.options.merge_points_num or max(1, int(FREE_PAIR_SHARE * count))
            quota = min(wanted, count // 2)
        else:
            quota = count - slot.count
        if quota > 0:
            request = Request(
                quota=quota,
                free=slot.count is None,
                step=slot.start,
                learning_steps=slot.commit - slot.start,
                cameras=self.views.cameras,
                background=scoring_background(self.optimization, self.setup),
                seed=self.setup.seed,
                options=self.options,
                row_limit=int(ROW_LIMIT * self._starting_count),
                views=self.views,
                rough=self._scores_roughly(),
                guessed=self._guessed,
            )
            self.round = self.strategy(self.rows, request)
            self._check_round(count - quota)

    def _scores_roughly(self) -> bool:
        """Whether scores may come from few views: only if decisions are learned, on every photo.

        Against a model's own renders the loss would show, and a block's surroundings hide what is newly seen.
        """
        decides = self.strategy is STRATEGIES["learned"] and not self.options.no_decision_mask
        thorough = self.slots[-1].commit - self.origin >= len(self.views.cameras)
        return decides and thorough and not isinstance(self.views, (Renders, Surrounded))

    def _check_round(self, wanted: int) -> None:
        if not isinstance(self.round, MergeRound) and (self.round is not None or len(self.rows) != wanted):
            raise UserError(
                f"The strategy left {len(self.rows):,} Gaussians where {wanted:,} were due. It must remove "
                "request.quota of them by rows.rearrange and return None, or return a MergeRound."
            )

    def _close(self, step: int, learned: Record) -> Record:
        """The record of the round that has just changed the count."""
        removed = self._count_before - len(self.rows)
        self._regrowth = int(REGROWTH_SHARE * removed)
        pruned = learned.get("pruned", 0) if learned or self.strategy in MERGING else removed
        counts = {name: learned.get(name, 0) for name in ("pairs", "merged", "kept")}  # the mask's own
        counts |= {"merged_at_once": removed - pruned - counts["merged"], "pruned": pruned}
        record = {"kind": "round", "round": self._begun, "step": step, **counts, "count": len(self.rows)}
        unlearned = {"temperature": None, "decision_shift": 0.0, "weight_shift": 0.0}
        return record | unlearned | learned | counts

    def _densify_steps(self) -> range:
        """The steps that densify after the latest round: its densify phase's last, and each interval back."""
        if not self._begun:
            return range(0)
        slot = self.slots[self._begun - 1]
        # None at the stage's very end: new rows need steps to settle.
        last = slot.densify_end if slot.densify_end < self.last_step else slot.end
        return range(last, slot.end, -self.optimization.densification_interval)

    def _densify(self, step: int) -> Record:
        options = self.optimization
        share = self._regrowth // (self._densify_steps().index(step) + 1)
        if rule := self.setup.densify:
            added = densify_by(rule, self.rows, step, share, self.views, options, self.setup.seed)
        else:
            random = generator(self.setup.seed, "split", step, self.rows.gaussians.device)
            split_above = options.percent_dense * self.extent
            added = densify(self.rows, step, options.densify_grad_threshold, split_above, random, share)
        self._regrowth -= added
        return {"kind": "densify", "step": step, "added": added, "count": len(self.rows)}

    def next_action(self, step: int) -> int:
        due = [self.last_step, *self._densify_steps(), *(slot.start for slot in self.slots[self._begun :])]
        if self.round is not None:
            due += [self.round.rules.last_step, *self._traced_steps()]
        if self._guessed:
            due.append(self._next_damping(step))
        return min(later for later in due if later > step)

    def rates(self, step: int) -> Rates:
        options, step = self.optimization, step - self.origin
        share = COOLING_SHARE
        if options.perceptual_steps:
            cooling = max(PERCEPTUAL_COOLING * options.perceptual_steps, LEAST_COOLING_STEPS)
            share = min(share, cooling / self.steps)
        factor = min(1.0, COOLED + (1 - COOLED) * (1 - step / self.steps) / share)
        means = position_rate(options, self.extent, step / min(self.steps, options.position_lr_max_steps))
        warm = warmth(step) if self._guessed else 1
        return merge_rates(self.options, options, step, warm * means, warm * factor)

    def gathers_stats(self, step: int) -> bool:
        slot = self.slots[self._begun - 1]
        return slot.end < step <= slot.densify_end

    def state_dict(self) -> Record:
        return {
            "origin": self.origin,
            "starting_count": self._starting_count,
            "target": self._target,
            "begun": self._begun,
            "count_before": self._count_before,
            "regrowth": self._regrowth,
            "own_axes": True,
            "guessed": self._guessed,
            "round": None if self.round is None else self.round.state_dict(),
        }

    def load_state_dict(self, state: Record) -> None:
        self._schedule(state["origin"], state["starting_count"], state["target"])
        self._begun, self._count_before = state["begun"], state["count_before"]
        self._regrowth, self._guessed = state["regrowth"], state.get("guessed", False)
        self.round = state["round"] and MergeRound.from_state(state["round"], self.rows.gaussians)
        if "own_axes" not in state and self.options.position_lr_by_size:  # stored along the world's axes
            for rows in self._all_rows():
                turn_moments(rows)
