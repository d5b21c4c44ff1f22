"""A multiresolution hash grid and a small MLP that give a Gaussian its colour, in tiny-cuda-nn's layout."""

from submodules.hashgrid.layout import GRID_WIDTH, LAYERS, LEVEL_WIDTH, LEVELS, MLP_SIZE, Lookup, grid_size
from submodules.hashgrid.plain import field_colours

__all__ = [
    "GRID_WIDTH",
    "LAYERS",
    "LEVELS",
    "LEVEL_WIDTH",
    "MLP_SIZE",
    "Lookup",
    "field_colours",
    "grid_size",
]
