"""The CUDA back end, behind autograd."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from submodules.kernels import Module
from submodules.rasterizer.frame import DEFINES, HEADROOM, Frame, blocks, pack_pointers, pack_view
from submodules.rasterizer.interface import Pinhole, Raster, Settings, Splats

THREADS = 128
MIN_CAPACITY = 1 << 12  # list entries to start with, beside one for each Gaussian
FORGETTING = 0.95  # per view, so that one crowded view does not inflate every later allocation

_NAMES = tuple(field.name for field in fields(Splats))  # the order of the kernels' struct too
_SH = _NAMES.index("sh")
_project = Module(Path(__file__).with_name("project.cu"), defines=DEFINES)
_recent_need: dict[torch.device, float] = {}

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


def _draw(inputs: Inputs, camera: Pinhole, settings: Settings) -> tuple[Frame, Tensor, Tensor]:
    """The frame, image [3,H,W] and alpha [H,W] of a view. Draws again if the guessed capacity was short."""
    means = inputs[0]
    assert means is not None
    count, device, stored = len(means), means.device, _sh_stored(inputs)
    expected = _recent_need.get(device, count)
    frame = Frame(device, count, MIN_CAPACITY + int(expected * HEADROOM))
    view, pointers = pack_view(camera, settings, stored), pack_pointers(*inputs)
    while True:
        _project.launch(
            "project", blocks(count, THREADS), THREADS, frame.packed, view, pointers, means, count, stored
        )
        frame.build_lists(camera, settings.background)
        image, alpha = (
            means.new_empty(3, camera.height, camera.width),
            means.new_empty(camera.height, camera.width),
        )
        frame.blend(image, alpha)
        status = frame.read_status()
        if not status.halted:
            _recent_need[device] = max(status.needed, FORGETTING * expected)
            return frame, image, alpha
        frame.reset(status)


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, camera: Pinhole, settings: Settings, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        ctx.frame, image, alpha = _draw(inputs, camera, settings)
        ctx.view = pack_view(camera, settings, _sh_stored(inputs))
        radii = ctx.frame.radii.detach()  # a tensor of its own: an output kept on ctx would form a cycle
        ctx.save_for_backward(image, *inputs)
        ctx.mark_non_differentiable(alpha, radii)
        return image, alpha, radii

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_image: Tensor, *_: Tensor) -> Inputs:
        image, *inputs = ctx.saved_tensors
        count = ctx.frame.rows
        moments, masses = image.new_zeros(count, 8), image.new_zeros(count)
        ctx.frame.blend_backward(image, grad_image.contiguous(), moments, masses)
        grads = [None if value is None else torch.zeros_like(value) for value in inputs]
        _project.launch(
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
    frame, image, alpha = _draw(inputs, camera, settings)
    return Raster(image, alpha, frame.radii)


@torch.no_grad()
def add_scores(scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings) -> None:
    if scores.shape != (len(splats.means), 2):
        raise ValueError(f"scores has shape {tuple(scores.shape)}, expected {(len(splats.means), 2)}")
    inputs = tuple(None if name == "gates" else v for name, v in zip(_NAMES, _prepared(splats), strict=True))
    frame, image, _ = _draw(inputs, camera, settings)
    frame.add_scores(image, scores)
