"""The CPU back end: the kernels of kernels/cpu behind PyTorch's autograd."""

import math
import threading
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from splatmerge.kernels.cpu import backward
from splatmerge.kernels.cpu.frame import Frame
from splatmerge.kernels.cpu.source import Source
from splatmerge.kernels.cpu.view import View
from splatmerge.kernels.rasterizer.interface import Colour, Pinhole, Raster, Settings, Splats

_COLUMNS: dict[str, slice | list[int]] = {  # where each field's gradient begins
    "means": slice(backward.MEAN, None),
    "opacities": slice(backward.OPACITY_VALUE, None),
    "scales": slice(backward.SCALES, None),
    "quats": slice(backward.QUAT, None),
    "covariances": backward.COVARIANCE,
    "sh": slice(backward.SH, None),
    "colours": slice(backward.SH, None),
    "gates": slice(backward.GATE_VALUE, None),
    "screen_probe": slice(backward.CENTRE, None),
}
_spare = threading.local()  # each thread's frame for passes without gradients


def _spare_frame() -> Frame:
    return vars(_spare).setdefault("frame", Frame())


def rasterize(splats: Splats, camera: Pinhole, settings: Settings) -> Raster:
    """Render one view."""
    values = vars(splats).values()
    learning = torch.is_grad_enabled() and any(value is not None and value.requires_grad for value in values)
    frame = Frame() if learning else _spare_frame()
    frame.project(View.of(camera, settings), [Source.of(splats)], splats.gates)
    image, alpha = _Blend.apply(frame, settings.background, *values)
    return Raster(image, alpha, torch.from_numpy(frame.screen.radii))


def add_scores(
    scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings, mask: Tensor | None = None
) -> None:
    """Add this view's sensitivity and removal error to `scores` [N,2]."""
    frame = _spare_frame()
    frame.project(View.of(camera, settings), [Source.of(splats)])
    rows, own = map(torch.from_numpy, frame.scores(frame.blend(settings.background)[0], mask))
    scores.index_copy_(0, rows, scores.index_select(0, rows) + own)


def visible_rows(splats: Splats, camera: Pinhole, settings: Settings) -> Tensor:
    """The rows [V] that reach the image, in row order."""
    frame = _spare_frame()
    frame.project(View.of(camera, settings), [Source.of(splats)], splats.gates)
    return torch.from_numpy(frame.screen.radii).nonzero()[:, 0]


class _Blend(torch.autograd.Function):
    """Blends a frame into which the fields of a `Splats` have been projected."""

    @staticmethod
    def forward(ctx: Any, frame: Frame, background: Colour, *values: Tensor | None) -> tuple[Tensor, Tensor]:
        image, alpha = frame.blend(background)
        ctx.frame = frame
        ctx.save_for_backward(image, *values)
        ctx.mark_non_differentiable(alpha)
        return image, alpha

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        image, *values = ctx.saved_tensors
        rows, table = map(
            torch.from_numpy, ctx.frame.gradients(image, upstream, [Source.of(Splats(*values))])[0]
        )

        def dense(name: str, value: Tensor) -> Tensor:
            grad = value.new_zeros(len(value), math.prod(value.shape[1:]))
            own = table[:, _COLUMNS[name]][:, : grad.shape[1]]
            grad[:, : own.shape[1]].index_copy_(0, rows, own.to(grad))  # unused harmonics get none
            return grad.view(value.shape)

        wanted = zip(fields(Splats), values, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(dense(field.name, value) if needed else None for field, value, needed in wanted)
