"""SSIM, and the training loss with its gradient. Twin: fused_loss/plain.py.

An image is held as planes [3, H + 2·RADIUS, pitch], with zeros above, below and to the right of it. Each line
is blurred down the columns into a buffer that stays in the cache, and from there along the line.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from splatmerge.kernels.cpu.buffers import Buffers
from splatmerge.kernels.cpu.compiler import inline, kernel
from splatmerge.kernels.cpu.lanes import (
    WIDTH,
    Lanes,
    lane_numbers,
    lanes,
    load,
    load_some,
    maximum,
    minimum,
    store,
    store_some,
    total,
    vec3,
    where,
)
from splatmerge.kernels.cpu.threads import in_parts, parts_for, share
from splatmerge.kernels.fused_loss.plain import C1, C2, MIN_SQUARED_ERROR, RADIUS, WINDOW, check_shapes
from splatmerge.kernels.rasterizer.interface import Colour

LEAST_PIXELS = 1 << 13  # for a thread
OURS, THEIRS, BY_MEAN, BY_PRODUCT, BY_SQUARES = range(5)  # the two images, and SSIM's slopes by local moments
_WINDOW = np.array(WINDOW, np.float32)
_TAPS = len(WINDOW)


@inline
def _composite(pixels: np.ndarray, channels: int, background: Colour, planes: np.ndarray, y: int) -> None:
    """Put a line of uint8 `pixels` [W·channels] over the background, in the line `y` of `planes` [3,H,W]."""
    scale = np.float32(1 / 255)
    for x in range(np.uint64(len(pixels) // channels)):
        first = np.uint64(channels) * x
        alpha = pixels[first + np.uint64(3)] * scale if channels == 4 else np.float32(1)
        for channel in range(np.uint64(3)):
            behind = np.float32(background[channel]) * (np.float32(1) - alpha)
            planes[channel, np.uint64(y), x] = pixels[first + channel] * scale * alpha + behind


@kernel
def _lay_out(
    part: int, parts: int, image: np.ndarray, photo: np.ndarray, background: Colour, planes: np.ndarray
) -> None:
    """Copy the clamped `image` [3,H,W], and the uint8 `photo` [H,W·(3 or 4)] over its background."""
    _, height, width = image.shape
    for y in range(*share(part, parts, height)):
        if photo.shape[1] == 3 * width:  # the compiler vectorises only a stride that it knows
            _composite(photo[y], 3, background, planes[THEIRS], RADIUS + y)
        else:
            _composite(photo[y], 4, background, planes[THEIRS], RADIUS + y)
        for channel in range(3):
            ours = planes[OURS, channel, RADIUS + y]
            for column in range(0, width, WIDTH):
                value = load_some(image[channel], y, column, lane_numbers() < width - column)
                store(ours, column, 0, minimum(maximum(value, 0), 1))


@inline
def _along_line(line: np.ndarray, row: int, x: int) -> Lanes:
    blurred = lanes(0)
    for tap in range(_TAPS):
        blurred += _WINDOW[tap] * load(line, row, x + tap)
    return blurred


@kernel
def _compare(
    part: int, parts: int, width: int, planes: np.ndarray, lines: np.ndarray, sums: np.ndarray
) -> None:
    """Fill in `sums` [3,H,3] of each line's SSIM, absolute and squared errors, and any planes for slopes."""
    line, height = lines[part], sums.shape[1]
    for index in range(*share(part, parts, 3 * height)):
        channel, y = divmod(index, height)
        ours, theirs = planes[OURS, channel], planes[THEIRS, channel]
        for x in range(0, width, WIDTH):
            mean_a = mean_b = mean_ab = mean_squares = lanes(0)
            for tap in range(_TAPS):
                a, b = load(ours, y + tap, x), load(theirs, y + tap, x)
                weighted_a, weighted_b = _WINDOW[tap] * a, _WINDOW[tap] * b
                mean_a, mean_b = mean_a + weighted_a, mean_b + weighted_b
                mean_ab += weighted_a * b
                mean_squares += weighted_a * a + weighted_b * b
            for row, moment in enumerate((mean_a, mean_b, mean_ab, mean_squares)):
                store(line, row, RADIUS + x, moment)
        totals = vec3(0, 0, 0)
        for x in range(0, width, WIDTH):
            mean_a, mean_b = _along_line(line, 0, x), _along_line(line, 1, x)
            product, squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
            # SSIM is the product of two ratios: of the means, and of the deviations.
            means_above, spread_above = 2 * product + C1, 2 * (_along_line(line, 2, x) - product) + C2
            means_below, spread_below = squares + C1, _along_line(line, 3, x) - squares + C2
            within = lane_numbers() < width - x
            inverse = where(within, 1 / (means_below * spread_below), 0)
            similarity = means_above * spread_above * inverse
            if len(planes) > BY_MEAN:
                by_mean = mean_b * (spread_above - means_above) + mean_a * similarity * (
                    means_below - spread_below
                )
                store(planes[BY_MEAN, channel], RADIUS + y, x, 2 * by_mean * inverse)
                store(planes[BY_PRODUCT, channel], RADIUS + y, x, 2 * means_above * inverse)
                store(planes[BY_SQUARES, channel], RADIUS + y, x, -similarity * means_below * inverse)
            error = load(ours, RADIUS + y, x) - load(theirs, RADIUS + y, x)
            totals += vec3(similarity, abs(error), error * error)
        sums[channel, y, 0], sums[channel, y, 1], sums[channel, y, 2] = (
            total(totals.x),
            total(totals.y),
            total(totals.z),
        )


