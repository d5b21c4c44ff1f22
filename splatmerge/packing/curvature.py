"""How much the loss rises when a stored value is moved a little: the blocks of its Gauss-Newton matrix.

Noise is sent back through the rasteriser, shaped as the loss weighs errors. The mean outer product of the
gradients is then the curvature, so that a change δ costs about δᵀ·H·δ. N = Gaussians, K = SH coefficients.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatmerge.kernels.fused_loss.plain import C2, box_blur
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.rendering import render
from splatmerge.scene.cameras import Views, composite, mask_of
from splatmerge.scene.gaussians import Gaussians
from splatmerge.training.loop import Setup
from splatmerge.utils.geometry import relative_quats
from splatmerge.utils.progress import progress_bar
from splatmerge.utils.seeding import generator

MIN_RESIDUAL = 1 / 255  # at a perfect fit, L1's curvature would be infinite
PRIOR_VIEWS = 2.0  # what is usual for a Gaussian's size counts as much as this many views
UNSEEN_SHARE = 0.01  # a Gaussian counts at least as much as the one at this quantile of those seen


@dataclass(eq=False)
class Curvature:
    """Each Gaussian's curvature of the loss in each attribute, in loss per squared unit."""

    means: Tensor  # [N,3,3]
    quats: Tensor  # [N,3,3] of `turns`
    log_scales: Tensor  # [N,3,3] of `drawn_log_scales`
    opacity: Tensor  # [N,1,1] of the opacity after the sigmoid
    sh: Tensor  # [N,K,K] of each colour channel
    blur: Tensor  # [N,1] the screen filter's deviation at the Gaussian, as the nearest camera sees it

    @property
    def colour(self) -> Tensor:
        """[N,3,3] of the constant SH terms."""
        return self.sh[:, :1, :1] * torch.eye(3, device=self.sh.device)


def turns(quats: Tensor, others: Tensor) -> Tensor:
    """Half the small rotations [...,3] from unit `quats` to `others` [...,4], about the first's own axes."""
    return relative_quats(quats, others)[..., 1:]


def drawn_log_scales(log_scales: Tensor, blur: Tensor) -> Tensor:
    """Log-scales as widened by the screen filter: in these the loss is nearly quadratic, however thin."""
    return 0.5 * torch.logaddexp(2 * log_scales, 2 * blur.log())


def _noise(
    image: Tensor, target: Tensor, mask: Tensor | None, options: OptimizationOptions, random: torch.Generator
) -> Tensor:
    """An image [3,H,W] whose covariance is the loss's curvature in the pixels.

    L1 is curved as the square that touches it at the mean error, and the RMS error likewise at its own value.
    SSIM counts the fine detail of an error, and less where the target has detail of its own.
    """
    counted = 1 if mask is None else mask
    errors, ssim_weight = (image.clamp(0, 1) - target).abs() * counted, options.lambda_dssim
    residual = errors.nanmean().lerp(errors.square().nanmean().sqrt(), options.rms_share)
    residual = residual.clamp(min=MIN_RESIDUAL)
    plain, fine = torch.randn(2, *target.shape, generator=random, device=target.device)
    variance = (box_blur(target.square()) - box_blur(target).square()).clamp(min=0)
    fine = (fine - box_blur(fine)) * (ssim_weight / (2 * variance + C2)).sqrt()
    return (plain * ((1 - ssim_weight) / (2 * residual)).sqrt() + fine) * counted / target.numel() ** 0.5


