"""Exact nearest neighbours in 3D, and an ordering of points that keeps neighbours together."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from splatmerge.kernels.kdtree.gpu import GpuTree
from splatmerge.kernels.kdtree.morton import morton_order as morton_order
from splatmerge.kernels.loader import runs_kernels

if TYPE_CHECKING:
    from splatmerge.kernels.cpu.neighbours import CpuTree


class KDTree:
    """Exact k nearest neighbours among `points` [N, 3], in float32, on the points' device.

    Results are squared distances and int64 indices, nearest first. Which of several equally near points
    is returned may differ between devices, but not between runs.
    """

    def __init__(self, points: Tensor) -> None:
        points = _checked(points, "points")
        self._count, self._device = len(points), points.device
        if self._count:
            self._tree = _tree_of(points)

    def query(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The nearest points to each of `queries` [Q, 3]: two tensors [Q, min(k, N)]."""
        queries = _checked(queries, "queries").to(self._device)
        k = _capped(k, self._count)
        return self._tree.query(queries, k) if k and len(queries) else self._nothing(len(queries), k)

    def neighbours(self, k: int) -> tuple[Tensor, Tensor]:
        """Each point's nearest other points: two tensors [N, min(k, N − 1)]."""
        k = _capped(k, max(self._count - 1, 0))
        return self._tree.neighbours(k) if k else self._nothing(self._count, 0)

    def _nothing(self, rows: int, k: int) -> tuple[Tensor, Tensor]:
        distances = torch.empty(rows, k, dtype=torch.float32, device=self._device)
        return distances, distances.long()


def nearest_neighbours(points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Squared distances and indices, [N, min(k, N − 1)], of the nearest others to each of `points` [N, 3]."""
    return KDTree(points).neighbours(k)


def _tree_of(points: Tensor) -> "GpuTree | CpuTree":
    if runs_kernels(points):
        return GpuTree(points)
    from splatmerge.kernels.cpu.neighbours import CpuTree  # on demand: Numba is slow to load

    return CpuTree(points)


def _checked(points: Tensor, name: str) -> Tensor:
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"The {name} must be [N, 3], not {list(points.shape)}.")
    points = points.detach().float()
    if not points.isfinite().all():
        raise ValueError(f"The {name} must be finite, but some are NaN or infinite.")
    return points


def _capped(k: int, available: int) -> int:
    if k < 0:
        raise ValueError(f"k must not be negative, but is {k}.")
    return min(k, available)
