"""Reduction with no training: the Gaussians are scored once, merged in closed form, and recoloured."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn.functional import pad, softplus

from splatmerge.kernels.fused_step import MAX_WEIGHT_LOGIT, MIN_WEIGHT_LOGIT
from splatmerge.kernels.kdtree import morton_order
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.merging.merged import MIN_ASPECT, MergedGaussians, logits_of_depths, within_span
from splatmerge.merging.pairs import Cost, Pairs, cheapest_pairs
from splatmerge.merging.round import replace_all_pairs
from splatmerge.merging.score import Masks, mean_colours, score
from splatmerge.merging.unseen import TINY, drawn_areas, evened, unseen_scores, viewed_pixel
from splatmerge.merging.user_cost import PairCost, cost_on
from splatmerge.rendering import render
from splatmerge.scene.cameras import Camera, evenly
from splatmerge.scene.gaussians import SH_C0, Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.utils.geometry import diagonalise, quats_to_matrices, transposed_times

MAX_CPU_VIEWS = 64  # each is dear on a CPU, and these see most of a place
NEIGHBOURS = {"cpu": 4, "cuda": 8}
# Merges per Gaussian in a pass; fewer choose better, and take longer.
PASS_SHARE = {"cpu": 0.35, "cuda": 0.15}
SMALL_MODEL = 50_000  # Gaussians, which a CPU too can merge as carefully as a GPU does in a few seconds
FULL_DEPTH = 2.5  # an optical depth beyond which a Gaussian hides more only by being wider, not denser
SOLID = 0.8  # pairs are widened if their opacities' squared product is above this; others would blur
ALIKE = 0.3  # and if the log ratio of their areas is below this, as in an even layer but not a trained one
SHEET = 1.5  # a merged Gaussian is part of a sheet if the log ratio of its two smaller scales exceeds this
# Or if so many centres around it deviate from a plane by under this share of its scale.
LAYER_ROWS, LAYER = 16, 0.3
BULK_WIDENING = 0.35  # of a sheet's: foliage and thick walls have more behind them, and would only swell
# These four were fitted on the training views of one place, and checked on an object and on a single layer.
COLOUR_WEIGHT = 0.63  # of the colour gaps in a pair's similarity
COST_POWER = 0.3  # of the greater score in a pair's cost, and of their similarity
LEAST_COST = 1e-3  # of identical parents, so that the unimportant still go first
WEIGHT_POWERS = (0.5, 0.3, 0.2)  # of the parents' ratios of cover and of score, and of their similarity
MOST_OPACITY = 0.995  # just above the rasteriser's cap
RECOLOURING_VIEWS = {"cpu": 16, "cuda": 32}  # enough to see most of a place once
RECOLOURING_SIDE = 1024  # pixels; bounds the memory of the renders
DAMPING = 3.0  # pixels that are taken to be right already, so that a glimpse moves nothing far
OVERSHOOT = 1.5  # overlapping Gaussians share an error, so the plain step falls short; under 2 it is stable


@torch.no_grad()
def merge_instantly(
    rows: Rows,
    quota: int,
    cameras: Sequence[Camera],
    background: Colour,
    scores: Tensor | None = None,
    masks: Masks | None = None,
    guessed: bool = False,
    pair_cost: PairCost | str | None = None,
) -> None:
    """Remove `quota` rows, fewer than there are, by merging. Positive `scores` [N] replace our own.

    `guessed` cameras stand in a place, and people will look from elsewhere too.
    """
    device, target = rows.gaussians.device.type, len(rows) - quota
    if device == "cpu":
        cameras = evenly(cameras, MAX_CPU_VIEWS)
    pixel = viewed_pixel(rows.gaussians, cameras)
    if scores is None:
        scores = score(rows.gaussians, cameras, background, "sensitivity", masks)
        unseen = unseen_scores(rows.gaussians, cameras)
        scores = evened(rows.gaussians.means, scores, unseen) if guessed else scores + unseen
    effort = "cuda" if len(rows) <= SMALL_MODEL else device
    while len(rows) > target:
        model, count = rows.gaussians, min(len(rows) - target, max(1, int(PASS_SHARE[effort] * len(rows))))
        cost = cost_on(pair_cost, model)
        pairs = gentle_pairs(model, cameras, scores, pixel, NEIGHBOURS[effort], cost)[:count]
        logits = covering_logits(model, pairs, scores, pixel)
        merged = covering(model, pairs, logits, pixel).base
        scores = _merged_scores(scores, pairs)
        replace_all_pairs(rows, pairs.rows, merged, logits)


def gentle_pairs(
    model: Gaussians,
    cameras: Sequence[Camera],
    scores: Tensor,
    pixel: float,
    neighbours: int,
    cost: Cost | None = None,
) -> Pairs:
    """N // 2 pairs, in the order of the harm that merging them does if no training repairs it."""
    colours = COLOUR_WEIGHT * mean_colours(model, cameras)
    return cheapest_pairs(model, colours, scores, pixel, neighbours, cost or _cost)


