"""The perceptual term of the loss: Wasserstein distortion (Qiu, Wagner, Ballé and Theis, 2024) on VGG-16.

A loss on pixels is least for a smooth patch, wherever too few Gaussians are left to put each grain in its
place. This one compares the local means and deviations of features, so any grain of that kind will do.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from splatmerge.evaluation.vgg import Vgg
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.training.user_loss import loss_and_gradient

BLOCKS = 4  # of VGG's five: the last sees objects, not grain
WINDOW = 8  # image pixels between windows, a power of two up to SIZE_UNIT. Wider ones let grain stray further
COLOUR_SHARE = 1.0  # of the gradient's part that changes colours. At 0 it changes only brightness
SIZE_UNIT = 32  # images are padded to multiples of this: windows then fit, and cuDNN plans for fewer sizes
LEAST_DEVIATION = 0.01  # of the photo's RMS feature: below it a root's slope would magnify rounding errors
LEAST_DISTANCE = 0.01  # likewise
LEAST_RMS = 1e-3


class _CellMoments(torch.autograd.Function):
    """The means and mean squares [1,C,H/side,W/side] of features [1,C,H,W], in float32.

    Unlike pooling their squares, it makes no float32 copy of features that are in half precision.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, side: int) -> tuple[Tensor, Tensor]:
        cells = features[0].permute(1, 2, 0).unflatten(1, (-1, side)).unflatten(0, (-1, side))
        ctx.save_for_backward(cells)  # [H/side,side,W/side,side,C]
        dtype = torch.promote_types(cells.dtype, torch.float32)
        means = cells.mean((1, 3), dtype=dtype)
        squares = torch.linalg.vector_norm(cells, dim=(1, 3), dtype=dtype).square_().div_(side**2)
        return means[None].permute(0, 3, 1, 2), squares[None].permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (cells,) = ctx.saved_tensors
        by_mean, by_square = (grad[0].permute(1, 2, 0)[:, None, :, None] for grad in grads)
        area, grad = cells.shape[1] ** 2, cells.new_empty(cells.shape)
        torch.addcmul(by_mean / area, by_square, cells, value=2 / area, out=grad)
        return grad.flatten(2, 3).flatten(0, 1)[None].permute(0, 3, 1, 2), None


def local_moments(features: Tensor, spacing: int) -> tuple[Tensor, Tensor]:
    """The means and mean squares of features [1,C,H,W] in windows `spacing` apart and 1.5 times as wide."""
    if spacing > 2:
        means, squares = _CellMoments.apply(features, spacing // 2)
    else:
        means = features.to(torch.promote_types(features.dtype, torch.float32))
        squares = means.square()
    if spacing < 2:
        return means, squares
    return _overlapping(means), _overlapping(squares)


def _overlapping(cells: Tensor) -> Tensor:
    return avg_pool2d(cells, 3, stride=2, ceil_mode=True)


def distances(features: Tensor, wanted: Tensor, spacing: int) -> Tensor:
    """How far each window [h,w] of `features` [1,C,H,W] is from that of the `wanted` ones, over their RMS."""
    means, squares = local_moments(features, spacing)
    wanted_means, wanted_squares = local_moments(wanted, spacing)
    power = wanted_squares.mean() + LEAST_RMS**2
    gaps = (means - wanted_means).square()
    if spacing > 1:
        floor = LEAST_DEVIATION**2 * power
        ours, theirs = (
            (torch.addcmul(square, mean, mean, value=-1).relu() + floor).sqrt()
            for mean, square in ((means, squares), (wanted_means, wanted_squares))
        )
        gaps = gaps + (ours - theirs).square()
    return (gaps.mean((0, 1)) / power + LEAST_DISTANCE**2).sqrt() - LEAST_DISTANCE


class PerceptualTerm:
    """The term at a `weight`. On a GPU the network runs in half precision."""

    def __init__(self, network: Vgg, weight: float) -> None:
        self.network, self.weight = network, weight
        self._placed: dict[torch.device, Vgg] = {}

    def __call__(self, image: Tensor, target: Tensor, background: Colour) -> tuple[Tensor, Tensor]:
        """As `loss_and_gradient`: of a render [3,H,W] and a uint8 photo [H,W,3 or 4], without a wait."""
        value, gradient = loss_and_gradient(self.total, image, target, background)
        scale = self.weight / (image.shape[1] * image.shape[2])
        return value * scale, gradient.mul_(scale)

    def total(self, image: Tensor, photo: Tensor) -> Tensor:
        """The distance of two images [3,H,W] in [0, 1], summed over pixels.

        The gradient of a mean would vanish in half precision.
        """
        if COLOUR_SHARE < 1:
            moving = image.mean(0).expand_as(image).lerp(image, COLOUR_SHARE)
            image = image.detach() + (moving - moving.detach())
        total = image.new_zeros(())
        for block, (ours, theirs) in enumerate(
            zip(self._features(image), self._features(photo), strict=True)
        ):
            spacing = max(1, WINDOW >> block)
            total = total + distances(ours, theirs, spacing).sum() * ((spacing << block) ** 2 / BLOCKS)
        return total

    def _features(self, image: Tensor) -> Iterator[Tensor]:
        device, (height, width) = image.device, image.shape[1:]
        if device not in self._placed:
            self._placed[device] = self.network.to(device, torch.float16 if image.is_cuda else image.dtype)
        padded = pad(image, (0, -width % SIZE_UNIT, 0, -height % SIZE_UNIT))
        return islice(self._placed[device].features(padded), BLOCKS)
