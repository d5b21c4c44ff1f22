"""Image quality by the reference's definitions: on 8-bit images, per view, then averaged.

A mask, bool [H,W], keeps the pixels that count. A view in which none does is passed over.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from splatmerge.kernels.fused_loss.plain import ssim
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.rendering import render
from splatmerge.scene.cameras import Camera, Views, composite, mask_of
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.errors import UserError

MIN_SQUARED_ERROR = 1e-10  # identical images score 100 dB, since JSON has no infinity
MASK_FOLDER = "masks"  # beside a split's renders/ and gt/
ALL_MASKED = "The masks leave no pixel to score. Black leaves a pixel out; --masks none goes without masks."


@dataclass(frozen=True)
class Quality:
    """Image quality, averaged over views."""

    psnr: float
    ssim: float
    l1: float
    worst_psnr: float | None = None  # of a single view
    subject_psnr: float | None = None  # against a model: without its sky and the empty background
    unexposed_psnr: float | None = None  # under learned exposures: without them, as a viewer draws the model
    low_psnr: float | None = None  # against a model: the mean of the worst twentieth of the views
    lpips: float | None = None  # if it was measured
    viewer_psnrs: dict[str, float] | None = None  # for any viewer: in each one that opens the file, by name
    worst_viewer_psnr: float | None = None  # the lowest of those


def to_bytes(image: Tensor) -> Tensor:
    """A float image [3,H,W] as a PNG stores it: uint8 [H,W,3], halves rounded up."""
    return torch.stack(image.nan_to_num().mul_(255).add_(0.5).clamp_(0, 255).byte().unbind(), 2)


def to_floats(pixels: Tensor) -> Tensor:
    """uint8 [H,W,3] as float [3,H,W] in [0,1]."""
    return (pixels.permute(2, 0, 1).float() / 255).contiguous()


@torch.no_grad()
def rendered_bytes(camera: Camera, gaussians: Gaussians, background: Colour, rasterizer: str) -> Tensor:
    """A render as it is scored: with the camera's exposure, cut to the scored part, as uint8 [H,W,3]."""
    image = render(camera, gaussians, background, rasterizer=rasterizer).image
    return camera.scored_part(to_bytes(camera.exposed(image)))


def target_bytes(photo: Tensor, background: Colour) -> Tensor:
    """A photo, uint8 [H,W,3 or 4], over the background as uint8 [H,W,3]."""
    return photo if photo.shape[2] == 3 else to_bytes(composite(photo, background))


def kept(image: Tensor, mask: Tensor | None) -> Tensor:
    """The pixels [3,P] of an image [3,H,W] that `mask` keeps."""
    return image.flatten(1) if mask is None else image[:, mask]


def psnr(image: Tensor, target: Tensor) -> Tensor:
    """PSNR from one mean squared error over all channels, of two images [3,H,W] or sets of pixels [3,P]."""
    return -10 * (image - target).square().mean().clamp_min(MIN_SQUARED_ERROR).log10()


def _ssim(image: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None or not image.is_cpu or image.shape != target.shape:
        return ssim(image, target, mask)
    from splatmerge.kernels.cpu.loss import CpuLoss  # on demand: Numba is slow to load

    return image.new_tensor(CpuLoss().ssim(image, target))


@torch.no_grad()
def compare(image: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """PSNR, SSIM and L1 [3] of two images [3,H,W], left on their device."""
    ours, theirs = kept(image, mask), kept(target, mask)
    return torch.stack((psnr(ours, theirs), _ssim(image, target, mask), (ours - theirs).abs().mean()))


def is_blank(mask: Tensor | None) -> bool:
    return mask is not None and not mask.any()


def evaluate(gaussians: Gaussians, views: Views, background: Colour, rasterizer: str = "native") -> Quality:
    """Score a model on `views`. The figures are those of the metrics command on rendered image files."""
    renders = (rendered_bytes(camera, gaussians, background, rasterizer) for camera in views.cameras)
    return quality_of(renders, views, background)


def quality_of(renders: Iterable[Tensor], views: Views, background: Colour) -> Quality:
    """As `evaluate`, from renders that are given: one uint8 [H,W,3] for each view."""
    return mean_quality(scores_of(renders, views, background))


def scores_of(renders: Iterable[Tensor], views: Views, background: Colour) -> Tensor:
    """PSNR, SSIM and L1 [V,3] of the views that count."""
    scores = [
        compare(to_floats(pixels), to_floats(target_bytes(views.image(index), background)), mask)
        for index, pixels in enumerate(renders)
        if not is_blank(mask := mask_of(views, index))
    ]
    if not scores:
        raise UserError(ALL_MASKED)
    return torch.stack(scores).cpu().double()


def mean_quality(scores: Tensor) -> Quality:
    psnr, ssim, l1 = scores.mean(0).tolist()
    return Quality(psnr, ssim, l1, float(scores[:, 0].min()))
