"""A rule for densifying that the user wrote."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from splatmerge.options.optimization import OptimizationOptions
from splatmerge.scene.cameras import Views, camera_extent
from splatmerge.scene.rows import Rows
from splatmerge.utils.errors import UserError
from splatmerge.utils.seeding import generator
from splatmerge.utils.user_code import name_of


@dataclass(frozen=True)
class DensifyRequest:
    """What one densification asks of the user's rule, and what the rule may use."""

    step: int  # steps taken so far
    room: int | None  # rows that the model may gain now; None if the run has no size to keep to
    views: Views  # for training
    extent: float  # the radius of their cameras
    generator: torch.Generator  # on the rows' device; it follows from the seed and the step
    options: OptimizationOptions


Densify = Callable[[Rows, DensifyRequest], object]  # it changes the rows, and returns None


def densify_by(
    rule: Densify,
    rows: Rows,
    step: int,
    room: int | None,
    views: Views,
    options: OptimizationOptions,
    seed: int,
) -> int:
    """Let `rule` change `rows`, and reset their statistics. Returns how many they have gained."""
    before, name = len(rows), f"The densify function {name_of(rule)}"
    random = generator(seed, "densify", step, rows.gaussians.device)
    returned = rule(rows, DensifyRequest(step, room, views, camera_extent(views.cameras), random, options))
    if returned is not None or any(
        len(value) != len(rows.stats) for value in rows.gaussians.tensors().values()
    ):
        raise UserError(f"{name} must add and remove Gaussians by rows.rearrange, and return None.")
    if not len(rows):
        raise UserError(f"{name} left no Gaussian at step {step}.")
    if room is not None and len(rows) > before + room:
        raise UserError(f"{name} added {len(rows) - before:,} Gaussians where request.room was {room:,}.")
    for name, value in rows.gaussians.tensors().items():  # it may have put in tensors of its own
        setattr(rows.gaussians, name, value.detach().float().contiguous())
    rows.stats.zero_()
    return len(rows) - before
