"""Colour that comes from a hash grid and an MLP, rather than from harmonics stored with each Gaussian."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splatmerge.submodules.hashgrid import (
    GRID_WIDTH,
    LAYERS,
    LEVEL_WIDTH,
    LEVELS,
    MLP_SIZE,
    Lookup,
    Position,
    field_colours,
    grid_size,
)
from splatmerge.utils.errors import UserError

FIELD_METHODS = ("baseline", "add", "cat")
MIN_HASHMAP, MAX_HASHMAP = 3, 24  # a level has at least eight rows; 24 already takes 1.3 GB
GRID_KEY, MLP_KEY = "0.params", "1.params"  # as in Compact-3DGS's point_cloud.pth
INITIAL_GRID_RANGE = 1e-4  # tiny-cuda-nn's
OPENING_LEVELS, STEPS_PER_LEVEL = 4, 500  # coarse to fine: all are open by step 6000, well within densifying


@dataclass(frozen=True)
class FieldConfig:
    """What a field's parameters mean.

    `baseline` reads the grid alone. `add` adds each Gaussian's features to the grid's, and `cat` puts them
    in place of the `hybrid_levels` coarsest levels. Space beyond `radius` from `centre` is contracted.
    """

    method: str
    max_hashmap: int = 19  # log2 of the most rows in a level
    hybrid_levels: int = 3
    cat_coarse2fine: bool = False
    centre: tuple[float, float, float] = (0.0, 0.0, 0.0)
    radius: float = 1.0

    def __post_init__(self) -> None:
        if self.method not in FIELD_METHODS:
            raise UserError(f"{self.method!r} is no colour field. Choose from {', '.join(FIELD_METHODS)}.")
        for name, low, high in (("max_hashmap", MIN_HASHMAP, MAX_HASHMAP), ("hybrid_levels", 0, LEVELS)):
            value = getattr(self, name)
            if not (isinstance(value, int) and low <= value <= high):
                raise UserError(f"{name} is {value!r}. Use a whole number from {low} to {high}.")
        object.__setattr__(self, "centre", tuple(self.centre))  # JSON gives a list
        if not (
            len(self.centre) == 3 and all(map(math.isfinite, self.centre)) and 0 < self.radius < math.inf
        ):
            raise UserError(
                f"A colour field cannot have centre {self.centre} and radius {self.radius}. "
                "It needs three finite coordinates and a positive radius."
            )

    @property
    def feature_width(self) -> int:
        """F, the number of learned features that each Gaussian carries."""
        return {"baseline": 0, "add": GRID_WIDTH, "cat": LEVEL_WIDTH * self.hybrid_levels}[self.method]

    def active_levels(self, step: int) -> int:
        """The levels that are open at a training step: all, unless `cat` goes from coarse to fine."""
        if self.method == "cat" and self.cat_coarse2fine:
            return min(LEVELS, OPENING_LEVELS + step // STEPS_PER_LEVEL)
        return LEVELS


@dataclass(eq=False)
class ColourField:
    """A field's flat float32 parameters, in tiny-cuda-nn's layout."""

    config: FieldConfig
    grid: Tensor
    mlp: Tensor
    active_levels: int = LEVELS  # finer levels read as zero; not part of `state_dict`

    @classmethod
    def fresh(cls, config: FieldConfig, seed: int = 0, device: torch.device | str = "cpu") -> "ColourField":
        """An untrained field, the same on every device."""
        generator = torch.Generator().manual_seed(seed)

        def uniform(count: int, bound: float) -> Tensor:
            return torch.empty(count).uniform_(-bound, bound, generator=generator)

        layers = [uniform(outputs * inputs, math.sqrt(6 / (outputs + inputs))) for outputs, inputs in LAYERS]
        grid = uniform(grid_size(config.max_hashmap), INITIAL_GRID_RANGE)
        return cls(config, grid, torch.cat(layers), config.active_levels(0)).to(device)

    @classmethod
    def from_state(cls, config: FieldConfig, state: Mapping[str, Any]) -> "ColourField":
        """The inverse of `state_dict`, with every level open. Half precision is widened."""
        parts = []
        for key, name, size in (
            (GRID_KEY, "grid", grid_size(config.max_hashmap)),
            (MLP_KEY, "MLP", MLP_SIZE),
        ):
            part = state.get(key)
            if not (isinstance(part, Tensor) and part.is_floating_point()):
                raise UserError(
                    f"The colour field has no {name} ('{key}'). Use the file saved with the model."
                )
            if part.numel() != size:
                raise UserError(
                    f"The colour field's {name} has {part.numel():,} parameters, not the {size:,} expected "
                    f"with max_hashmap {config.max_hashmap}. Use the settings that it was trained with."
                )
            if not part.isfinite().all():
                raise UserError(f"The colour field's {name} holds NaN or infinity. Use an earlier save.")
            parts.append(part.detach().flatten().to(torch.float32, copy=True))
        return cls(config, parts[0], parts[1])

    def state_dict(self) -> dict[str, Tensor]:
        return {GRID_KEY: self.grid.detach(), MLP_KEY: self.mlp.detach()}

    def to(self, device: torch.device | str) -> "ColourField":
        """This very field if it is on `device` already, so that an optimiser's hold on it lasts."""
        grid, mlp = self.grid.to(device), self.mlp.to(device)
        return self if grid is self.grid and mlp is self.mlp else replace(self, grid=grid, mlp=mlp)

    @property
    def nbytes(self) -> int:
        return self.grid.nbytes + self.mlp.nbytes

    @property
    def lookup(self) -> Lookup:
        config = self.config
        first_level = config.hybrid_levels if config.method == "cat" else 0
        return Lookup(config.max_hashmap, first_level, self.active_levels, config.centre, config.radius)

    def colours(self, means: Tensor, features: Tensor | None, camera_centre: Position) -> Tensor:
        """Colours [n,3] at `means` [n,3], seen from `camera_centre` [3].

        Differentiable in the grid, the MLP and `features` [n,F] (None when F = 0), but not in `means`.
        """
        expected = (len(means), self.config.feature_width)
        found = (len(means), 0) if features is None else tuple(features.shape)
        if found != expected:
            raise ValueError(f"features have shape {found}, but method {self.config.method} needs {expected}")
        return field_colours(self.lookup, self.grid, self.mlp, means, features, camera_centre)
