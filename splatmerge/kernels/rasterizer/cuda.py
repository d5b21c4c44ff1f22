"""The CUDA back end, behind autograd."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatmerge.kernels.loader import Module
from splatmerge.kernels.loader.arguments import aligned
from splatmerge.kernels.rasterizer.frame import (
    DEFINES,
    HEADROOM,
    MIN_CAPACITY,
    Frame,
    blocks,
    pack_pointers,
    pack_view,
)
from splatmerge.kernels.rasterizer.interface import Maps, Pinhole, Raster, Settings, Splats, Texture
from splatmerge.kernels.rasterizer.surfel_frame import SurfelFrame, new_frame

THREADS = 128
FORGETTING = 0.95  # per view, so that one crowded view does not inflate every later allocation

_NAMES = tuple(field.name for field in fields(Splats))  # the order of the kernels' struct too
_SH = _NAMES.index("sh")
_kernels = Module(Path(__file__).with_name("project.cu"), defines=DEFINES)
_recent_need: dict[torch.device, float] = {}
spare_frames: dict[torch.device, Frame] = {}  # setting one up takes longer than drawing a small model

Inputs = tuple[Tensor | None, ...]


def _readable(name: str, value: Tensor | None, device: torch.device) -> Any:
    """`value` as the kernels need it. Raises ValueError if it is not on `device`."""
    if value is None:
        return None
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but means is on {device}")
    return aligned(value)


def _prepared(splats: Splats) -> Inputs:
    return tuple(_readable(name, getattr(splats, name), splats.means.device) for name in _NAMES)


def _sh_stored(inputs: Inputs) -> int:
    sh = inputs[_SH]
    return 0 if sh is None else sh.shape[1]


def _project(frame: Frame, inputs: Inputs, camera: Pinhole, settings: Settings) -> None:
    view, kernels = (
        pack_view(camera, settings, _sh_stored(inputs)),
        frame.kernels(_kernels, bool(settings.rules)),
    )
    arguments = (frame.packed, view, pack_pointers(*inputs), inputs[0], frame.rows, _sh_stored(inputs))
    kernels.launch("project", blocks(frame.rows, THREADS), THREADS, *arguments)


def _take_frame(means: Tensor, settings: Settings) -> Frame:
    """The device's spare frame if it fits, or a new one. Nobody else can use it until it is put back."""
    frame = spare_frames.pop(means.device, None)
    if frame is not None and (frame.rows, frame.surfels) == (len(means), settings.surfels):
        return frame
    del frame
    capacity = MIN_CAPACITY + int(HEADROOM * _recent_need.get(means.device, len(means)))
    return new_frame(means.device, len(means), capacity, settings.surfels)


def _draw(
    inputs: Inputs, camera: Pinhole, settings: Settings, texture: Texture | None = None
) -> tuple[Frame, Tensor, Tensor]:
    """Draw a view, and again if the lists were too short. Returns the image, and its alpha or `Maps.sums`."""
    means = inputs[0]
    assert means is not None
    frame = _take_frame(means, settings)
    while True:
        _project(frame, inputs, camera, settings)
        frame.build_lists(camera, settings.background, settings.rules)
        image = means.new_empty(texture.lookup.channels if texture else 3, camera.height, camera.width)
        if isinstance(frame, SurfelFrame):
            frame.blend(image, cover := means.new_empty(Maps.PLANES, *image.shape[1:]), texture)
        else:
            frame.blend(image, cover := means.new_empty(image.shape[1:]))
        status = frame.read_status()
        if not status.halted:
            _recent_need[means.device] = max(status.needed, FORGETTING * _recent_need.get(means.device, 0))
            return frame, image, cover
        frame.reset(status)


class _Rasterize(torch.autograd.Function):
    """Takes a texture's two tensors beside it, as autograd does not look inside arguments."""

    @staticmethod
    def forward(
        ctx: Any, camera: Pinhole, settings: Settings, texture: Texture | None, *tensors: Tensor | None
    ) -> Inputs:
        inputs = tensors[2:]
        ctx.frame, image, cover = _draw(inputs, camera, settings, texture)
        ctx.view, ctx.texture = pack_view(camera, settings, _sh_stored(inputs)), texture
        ctx.kernels = ctx.frame.kernels(_kernels, bool(settings.rules))
        ctx.save_for_backward(image, cover, *tensors)
        radii = ctx.frame.radii.clone()
        ctx.mark_non_differentiable(radii, *([] if settings.surfels else [cover]))
        return image, cover, radii

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_image: Tensor, grad_cover: Tensor, _: Tensor) -> Inputs:
        image, cover, *tensors = ctx.saved_tensors
        frame, inputs = ctx.frame, tuple(tensors[2:])
        moments, masses = image.new_zeros(frame.rows, frame.SUMS), image.new_zeros(frame.rows)
        grads = [None if value is None else torch.zeros_like(value) for value in tensors]
        surface = (cover, grad_cover.contiguous(), ctx.texture, *grads[:2]) if frame.surfels else ()
        frame.blend_backward(image, grad_image.contiguous(), moments, masses, *surface)
        pointers = (pack_pointers(*inputs), pack_pointers(*grads[2:]))
        arguments = (frame.packed, ctx.view, *pointers, moments, masses, frame.rows, _sh_stored(inputs))
        ctx.kernels.launch("project_backward", blocks(frame.rows, THREADS), THREADS, *arguments)
        return None, None, None, *grads


def rasterize(splats: Splats, camera: Pinhole, settings: Settings, texture: Texture | None = None) -> Raster:
    inputs, device = _prepared(splats), splats.means.device
    grid, features = (_readable(name, getattr(texture, name, None), device) for name in ("grid", "features"))
    texture = texture and Texture(texture.lookup, grid, features)
    tensors = (grid, features, *inputs)
    if torch.is_grad_enabled() and any(value is not None and value.requires_grad for value in tensors):
        image, cover, radii = _Rasterize.apply(camera, settings, texture, *tensors)
    else:
        frame, image, cover = _draw(inputs, camera, settings, texture)
        radii, spare_frames[device] = frame.radii.clone(), frame
    return Raster(image, cover[0], radii, Maps(cover)) if settings.surfels else Raster(image, cover, radii)


@torch.no_grad()
def add_scores(
    scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings, mask: Tensor | None = None
) -> None:
    means = splats.means
    if (scores.shape, scores.dtype, scores.device) != ((len(means), 2), torch.float32, means.device):
        raise ValueError(f"scores must be float32 [{len(means)},2] on {means.device}")
    inputs = tuple(None if name == "gates" else v for name, v in zip(_NAMES, _prepared(splats), strict=True))
    frame, image, _ = _draw(inputs, camera, settings)
    sums = scores.contiguous()
    frame.add_scores(image, sums, None if mask is None else mask.to(means.device).contiguous())
    scores.copy_(sums)  # does nothing unless `scores` is strided
    spare_frames[means.device] = frame


@torch.no_grad()
def visible_rows(splats: Splats, camera: Pinhole, settings: Settings) -> Tensor:
    frame, inputs = _take_frame(splats.means, settings), _prepared(splats)
    _project(frame, inputs, camera, settings)
    frame.status.zero_()  # forgets the large rectangles, which no binning will consume
    rows = frame.radii.nonzero()[:, 0]
    spare_frames[frame.device] = frame
    return rows
