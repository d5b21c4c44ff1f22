"""The rasteriser's definition: every Gaussian at every pixel in float64, differentiated by autograd.

It states the reference's formulas and constants anew, and so imports nothing from the project.
"""

from dataclasses import replace
from math import exp, factorial, pi, sqrt
from types import SimpleNamespace

import torch
from numpy.polynomial import Legendre, Polynomial


def _harmonics(directions, count):
    """Real spherical harmonics [N,count] with the Condon–Shortley phase, from Legendre's polynomials."""
    x, y, z = (directions / directions.norm(dim=1, keepdim=True)).T
    terms = []
    for degree in range(round(sqrt(count))):
        for order in range(-degree, degree + 1):
            m = abs(order)
            weights = Legendre.basis(degree).convert(kind=Polynomial).deriv(m).coef
            size = sqrt((2 * degree + 1) / (4 * pi) * factorial(degree - m) / factorial(degree + m))
            cosine, sine = torch.ones_like(x), torch.zeros_like(x)
            for _ in range(m):
                cosine, sine = cosine * x - sine * y, cosine * y + sine * x
            around = (sine if order < 0 else cosine) * (-1) ** m * (sqrt(2) if m else 1)
            terms.append(size * around * sum(weight * z**power for power, weight in enumerate(weights)))
    return torch.stack(terms, dim=1)


def _covariances(splats):
    """[N,3,3]. A unit quaternion (w, v) turns p into p + 2 v × (v × p + w p)."""
    if splats.covariances is not None:
        return splats.covariances[:, [0, 1, 2, 1, 3, 4, 2, 4, 5]].reshape(-1, 3, 3)
    unit = (splats.quats / splats.quats.norm(dim=1, keepdim=True))[:, None]
    w, v, axes = unit[..., :1], unit[..., 1:], splats.scales.diag_embed()
    axes = axes + 2 * torch.linalg.cross(v, torch.linalg.cross(v, axes) + w * axes)
    return axes.mT @ axes


def _project(splats, camera):
    """Depths [N], centres [N,2] and undilated screen covariances [N,2,2]."""
    pose = torch.tensor(camera.world_to_camera)
    focal, principal, size = pose.new_tensor(
        [[camera.fx, camera.fy], [camera.cx, camera.cy], [camera.width, camera.height]]
    )
    points = splats.means @ pose[:3, :3].T + pose[:3, 3]
    depths = points[:, 2]
    pixels = focal * points[:, :2] / depths[:, None] + principal
    clamped = pixels.clamp(size / 2 * (1 - 1.3), size / 2 * (1 + 1.3))
    jacobians = torch.cat((focal.diag().expand(len(depths), 2, 2), (principal - clamped)[..., None]), dim=2)
    jacobians = jacobians / depths[:, None, None] @ pose[:3, :3]
    return depths, pixels - 0.5, jacobians @ _covariances(splats) @ jacobians.mT


def _by_rules(rules, camera, centres, thin, screen, offsets, opacities):
    """For a viewer: the Gaussians that it keeps [N], their falloffs [N,H,W] and what multiplies those [N]."""
    size = centres.new_tensor([camera.width, camera.height])
    kept = ((2 * (centres + 0.5) / size - 1).abs() <= rules.margin).all(1)
    kept &= torch.linalg.eigvalsh(thin)[:, 1] >= rules.min_variance
    radius = min(rules.max_radius, size.min().item()) if rules.radius_within_image else rules.max_radius
    variances, axes = torch.linalg.eigh(screen)
    along = torch.einsum("nhwi,nij->nhwj", offsets, axes)
    squares = (along**2 / variances.clamp_max(radius**2 / rules.cutoff)[:, None, None]).sum(-1)
    drop = exp(-rules.cutoff / 2) if rules.lowered else 0
    return kept, ((-squares / 2).exp() - drop) * (squares <= rules.cutoff), opacities / (1 - drop)