def _cost(scores: Tensor, a: Tensor, b: Tensor, similarity: Tensor) -> Tensor:
    """Pair costs [E]. With no training to repair it, a merge also harms the greater parent."""
    lesser, greater = torch.minimum(scores[a], scores[b]), torch.maximum(scores[a], scores[b])
    return lesser * (greater / lesser) ** COST_POWER * (1 + LEAST_COST - similarity**COST_POWER)


def covering_logits(model: Gaussians, pairs: Pairs, scores: Tensor, pixel: float) -> Tensor:
    """Weight logits [M] that go mainly by what each parent covers, so that a low score fades nothing out."""
    i, j = pairs.rows.unbind(1)
    cover_i, cover_j = (
        model.opacity_logits[rows].sigmoid() * drawn_areas(model, model.log_scales[rows], pixel)
        for rows in (i, j)
    )
    ratios = torch.stack((cover_j / cover_i.clamp(min=TINY), scores[j] / scores[i], pairs.similarity), 1)
    logits = (ratios.clamp(TINY, 1 / TINY).log() * ratios.new_tensor(WEIGHT_POWERS)).sum(1)
    return logits.clamp(MIN_WEIGHT_LOGIT, MAX_WEIGHT_LOGIT)


def covering(model: Gaussians, pairs: Pairs, logits: Tensor, pixel: float) -> MergedGaussians:
    """The merged Gaussians, sized to cover what their parents did, as no training may correct them."""
    i, j = pairs.rows.unbind(1)
    areas_i, areas_j = (drawn_areas(model, model.log_scales[rows], pixel) for rows in (i, j))
    opacities_i, opacities_j = model.opacity_logits[pairs.rows].sigmoid().unbind(1)
    cover_i, cover_j = opacities_i * areas_i, opacities_j * areas_j
    matched = MergedGaussians.of(model, pairs, logits)
    merged = matched.base
    # Equal moments leave gaps between the Gaussians of an opaque layer, so those reach further.
    opaque = (opacities_i * opacities_j).square()
    thin, middle, _ = merged.log_scales.sort(1).values.unbind(1)
    widening = torch.where((middle - thin > SHEET) | in_single_layer(model)[i], 1, BULK_WIDENING)
    log_unit = merged.log_scales.amax(1, keepdim=True)
    gap = transposed_times(quats_to_matrices(merged.quats), model.means[j] - model.means[i]) / log_unit.exp()
    gap = within_span(model, gap.nan_to_num(0, 0, 0))
    gap *= (widening * opaque * logits.sigmoid() * (-logits).sigmoid()).sqrt()[:, None]
    spread = torch.diag_embed((2 * (merged.log_scales - log_unit)).exp()) + gap[:, :, None] * gap[:, None]
    variances, quats = diagonalise(spread, merged.quats)
    log_scales = 0.5 * variances.clamp(min=MIN_ASPECT**2).log() + log_unit

    area, share = drawn_areas(model, log_scales, pixel), pairs.similarity.sqrt()
    depths_i, depths_j = softplus(model.opacity_logits[pairs.rows]).unbind(1)
    depths = (depths_i * areas_i + share * depths_j * areas_j) / area
    growth = (depths / FULL_DEPTH).clamp(1, 2) ** (widening / 2)  # of the area
    covered = -(-((cover_i + share * cover_j) / area).clamp(max=MOST_OPACITY)).log1p()
    solid = (opaque > SOLID) & ((areas_j / areas_i).log().abs() < ALIKE)
    log_scales += 0.5 * growth.log().where(solid, 0)[:, None]
    logits = logits_of_depths((depths / growth).where(solid, covered))
    base = replace(merged, log_scales=log_scales, quats=quats, opacity_logits=logits).flattened()
    return replace(matched, base=base)


