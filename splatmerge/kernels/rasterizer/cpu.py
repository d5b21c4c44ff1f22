"""The CPU back end: Numba, with PyTorch for the projection's gradients, on as many threads as torch uses."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from splatmerge.kernels.rasterizer import cpu_blend
from splatmerge.kernels.rasterizer.cpu_project import onto_screen, project
from splatmerge.kernels.rasterizer.interface import Colour, Pinhole, Raster, Rules, Settings, Splats
from splatmerge.kernels.rasterizer.projection import Projection


def rasterize(splats: Splats, camera: Pinhole, settings: Settings) -> Raster:
    """Render one view."""
    projection = project(splats, camera, settings)
    table = _table(projection, splats.gates)
    probe = None if splats.screen_probe is None else splats.screen_probe.index_select(0, projection.rows)
    bins = _bins(table, projection, camera, settings.rules)
    image, alpha = _Blend.apply(table, probe, bins, settings.background)
    return Raster(image, alpha, projection.radii)


@torch.no_grad()
def add_scores(
    scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings, mask: Tensor | None = None
) -> None:
    """Add this view's sensitivity and removal error to `scores` [N,2]."""
    projection = project(replace(splats, gates=None), camera, settings)
    table = _table(projection, None)
    bins = _bins(table, projection, camera, settings.rules)
    image, _ = cpu_blend.blend(table.numpy(), bins, settings.background)
    kept = None if mask is None else mask.contiguous().numpy()
    scores[projection.rows] += torch.from_numpy(cpu_blend.scores(table.numpy(), bins, image, kept))


@torch.no_grad()
def visible_rows(splats: Splats, camera: Pinhole, settings: Settings) -> Tensor:
    """The rows [V] that reach the image, in row order."""
    return torch.from_numpy(onto_screen(splats, camera, settings).radii).nonzero()[:, 0]


def _table(projection: Projection, gates: Tensor | None) -> Tensor:
    """One row [M,10] per Gaussian in view, in the column order that cpu_blend names."""
    opacities = projection.opacities
    gates = torch.ones_like(opacities) if gates is None else gates.index_select(0, projection.rows)
    columns = projection.centres, projection.whitening, opacities[:, None], gates[:, None], projection.colours
    return torch.cat(columns, dim=1).float()


def _bins(table: Tensor, projection: Projection, camera: Pinhole, rules: Rules | None) -> cpu_blend.Bins:
    tiles = projection.tiles.numpy()
    return cpu_blend.bin_gaussians(table.detach().numpy(), tiles, camera.width, camera.height, rules)


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, probe: Tensor | None, bins: cpu_blend.Bins, background: Colour
    ) -> tuple[Tensor, Tensor]:
        blended, cover = cpu_blend.blend(table.detach().numpy(), bins, background)
        image, alpha = torch.from_numpy(blended), torch.from_numpy(cover)
        ctx.bins = bins
        ctx.save_for_backward(table, image)
        ctx.mark_non_differentiable(alpha)
        return image, alpha

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        table, image, weights = (v.detach().contiguous().numpy() for v in (*ctx.saved_tensors, upstream))
        gradient = torch.from_numpy(cpu_blend.gradients(table, ctx.bins, image, weights))
        return gradient, gradient[:, : cpu_blend.V + 1] if ctx.needs_input_grad[1] else None, None, None
