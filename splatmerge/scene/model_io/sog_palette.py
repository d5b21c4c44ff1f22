"""The palette of a SOG's higher SH bands."""

import math
import threading

import numpy as np
import torch
from torch import Tensor

from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.kmeans import kmeans, nearest

GROUP_ENTRIES = 256  # a palette is clustered in groups of about this size, which keeps the time linear
MAX_SIZE_RATIO = 20  # to the median size, beyond which a Gaussian's weight in the palette stays the same
WEIGHT_UNITS, OFFSET_UNITS = 1 << 10, 1 << 10  # steps in 1, which leave a model's sums far below 2⁶³


def _groups(labels: Tensor) -> list[tuple[int, Tensor]]:
    """Each label that occurs among `labels` [N], with its rows."""
    members = labels.argsort(stable=True).split(labels.bincount().tolist())
    return [(label, rows) for label, rows in enumerate(members) if len(rows)]


def _hashes(points: Tensor) -> np.ndarray:
    """A hash [N] of each row [N,D]. It finds the repeated rows of a model that had a palette before."""
    factors = np.uint64(0x9E3779B97F4A7C15) ** np.arange(points.shape[1], dtype=np.uint64)
    return np.einsum("nd,d->n", points.numpy().view(np.uint32), factors[::-1])


def _sizes(gaussians: Gaussians) -> Tensor:
    return gaussians.log_scales.topk(2, dim=1).values.mean(dim=1)


class PaletteFitter:
    """Chooses the palette of the higher SH bands, by two levels of k-means on a sample.

    Large, opaque Gaussians weigh most. Each entry ends up as the mean of all the Gaussians assigned to it.
    """

    def __init__(self, sample: Gaussians, count: int) -> None:
        self._median = _sizes(sample).median()
        points = sample.sh[:, 1:].flatten(1)
        self._hashes, firsts, kinds = np.unique(_hashes(points), return_index=True, return_inverse=True)
        points, weights = points[firsts], torch.from_numpy(np.bincount(kinds, self._weights(sample)))
        self._coarse, self._fine, self._labels = points[:1], [points], torch.arange(len(points))
        if len(points) > count:
            self._cluster(points, weights, count, math.ceil(count / GROUP_ENTRIES))
        self._centres, self._adding = torch.cat(self._fine), threading.Lock()
        self._starts = np.cumsum([0, *map(len, self._fine)])
        self._sums = torch.zeros(len(self._centres), points.shape[1] + 1, dtype=torch.int64)

    def _cluster(self, points: Tensor, weights: Tensor, count: int, group_count: int) -> None:
        coarse, groups = kmeans(points, group_count, weights)
        errors = (weights * (points - coarse[groups]).square().sum(dim=1)).double()
        members = _groups(groups)
        spare = (count - len(members)) / max(float(errors.sum()), np.finfo(float).tiny)
        self._coarse, self._fine, used = coarse[[group for group, _ in members]], [], 0
        for _, rows in members:
            centres, found = kmeans(points[rows], 1 + int(spare * errors[rows].sum()), weights[rows])
            self._labels[rows] = used + found
            self._fine.append(centres)
            used += len(centres)

    def _weights(self, gaussians: Gaussians) -> Tensor:
        ratios = (_sizes(gaussians) - self._median).exp().clamp(1 / MAX_SIZE_RATIO, MAX_SIZE_RATIO)
        # Not the area: large ones are mostly far.
        return gaussians.opacity_logits.double().sigmoid() * ratios.sqrt()

    def assign(self, gaussians: Gaussians) -> np.ndarray:
        """Assign Gaussians to palette entries, and return each one's entry [N]. Thread-safe."""
        points = gaussians.sh[:, 1:].flatten(1)
        keys = _hashes(points)
        places = np.searchsorted(self._hashes, keys).clip(max=len(self._hashes) - 1)
        labels, others = self._labels[places], torch.from_numpy(np.flatnonzero(self._hashes[places] != keys))
        for group, rows in _groups(nearest(points[others], self._coarse)):
            labels[others[rows]] = self._starts[group] + nearest(points[others[rows]], self._fine[group])
        # As whole numbers, the sums do not depend on which thread comes first.
        weights = (self._weights(gaussians) * WEIGHT_UNITS).ceil()[:, None]
        offsets = ((points - self._centres[labels]) * weights * OFFSET_UNITS).round()
        with self._adding:
            self._sums.index_add_(0, labels, torch.cat((offsets, weights), 1).long())
        return labels.numpy().astype(np.uint16)

    def entries(self) -> np.ndarray:
        """The palette's SH coefficients [E,K−1,3], once every Gaussian has been assigned."""
        shifts = self._sums[:, :-1] / self._sums[:, -1:].clamp(min=1) / OFFSET_UNITS
        return (self._centres + shifts).unflatten(1, (-1, 3)).numpy()
