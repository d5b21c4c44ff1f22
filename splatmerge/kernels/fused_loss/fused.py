"""The training loss and its gradient in two kernel launches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatmerge.kernels.fused_loss.plain import (
    C1,
    C2,
    MIN_SQUARED_ERROR,
    RADIUS,
    WINDOW,
    check_shapes,
    plain_photo_loss,
)
from splatmerge.kernels.loader import Module, runs_kernels

# Tiles small enough that a 512² image gives each multiprocessor of a large GPU several blocks.
_SSIM_WIDTH, _SSIM_HEIGHT, _SSIM_THREADS = 64, 16, 160
_GRADIENT_TILE, _GRADIENT_THREADS = 32, 128

_module = Module(
    Path(__file__).with_name("loss.cu"),
    defines={
        "RADIUS": RADIUS,
        "WINDOW": ", ".join(f"{weight!r}f" for weight in WINDOW),
        "C1": C1,
        "C2": C2,
        "MIN_SQUARED_ERROR": MIN_SQUARED_ERROR,
        "SSIM_WIDTH": _SSIM_WIDTH,
        "SSIM_HEIGHT": _SSIM_HEIGHT,
        "SSIM_THREADS": _SSIM_THREADS,
        "GRADIENT_TILE": _GRADIENT_TILE,
        "GRADIENT_THREADS": _GRADIENT_THREADS,
    },
)


class LossKernels:
    """`photo_loss` and its gradient without autograd or host synchronisation.

    It allocates only for an image larger than any before. A CUDA graph that has captured `run` must be
    captured again after that.
    """

    def __init__(self, device: torch.device) -> None:
        self._partials = torch.empty(0, dtype=torch.float32, device=device)
        self._squared_errors = self._partials.new_empty(1)

    def run(
        self,
        image: Tensor,
        target: Tensor,
        background: Sequence[float],
        ssim_weight: float,
        loss_out: Tensor,
        grad_out: Tensor,
        rms_share: float = 0.0,
    ) -> None:
        """Add the loss to `loss_out` [1], and overwrite `grad_out` [3, H, W] with its gradient."""
        height, width, channels = check_shapes(image, target)
        if grad_out.shape != image.shape or loss_out.numel() != 1:
            raise ValueError("grad_out must have the image's shape, and loss_out one element.")
        tiles_across = -(-width // _SSIM_WIDTH)
        pitch = tiles_across * _SSIM_WIDTH
        if self._partials.numel() < 9 * height * pitch:
            self._partials = self._partials.new_empty(9 * height * pitch)
        values = 3 * height * width
        weights = ((1 - ssim_weight) * (1 - rms_share) / values, ssim_weight / values)
        sums = (self._squared_errors.zero_() if rms_share else None, loss_out)
        shared = (image, target, width, height, channels, *background, self._partials, pitch, *weights, *sums)
        grid = (tiles_across, -(-height // _SSIM_HEIGHT), 3)
        _module.launch("loss_and_partials", grid, _SSIM_THREADS, *shared)
        grid = (-(-width // _GRADIENT_TILE), -(-height // _GRADIENT_TILE), 3)
        rms_weight = float((1 - ssim_weight) * rms_share)
        _module.launch("loss_gradient", grid, _GRADIENT_THREADS, *shared, rms_weight, grad_out)


def photo_loss(
    image: Tensor, target: Tensor, background: Sequence[float], ssim_weight: float, rms_share: float = 0.0
) -> Tensor:
    """(1 − w)·L1 + w·(1 − SSIM) between a render and a photo, as a differentiable scalar.

    The root-mean-square error takes `rms_share` of L1's place.
    `image` is float [3, H, W]; it is clamped to [0, 1], with no gradient outside, and a NaN in it gives a
    NaN loss. `target` is uint8 [H, W, 3], or [H, W, 4] to be composited over `background` (r, g, b).
    """
    check_shapes(image, target)
    if runs_kernels(image) and image.dtype == torch.float32:
        return _FusedLoss.apply(image, target, background, ssim_weight, rms_share)
    return plain_photo_loss(image, target, background, ssim_weight, rms_share)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, image: Tensor, target: Tensor, background: Sequence[float], weight: float, rms_share: float
    ) -> Tensor:
        loss, gradient = image.new_zeros(()), image.new_empty(image.shape)
        LossKernels(image.device).run(
            image.contiguous(), target.contiguous(), background, weight, loss, gradient, rms_share
        )
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        return ctx.saved_tensors[0] * upstream, None, None, None, None
