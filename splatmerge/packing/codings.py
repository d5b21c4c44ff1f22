"""How a format turns the values of one attribute, such as opacity, into whole-number codes and back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Coding:
    """Codes from `bottom` to `top` in each channel. A step of s uses every s-th code from `anchor`."""

    encode: Callable[[Tensor], Tensor]  # values [...,V] to codes [...,C] that are not yet whole
    decode: Callable[[Tensor], Tensor]
    top: int
    anchor: int
    max_step: int
    bottom: int = 0
    binary: bool = False  # a code spans bytes, so only a power of two as the step leaves them few values

    def on_lattice(self, places: Tensor, steps: Tensor) -> Tensor:
        """The codes that lie `places` steps from the anchor, clamped to the first and last that exist."""
        first, last = -((self.anchor - self.bottom) // steps), (self.top - self.anchor) // steps
        return self.anchor + steps * places.clamp(first, last)


def even(low: float | Tensor, unit: float, top: int, anchor: int, max_step: float, bottom: int = 0) -> Coding:
    """Evenly spaced values: code 0 stands for `low`, each next for `unit` more. `max_step` is a value."""
    most_codes = max(1, int(max_step / unit))
    return Coding(lambda v: (v - low) / unit, lambda c: low + c * unit, top, anchor, most_codes, bottom)


def without_w(unit: float, zero: float, top: int, max_step: float) -> Coding:
    """Unit quaternions whose largest component is w, by their other three."""

    def decode(codes: Tensor) -> Tensor:
        vectors = (codes - zero) * unit
        return torch.cat(((1 - vectors.square().sum(-1, keepdim=True)).clamp(min=0).sqrt(), vectors), -1)

    return Coding(lambda quats: quats[..., 1:] / unit + zero, decode, top, round(zero), int(max_step / unit))


def by_angles(max_step: float) -> Coding:
    """Unit quaternions with w ≥ 0 as SOG 3 stores them: the axis, times the angle over π."""
    unit = torch.pi / 2 / 127

    def encode(quats: Tensor) -> Tensor:
        halves = quats[..., 1:].norm(dim=-1, keepdim=True).atan2(quats[..., :1])
        return 128 + quats[..., 1:] / (halves / torch.pi).sinc() / unit

    def decode(codes: Tensor) -> Tensor:
        vectors = (codes - 128) * unit
        halves = vectors.square().sum(-1, keepdim=True).sqrt()  # norm and sinc are far slower on a CPU
        return torch.cat((halves.cos(), vectors * (halves.sin() / halves).nan_to_num(1)), -1)

    return Coding(encode, decode, 255, 128, int(max_step / unit))


def by_roots(top: int, max_step: float) -> Coding:
    """Opacities as SOG 3 stores them: by their square root."""
    return Coding(
        lambda v: top * v.sqrt(), lambda c: (c / top).square(), top, top, int(max_step * top / 2), 1
    )