def measure(gaussians: Gaussians, views: Views, setup: Setup, options: OptimizationOptions) -> Curvature:
    """The curvature of the loss over all these views, for a model with unit quaternions."""
    device, count, view_count = gaussians.device, len(gaussians), len(views.cameras)
    random = generator(setup.seed, "curvature", 0, device)
    model = gaussians.map(lambda value: value.detach().requires_grad_())
    sums = [torch.zeros(count, size, size, device=device) for size in (3, 3, 3, 1, gaussians.sh.shape[1])]
    pixels = torch.full((count, 1), torch.inf, device=device)
    with progress_bar("measure", view_count, unit="view") as bar:
        for index, camera in enumerate(views.cameras):
            background = setup.background
            if options.random_background:  # the corners of the colour cube in turn, drawn in to its spread
                background = (0.2 + 0.6 * (index & 1), 0.2 + 0.3 * (index & 2), 0.2 + 0.15 * (index & 4))
            shown = replace(model, look=setup.look(model, index))
            with torch.enable_grad():
                image = camera.exposed(render(camera, shown, background, rasterizer=setup.rasterizer).image)
            if image.requires_grad:
                target, mask = composite(views.image(index), background), mask_of(views, index)
                noise = _noise(image.detach(), target, mask, options, random)
                with torch.enable_grad():  # given an image's gradient, torch takes seconds to import SymPy
                    product = (image * noise).sum()
                leaves = (model.means, model.quats, model.log_scales, model.opacity_logits, model.sh)
                _add_outer_products(sums, gaussians.quats, torch.autograd.grad(product, leaves))
            offsets = gaussians.means - gaussians.means.new_tensor(camera.centre)
            pixels = pixels.minimum(offsets.norm(dim=1, keepdim=True) / camera.fx)
            bar.update()
    means, quats, log_scales, opacity, sh = (total.nan_to_num_(0, 0, 0) / view_count for total in sums)
    blur = pixels * gaussians.dilation**0.5
    slopes = (2 * (gaussians.log_scales - drawn_log_scales(gaussians.log_scales, blur))).exp()
    log_scales = (log_scales / slopes[:, :, None] / slopes[:, None]).nan_to_num(0, 0, 0)
    logits = gaussians.opacity_logits[:, None, None]
    opacity = (opacity / (logits.sigmoid() * (-logits).sigmoid()).square()).nan_to_num(0, 0, 0)
    curvature = Curvature(means, quats, log_scales, opacity, sh, blur)
    return _with_prior(curvature, gaussians, PRIOR_VIEWS / view_count)


def _add_outer_products(sums: list[Tensor], unit_quats: Tensor, grads: tuple[Tensor, ...]) -> None:
    means, quats, scales, logits, sh = grads
    basis = (sh * normalize(sh[:, :1], dim=2, eps=1e-30)).sum(2) / 3**0.5  # sh's gradient is basis ⊗ colour
    vectors = (means, turns(unit_quats, quats), scales, logits[:, None], basis)
    for total, grad in zip(sums, vectors, strict=True):
        total.addcmul_(grad[:, :, None], grad[:, None])


def _with_prior(curvature: Curvature, gaussians: Gaussians, share: float) -> Curvature:
    """Add curvature for Gaussians that these views hardly see, as they may show in others.

    Each gets a `share` of what is usual for its size and opacity, and at least that of the least seen.
    """
    widths = drawn_log_scales(gaussians.log_scales, curvature.blur).exp().sort(dim=1, descending=True).values
    areas = (widths[:, :2] / curvature.blur).prod(1)
    strengths = areas * gaussians.opacity_logits.sigmoid().square()
    priors: dict[str, tuple[Tensor, Tensor | int]] = {
        "means": (strengths, widths[:, 1].square()),
        "quats": (strengths * (widths[:, 0] / widths[:, 1]).square(), 1),
        "log_scales": (strengths, 1),
        "opacity": (areas, 1),
        "sh": (strengths, 1),
    }
    for name, (prior, unit) in priors.items():
        blocks = getattr(curvature, name)
        sizes = blocks.diagonal(dim1=1, dim2=2).mean(1) * unit
        added = torch.ones_like(sizes)
        if len(seen := sizes[sizes > 0]):
            usual = (prior * (seen / prior[sizes > 0]).nanmedian()).nan_to_num(0, 0)
            added = share * usual + seen.kthvalue(1 + int(UNSEEN_SHARE * len(seen))).values
        blocks.diagonal(dim1=1, dim2=2).add_((added / unit)[:, None])
    return curvature
