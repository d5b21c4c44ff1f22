"""All the losses on a step's image, and their gradient, for the steps that have no autograd."""

from collections.abc import Callable

import torch
from torch import Tensor

from splatmerge.training.exposure import exposure_gradient
from splatmerge.training.step import Step, without_masked
from splatmerge.training.user_loss import loss_and_gradient


def differentiate_image(
    step: Step, render: Tensor, photo_loss: Callable[..., None], loss: Tensor, room: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Add the losses of a `render` [3,H,W] to `loss` [1]. Returns its gradient, and the exposure's.

    `photo_loss` is a back end's, such as `LossKernels.run`. The gradient may be in `room` [3,H,W].
    """
    image, target = without_masked(step.camera.exposed(render), step.target, step.mask)
    if step.loss is None:
        photo_loss(image, target, step.background, step.ssim_weight, loss, grad := room, step.rms_share)
    else:
        value, grad = loss_and_gradient(step.loss, image, target, step.background)
        loss += value
        grad = grad.contiguous()
    if step.perceptual:
        value, gradient = step.perceptual(image, target, step.background)
        loss += value
        grad += gradient
    if step.mask is not None:
        grad *= step.mask
    if (exposure := step.camera.exposure) is None:
        return grad, None
    by_exposure = exposure_gradient(render, grad) if step.learn_exposure else None
    return torch.tensordot(exposure[:, :3], grad, 1), by_exposure
