"""The entropy-coded formats, SOG and SPZ: which values each can store, and how codes become its bytes.

N = Gaussians, E = palette entries, R = SH coefficients above the constant term.
"""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from splatmerge.kernels.kdtree.morton import morton_order
from splatmerge.packing.codings import Coding, by_angles, by_roots, even, without_w
from splatmerge.packing.order import shortest_path
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import sog_codes, sog_gaps, sog_writer, spz
from splatmerge.scene.model_io.comments import users_comments
from splatmerge.scene.model_io.formats import Encoding, find_format
from splatmerge.scene.model_io.pieces import Pieces

# The widest steps, beyond which the curvature says little about the loss.
MAX_QUAT_STEP, MAX_SCALE_STEP, MAX_OPACITY_STEP, MAX_COLOUR_STEP = 0.24, 0.8, 0.25, 0.6
# Room for training, beyond the values that a model has: as a share of their range, and in their own units.
POSITION_MARGIN, CODEBOOK_MARGIN = 0.002, 0.25
MAX_COLOUR = 8.0  # of a constant SH term: near three times white, which only very faint Gaussians exceed
DECIMALS = 3  # of a codebook's values, which are stored as text
MAX_HEIGHT = 4096  # of an image: every GPU takes a texture of this size
TILE = 32  # pixels on a side that share their code tables, at WebP's effort "tiled"
OPACITY_BYTES = even(0, 1 / 255, 255, 255, MAX_OPACITY_STEP, bottom=1)


@dataclass(frozen=True, eq=False)
class Coded:
    """A model as whole-number codes, with a palette for its higher SH bands."""

    codes: dict[str, Tensor]  # [N,C] by attribute
    labels: Tensor  # [N]
    entries: Tensor  # [E,R,3] in steps from zero; R = 0 without higher bands
    entry_step: float

    def select(self, rows: Tensor) -> "Coded":
        codes = {name: value[rows] for name, value in self.codes.items()}
        return replace(self, codes=codes, labels=self.labels[rows])


class Container(Protocol):
    """A file format, set up for one model's range of values."""

    codings: dict[str, Coding]
    band: int  # rows that share code tables at the least; a tier is a whole number of these
    palette_costs: tuple[float, int]  # see BitPrice: entry_cost and header_bits

    def entry_step(self, wanted: float, largest: float) -> tuple[float, int]:
        """A step near `wanted` for palette values up to `largest`, and how many such steps can be stored."""

    def order(self, coded: Coded, tiers: Tensor) -> Tensor:
        """The order of rows [N] that makes the file smallest."""

    def to_bytes(self, coded: Coded) -> bytes: ...


def _codebook_coding(values: Tensor, max_step: float) -> Coding:
    low, high = float(values.min()) - CODEBOOK_MARGIN, float(values.max()) + CODEBOOK_MARGIN
    unit = math.ceil((high - low) / 255 * 10**DECIMALS) / 10**DECIMALS
    return even(round(low, DECIMALS), unit, 255, 128, max_step)


def _codebook(values: Tensor, codes: np.ndarray) -> np.ndarray:
    """`values` [256], in which those that no code names repeat a neighbour, which deflates to nothing."""
    return sog_gaps.nearest_used(values.numpy(), codes)


