"""The rasteriser's definition: every Gaussian at every pixel in float64, differentiated by autograd."""

from dataclasses import replace

import torch

from splatmerge.submodules.rasterizer import Raster
from splatmerge.submodules.rasterizer import interface as rules
from splatmerge.submodules.rasterizer.projection import sh_colours
from splatmerge.utils.geometry import covariance_matrices, unpack_symmetric


def _project(splats, camera):
    """Depths [N], centres [N,2] and undilated screen covariances [N,2,2]."""
    pose = torch.tensor(camera.world_to_camera)
    focal, principal, size = pose.new_tensor(
        [[camera.fx, camera.fy], [camera.cx, camera.cy], [camera.width, camera.height]]
    )
    points = splats.means @ pose[:3, :3].T + pose[:3, 3]
    depths = points[:, 2]
    pixels = focal * points[:, :2] / depths[:, None] + principal
    clamped = pixels.clamp(size / 2 * (1 - rules.FOV_CLAMP), size / 2 * (1 + rules.FOV_CLAMP))
    jacobians = torch.cat((focal.diag().expand(len(depths), 2, 2), (principal - clamped)[..., None]), dim=2)
    jacobians = jacobians / depths[:, None, None] @ pose[:3, :3]
    if splats.covariances is None:
        covariances = covariance_matrices(splats.scales, splats.quats)
    else:
        covariances = unpack_symmetric(splats.covariances)
    return depths, pixels - 0.5, jacobians @ covariances @ jacobians.mT


def _layers(splats, camera, settings):
    """In row order: α [N,H,W] with its gate, opacities, colours and radii; then the rows by depth."""
    depths, centres, thin = _project(splats, camera)
    if splats.screen_probe is not None:
        centres = centres + (splats.screen_probe - splats.screen_probe.detach())
    screen = thin + settings.dilation * torch.eye(2, dtype=thin.dtype)
    opacities = splats.opacities
    if settings.antialiased:
        opacities = opacities * (thin.det() / screen.det()).clamp_min(rules.MIN_COMPENSATION).sqrt()
    colours = splats.colours
    if colours is None:
        sh = splats.sh[:, : (settings.sh_degree + 1) ** 2]
        colours = sh_colours(sh, splats.means - torch.tensor(camera.centre))

    middle = (screen[:, 0, 0] + screen[:, 1, 1]) / 2
    radii = (3 * (middle + (middle**2 - screen.det()).clamp_min(0.1).sqrt()).sqrt()).ceil()
    first = ((centres - radii[:, None]) / rules.TILE).trunc()[:, None, None]
    end = ((centres + radii[:, None] + rules.TILE - 1) / rules.TILE).trunc()[:, None, None]
    pixels = torch.stack(
        torch.meshgrid(torch.arange(camera.width), torch.arange(camera.height), indexing="xy"), -1
    )
    tiles = pixels // rules.TILE
    reached = ((first <= tiles) & (tiles < end)).all(-1) & (depths > rules.NEAR)[:, None, None]

    offsets = pixels - centres[:, None, None]
    power = -0.5 * torch.einsum("nhwi,nij,nhwj->nhw", offsets, screen.inverse(), offsets)
    alphas = opacities[:, None, None] * power.exp()
    alphas = alphas * (reached & (alphas >= rules.MIN_ALPHA))
    gates = 1 if splats.gates is None else splats.gates[:, None, None]
    # The cap changes the value but no gradient, not even the gate's.
    alphas = gates * alphas - (gates * (alphas - rules.MAX_ALPHA).clamp_min(0)).detach()
    return alphas, opacities, colours, (radii * reached.flatten(1).any(1)).int(), depths.argsort(stable=True)


def _before_stop(alphas):
    return (1 - alphas).cumprod(0) >= rules.MIN_TRANSMITTANCE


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
    return Raster(image, 1 - clear.detach(), radii)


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
