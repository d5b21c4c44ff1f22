"""The two recipes.

Plain training follows the reference 3DGS code, whose values are the options' own defaults. Every run that
reduces a model takes `MERGE_DEFAULTS` for its loss and rates, and `schedule` for its length and its rounds.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from splatmerge.options.merge import DEFAULT_KEEP, MOST_ROUNDS, MOST_ROUNDS_SHARE, MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.options.parser import group_of


class Source(Enum):
    """What a run learns from."""

    PHOTOS = "photos"
    RENDERS = "renders of the input"
    PATCH = "renders of one patch of a block"  # a scene may have hundreds, so each gets little


class Work(NamedTuple):
    """How much a run does by default."""

    steps: int
    most_steps: int  # for very many pixels for each Gaussian
    pack_steps: int
    perceptual_steps: int  # the last ones, which have the term under --perceptual
    renders: tuple[int, int] | None = None  # the fewest to learn from, and their longer side in pixels
    instant_renders: tuple[int, int] | None = None  # likewise, in a run that only scores and takes no step


# This table is all that a device changes. A step costs a CPU many tens of times what it costs a GPU.
WORK = {
    ("cuda", Source.PHOTOS): Work(5000, 30_000, 12_000, 2500),
    ("cuda", Source.RENDERS): Work(10_000, 10_000, 3000, 2500, (768, 640), (256, 640)),
    ("cuda", Source.PATCH): Work(1200, 1200, 500, 600, (128, 640), (32, 640)),
    ("cpu", Source.PHOTOS): Work(5000, 5000, 1000, 150),
    ("cpu", Source.RENDERS): Work(1500, 1500, 96, 150, (128, 400), (16, 320)),
    ("cpu", Source.PATCH): Work(1200, 1200, 96, 100, (128, 400), (8, 320)),
}
AMPLE_PIXELS = 200  # for each Gaussian that is kept: up to here, more steps gain nothing on new views
STEP_EXPONENT = 2 / 3  # beyond that, four times the steps at eight times the pixels
STEP_UNIT = 100
BUDGET_STEPS = 3  # times as many under a byte budget, where only steps can still buy quality
# Renders are cheap, so a result of more Gaussians than this gets more: steps and views by the root of the
# ratio, up to MOST_BREADTH times, and larger views by this power of that.
AMPLE_KEPT, MOST_BREADTH, SIZE_EXPONENT = 200_000, 3.0, 0.4
BYTES_EACH = 8.5  # that a Gaussian takes under a byte budget, about, in a format that codes entropy
TUNING_STEPS = 4000  # after the rounds: in a short run these are worth more than longer rounds
LEAST_ROUNDS_STEPS = 1000  # that the rounds still get together, if that is within their share
ROUND_STEPS = 300  # that a round needs to learn its decisions
PERCEPTUAL_SHARE = 0.5  # of a run's steps, at most, so that the term comes after the rounds
PERCEPTUAL_PACKING = 2  # steps of packing at most, for each of `perceptual_steps`: the term makes them dear

GROWING_RUN_STEPS = 21_000  # of training to a size, growth included
GROWTH_SHARE = 1 / 3  # of those steps
GROWTH_INTERVALS = 18  # a densification follows each but the last, which settles the newest Gaussians


def schedule(
    device: str,
    source: Source,
    given: Mapping[str, Any],
    pixels_each: float = 0,
    grows: bool = False,
    count: int = 0,
) -> dict[str, Any]:
    """The steps, rounds and views of a run that reduces, by option name. The user's `given` values stand.

    `device` is cuda or cpu. `pixels_each` is the training views' pixels for each Gaussian of the result,
    if that is known. A run that `grows` starts from seed points, and merges once it has passed its size.
    `count` is the input's Gaussians.
    """
    work, effort = WORK[device, source], given.get("effort", 1)
    if source is Source.RENDERS:
        work = _for_result_of(work, _kept(given, count))
    wanted = STEP_UNIT * round(work.steps * (pixels_each / AMPLE_PIXELS) ** STEP_EXPONENT / STEP_UNIT)
    wanted = max(work.steps, wanted) * (BUDGET_STEPS if given.get("max_bytes") else 1)
    usual = GROWING_RUN_STEPS if grows else min(wanted, work.most_steps)
    steps = given.get("iterations", max(1, round(effort * usual)))
    values: dict[str, Any] = {"iterations": steps}
    pack_steps = work.pack_steps
    if given.get("perceptual"):
        pack_steps = min(pack_steps, PERCEPTUAL_PACKING * work.perceptual_steps)
        values["perceptual_iterations"] = perceptual_steps(device, source, steps, effort)
    values["pack_iterations"] = max(1, round(effort * pack_steps)) if steps else 0
    if renders := work.renders if steps else work.instant_renders:
        values["teacher_views"], values["teacher_size"] = renders
    if grows:
        values |= _growth(steps, given.get("densify_until_iter", round(GROWTH_SHARE * steps)))
    values |= rounds_within(steps - values.get("densify_until_iter", 0), given.get("merge_share"))
    return {name: given.get(name, value) for name, value in values.items()}


def _kept(given: Mapping[str, Any], count: int) -> float:
    """About how many of `count` Gaussians the largest result will have."""
    if budget := given.get("max_bytes"):
        return min(count, budget / BYTES_EACH)
    options = group_of(MergeOptions, given)
    return max(options.targets or [count * keep for keep in options.keep or (DEFAULT_KEEP,)])


def _for_result_of(work: Work, kept: float) -> Work:
    """The `work` on renders, raised for a result of so many Gaussians."""
    assert work.renders is not None
    breadth, (views, size) = min(max(1, kept / AMPLE_KEPT) ** 0.5, MOST_BREADTH), work.renders
    steps = STEP_UNIT * round(breadth * work.steps / STEP_UNIT)
    renders = round(breadth * views), round(breadth**SIZE_EXPONENT * size)
    return work._replace(
        steps=steps, most_steps=steps, pack_steps=round(breadth * work.pack_steps), renders=renders
    )


def perceptual_steps(device: str, source: Source, steps: int, effort: float = 1) -> int:
    """How many of a run's `steps` have the perceptual term by default."""
    return max(1, round(min(effort * WORK[device, source].perceptual_steps, PERCEPTUAL_SHARE * steps)))


def rounds_within(steps: int, share: float | None = None) -> dict[str, Any]:
    """`merge_rounds` for a merge of so many `steps`, and `merge_share` if no `share` is given."""
    if share is None:
        share = min(MOST_ROUNDS_SHARE, max(LEAST_ROUNDS_STEPS, steps - TUNING_STEPS) / max(steps, 1))
    rounds = min(max(1, round(share * steps) // ROUND_STEPS), MOST_ROUNDS)
    return {"merge_share": share, "merge_rounds": rounds}


def _growth(steps: int, growth_steps: int) -> dict[str, int]:
    """When densification and the surfels' losses start and end, in proportion to the length of the run."""
    reference = OptimizationOptions()
    return {
        "densify_from_iter": 0,
        "densify_until_iter": growth_steps,
        "densification_interval": max(1, -(-growth_steps // GROWTH_INTERVALS)),
        "normal_iter": reference.normal_iter * steps // reference.iterations,
        "dist_iter": reference.dist_iter * steps // reference.iterations,
    }
