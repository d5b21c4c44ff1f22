"""When each round of merging starts and ends, and how many Gaussians it must leave."""

from dataclasses import dataclass
from itertools import pairwise

from splatmerge.options.merge import DEFAULT_KEEP, MergeOptions
from splatmerge.utils.errors import UserError

LEARNING_SHARE = 0.85  # of a round, before its commit; the rest lets the model settle
FRONT_LOADING = 2.0  # early rounds remove more, while removal is cheap and steps are slow
LENGTHENING = 1.6  # later rounds get more steps: their decisions are the close ones
FREE_INTERVAL = 250  # steps in a round without a target: the mean of a default run


@dataclass(frozen=True)
class RoundSlot:
    """A round's place in the run. Each number counts the steps taken before that moment."""

    start: int
    commit: int
    end: int
    densify_end: int
    count: int | None  # after the commit; None if the round has no target

    def after(self, steps: int) -> "RoundSlot":
        """The same round in a stage that begins after `steps` steps."""
        moments = (self.start, self.commit, self.end, self.densify_end)
        start, commit, end, densify_end = (steps + moment for moment in moments)
        return RoundSlot(start, commit, end, densify_end, self.count)


def final_counts(options: MergeOptions, count: int) -> list[int | None]:
    """The count that each level of detail ends with, largest first; [None] if there is no target."""
    if targets := options.targets:
        if targets[0] > count:
            raise UserError(
                f"--target_points {targets[0]} is more than the model's {count} Gaussians. "
                "Merging only removes them: ask for fewer."
            )
        return [*targets]
    if options.keep is None and (options.merge_interval or options.merge_points_num):
        return [None]
    return [max(1, round(count * keep)) for keep in options.keep or (DEFAULT_KEEP,)]


def _slot(start: int, length: int, densify: int, steps: int, count: int | None) -> RoundSlot:
    end = min(start + length, steps)
    commit = start + round(LEARNING_SHARE * (end - start))
    return RoundSlot(start, commit, end, min(end + densify, steps), count)


def plan_rounds(options: MergeOptions, steps: int, count: int, target: int | None) -> list[RoundSlot]:
    """The rounds of a run of `steps` steps that takes `count` Gaussians to `target`."""
    densify = options.densify_interval
    phases = densify + options.optimize_interval
    if target is None:
        length = options.merge_interval or FREE_INTERVAL
        every = length + phases
        return [_slot(start, length, densify, steps, None) for start in range(0, max(steps, 1), every)]

    budget, rounds = int(options.merge_share * steps), options.merge_rounds
    if options.merge_interval:
        rounds = max(1, budget // (options.merge_interval + phases))
        starts = [index * options.merge_interval for index in range(rounds + 1)]
    else:
        rounds = min(rounds, 1 + (steps - budget) // phases) if phases else rounds
        starts = [round(budget * (index / rounds) ** LENGTHENING) for index in range(rounds + 1)]
    slots = []
    for index, (start, end) in enumerate(pairwise(starts)):
        share = 1 - (1 - (index + 1) / rounds) ** FRONT_LOADING
        last = index + 1 == rounds  # densifying after it would miss the target
        reached = target if last else max(target, round(count * (target / count) ** share))
        slots.append(_slot(start + index * phases, end - start, 0 if last else densify, steps, reached))
    return slots
