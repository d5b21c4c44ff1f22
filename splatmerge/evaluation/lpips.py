"""LPIPS as the reference 3DGS code reports it."""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from splatmerge.evaluation.quality import is_blank, target_bytes, to_floats
from splatmerge.evaluation.vgg import Vgg, read_vgg
from splatmerge.evaluation.vgg_file import REPOSITORY, SIZE, fetched_weights, first_line, stored_weights
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.options.vgg import VggOptions
from splatmerge.scene.cameras import Views, mask_of
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

CONVENTION = "VGG, on images in [0, 1] as in the reference 3DGS code"
CHANNEL_WEIGHTS = Path(__file__).with_name("lpips_weights") / "vgg.pth"  # its makers', with their licence
MIN_SIDE = 16  # VGG halves the image four times before its last block
TINY_NORM = 1e-10  # the reference's
# The mean size of the weights of each block's last convolution, in the one network that LPIPS is defined on.
FINGERPRINT = (0.03886, 0.028731, 0.019337, 0.012684, 0.012499)
FINGERPRINT_TOLERANCE = 1e-3  # which allows for a file in half precision


class Lpips:
    """Measures pairs of images. Once it has failed on one and said why, it measures no more."""

    def __init__(self, network: Vgg, channel_weights: list[Tensor]) -> None:
        self._network, self._channel_weights = network, channel_weights  # [1,C,1,1] for each block
        self._failed = False

    def __call__(self, image: Tensor, target: Tensor, mask: Tensor | None = None) -> float | None:
        """The distance of two images [3,H,W] in [0, 1].

        Pixels that the bool `mask` [H,W] leaves out are black in both, and do not dilute the mean.
        """
        height, width = image.shape[1:]
        if self._failed:
            return None
        if min(height, width) < MIN_SIDE:
            problem = f"it needs {MIN_SIDE} pixels on each side, not {width}×{height}."
        else:
            try:
                if mask is None:
                    return float(self.distance(image, target))
                return float(self.distance(image * mask, target * mask) / mask.float().mean())
            except (MemoryError, RuntimeError) as error:  # the latter from cuDNN and torch's CPU allocator
                problem = (
                    f"it failed on a {width}×{height} image ({first_line(error)}). If memory ran out, "
                    "render smaller images (-r), or score with --device cpu."
                )
        self._failed = True
        log.warning(f"LPIPS is null: {problem}")
        return None

    def mean(self, renders: Iterable[Tensor], views: Views, background: Colour) -> float | None:
        """Over the `views` that count, from one render for each as uint8 [H,W,3]."""
        found = []
        for index, pixels in enumerate(renders):
            if not is_blank(mask := mask_of(views, index)):
                target = target_bytes(views.image(index), background)
                if (distance := self(to_floats(pixels), to_floats(target), mask)) is None:
                    return None
                found.append(distance)
        return fmean(found)

    @torch.no_grad()
    def distance(self, image: Tensor, target: Tensor) -> Tensor:
        if (
            self._network.colours.device != image.device
        ):  # moved here, where running out of memory is survived
            self._network = self._network.to(image.device)
            self._channel_weights = [weights.to(image.device) for weights in self._channel_weights]
        # LPIPS expects [-1, 1]. The reference feeds it [0, 1], and published 3DGS tables rest on that: the
        # network sees the upper half of its range.
        ours, theirs = (map(_unit, self._network.features((one + 1) / 2)) for one in (image, target))
        total = image.new_zeros(())
        for weights, first, second in zip(self._channel_weights, ours, theirs, strict=True):
            total += first.sub_(second).square_().mul_(weights).sum(1).mean()
        return total


def _unit(features: Tensor) -> Tensor:
    return features / (torch.linalg.vector_norm(features, dim=1, keepdim=True) + TINY_NORM)


def load_lpips(named: str | None = None, download: bool = True) -> Lpips | None:
    """LPIPS on the `named` file of VGG-16's weights, or on the usual one; or None, and the log says why."""
    try:
        path = fetched_weights(named) if download else stored_weights(named)
        if path is None:
            log.info(f"LPIPS is left out. --lpips measures it, after one download of {SIZE}.")
            return None
        network = read_vgg(path)
    except UserError as error:
        if named:
            raise
        log.warning(f"LPIPS is null: {error}")
        return None
    sizes = (float(block[-1][0].abs().mean()) for block in network.blocks)
    if not all(
        math.isclose(*pair, rel_tol=FINGERPRINT_TOLERANCE) for pair in zip(sizes, FINGERPRINT, strict=True)
    ):
        log.warning(f"LPIPS is null: it is defined on the weights of {REPOSITORY}, and {path} has others.")
        return None
    stored = torch.load(CHANNEL_WEIGHTS, map_location="cpu", weights_only=True)
    return Lpips(network, [stored[f"lin{block}.model.1.weight"] for block in range(len(network.blocks))])


def lpips_for(
    options: VggOptions, device: torch.device, test_photos: bool, perceptual: bool = False
) -> Lpips | None:
    """LPIPS for a job that has other work to do. Unasked, it must not be what the job waits for.

    So a CPU leaves it out, unless the job is `perceptual` and far slower anyway. And only figures on
    `test_photos`, which are the ones that get published, are worth the download.
    """
    if options.lpips is False:
        return None
    if device.type == "cpu" and not (options.lpips or perceptual):
        log.info("LPIPS is left out, as a view takes a CPU seconds. --lpips measures it.")
        return None
    return load_lpips(options.vgg_weights, download=bool(options.lpips or test_photos))
