"""The CUDA back end, behind autograd."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatmerge.submodules.kernels import Module
from splatmerge.submodules.rasterizer.frame import (
    DEFINES,
    HEADROOM,
    MIN_CAPACITY,
    Frame,
    blocks,
    pack_pointers,
    pack_view,
)
from splatmerge.submodules.rasterizer.interface import Pinhole, Raster, Settings, Splats

THREADS = 128
FORGETTING = 0.95  # per view, so that one crowded view does not inflate every later allocation

_NAMES = tuple(field.name for field in fields(Splats))  # the order of the kernels' struct too
_SH = _NAMES.index("sh")
_kernels = Module(Path(__file__).with_name("project.cu"), defines=DEFINES)
_recent_need: dict[torch.device, float] = {}
spare_frames: dict[torch.device, Frame] = {}  # setting one up takes longer than drawing a small model

Inputs = tuple[Tensor | None, ...]


def _prepared(splats: Splats) -> Inputs:
    """The fields as the kernels read them: float32, contiguous and 16-byte aligned."""
    prepared = []
    for name in _NAMES:
        value = getattr(splats, name)
        if value is not None:
            if value.device != splats.means.device:
                raise ValueError(f"{name} is on {value.device}, but means is on {splats.means.device}")
            value = value.float().contiguous()
            value = value.clone() if value.data_ptr() % 16 else value
        prepared.append(value)
    return tuple(prepared)


def _sh_stored(inputs: Inputs) -> int:
    sh = inputs[_SH]
    return 0 if sh is None else sh.shape[1]


def _project(frame: Frame, inputs: Inputs, view: bytes) -> None:
    arguments = (frame.packed, view, pack_pointers(*inputs), inputs[0], frame.rows, _sh_stored(inputs))
    _kernels.launch("project", blocks(frame.rows, THREADS), THREADS, *arguments)


def _take_frame(means: Tensor) -> Frame:
    """The device's spare frame if it fits, or a new one. Nobody else can use it until it is put back."""
    frame = spare_frames.pop(means.device, None)
    if frame is not None and frame.rows == len(means):
        return frame
    del frame
    return Frame(
        means.device, len(means), MIN_CAPACITY + int(HEADROOM * _recent_need.get(means.device, len(means)))
    )


def _draw(inputs: Inputs, camera: Pinhole, settings: Settings) -> tuple[Frame, Raster]:
    """Draw a view, and again if the lists were too short."""
    means = inputs[0]
    assert means is not None
    frame, view = _take_frame(means), pack_view(camera, settings, _sh_stored(inputs))
    while True:
        _project(frame, inputs, view)
        frame.build_lists(camera, settings.background)
        image, alpha = (
            means.new_empty(3, camera.height, camera.width),
            means.new_empty(camera.height, camera.width),
        )
        frame.blend(image, alpha)
        raster, status = Raster(image, alpha, frame.radii.clone()), frame.read_status()
        if not status.halted:
            _recent_need[means.device] = max(status.needed, FORGETTING * _recent_need.get(means.device, 0))
            return frame, raster
        frame.reset(status)


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, camera: Pinhole, settings: Settings, *inputs: Tensor | None) -> Inputs:
        ctx.frame, raster = _draw(inputs, camera, settings)
        ctx.view = pack_view(camera, settings, _sh_stored(inputs))
        ctx.save_for_backward(raster.image, *inputs)
        ctx.mark_non_differentiable(raster.alpha, raster.radii)
        return raster.image, raster.alpha, raster.radii

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_image: Tensor, *_: Tensor) -> Inputs:
        image, *inputs = ctx.saved_tensors
        count = ctx.frame.rows
        moments, masses = image.new_zeros(count, 8), image.new_zeros(count)
        ctx.frame.blend_backward(image, grad_image.contiguous(), moments, masses)
        grads = [None if value is None else torch.zeros_like(value) for value in inputs]
        _kernels.launch(
            *("project_backward", blocks(count, THREADS), THREADS, ctx.frame.packed, ctx.view),
            *(
                pack_pointers(*inputs),
                pack_pointers(*grads),
                moments,
                masses,
                count,
                _sh_stored(tuple(inputs)),
            ),
        )
        return None, None, *grads


def rasterize(splats: Splats, camera: Pinhole, settings: Settings) -> Raster:
    inputs = _prepared(splats)
    if torch.is_grad_enabled() and any(value is not None and value.requires_grad for value in inputs):
        return Raster(*_Rasterize.apply(camera, settings, *inputs))
    spare_frames[splats.means.device], raster = _draw(inputs, camera, settings)
    return raster


@torch.no_grad()
def add_scores(
    scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings, mask: Tensor | None = None
) -> None:
    means = splats.means
    if (scores.shape, scores.dtype, scores.device) != ((len(means), 2), torch.float32, means.device):
        raise ValueError(f"scores must be float32 [{len(means)},2] on {means.device}")
    inputs = tuple(None if name == "gates" else v for name, v in zip(_NAMES, _prepared(splats), strict=True))
    frame, raster = _draw(inputs, camera, settings)
    sums = scores.contiguous()
    frame.add_scores(raster.image, sums, None if mask is None else mask.to(means.device).contiguous())
    scores.copy_(sums)  # does nothing unless `scores` is strided
    spare_frames[means.device] = frame


@torch.no_grad()
def visible_rows(splats: Splats, camera: Pinhole, settings: Settings) -> Tensor:
    frame, inputs = _take_frame(splats.means), _prepared(splats)
    _project(frame, inputs, pack_view(camera, settings, _sh_stored(inputs)))
    frame.status.zero_()  # forgets the large rectangles, which no binning will consume
    rows = frame.radii.nonzero()[:, 0]
    spare_frames[frame.device] = frame
    return rows
