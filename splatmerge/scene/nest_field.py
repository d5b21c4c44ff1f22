"""NeST splatting's colour: surfels blend a hash grid's values, and an MLP turns each pixel's sum to RGB."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, normalize, pad

from splatmerge.kernels.hashgrid.layout import Position
from splatmerge.kernels.hashgrid.nest import MAX_LEVELS, NestLookup, level_scales, sample
from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.kernels.rasterizer.interface import Colour, Raster, SurfelStyle
from splatmerge.scene.cameras import Camera
from splatmerge.scene.colour_field import ColourField, FieldConfig
from splatmerge.utils.errors import UserError

CUTOFF = 4.0  # standard deviations of a surfel that NeST's rasteriser draws
PADDING = 16  # tiny-cuda-nn rounds an MLP's inputs and outputs up to a multiple of this
# NeST's schedule, as shares of the steps before the field: 1,000 and 3,000 after its 10,000.
WARM_UP_SHARE, LEVEL_SHARE = 0.1, 0.3
MLP_ROWS = 1 << 20  # pixels at a time: a hidden layer of these takes 1 GB


@dataclass(frozen=True)
class NestConfig(FieldConfig):
    """A NeST field's settings, by default its outdoor ones. Without `contract`, the grid spans a cube."""

    levels: int = 6
    level_width: int = 4
    min_logres: int = 7  # log2 of the coarsest level's resolution
    max_logres: int = 11
    contract: bool = True
    hidden_width: int = 256
    hidden_layers: int = 2
    direction_bands: int = 4  # of the harmonics that encode the ray
    sharpening: float = 0.0  # see SurfelStyle
    first_levels: int = 2  # the levels that are open until the warm-up ends
    warm_until: int = 0
    steps_per_level: int = 0  # 0 opens all levels from the start

    def __post_init__(self) -> None:
        self.require_within(
            levels=(2, MAX_LEVELS), level_width=(1, 8), min_logres=(1, 20), max_logres=(1, 20)
        )
        self.require_within(hidden_width=(1, 1024), hidden_layers=(1, 16), direction_bands=(1, 4))
        self.require_within(first_levels=(0, MAX_LEVELS), warm_until=(0, 10**9), steps_per_level=(0, 10**9))
        if not 0 <= self.sharpening < math.inf:
            raise UserError(f"A surfel's sharpening cannot be {self.sharpening}. It needs to be 0 or more.")
        super().__post_init__()

    @property
    def grid_size(self) -> int:
        return (self.levels - self.first_level) * self.level_width << self.max_hashmap

    @property
    def layers(self) -> tuple[tuple[int, int], ...]:
        inputs = math.ceil((self.levels * self.level_width + self.direction_bands**2) / PADDING) * PADDING
        widths = (inputs, *[self.hidden_width] * self.hidden_layers, PADDING)
        return tuple((outputs, inputs) for inputs, outputs in pairwise(widths))

    @property
    def scales(self) -> tuple[float, ...]:
        """The resolution of each stored level. `cat` spaces its levels anew between two whole ones.

        The finest of those depends on the last bit of `growth`, which is therefore computed as NeST does.
        """
        coarsest, count = 2**self.min_logres, self.levels - self.first_level
        growth = np.exp((np.log(2**self.max_logres) - np.log(coarsest)) / (self.levels - 1))
        if self.first_level:
            coarsest, finest = (int(coarsest * growth**n) + 1 for n in (self.first_level, self.levels - 1))
            growth = (finest / coarsest) ** (1 / max(1, count - 1))
        return level_scales(coarsest, growth, count)

    def active_levels(self, step: int) -> int:
        if not self.steps_per_level or (self.method == "cat" and not self.cat_coarse2fine):
            return self.levels
        return min(self.levels, self.first_levels + max(0, step - self.warm_until) // self.steps_per_level)

    def next_opening(self, step: int) -> int:
        if self.active_levels(step) == self.levels:
            return super().next_opening(step)
        return step + self.steps_per_level - (step - self.warm_until) % self.steps_per_level

    def starting_at(self, step: int) -> "NestConfig":
        return replace(
            self, warm_until=step + round(WARM_UP_SHARE * step), steps_per_level=round(LEVEL_SHARE * step)
        )


class NestField(ColourField):
    """A field of surfels. Its grid is flattened [level,row,level_width]; its MLP is as in tiny-cuda-nn."""

    config: NestConfig
    Config = NestConfig
    per_pixel: ClassVar[bool] = True
    # NeST's recipe for real scenes.
    start_share: ClassVar[float] = 1 / 3
    mlp_rate_share: ClassVar[float] = 0.05
    densify_factor: ClassVar[float] = 2.0

    @property
    def style(self) -> SurfelStyle:
        return SurfelStyle(CUTOFF, centre_depth=True, sharpening=self.config.sharpening)

    @property
    def lookup(self) -> NestLookup:  # type: ignore[override]  # for the rasteriser, not the field's kernels
        config = self.config
        return NestLookup(
            *(config.scales, 1 << config.max_hashmap, config.first_level, self.active_levels),
            *(config.centre, config.radius, config.contract, config.level_width),
        )

    def colours(self, means: Tensor, features: Tensor | None, camera_centre: Position) -> Tensor:
        """The colour [n,3] that each surfel would show at its centre if it were opaque."""
        directions = normalize(means.detach() - torch.as_tensor(camera_centre).to(means), dim=1)
        return self.colours_along(means, features, directions[:, None])[:, 0]

    def colours_along(self, means: Tensor, features: Tensor | None, directions: Tensor) -> Tensor:
        values = sample(self.lookup, self.grid, means.detach(), features).repeat_interleave(
            directions.shape[1], 0
        )
        return self._decode(values, directions.flatten(0, 1)).view_as(directions)

    def shade(self, blended: Raster, camera: Camera, background: Colour) -> Raster:
        """Decode the blended grid values [C,H,W] in `blended.image` to an RGB image [3,H,W].

        As in NeST, a colour is not scaled by its alpha, and its ray goes through the pixel's corner.
        """
        alpha, new = blended.alpha, blended.image.new_tensor
        assert alpha is not None
        x, y = (torch.arange(size, device=alpha.device) for size in (camera.width, camera.height))
        right, down, forward = new(camera.world_to_camera[:3, :3])
        rays = ((y - camera.cy) / camera.fy)[:, None, None] * down + forward
        rays = normalize(rays + ((x - camera.cx) / camera.fx)[:, None] * right, dim=2)
        colours = self._decode(blended.image.flatten(1).T, rays.flatten(0, 1)).T.unflatten(1, alpha.shape)
        return replace(blended, image=colours * (alpha > 0) + (1 - alpha) * new(background)[:, None, None])

    def _decode(self, values: Tensor, directions: Tensor) -> Tensor:
        """Colours [n,3] of `values` [n,C] seen along unit `directions` [n,3]."""
        layers = self.config.layers
        parts = self.mlp.split([outputs * inputs for outputs, inputs in layers])
        *hidden, last = (part.view(shape) for part, shape in zip(parts, layers, strict=True))
        inputs = torch.cat((values, sh_basis(directions, self.config.direction_bands**2)), dim=1)
        outputs = []
        # In float32 the MLP would take most of a training step.
        with torch.autocast("cuda", torch.bfloat16, enabled=inputs.is_cuda and self.mlp.requires_grad):
            for rows in pad(inputs, (0, layers[0][1] - inputs.shape[1]), value=1.0).split(MLP_ROWS):
                for weights in hidden:
                    rows = linear(rows, weights).relu()
                outputs.append(linear(rows, last)[:, :3])
        return torch.cat(outputs).float().sigmoid()