class Sog:
    """Lossless WebP images, in which a Gaussian is a pixel and may be predicted from the one before."""

    palette_costs = (1.0, 8 * 400)  # two more images and a codebook

    def __init__(self, gaussians: Gaussians, encoding: Encoding) -> None:
        self.model, self.version, self.chunk_degree = gaussians, encoding.sog_version, encoding.chunk_degree
        self.width = TILE * math.ceil(len(gaussians) / (TILE * MAX_HEIGHT))  # narrow, for short bands
        self.band = TILE * self.width
        origin = gaussians.means.new_tensor(gaussians.origin, dtype=torch.float64)

        def to_log(means: Tensor) -> Tensor:
            places = means + origin
            return places.sign() * places.abs().log1p()

        def from_log(values: Tensor) -> Tensor:
            return (values.sign() * values.abs().expm1() - origin).float()

        reach = gaussians.log_scales.exp().amax(1).median()  # so that a flat model has some depth
        low, high = to_log(gaussians.means.amin(0) - reach), to_log(gaussians.means.amax(0) + reach)
        low, high = low - POSITION_MARGIN * (high - low), high + POSITION_MARGIN * (high - low)
        self.bounds, top = torch.stack((low, high)).cpu().numpy(), sog_codes.MAX_POSITION_CODE
        self.codings = {
            "means": Coding(
                lambda means: ((to_log(means) - low) / (high - low) * top).float(),
                lambda codes: from_log(low + (high - low) / top * codes),
                top=top,
                anchor=0,
                max_step=1 << 11,
                binary=True,
            ),
            "quats": without_w(2**0.5 / 255, 127.5, 255, MAX_QUAT_STEP),
            "log_scales": _codebook_coding(gaussians.log_scales, MAX_SCALE_STEP),
            "opacity": OPACITY_BYTES,
            "colour": _codebook_coding(gaussians.sh[:, 0].clamp(-MAX_COLOUR, MAX_COLOUR), MAX_COLOUR_STEP),
        }
        if self.version == 3:
            self.codings["quats"] = by_angles(MAX_QUAT_STEP)
            self.codings["opacity"] = by_roots(sog_codes.OPAQUE_CODE[3], MAX_OPACITY_STEP)

    def entry_step(self, wanted: float, largest: float) -> tuple[float, int]:
        scale = 10 ** (DECIMALS + 1)
        step = max(min(wanted, MAX_COLOUR_STEP), largest / 127)
        # The slack is for rounding errors: a step that came from here must come back unchanged.
        return max(1, math.ceil(step * scale - 0.01)) / scale, 127

    def order(self, coded: Coded, tiers: Tensor) -> Tensor:
        means, colour = coded.codes["means"], coded.codes["colour"]
        less_green = colour - colour[:, 1:2] * colour.new_tensor((1, 0, 1))  # as WebP stores them
        planes = (means >> 8, means, less_green, coded.codes["opacity"], coded.codes["log_scales"])
        start = morton_order(means.float())
        return shortest_path(torch.cat(planes, 1) & 255, tiers, start[tiers[start].argsort(stable=True)])

    def to_bytes(self, coded: Coded) -> bytes:
        codes = {name: value.cpu().numpy() for name, value in coded.codes.items()}
        palette, every = None, torch.arange(sog_codes.CODEBOOK_SIZE, dtype=torch.float64)
        if coded.entries.numel():
            entries = (coded.entries + 128).byte().cpu().numpy()
            codebook = _codebook((every - 128) * coded.entry_step, entries)
            palette = sog_codes.Palette(coded.labels.cpu().numpy(), entries, codebook)
        (x, y, z), opacities = codes["quats"].T, codes["opacity"][:, 0].astype(np.uint8)
        # Version 2 gets the same shape by a half turn about its own third axis, so that z is left out
        # and not w. That makes the image opaque, as in version 3, and Babylon.js misreads any other.
        rotations = (255 - z, y, 255 - x) if self.version == 2 else (x, y, z)
        colour_codebook, colours = sog_gaps.set_apart(
            self.codings["colour"].decode(every).numpy(), codes["colour"].astype(np.uint8), opacities
        )
        file = sog_codes.SogCodes(
            codes["means"].astype(np.uint16),
            self.bounds,
            np.column_stack((*rotations, np.full_like(x, 255))).astype(np.uint8),
            codes["log_scales"].astype(np.uint8),
            _codebook(self.codings["log_scales"].decode(every), codes["log_scales"]),
            colours,
            colour_codebook,
            opacities,
            palette,
            self.version,
            self.model.antialiased,
            users_comments(self.model),
            self.model.filter_variance,
            self.model.primitive,
        )
        return sog_writer.to_bytes(file, "tiled", min(self.width, len(file)), self.chunk_degree)


class Spz:
    """Arrays of bytes, deflated. It has no palette, but rows that repeat their higher bands cost little."""

    band = 1 << 62  # deflate adapts too slowly for tiers
    palette_costs = (1.6, 0)  # unlike WebP, it does not subtract green from red and blue

    def __init__(self, gaussians: Gaussians, encoding: Encoding) -> None:
        self.model, self.encoding = gaussians, encoding
        zero = -gaussians.means.new_tensor(gaussians.origin)
        unit, steps = 2.0 ** -spz.bits_within(float((gaussians.means - zero).abs().max())), spz.MAX_FIXED
        self.codings = {
            "means": replace(even(zero, unit, steps, 0, steps * unit, -steps), binary=True),
            "quats": replace(without_w(2**-0.5 / 511, 0, 511, MAX_QUAT_STEP), bottom=-511, binary=True),
            "log_scales": even(spz.MIN_LOG_SCALE, 1 / 16, 255, 0, MAX_SCALE_STEP),
            "opacity": OPACITY_BYTES,
            "colour": even(-0.5 / spz.DC_FACTOR, 1 / 255 / spz.DC_FACTOR, 254, 128, MAX_COLOUR_STEP, 1),
        }

    def entry_step(self, wanted: float, largest: float) -> tuple[float, int]:
        codes = spz.SH_STEP * max(1, round(min(wanted, MAX_COLOUR_STEP) * 128 / spz.SH_STEP))
        return codes / 128, 127 // codes

    def order(self, coded: Coded, tiers: Tensor) -> Tensor:
        start = morton_order(coded.codes["means"].float())
        return start[coded.labels[start].argsort(stable=True)]

    def to_bytes(self, coded: Coded) -> bytes:
        values = {name: self.codings[name].decode(codes.float()) for name, codes in coded.codes.items()}
        sh = torch.cat((values["colour"][:, None], coded.entry_step * coded.entries[coded.labels]), 1)
        model = replace(
            self.model,
            means=values["means"],
            log_scales=values["log_scales"],
            quats=torch.nn.functional.normalize(values["quats"], dim=1),
            opacity_logits=values["opacity"][:, 0].logit(),
            sh=sh,
        )
        file = io.BytesIO()
        find_format("spz").write(Pieces.of(model), file, self.encoding)
        return file.getvalue()


# By suffix. The size of any other format follows from the count and the bands alone.
CONTAINERS: dict[str, Callable[[Gaussians, Encoding], Container]] = {"sog": Sog, "spz": Spz}
