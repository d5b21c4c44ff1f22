"""A loss that the user wrote, with autograd over the image alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.utils.errors import UserError
from splatmerge.utils.user_code import name_of

Loss = Callable[[Tensor, Tensor], Tensor]  # a render and its photo, float [3,H,W] in [0, 1], to a scalar


def loss_and_gradient(loss: Loss, image: Tensor, target: Tensor, background: Colour) -> tuple[Tensor, Tensor]:
    """`loss` of a render [3,H,W] and a uint8 photo [H,W,3 or 4], and its gradient by the render.

    The render is clamped first, as for our own loss. A gradient that is not finite makes the loss NaN, so
    that the step is skipped and reported. Nothing here waits for the device.
    """
    # Handing a few small operations to autograd's GPU thread takes longer than queueing them.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaf = image.detach().requires_grad_()
        value = loss(leaf.clamp(0, 1), _photo(target, background, image))
        check_scalar(value, "loss", loss, "(image - target).abs().mean()")
        gradient = torch.autograd.grad(value, leaf, allow_unused=True)[0] if value.requires_grad else None
    if gradient is None:
        raise UserError(
            f"The loss {name_of(loss)} has no gradient by its first argument, the render. Compute it from "
            "that with torch's operations, and without detach(), item(), NumPy or no_grad()."
        )
    return value.detach().reshape(()) + 0 * gradient.sum(), gradient


def _photo(target: Tensor, background: Colour, like: Tensor) -> Tensor:
    """A uint8 photo over `background`, as float [3,H,W]. Unlike `composite`, it never waits for the GPU."""
    planes = target.permute(2, 0, 1)
    photo = torch.div(planes, 255, out=like.new_empty(planes.shape))
    if len(photo) == 3:
        return photo
    colours, alpha, clear = photo[:3], photo[3], 1 - photo[3]
    for plane, behind in zip(colours.mul_(alpha), background, strict=True):
        plane.add_(clear, alpha=behind)
    return colours


def check_scalar(value: object, role: str, function: Callable[..., object], example: str) -> None:
    """Refuse what the user's `function` returned, unless it is a tensor of one float."""
    if not isinstance(value, Tensor):
        found = f"a {type(value).__name__}"
    elif value.numel() != 1 or not value.is_floating_point():
        found = f"a {value.dtype} tensor of shape {list(value.shape)}"
    else:
        return
    raise UserError(
        f"The {role} {name_of(function)} returned {found}. It must return a tensor of one float, such as "
        f"{example}."
    )
