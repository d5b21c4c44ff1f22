"""The CPU back end: the kernels of kernels/cpu, with PyTorch for the projection's gradients."""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatmerge.kernels.cpu.blend import SUMS
from splatmerge.kernels.cpu.frame import Frame
from splatmerge.kernels.cpu.source import Source
from splatmerge.kernels.cpu.view import View
from splatmerge.kernels.rasterizer.interface import Colour, Pinhole, Raster, Settings, Splats
from splatmerge.kernels.rasterizer.projection import project_rows

_spare = threading.local()  # each thread's frame for passes without gradients


def _spare_frame() -> Frame:
    return vars(_spare).setdefault("frame", Frame())


def rasterize(splats: Splats, camera: Pinhole, settings: Settings) -> Raster:
    """Render one view."""
    learning = torch.is_grad_enabled() and any(
        v is not None and v.requires_grad for v in vars(splats).values()
    )
    frame = Frame() if learning else _spare_frame()
    frame.project(View.of(camera, settings), [Source.of(splats)], splats.gates)
    radii = torch.from_numpy(frame.screen.radii)
    if not learning:
        return Raster(*frame.blend(settings.background), radii)
    rows = radii.nonzero()[:, 0]
    tiles = torch.from_numpy(frame.screen.tiles).index_select(0, rows).int()
    seen = project_rows(splats.up_to_degree(settings.sh_degree), camera, settings, rows, tiles, radii)
    gates = torch.ones_like(seen.opacities) if splats.gates is None else splats.gates.index_select(0, rows)
    probe = None if splats.screen_probe is None else splats.screen_probe.index_select(0, rows)
    projected = seen.centres, probe, seen.whitening, seen.opacities, gates, seen.colours
    image, alpha = _Blend.apply(frame, rows, settings.background, *projected)
    return Raster(image, alpha, radii)


def add_scores(
    scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings, mask: Tensor | None = None
) -> None:
    """Add this view's sensitivity and removal error to `scores` [N,2]."""
    frame, own = _spare_frame(), np.zeros(scores.shape, np.float32)
    frame.project(View.of(camera, settings), [Source.of(splats)])
    frame.add_scores(own, frame.blend(settings.background)[0], mask)
    scores += torch.from_numpy(own)


def visible_rows(splats: Splats, camera: Pinhole, settings: Settings) -> Tensor:
    """The rows [V] that reach the image, in row order."""
    frame = _spare_frame()
    frame.project(View.of(camera, settings), [Source.of(splats)], splats.gates)
    return torch.from_numpy(frame.screen.radii).nonzero()[:, 0]


class _Blend(torch.autograd.Function):
    """Blends a projected frame. The tensors are PyTorch's projection of its `rows`, and get the gradients."""

    @staticmethod
    def forward(
        ctx: Any, frame: Frame, rows: Tensor, background: Colour, *projected: Tensor
    ) -> tuple[Tensor, Tensor]:
        image, alpha = frame.blend(background)
        _, _, whitening, opacities, gates, _ = projected
        ctx.frame = frame
        ctx.save_for_backward(image, rows, whitening, opacities, gates)
        ctx.mark_non_differentiable(alpha)
        return image, alpha

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        image, rows, whitening, opacities, gates = ctx.saved_tensors
        sums = np.zeros((len(ctx.frame.screen.radii), SUMS), np.float32)
        ctx.frame.add_gradients(sums, image, upstream)
        mass, x, y, xx, xy, yy, *colours = torch.from_numpy(sums).index_select(0, rows).unbind(1)
        (a, b, c), peak = whitening.unbind(1), (gates * opacities)[:, None]
        by_centres = peak * torch.stack((a * x + b * y, c * y), 1)
        by_whitening = -peak * torch.stack((xx / a, xy / a, (yy - b * xy / a) / c), 1)
        by_probe = by_centres if ctx.needs_input_grad[4] else None
        grads = by_centres, by_probe, by_whitening, gates * mass, opacities * mass, torch.stack(colours, 1)
        return None, None, None, *grads
