"""The frame for surfels: tile lists as for Gaussians, blended by surfel_blend.cu."""

import struct
from pathlib import Path

import torch
from torch import Tensor

from splatmerge.kernels.hashgrid.layout import HASH_PRIMES
from splatmerge.kernels.hashgrid.nest import MAX_LEVELS, NestLookup
from splatmerge.kernels.loader import Module
from splatmerge.kernels.rasterizer.frame import BLEND_THREADS, DEFINES, Frame, pack_pointers, pack_view
from splatmerge.kernels.rasterizer.interface import (
    TILE,
    Colour,
    Pinhole,
    Rules,
    Settings,
    SurfelStyle,
    Texture,
)

_blend = Module(
    Path(__file__).with_name("surfel_blend.cu"),
    defines=DEFINES
    | {"BLEND_THREADS": BLEND_THREADS, "RAYS": 1, "GENERAL": False, "LEVELS": 0, "LEVEL_WIDTH": 4}
    | {"MAX_LEVELS": MAX_LEVELS, "PRIME_Y": f"{HASH_PRIMES[1]}u", "PRIME_Z": f"{HASH_PRIMES[2]}u"},
)
_NO_TEXTURE = bytes(40) + NestLookup((), 1).pack()


def _pack_texture(texture: Texture | None, *grads: Tensor | None) -> bytes:
    """The bytes of the kernels' Texture struct."""
    if texture is None:
        return _NO_TEXTURE
    stored = 0 if texture.features is None else texture.features.shape[1]
    widths = struct.pack("2i", stored, min(stored, texture.lookup.open_channels))
    return pack_pointers(texture.grid, texture.features, *grads) + widths + texture.lookup.pack()


class SurfelFrame(Frame):
    SUMS, DISC_WORDS = 24, 16

    def __init__(self, device: torch.device, rows: int, capacity: int, surfels: SurfelStyle) -> None:
        super().__init__(device, rows, capacity)
        self.surfels = surfels
        self._coloured = _blend.variant(GENERAL=bool(surfels.centre_depth or surfels.sharpening))

    def _bind_blending(self, tiles: int, lists: bytes) -> None:
        self._leading = (tiles * TILE * TILE // BLEND_THREADS, BLEND_THREADS, self.packed, lists)
        self._medians = self._ints(self._size[0] * self._size[1])

    def build_lists(self, camera: Pinhole, background: Colour, rules: Rules | None = None) -> None:
        super().build_lists(camera, background)
        self._view = pack_view(camera, Settings(surfels=self.surfels), 0)

    def _launch(self, kernel: str, texture: Texture | None, *arguments: Tensor | bytes | None) -> None:
        module = self._coloured
        if texture:
            module = _blend.variant(
                GENERAL=True, LEVELS=texture.lookup.levels, LEVEL_WIDTH=texture.lookup.level_width
            )
        module.launch(kernel, *self._leading, self._canvas, self._view, *arguments)

    def blend(self, image: Tensor, maps: Tensor | None, texture: Texture | None = None) -> None:
        """Write `image` [C,H,W] and `Maps.sums`, which must be given."""
        self._launch("blend_forward", texture, _pack_texture(texture, None, None), image, maps, self._medians)

    def blend_backward(
        self,
        image: Tensor,
        grad_image: Tensor,
        moments: Tensor,
        masses: Tensor,
        maps: Tensor | None = None,
        grad_maps: Tensor | None = None,
        texture: Texture | None = None,
        *texture_grads: Tensor | None,
    ) -> None:
        """The maps need be given only if they have a gradient. Adds to the grid's and the features' too."""
        arguments = (image, grad_image, maps, grad_maps, self._medians, moments, masses)
        self._launch("blend_backward", texture, _pack_texture(texture, *texture_grads), *arguments)

    def add_scores(self, image: Tensor, scores: Tensor, mask: Tensor | None = None) -> None:
        self._launch("blend_scores", None, image, scores, mask)


def new_frame(device: torch.device, rows: int, capacity: int, surfels: SurfelStyle | None) -> Frame:
    return SurfelFrame(device, rows, capacity, surfels) if surfels else Frame(device, rows, capacity)
