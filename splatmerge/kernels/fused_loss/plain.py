"""SSIM and the training loss in plain torch: the metric, and the twin of loss.cu."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# SSIM as the reference 3DGS code defines it: an 11×11 Gaussian window of deviation 1.5, with zero padding.
RADIUS = 5
_BELL = [math.exp(-(offset**2) / (2 * 1.5**2)) for offset in range(-RADIUS, RADIUS + 1)]
WINDOW = [weight / sum(_BELL) for weight in _BELL]
BOX = 5  # pixels across; it holds most of that window's weight
C1 = 0.01**2
C2 = 0.03**2
MIN_SQUARED_ERROR = 1e-10  # added under the RMS error's root, which has no slope at 0
MAX_PIXELS = 2**28  # the kernels index the target's bytes with an int


def ssim(a: Tensor, b: Tensor, mask: Tensor | None = None) -> Tensor:
    """Mean SSIM of two float images [3, H, W] with values in [0, 1]. Differentiable.

    With a bool `mask` [H, W], both the windows and the mean take in only the pixels that it keeps.
    """
    if a.ndim != 3 or a.shape != b.shape:
        raise ValueError(f"SSIM needs two [3, H, W] images, not {list(a.shape)} and {list(b.shape)}.")
    blur = _Blur.apply if mask is None else _masked_blur(mask, a.dtype)
    moments = (a, b, a * b, a.square() + b.square())
    # A GPU waits for the launches, so it takes them together. A CPU keeps one at a time in its cache.
    mean_a, mean_b, mean_ab, mean_squares = (
        blur(torch.cat(moments)).chunk(4) if a.is_cuda else map(blur, moments)
    )
    product, squares = mean_a * mean_b, mean_a.square() + mean_b.square()
    covariance, variances = mean_ab - product, mean_squares - squares
    similarity = (2 * product + C1) * (2 * covariance + C2) / ((squares + C1) * (variances + C2))
    return (similarity if mask is None else similarity[:, mask]).mean()


def _masked_blur(mask: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A blur that leaves out masked pixels. Painting them alike in both images would raise the score."""
    weight = (1 - _Blur.apply((~mask).to(dtype)[None])).where(mask, 1)
    return lambda images: _Blur.apply(images * mask) / weight


def box_blur(images: Tensor) -> Tensor:
    """Local means of `images` [...,H,W] over a box about as wide as SSIM's window: a cheap stand-in."""
    return _window_sums(images, BOX * [1.0]) / _window_sums(images.new_ones(images.shape[-2:]), BOX * [1.0])


def _window_sums(images: Tensor, weights: Sequence[float]) -> Tensor:
    """`images` [...,H,W], padded with zeros, under a window that has these `weights` along both axes."""
    # Shifted sums, not conv2d or pooling: those are slower on a CPU, and a GPU may round to TF32.
    sums = functional.pad(images, (len(weights) // 2,) * 4)
    for axis in (-2, -1):
        padded, size = sums, images.shape[axis]
        sums = padded.narrow(axis, 0, size) * weights[0]
        for shift in range(1, len(weights)):
            sums.add_(padded.narrow(axis, shift, size), alpha=weights[shift])
    return sums


def plain_photo_loss(
    image: Tensor, target: Tensor, background: Sequence[float], ssim_weight: float, rms_share: float = 0.0
) -> Tensor:
    """`photo_loss` in plain torch."""
    photo = target.permute(2, 0, 1).contiguous().to(image.dtype) * (1 / 255)
    if len(photo) == 4:
        photo = photo[:3] * photo[3] + image.new_tensor(background).view(3, 1, 1) * (1 - photo[3])
    clamped = image.clamp(0, 1)
    errors = clamped - photo
    pixels = errors.abs().mean()
    if rms_share:
        pixels = pixels.lerp((errors.square().mean() + MIN_SQUARED_ERROR).sqrt(), rms_share)
    return (1 - ssim_weight) * pixels + ssim_weight * (1 - ssim(clamped, photo))


def check_shapes(image: Tensor, target: Tensor) -> tuple[int, int, int]:
    """The height, width and channels of a `target` that suits the `image`."""
    if target.ndim == 3 and target.dtype == torch.uint8:
        height, width, channels = target.shape
        if image.shape == (3, height, width) and channels in (3, 4) and 0 < height * width <= MAX_PIXELS:
            return height, width, channels
    raise ValueError(
        f"The loss needs an image [3, H, W] and a uint8 target [H, W, 3 or 4] of 1 to {MAX_PIXELS} pixels, "
        f"not {list(image.shape)} and {target.dtype} {list(target.shape)}."
    )


class _Blur(torch.autograd.Function):
    """The window applied to [C, H, W]. Being symmetric and zero-padded, it is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        return _window_sums(images, WINDOW)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Blur.apply(gradient)
