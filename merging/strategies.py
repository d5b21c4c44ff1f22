"""The ways of removing a given number of Gaussians.

A strategy takes the rows and a `Request`. It either removes `quota` rows at once and returns None, or
returns a `MergeRound`, which the loop trains and then commits. Add one to STRATEGIES to offer it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from arguments.merge import MergeOptions
from merging.decision import START_SPREAD
from merging.merged import MergedGaussians, starting_logits
from merging.pairs import Pairs, cheapest_pairs, random_pairs
from merging.round import MergeRound, RoundRules, offspring, replace_pairs
from merging.score import mean_colours, pixel_size, score
from scene.cameras import Camera
from scene.gaussians import Gaussians
from scene.rows import Rows
from submodules.fused_step import MAX_LOGIT
from submodules.rasterizer import Colour
from utils.seeding import generator

CANDIDATES_PER_MERGE = 3  # leaves the decisions a real choice
MAX_PAIRED_SHARE = 0.45  # pairs per Gaussian; the last few of a matching are poor ones
MAX_MERGED_SHARE = 0.42  # merges per Gaussian in one pass; a larger quota takes several
LEGACY_SCALE_DIVISOR = 0.8
LEGACY_MAX_LOG_SCALE = 20.0  # dividing a positive logarithm round after round would overflow
MIN_QUAT_LENGTH = 1e-3  # below this, q and −q have cancelled


@dataclass(frozen=True)
class Request:
    """One round's task."""

    quota: int  # rows to remove, below the count; with `free`, the candidate pairs
    free: bool  # the learned decisions set the count
    step: int  # steps taken so far
    learning_steps: int
    cameras: Sequence[Camera]
    background: Colour
    seed: int
    options: MergeOptions


def _pass_limit(rows: Rows) -> int:
    return max(1, int(MAX_MERGED_SHARE * len(rows)))


def _passes(rows: Rows, quota: int) -> list[int]:
    """Merges in each pass: one pass can at best halve the count."""
    passes, count = [], len(rows)
    while quota > 0:
        passes.append(min(quota, max(1, int(MAX_MERGED_SHARE * count))))
        quota, count = quota - passes[-1], count - passes[-1]
    return passes


def _candidates(rows: Rows, request: Request, count: int) -> tuple[Pairs, torch.Tensor, float]:
    """The cheapest `count` pairs and their starting weight logits."""
    gaussians = rows.gaussians
    scores = score(gaussians, request.cameras, request.background)
    pixel = pixel_size(gaussians.means, request.cameras)
    pairs = cheapest_pairs(
        gaussians, mean_colours(gaussians, request.cameras), scores, pixel, request.options.merge_neighbours
    )[:count]
    return pairs, starting_logits(pairs, scores), pixel


def _merge_all(rows: Rows, parents: torch.Tensor, merged: Gaussians) -> None:
    everything = torch.arange(len(parents), device=parents.device)
    replace_pairs(rows, parents, offspring(rows, merged, parents[:, 0]), everything)


def prune(rows: Rows, request: Request) -> None:
    """Drop the lowest scores."""
    scores = score(rows.gaussians, request.cameras, request.background)
    rows.rearrange(scores.argsort(stable=True)[request.quota :].sort().values)


def closed_form(rows: Rows, request: Request) -> None:
    """Merge the cheapest pairs at their starting weights."""
    for quota in _passes(rows, request.quota):
        pairs, logits, pixel = _candidates(rows, request, quota)
        _merge_all(rows, pairs.rows, MergedGaussians.of(rows.gaussians, pairs, logits, pixel).base)


def legacy(rows: Rows, request: Request) -> None:
    """The early research rule, as a baseline: random neighbours, and the mean of their stored values."""
    random = generator(request.seed, "legacy pairs", request.step, rows.gaussians.device)
    for quota in _passes(rows, request.quota):
        parents = random_pairs(rows.gaussians.means, request.options.merge_neighbours, random)[:quota]
        merged = rows.gaussians.select(parents[:, 0])
        first_quats = merged.quats.clone()
        for name, value in rows.gaussians.select(parents[:, 1]).tensors().items():
            getattr(merged, name).lerp_(value, 0.5)
        merged.log_scales = (merged.log_scales / LEGACY_SCALE_DIVISOR).clamp(
            -LEGACY_MAX_LOG_SCALE, LEGACY_MAX_LOG_SCALE
        )
        merged.quats = merged.quats.where(
            merged.quats.norm(dim=1, keepdim=True) > MIN_QUAT_LENGTH, first_quats
        )
        _merge_all(rows, parents, merged)


def learned(rows: Rows, request: Request) -> MergeRound | None:
    """Learn the weights and decisions. What one round cannot hold is first merged in closed form."""
    options = request.options
    if request.learning_steps == 0:
        closed_form(rows, request)
        return None
    quota = request.quota
    if not request.free and quota > _pass_limit(rows):
        target = len(rows) - quota
        quota = max(1, int(target * MAX_MERGED_SHARE / (1 - MAX_MERGED_SHARE)))
        closed_form(rows, replace(request, quota=len(rows) - target - quota))

    wanted = quota if request.free or options.no_decision_mask else None
    wanted = wanted or options.merge_points_num or CANDIDATES_PER_MERGE * quota
    pairs, weight_logits, pixel = _candidates(
        rows, request, max(quota, min(wanted, int(MAX_PAIRED_SHARE * len(rows))))
    )
    rules = RoundRules(request.step + 1, request.step + request.learning_steps, quota, seed=request.seed)
    if request.free and not options.no_decision_mask:
        rules = replace(rules, quota=None, price=options.merge_penalty, decision_rate=options.decision_lr)
        decision_logits = torch.zeros_like(weight_logits)
    elif quota == len(pairs):
        rules, decision_logits = replace(rules, decision_rate=0.0), torch.full_like(weight_logits, MAX_LOGIT)
    else:
        rules = replace(rules, decision_rate=options.decision_lr)
        decision_logits = (
            START_SPREAD * (quota - torch.arange(len(pairs), device=weight_logits.device)) / len(pairs)
        )
    return MergeRound.begin(rows, pairs, weight_logits, decision_logits, rules, pixel)


STRATEGIES: dict[str, Callable[[Rows, Request], MergeRound | None]] = {
    "learned": learned,
    "closed_form": closed_form,
    "prune": prune,
    "legacy": legacy,
}