def in_single_layer(model: Gaussians) -> Tensor:
    """Which Gaussians [N] are much thicker than the layer in which the centres around them lie."""
    order = morton_order(model.means)
    groups = pad(order, (0, -len(order) % LAYER_ROWS), value=int(order[-1])).view(-1, LAYER_ROWS)
    points = model.means[groups].double()
    points -= points.mean(1, keepdim=True)
    x, y, z = (points.mT @ points / LAYER_ROWS).unbind(1)
    minors = cross(y, z)[:, 0] + cross(z, x)[:, 1] + cross(x, y)[:, 2]
    least = (x * cross(y, z)).sum(1) / minors  # nearly the least variance, if the others are far greater
    thin = least[order.argsort() // LAYER_ROWS]
    return thin < (LAYER * model.log_scales.amin(1).exp()).square()


def _merged_scores(scores: Tensor, pairs: Pairs) -> Tensor:
    """The scores of the rows that remain. A score is a squared norm, and similarity acts as a cosine."""
    i, j = pairs.rows.unbind(1)
    both = scores[i] + scores[j] + 2 * pairs.similarity * scores[i].sqrt() * scores[j].sqrt()
    return scores.index_copy(0, i, both)[torch.ones_like(scores, dtype=torch.bool).index_fill_(0, j, False)]


class Recolouring:
    """Corrects a reduced model's colours in one linear step, to fit renders of the model it came from.

    It renders the `original` at once, so that `correct` can be called after that has been merged in place.
    """

    @torch.no_grad()
    def __init__(self, original: Gaussians, cameras: Sequence[Camera], background: Colour) -> None:
        self._cameras = [
            camera.downscaled(RECOLOURING_SIDE)
            for camera in evenly(cameras, RECOLOURING_VIEWS[original.device.type])
        ]
        self._background = background
        self._targets = [render(camera, original, background).image.half() for camera in self._cameras]

    @torch.no_grad()
    def correct(self, model: Gaussians) -> None:
        """Add to each Gaussian's colour the mean error of the pixels that it fills."""
        errors, pixels = model.sh.new_zeros(2, len(model), 3)
        for camera, target in zip(self._cameras, self._targets, strict=True):
            with torch.enable_grad():
                sh = model.sh.detach().requires_grad_()
                image = render(camera, replace(model, sh=sh), self._background).image
            errors += _gathered(image, sh, target - image)
            pixels += _gathered(image, sh, torch.ones_like(image))
        model.sh[:, 0] += (OVERSHOOT / SH_C0 * errors / (pixels + DAMPING)).nan_to_num(0, 0, 0)


def _gathered(image: Tensor, sh: Tensor, values: Tensor) -> Tensor:
    """The sums [N,3] of `values` [3,H,W], weighted by each Gaussian's part in each pixel."""
    with torch.enable_grad():  # given an image's gradient, torch takes seconds to import SymPy
        product = (image * values).sum()
    return torch.autograd.grad(product, sh, retain_graph=True)[0][:, 0] / SH_C0
