"""A regulariser that the user wrote, with autograd over the stored values that it reads.

A stepper adds its value to the loss and its gradients to those of the image. Every row's geometry then takes
an Adam step, in view or not. Its colours still wait until it is in view, unless they have a gradient here.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatmerge.scene.cameras import NO_SHIFT
from splatmerge.scene.gaussians import Gaussians
from splatmerge.training.user_loss import check_scalar
from splatmerge.utils.errors import UserError
from splatmerge.utils.user_code import name_of

Regulariser = Callable[[Gaussians, int], Tensor]  # a model and the step's number, to a scalar
GEOMETRY = ("means", "log_scales", "quats", "opacity_logits")


class Penalty(NamedTuple):
    """A regulariser's value in one step, for a model's N rows and then a round's M merged ones."""

    value: Tensor | float
    gradients: dict[str, Tensor]  # contiguous [N+M,...] by the stored value's name; only those that it has

    def of_rows(self, start: int, stop: int | None = None) -> dict[str, Tensor]:
        return {name: grad[start:stop] for name, grad in self.gradients.items()}


def _leaf(name: str) -> Any:
    def build(self: "_Leaves") -> Tensor | None:
        values = [getattr(part, name) for part in self.parts]
        if values[0] is None:
            return None
        joined = torch.cat(values) if len(values) > 1 else values[0]
        self.read[name] = joined.detach().requires_grad_()
        return self.read[name]

    return cached_property(build)


class _Leaves(Gaussians):
    """Several models as one, whose tensors are joined and made autograd leaves only once they are read.

    Joining a round's harmonics alone would take a GPU as long as half a step.
    """

    parts: Sequence[Gaussians]
    read: dict[str, Tensor]
    means, log_scales, quats = _leaf("means"), _leaf("log_scales"), _leaf("quats")
    opacity_logits, sh, features = _leaf("opacity_logits"), _leaf("sh"), _leaf("features")

    def __new__(cls, **fields: Any) -> Any:
        """What `dataclasses.replace` makes of one, as `select` does, is an ordinary model."""
        return Gaussians(**fields)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def sh_degree(self) -> int:
        return self.parts[0].sh_degree

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.parts[0].tensors()}


class Regularising:
    """Differentiates a regulariser of `parts`, whose tensors may change in place between the steps."""

    def __init__(self, parts: Sequence[Gaussians]) -> None:
        model = parts[0]
        marks = {name: value for name, value in vars(model).items() if name in Gaussians.__dataclass_fields__}
        marks = {name: value for name, value in marks.items() if not isinstance(value, Tensor)}
        self._marks = marks | {"origin": NO_SHIFT, "parts": parts}
        self._model = model

    @cached_property
    def _one(self) -> Tensor:
        """Autograd would otherwise fill a new one in each step."""
        return self._model.means.new_ones(())

    def penalty(self, regulariser: Regulariser, step: int) -> Penalty:
        """Nothing here waits for the device."""
        model = object.__new__(_Leaves)
        vars(model).update(self._marks, read={})
        # Handing a few small operations to autograd's GPU thread takes longer than queueing them.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            value = regulariser(model, step)
            if isinstance(value, int | float) and value == 0:
                return Penalty(0.0, {})
            check_scalar(value, "regulariser", regulariser, "gaussians.opacity_logits.sigmoid().mean()")
            value, found = value.reshape(()) if value.ndim else value, {}
            if value.requires_grad and model.read:
                grads = torch.autograd.grad(value, [*model.read.values()], self._one, allow_unused=True)
                found = {n: g.contiguous() for n, g in zip(model.read, grads, strict=True) if g is not None}
        if not found:
            raise UserError(
                f"The regulariser {name_of(regulariser)} has no gradient by the Gaussians. Compute it from "
                "their tensors, without detach(), item(), NumPy or no_grad(). To sit out a step, return 0."
            )
        if self._model.primitive.flat and "log_scales" in found:  # a surfel has no third scale
            found["log_scales"] = pad(found["log_scales"][:, :2], (0, 1))
        return Penalty(value.detach(), {name: grad for name, grad in found.items() if grad.numel()})
