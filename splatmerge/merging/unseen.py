"""What Gaussians are worth to views that a run does not have, judged by size, opacity and neighbours."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from splatmerge.kernels.kdtree import KDTree, morton_order
from splatmerge.kernels.rasterizer.interface import DILATION
from splatmerge.merging.pairs import MAX_LOG_PIXELS
from splatmerge.merging.score import pixel_size
from splatmerge.scene.cameras import Camera, evenly
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.geometry import quats_to_matrices, transposed_times

PRIOR_SHARE = 0.1  # the weight in the scores of size and opacity alone, for what the views did not see
FEW_VIEWS = 32  # with more, that weight gains less and less for what each view leaves out
LEAST_SIDE = 640  # pixels at which a result will be seen, however small the views that score it
FRAMING_SAMPLES = 2048  # Gaussians that suffice to estimate the share outside a view
NEIGHBOURHOOD = 512  # Gaussians, next to each other along a curve through space, that share their worth
# Powers of a neighbourhood's usual score that are divided out: of all scores, and of the prior's once more.
EVENING, PRIOR_EVENING = 0.5, 0.9
EVEN_PRIOR_SHARE = 0.2  # the weight of the latter, which no neighbourhood goes without
TINY = 1e-30


def viewed_pixel(model: Gaussians, cameras: Sequence[Camera]) -> float:
    """The width in world units of a pixel at which the result will be seen."""
    side = float(np.median([max(camera.width, camera.height) for camera in cameras]))
    return pixel_size(model.means, cameras) * min(1, side / LEAST_SIDE)


def unseen_scores(model: Gaussians, cameras: Sequence[Camera]) -> Tensor:
    """What to add [N] to the scores from `cameras` for the views that they leave out."""
    prior = _prior(model, cameras)
    missed = _unframed(prior, model.means, cameras) ** 2 * min(1, FEW_VIEWS / len(cameras))
    return (PRIOR_SHARE + missed) * prior


def evened(means: Tensor, seen: Tensor, unseen: Tensor) -> Tensor:
    """Scores [N] for a place, from those of its views and `unseen_scores`, for Gaussians at `means` [N,3].

    A score falls with the square of the distance to the nearest views, but people will also walk up to what
    those saw from afar. So neighbourhoods are made more alike, and the ranking within each stays.
    """
    order = morton_order(means)
    everywhere = _against_neighbours(unseen, order, PRIOR_EVENING)
    return _against_neighbours(seen + unseen, order, EVENING) + EVEN_PRIOR_SHARE * everywhere


def _against_neighbours(scores: Tensor, order: Tensor, power: float) -> Tensor:
    """`scores` [N] over a `power` of what is usual around each in this `order` [N], with mean 1."""
    sums = torch.nn.functional.pad(scores[order].sqrt().double().cumsum(0), (1, 0))
    places = order.argsort()
    low, high = (
        (places - NEIGHBOURHOOD // 2).clamp(min=0),
        (places + NEIGHBOURHOOD // 2).clamp(max=len(order)),
    )
    usual = ((sums[high] - sums[low]) / (high - low)).square().float()
    relative = scores / usual.clamp(min=TINY) ** power
    return (relative / relative.mean()).nan_to_num(0)


def drawn_areas(model: Gaussians, log_scales: Tensor, pixel: float) -> Tensor:
    """Mean projected areas [M] in px². Without antialiasing, the dilation makes thin Gaussians cover more."""
    variances = (2 * (log_scales - np.log(pixel)).clamp(max=MAX_LOG_PIXELS)).exp()
    variances += 0 if model.antialiased else DILATION
    return (variances * variances.roll(1, 1)).sum(1).clamp(min=TINY).sqrt()


def stretched_over(model: Gaussians, dropped: Gaussians, pixel: float) -> Tensor:
    """Log scales [N,3] with which each Gaussian of `model` also covers the `dropped` ones nearest to it."""
    heirs = KDTree(model.means).query(dropped.means, 1)[1][:, 0]
    own, lost = (g.opacity_logits.sigmoid() * drawn_areas(g, g.log_scales, pixel) for g in (model, dropped))
    gaps = transposed_times(quats_to_matrices(model.quats[heirs]), dropped.means - model.means[heirs]) / pixel
    spread = torch.zeros_like(model.means).index_add_(0, heirs, lost[:, None] * gaps.square())
    spread /= own.index_add(0, heirs, lost).clamp(min=TINY)[:, None]
    wider = 0.5 * torch.logaddexp(2 * model.log_scales, spread.log() + 2 * np.log(pixel))
    return replace(model, log_scales=wider).flattened().log_scales


def _prior(model: Gaussians, cameras: Sequence[Camera]) -> Tensor:
    """Scores [N] with mean 1 from size, opacity and distance alone, as if nothing hid a Gaussian."""
    centres, pixel = np.stack([camera.centre for camera in cameras]), viewed_pixel(model, cameras)
    offsets = (model.means - model.means.new_tensor(centres.mean(0))) / pixel
    squared_distances = offsets.square().sum(1) + float(centres.var(0).sum()) / pixel**2 + 1
    prior = model.opacity_logits.sigmoid().square() * drawn_areas(model, model.log_scales, pixel)
    prior /= squared_distances
    return (prior / prior.mean()).nan_to_num(0)


def unframed_share(model: Gaussians, cameras: Sequence[Camera]) -> float:
    """The share of the model outside a typical view: small for an object, large for a whole scene."""
    return _unframed(_prior(model, cameras), model.means, cameras)


def _unframed(prior: Tensor, means: Tensor, cameras: Sequence[Camera]) -> float:
    """That share, of Gaussians at `means` [N,3] that weigh as their `prior` [N] says."""
    stride = -(-len(prior) // FRAMING_SAMPLES)
    points, weights = means[::stride].cpu().double().numpy(), prior[::stride].cpu().double().sqrt().numpy()
    framed = np.mean([camera.in_view(points) for camera in evenly(cameras, FEW_VIEWS)], axis=0)
    return float(weights @ (1 - framed) / (weights.sum() or 1))
