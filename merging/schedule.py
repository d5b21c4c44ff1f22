"""When rounds happen, and the count that each must reach."""

from dataclasses import dataclass

from arguments.merge import MergeOptions
from utils.errors import UserError

DEFAULT_KEEP = 0.1
MERGING_SHARE = 0.5  # of the steps; the rest tune the final Gaussians
LEARNING_SHARE = 0.7  # of a round, before its commit; the rest lets the model settle
FRONT_LOADING = 1.5  # early rounds remove more, while removal is cheap and steps are dear
FREE_INTERVAL = 250  # steps in a round without a target, as in a default run


@dataclass(frozen=True)
class RoundSlot:
    """A round's place in the run. Each number counts the steps taken before that moment."""

    start: int
    commit: int
    end: int
    densify_end: int
    count: int | None  # after the commit; None if the round has no target


def final_count(options: MergeOptions, count: int) -> int | None:
    """The count that the run ends with; None if rounds just repeat."""
    if options.target_points is not None:
        if options.target_points > count:
            raise UserError(
                f"--target_points {options.target_points} is more than the model's {count} Gaussians. "
                "Merging only removes them: ask for fewer."
            )
        return options.target_points
    if options.keep is None and (options.merge_interval or options.merge_points_num):
        return None
    return max(1, round(count * (options.keep or DEFAULT_KEEP)))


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
        return [
            _slot(start, length, densify, steps, None) for start in range(0, max(steps, 1), length + phases)
        ]

    budget = int(MERGING_SHARE * steps)
    length = options.merge_interval or budget // options.merge_rounds
    rounds = options.merge_rounds
    if options.merge_interval:
        rounds = max(1, budget // (length + phases))
    elif phases:
        rounds = max(1, min(rounds, steps // (length + phases)))
    slots = []
    for index in range(1, rounds + 1):
        share = 1 - (1 - index / rounds) ** FRONT_LOADING
        last = index == rounds  # densifying after it would miss the target
        reached = target if last else max(target, round(count * (target / count) ** share))
        slots.append(_slot((index - 1) * (length + phases), length, 0 if last else densify, steps, reached))
    return slots
