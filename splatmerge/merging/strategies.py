"""The ways of removing a given number of Gaussians.

A strategy takes the rows and a `Request`. It either removes `quota` rows at once and returns None, or
returns a `MergeRound`, which the loop trains and then commits. Add one to STRATEGIES to offer it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from splatmerge.kernels.fused_step import MAX_LOGIT
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.merging.decision import START_SPREAD
from splatmerge.merging.instant import (
    Recolouring,
    covering,
    covering_logits,
    gentle_pairs,
    merge_instantly,
)
from splatmerge.merging.merged import MergedGaussians, starting_logits
from splatmerge.merging.pairs import Pairs, cheapest_pairs, most_similar_pairs, random_pairs
from splatmerge.merging.round import Merger, MergeRound, RoundRules, replace_all_pairs
from splatmerge.merging.score import COLUMNS, custom_scores, mean_colours, pixel_size, score
from splatmerge.merging.unseen import evened, stretched_over, unseen_scores, viewed_pixel
from splatmerge.merging.user_cost import cost_on
from splatmerge.options.merge import MergeOptions
from splatmerge.options.train import MERGE
from splatmerge.scene.cameras import Camera, Views, mask_of
from splatmerge.scene.gaussians import joined
from splatmerge.scene.rows import Rows
from splatmerge.scene.views import Surrounded
from splatmerge.utils.seeding import generator
from splatmerge.utils.user_code import user_function

CANDIDATES_PER_MERGE = 5  # the learned decisions are better than the costs, so they get a wide choice
MIN_CANDIDATES_PER_MERGE = 2  # kept even where that exceeds the row limit
MAX_MERGED_SHARE = 0.42  # merges per Gaussian in one pass; a larger quota takes several
LEGACY_SCALE_DIVISOR = 0.8
LEGACY_MAX_LOG_SCALE = 20.0  # dividing a positive logarithm round after round would overflow
MIN_QUAT_LENGTH = 1e-3  # below this, q and −q have cancelled


@dataclass(frozen=True)
class Request:
    """What one round asks of a strategy, and what the strategy may use."""

    quota: int  # rows to remove, below the count; with `free`, the candidate pairs
    free: bool  # the learned decisions set the count
    step: int  # steps taken so far
    learning_steps: int
    cameras: Sequence[Camera]
    background: Colour
    seed: int
    options: MergeOptions
    row_limit: int  # rendered rows that a round should stay within, to bound its memory
    views: Views | None = None  # the images and masks of `cameras`
    rough: bool = False  # scores may come from fewer views, as learned decisions will make up for it
    guessed: bool = False  # the views are renders of a place, and may miss what people will look at

    def mask(self, camera: Camera) -> Tensor | None:
        """The pixels that count in the view of one of `cameras`, as bool [H,W]; None if they all do."""
        return None if self.views is None else mask_of(self.views, self.cameras.index(camera))


Strategy = Callable[[Rows, Request], MergeRound | None]


def _passes(rows: Rows, quota: int) -> list[int]:
    """Merges in each pass: one pass can at best halve the count."""
    passes, count = [], len(rows)
    while quota > 0:
        passes.append(min(quota, max(1, int(MAX_MERGED_SHARE * count))))
        quota, count = quota - passes[-1], count - passes[-1]
    return passes


def _scores(rows: Rows, request: Request) -> Tensor:
    kind = request.options.merge_score
    if kind in COLUMNS:
        drawn, views = rows.gaussians, request.views
        if isinstance(views, Surrounded) and not views.alone:
            drawn = joined((drawn, views.surroundings))
        scores = score(drawn, request.cameras, request.background, kind, request.mask, request.rough)
        own, model = scores[: len(rows)], rows.gaussians
        return evened(model.means, own, unseen_scores(model, request.cameras)) if request.guessed else own
    return custom_scores(user_function(kind), rows.gaussians, request.views)


def _candidates(rows: Rows, request: Request, count: int, lone: bool = False) -> tuple[Pairs, Tensor]:
    """The `count` cheapest pairs at most, and their weight logits.

    With `lone`, single Gaussians too, unless the views are guessed: dropping one could then open a surface.
    """
    model, cameras, scores = rows.gaussians, request.cameras, _scores(rows, request)
    options, cost = request.options, cost_on(request.options.pair_cost, model)
    if request.guessed:
        pixel = viewed_pixel(model, cameras)
        pairs = gentle_pairs(model, cameras, scores, pixel, options.merge_neighbours, cost)[:count]
        return pairs, covering_logits(model, pairs, scores, pixel)
    pixel = pixel_size(model.means, cameras)
    given = (model, mean_colours(model, cameras), scores, pixel, options.merge_neighbours)
    pairs = (
        most_similar_pairs(*given, options.pairing_share, cost) if lone else cheapest_pairs(*given, cost)
    )[:count]
    return pairs, starting_logits(pairs, scores)


def _merger(rows: Rows, request: Request) -> Merger:
    """With guessed views, a merged Gaussian must cover its parents even if no step ever sees it."""
    if request.guessed:
        return partial(covering, pixel=viewed_pixel(rows.gaussians, request.cameras))
    return MergedGaussians.of


def _merge_cheapest(
    rows: Rows, request: Request, pairs: Pairs, logits: Tensor, count: int
) -> tuple[Pairs, Tensor]:
    """Merge the first `count` pairs at once. Returns the others, in the rows' new numbering."""
    first = pairs[:count]
    stays = logits.new_ones(len(rows), dtype=torch.bool).index_fill_(0, first.rows[:, 1], False)
    merged = _merger(rows, request)(rows.gaussians, first, logits[:count]).base
    replace_all_pairs(rows, first.rows, merged, logits[:count])
    return Pairs((stays.cumsum(0) - 1)[pairs.rows[count:]], pairs.similarity[count:]), logits[count:]