@kernel
def _differentiate(
    part: int,
    parts: int,
    image: np.ndarray,
    planes: np.ndarray,
    lines: np.ndarray,
    weights: Colour,
    out: np.ndarray,
) -> None:
    """The gradient `out` [3,H,W] of `_compare`'s sums at these `weights`. The blur is its own adjoint."""
    line, (_, height, width) = lines[part], out.shape
    for index in range(*share(part, parts, 3 * height)):
        channel, y = divmod(index, height)
        for row in range(3):
            for x in range(0, width, WIDTH):
                blurred = lanes(0)
                for tap in range(_TAPS):
                    blurred += _WINDOW[tap] * load(planes[BY_MEAN + row, channel], y + tap, x)
                store(line, row, RADIUS + x, blurred)
        for x in range(0, width, WIDTH):
            a, b = load(planes[OURS, channel], RADIUS + y, x), load(planes[THEIRS, channel], RADIUS + y, x)
            by_ssim = _along_line(line, 0, x) + b * _along_line(line, 1, x) + 2 * a * _along_line(line, 2, x)
            sign, within = where(a > b, 1, where(a < b, -1, 0)), lane_numbers() < width - x
            grad = weights[0] * by_ssim + weights[1] * sign + 2 * weights[2] * (a - b)
            unclamped = load_some(image[channel], y, x, within) == a
            store_some(out[channel], y, x, within, where(unclamped, grad, 0))


class CpuLoss:
    """`photo_loss` and its gradient without autograd, as `LossKernels` gives them on a GPU."""

    def __init__(self) -> None:
        self._buffers = Buffers()

    def _prepare(self, images: int, height: int, width: int) -> None:
        pitch = -(-width // WIDTH) * WIDTH + WIDTH  # the margin also keeps lines in different cache sets
        self._parts = parts_for(height * width, LEAST_PIXELS)
        self._planes = self._buffers.get("planes", (images, 3, height + 2 * RADIUS, pitch))
        self._planes[:, :, :RADIUS] = self._planes[:, :, -RADIUS:] = 0
        self._planes[: THEIRS + 1, ..., width:] = 0
        self._lines = np.zeros((self._parts, 4, pitch), np.float32)

    def _means(self, height: int, width: int) -> np.ndarray:
        sums = np.empty((3, height, 3), np.float32)
        in_parts(_compare, self._parts, width, self._planes, self._lines, sums)
        return sums.sum((0, 1), np.float64) / (3 * height * width)

    def ssim(self, image: Tensor, target: Tensor) -> float:
        """The mean SSIM of two float images [3,H,W]."""
        _, height, width = image.shape
        self._prepare(THEIRS + 1, height, width)
        for plane, values in ((OURS, image), (THEIRS, target)):
            self._planes[plane, :, RADIUS:-RADIUS, :width] = values.detach().numpy()
        return float(self._means(height, width)[0])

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
        """Add the loss to `loss_out` [1], and overwrite `grad_out` [3,H,W] with its gradient."""
        height, width, _ = check_shapes(image, target)
        self._prepare(BY_SQUARES + 1, height, width)
        ours, photo = image.detach().contiguous().numpy(), target.contiguous().flatten(1).numpy()
        in_parts(_lay_out, self._parts, ours, photo, tuple(map(float, background)), self._planes)
        similarity, absolute, squared = self._means(height, width).tolist()
        rms = (squared + MIN_SQUARED_ERROR) ** 0.5
        l1_weight, rms_weight = (1 - ssim_weight) * (1 - rms_share), (1 - ssim_weight) * rms_share
        loss_out += ssim_weight * (1 - similarity) + l1_weight * absolute + rms_weight * rms
        weights = tuple(weight / ours.size for weight in (-ssim_weight, l1_weight, rms_weight / (2 * rms)))
        in_parts(_differentiate, self._parts, ours, self._planes, self._lines, weights, grad_out.numpy())
