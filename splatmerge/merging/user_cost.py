"""A pair cost that the user wrote."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from splatmerge.merging.pairs import Cost
from splatmerge.scene.cameras import NO_SHIFT
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.errors import UserError
from splatmerge.utils.user_code import name_of

# Costs [E] from a model, its scores [N], the rows a and b [E] of each pair, and their similarities [E].
PairCost = Callable[[Gaussians, Tensor, Tensor, Tensor, Tensor], Tensor]


def cost_on(function: PairCost | str | None, gaussians: Gaussians) -> Cost | None:
    """`function` as pairing calls it for the rows of `gaussians`, with its results checked; None for ours."""
    if not callable(function):
        return None

    def cost(scores: Tensor, a: Tensor, b: Tensor, similarity: Tensor) -> Tensor:
        costs = function(replace(gaussians, origin=NO_SHIFT), scores, a, b, similarity)
        name = f"The pair cost {name_of(function)}"
        if (shape := getattr(costs, "shape", None)) != a.shape:
            found = f"a {type(costs).__name__}" if shape is None else f"the shape {list(shape)}"
            raise UserError(f"{name} must return a number for each pair, [{len(a)}], not {found}.")
        costs = torch.as_tensor(costs).detach().to(a.device, torch.float32)
        if bad := int((~(costs >= 0)).sum()):
            raise UserError(f"{name} is negative or NaN for {bad:,} of {len(a):,} pairs.")
        return costs.abs()  # matching sorts by the bits, and −0 has a sign

    return cost
