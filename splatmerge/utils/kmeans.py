"""Weighted k-means, on whichever device holds the points."""

import torch
from torch import Tensor

# Distances that are held at once: what stays in a CPU's cache, and what keeps a GPU busy.
BLOCK_VALUES = {"cpu": 1 << 20, "cuda": 1 << 26}
COPIED_ROWS = 1 << 20  # at once


def cheapest(terms: Tensor, factors: Tensor, charges: Tensor) -> Tensor:
    """For each of `terms` [N,D], the one of `factors` [K,D] whose product plus `charges` [K] is least."""
    rows = max(1, BLOCK_VALUES[terms.device.type] // len(factors))
    labels = torch.empty(len(terms), dtype=torch.int64, device=terms.device)
    for block, found in zip(terms.split(rows), labels.split(rows), strict=True):
        costs = torch.addmm(charges, block, factors.T)
        # NumPy's argmin is vectorised, and several times as fast as torch's on a CPU.
        found.copy_(torch.from_numpy(costs.numpy().argmin(1)) if costs.is_cpu else costs.argmin(1))
    return labels


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """For each of the points [N,D], the index [N] of the nearest of the centres [K,D]."""
    middle = centres.mean(dim=0)  # far from zero, the expanded square below would cancel to noise
    centres = centres - middle
    halves = centres.square().sum(dim=1) / 2
    return torch.cat([cheapest(part - middle, -centres, halves) for part in points.split(COPIED_ROWS)])


@torch.no_grad()
def kmeans(
    points: Tensor, count: int, weights: Tensor | None = None, *, iterations: int = 10
) -> tuple[Tensor, Tensor]:
    """Centres [K,D] for points [N,D], with K = min(count, N), and each point's nearest centre [N].

    It lowers the sum of `weights` [N] times squared distance. The result is the same on every run.
    """
    points = points.detach()
    if count >= len(points):
        return points.clone(), torch.arange(len(points), device=points.device)
    weights = torch.ones_like(points[:, 0]) if weights is None else weights
    weights = weights.double().clamp(min=torch.finfo(torch.float32).tiny)
    # Start from distinct points, drawn in proportion to their weights; on the CPU, so that devices agree.
    draws = torch.empty(len(points)).exponential_(generator=torch.Generator().manual_seed(0))
    centres = points[(weights / draws.to(points.device)).topk(count).indices]
    weighted = points * weights[:, None]
    labels = nearest(points, centres)
    for _ in range(iterations):
        totals = weights.new_zeros(count).index_add_(0, labels, weights)
        sums = weighted.new_zeros(centres.shape).index_add_(0, labels, weighted)
        centres = (sums / totals[:, None]).to(points.dtype)
        if len(unused := (totals == 0).nonzero()[:, 0]):  # these move to the points that are served worst
            errors = weights * (points - centres[labels]).square().sum(dim=1)
            centres[unused] = points[errors.topk(len(unused)).indices]
        labels, previous = nearest(points, centres), labels
        if torch.equal(labels, previous):
            break
    return centres, labels
