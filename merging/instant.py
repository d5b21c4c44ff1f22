"""Reduction with no training: one look at the model, then passes of closed-form merges."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from splatmerge.merging.merged import MergedGaussians, logits_of_depths, starting_logits
from splatmerge.merging.pairs import Pairs, cheapest_pairs
from splatmerge.merging.round import replace_all_pairs
from splatmerge.merging.score import Masks, mean_colours, pixel_size, score
from splatmerge.scene.cameras import Camera, evenly
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.submodules.rasterizer import Colour
from splatmerge.submodules.rasterizer.interface import DILATION

MAX_CPU_VIEWS = 32  # each takes a CPU as long as a tenth of the merging, and more gain next to nothing
PRIOR_SHARE = 0.1  # of the scores comes from size and opacity alone, for what the views did not see
NEIGHBOURS = {"cpu": 4, "cuda": 8}
# Merges per Gaussian in a pass; fewer choose better, and take longer.
PASS_SHARE = {"cpu": 0.35, "cuda": 0.15}
MAX_LOG_PIXELS = 14.0  # larger scales count as this, so that squared areas fit float32
TINY = 1e-30


@torch.no_grad()
def merge_instantly(
    rows: Rows,
    quota: int,
    cameras: Sequence[Camera],
    background: Colour,
    scores: Tensor | None = None,
    masks: Masks | None = None,
) -> None:
    """Remove `quota` rows, fewer than there are. Positive `scores` [N] are taken once, and merged too."""
    device, target = rows.gaussians.device.type, len(rows) - quota
    if device == "cpu":
        cameras = evenly(cameras, MAX_CPU_VIEWS)
    pixel = pixel_size(rows.gaussians.means, cameras)
    if scores is None:
        scores = score(rows.gaussians, cameras, background, "sensitivity", masks)
        scores += PRIOR_SHARE * _prior(rows.gaussians, cameras, pixel)
    while len(rows) > target:
        model, count = rows.gaussians, min(len(rows) - target, max(1, int(PASS_SHARE[device] * len(rows))))
        pairs = cheapest_pairs(model, mean_colours(model, cameras), scores, pixel, NEIGHBOURS[device])[:count]
        merged = _merged(model, pairs, scores, pixel)
        scores = _merged_scores(scores, pairs)
        replace_all_pairs(rows, pairs.rows, merged)


def _drawn_areas(model: Gaussians, log_scales: Tensor, pixel: float) -> Tensor:
    """Mean projected areas [M] in px². Without antialiasing, the dilation makes thin Gaussians cover more."""
    variances = (2 * (log_scales - np.log(pixel)).clamp(max=MAX_LOG_PIXELS)).exp()
    variances += 0 if model.antialiased else DILATION
    return (variances * variances.roll(1, 1)).sum(1).clamp(min=TINY).sqrt()


def _prior(model: Gaussians, cameras: Sequence[Camera], pixel: float) -> Tensor:
    """Scores [N] with mean 1, as if nothing hid a Gaussian and all contrasts were equal."""
    centres = np.stack([camera.centre for camera in cameras])
    offsets = (model.means - model.means.new_tensor(centres.mean(0))) / pixel
    squared_distances = offsets.square().sum(1) + float(centres.var(0).sum()) / pixel**2 + 1
    prior = model.opacity_logits.sigmoid().square() * _drawn_areas(model, model.log_scales, pixel)
    prior /= squared_distances
    return (prior / prior.mean()).nan_to_num(0)


def _merged(model: Gaussians, pairs: Pairs, scores: Tensor, pixel: float) -> Gaussians:
    """The merged Gaussians, as opaque as their parents are drawn: no training will correct them."""
    merged = MergedGaussians.of(model, pairs, starting_logits(pairs, scores)).base
    greater, lesser = (
        softplus(model.opacity_logits[rows]) * _drawn_areas(model, model.log_scales[rows], pixel)
        for rows in pairs.rows.unbind(1)
    )
    depths = (greater + pairs.similarity.sqrt() * lesser) / _drawn_areas(model, merged.log_scales, pixel)
    return replace(merged, opacity_logits=logits_of_depths(depths))


def _merged_scores(scores: Tensor, pairs: Pairs) -> Tensor:
    """The scores of the rows that remain. A score is a squared norm, and similarity acts as a cosine."""
    i, j = pairs.rows.unbind(1)
    both = scores[i] + scores[j] + 2 * pairs.similarity * scores[i].sqrt() * scores[j].sqrt()
    return scores.index_copy(0, i, both)[torch.ones_like(scores, dtype=torch.bool).index_fill_(0, j, False)]