def prune(rows: Rows, request: Request) -> None:
    """Drop the lowest scores. With guessed views, those that stay are widened to close the holes."""
    dropped, kept = _scores(rows, request).argsort(stable=True).tensor_split([request.quota])
    lost = rows.gaussians.select(dropped) if request.guessed else None
    rows.rearrange(kept.sort().values)
    if lost:
        model = rows.gaussians
        model.log_scales.copy_(stretched_over(model, lost, viewed_pixel(model, request.cameras)))


def closed_form(rows: Rows, request: Request) -> None:
    """Merge the cheapest pairs at their starting weights."""
    for quota in _passes(rows, request.quota):
        _merge_cheapest(rows, request, *_candidates(rows, request, quota), quota)


def legacy(rows: Rows, request: Request) -> None:
    """The early research rule, as a baseline: random neighbours, and the mean of their stored values."""
    random = generator(request.seed, "legacy pairs", request.step, rows.gaussians.device)
    for quota in _passes(rows, request.quota):
        parents = random_pairs(rows.gaussians.means, request.options.merge_neighbours, random)[:quota]
        merged = rows.gaussians.select(parents[:, 0])
        first_quats = merged.quats.clone()
        for name, value in rows.gaussians.select(parents[:, 1]).tensors().items():
            getattr(merged, name).lerp_(value, 0.5)
        merged.log_scales.div_(LEGACY_SCALE_DIVISOR).clamp_(-LEGACY_MAX_LOG_SCALE, LEGACY_MAX_LOG_SCALE)
        usable = merged.quats.norm(dim=1, keepdim=True) > MIN_QUAT_LENGTH
        merged.quats = merged.quats.where(usable, first_quats)
        if merged.primitive.flat:  # two quaternions of one plane may average to any other
            even = torch.zeros_like(merged.opacity_logits)
            merged.quats = MergedGaussians.of(rows.gaussians, Pairs(parents, even + 1), even).base.quats
        replace_all_pairs(rows, parents, merged)


