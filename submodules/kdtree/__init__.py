"""Exact nearest neighbours in 3D, and an ordering of points that keeps neighbours together."""

from splatmerge.submodules.kdtree.morton import morton_order
from splatmerge.submodules.kdtree.tree import KDTree, nearest_neighbours

__all__ = ["KDTree", "morton_order", "nearest_neighbours"]