def _layers(splats, camera, settings):
    """In row order: α [N,H,W] with its gate, opacities, colours and radii; then the rows by depth."""
    depths, centres, thin = _project(splats, camera)
    if splats.screen_probe is not None:
        centres = centres + (splats.screen_probe - splats.screen_probe.detach())
    screen = thin + settings.dilation * torch.eye(2, dtype=thin.dtype)
    opacities = splats.opacities
    if settings.antialiased:
        opacities = opacities * (thin.det() / screen.det()).clamp_min(2.5e-5).sqrt()
    colours, rules = splats.colours, getattr(settings, "rules", None)
    if colours is None:
        sh = splats.sh[:, : (settings.sh_degree + 1) ** 2]
        eye = torch.tensor(camera.world_to_camera).inverse()[:3, 3]
        terms = _harmonics(splats.means - eye, sh.shape[1])[..., None] * sh
        base = (0.5 + terms[:, 0]).clamp(0, 1) if rules and rules.clamps_base else 0.5 + terms[:, 0]
        colours = (base + terms[:, 1:].sum(1)).clamp(0, rules.max_colour if rules else None)

    middle = (screen[:, 0, 0] + screen[:, 1, 1]) / 2
    radii = (3 * (middle + (middle**2 - screen.det()).clamp_min(0.1).sqrt()).sqrt()).ceil()
    first = ((centres - radii[:, None]) / 16).trunc()[:, None, None]
    end = ((centres + radii[:, None] + 15) / 16).trunc()[:, None, None]
    pixels = torch.stack(
        torch.meshgrid(torch.arange(camera.width), torch.arange(camera.height), indexing="xy"), -1
    )
    tiles = pixels // 16
    reached = ((first <= tiles) & (tiles < end)).all(-1) & (depths > 0.2)[:, None, None]

    offsets = pixels - centres[:, None, None]
    if rules:
        kept, falloffs, opacities = _by_rules(rules, camera, centres, thin, screen, offsets, opacities)
        reached = reached & kept[:, None, None]
        depths = (
            (splats.means - splats.means.new_tensor(camera.centre)).norm(dim=1)
            if rules.by_distance
            else depths
        )
    else:
        falloffs = (-0.5 * torch.einsum("nhwi,nij,nhwj->nhw", offsets, screen.inverse(), offsets)).exp()
    alphas = opacities[:, None, None] * falloffs
    alphas = alphas * (reached & (alphas >= 1 / 255))
    gates = 1 if splats.gates is None else splats.gates[:, None, None]
    # The cap changes the value but no gradient, not even the gate's.
    alphas = gates * alphas - (gates * (alphas - 0.99).clamp_min(0)).detach()
    return alphas, opacities, colours, (radii * reached.flatten(1).any(1)).int(), depths.argsort(stable=True)


def _before_stop(alphas):
    return (1 - alphas).cumprod(0) >= 1e-4


def _composite(alphas, colours, background):
    """The image [3,H,W] and final transmittance [H,W] of layers given nearest first."""
    clear = torch.cat((alphas.new_ones(1, *alphas.shape[1:]), 1 - alphas)).cumprod(0)
    image = torch.einsum("nhw,nc->chw", alphas * clear[:-1], colours)
    return image + clear[-1] * image.new_tensor(background)[:, None, None], clear[-1]


def rasterize(splats, camera, settings):
    """Like the real one, for finite float64 `splats` on the CPU."""
    alphas, _, colours, radii, order = _layers(splats, camera, settings)
    alphas = alphas[order]
    image, clear = _composite(alphas * _before_stop(alphas), colours[order], settings.background)
    return SimpleNamespace(image=image, alpha=1 - clear.detach(), radii=radii)


def render(camera, model, background, antialiased=False, dilation=0.3):
    """The same from a model's stored float64 values."""
    splats = SimpleNamespace(
        means=model.means,
        scales=model.log_scales.exp(),
        quats=model.quats,
        opacities=1 / (1 + (-model.opacity_logits).exp()),
        sh=model.sh,
        **dict.fromkeys(("covariances", "colours", "gates", "screen_probe")),
    )
    settings = SimpleNamespace(background=background, antialiased=antialiased, dilation=dilation, sh_degree=3)
    return rasterize(splats, camera, settings)


def scores(splats, camera, settings):
    """What `add_scores` adds [N,2]."""
    alphas, opacities, colours, _, order = _layers(replace(splats, gates=None), camera, settings)
    alphas = alphas[order]
    alphas = (alphas * _before_stop(alphas)).detach().requires_grad_()
    image, _ = _composite(alphas, colours[order], settings.background)
    slopes = torch.stack(
        [torch.autograd.grad(channel.sum(), alphas, retain_graph=True)[0] for channel in image]
    )
    sensitivity = (opacities[order, None, None] * slopes.sum(0) * (alphas > 0)).square().sum((1, 2))
    removal = (alphas * slopes).square().sum((0, 2, 3))
    return torch.stack((sensitivity, removal), dim=1)[order.argsort()].detach()