def _undecided(rows: Rows, request: Request) -> tuple[Pairs, Tensor, int, int]:
    """The pairs to learn on, their weight logits, how many must merge, and the lone Gaussians dropped.

    If the round would exceed the row limit, its cheapest merges are made at once, in closed form.
    """
    quota, options = request.quota, request.options
    if request.free:
        return *_candidates(rows, request, quota), quota, 0
    if len(_passes(rows, quota)) > 1:
        target = len(rows) - quota
        quota = max(1, int(target * MAX_MERGED_SHARE / (1 - MAX_MERGED_SHARE)))
        at_once = instant if request.guessed else closed_form
        at_once(rows, replace(request, quota=len(rows) - target - quota))
    if options.no_decision_mask or options.merge_points_num:
        wanted = quota if options.no_decision_mask else max(quota, options.merge_points_num or 0)
        return *_candidates(rows, request, wanted), quota, 0
    pairs, logits = _candidates(rows, request, CANDIDATES_PER_MERGE * quota, lone=True)
    certain = max(0, min(quota, len(rows) + len(pairs) - request.row_limit) // 2)
    pruned = int(pairs[:certain].alone.sum())
    if certain:
        pairs, logits = _merge_cheapest(rows, request, pairs, logits, certain)
        quota -= certain
    room = max(request.row_limit - len(rows), MIN_CANDIDATES_PER_MERGE * quota)
    return pairs[:room], logits[:room], quota, pruned


def learned(rows: Rows, request: Request) -> MergeRound | None:
    """Learn the weights and decisions through the rasteriser."""
    if request.learning_steps == 0:
        closed_form(rows, request)
        return None
    options = request.options
    pairs, weight_logits, quota, pruned = _undecided(rows, request)
    steps = (request.step + 1, request.step + request.learning_steps)
    rules = RoundRules(*steps, quota, decision_rate=options.decision_lr, seed=request.seed)
    if request.free and not options.no_decision_mask:
        rules = replace(rules, quota=None, price=options.merge_penalty)
        logits = torch.zeros_like(weight_logits)
    elif quota == len(pairs):
        rules, logits = replace(rules, decision_rate=0.0), torch.full_like(weight_logits, MAX_LOGIT)
    else:
        logits = START_SPREAD * (quota - torch.arange(len(pairs), device=weight_logits.device)) / len(pairs)
    begun = MergeRound.begin(rows, pairs, weight_logits, logits, rules, _merger(rows, request))
    return replace(begun, pruned_before=pruned)


def instant(rows: Rows, request: Request) -> None:
    """Score once, merge in closed form and correct the colours: for when no training will follow."""
    scores = None if request.options.merge_score in COLUMNS else _scores(rows, request)
    model = rows.gaussians
    recolouring = None if model.field else Recolouring(model, request.cameras, request.background)
    merge_instantly(
        rows,
        request.quota,
        request.cameras,
        request.background,
        scores,
        request.mask,
        guessed=request.guessed,
        pair_cost=request.options.pair_cost,
    )
    if recolouring:
        recolouring.correct(rows.gaussians)


STRATEGIES: dict[str, Strategy] = {
    "learned": learned,
    "closed_form": closed_form,
    "instant": instant,
    "prune": prune,
    "legacy": legacy,
}
MERGING = (learned, closed_form, instant, legacy)  # what any other strategy removes is counted as pruned


def strategy_of(options: MergeOptions, steps: int) -> Strategy:
    """The strategy that `options` name. In a run of no `steps`, `instant` stands in for `learned`."""
    if isinstance(options.strategy, str) and options.strategy not in STRATEGIES:
        MERGE.options["strategy"].convert(options.strategy)  # raises unless it is file.py:function
    strategy = STRATEGIES.get(options.strategy) or user_function(options.strategy)
    return instant if strategy is learned and not steps else strategy
