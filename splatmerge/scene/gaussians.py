"""A set of 3D Gaussians or surfels, as model files store them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as field_
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatmerge.kernels.rasterizer.interface import DILATION, Colour, Rules, Settings, Splats, SurfelStyle
from splatmerge.kernels.rasterizer.interface import SH_C0 as SH_C0
from splatmerge.scene.cameras import NO_SHIFT, Origin
from splatmerge.scene.colour_field import ColourField
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.primitives import FLAT_LOG_SCALE, GAUSSIAN, Primitive
from splatmerge.utils.geometry import multiply_quats

MAX_SH_DEGREE = 3
MIP_VARIANCE = 0.1  # px²: the screen filter of Mip-Splatting, and of Brush and LichtFeld in their mip mode
THIN = 0.01  # the thickness of a Gaussian that stands for a surfel, as a share of its width
_AXIS_SHIFTS = ((1, 0, 0, 0), (0.5, 0.5, 0.5, 0.5), (0.5, -0.5, -0.5, -0.5))  # turns to axes xyz, yzx and zxy


class Look(NamedTuple):
    """How a viewer draws 3D Gaussians, whatever they were trained for."""

    variance: float  # px², of its screen filter
    antialiased: bool  # it lowers opacities to make up for that filter
    rules: Rules


@dataclass(eq=False)
class Gaussians:
    """A model's parameters as stored (not activated), in float32, with one row for each Gaussian."""

    means: Tensor  # [N,3]
    log_scales: Tensor  # [N,3] natural log of the standard deviations
    quats: Tensor  # [N,4] w, x, y, z; any non-zero length
    opacity_logits: Tensor  # [N]
    sh: Tensor  # [N,K,3] with K = (degree + 1)², the constant term first; K = 0 with a field
    antialiased: bool = False  # trained for the opacity-compensating screen filter
    features: Tensor | None = None  # [N,F] for a field that takes them
    field: ColourField | None = None  # gives the colours in place of `sh`
    origin: Origin = NO_SHIFT  # `means` count from here, as float32 cannot hold map coordinates
    filter_variance: float = DILATION  # px², of the screen filter if `antialiased`
    metadata: Metadata = Metadata()  # noqa: RUF009 (it is frozen)
    primitive: Primitive = field_(default=GAUSSIAN, kw_only=True)  # surfels ignore their third scale
    # A PLY's other columns, such as normals, as each row's bytes [N,B]. Only a conversion carries them.
    columns: Tensor | None = field_(default=None, kw_only=True)
    column_types: tuple[tuple[str, str], ...] = field_(default=(), kw_only=True)  # names and NumPy codes
    look: Look | None = field_(default=None, kw_only=True)  # to draw it as a viewer does; no file holds this

    def __post_init__(self) -> None:
        n = len(self.means)
        shapes: dict[str, tuple[int, ...]] = {
            "means": (n, 3),
            "log_scales": (n, 3),
            "quats": (n, 4),
            "opacity_logits": (n,),
            "sh": (n, 0 if self.field else (self.sh_degree + 1) ** 2, 3),
        }
        width = self.field.config.feature_width if self.field else 0
        if (self.features is None) != (width == 0):
            raise ValueError(f"this colour model takes {width} features for each Gaussian")
        if width:
            shapes["features"] = (n, width)
        for name, shape in shapes.items():
            if getattr(self, name).shape != shape:
                raise ValueError(f"{name} has shape {tuple(getattr(self, name).shape)}, expected {shape}")

    def __len__(self) -> int:
        return len(self.means)

    @property
    def device(self) -> torch.device:
        return self.means.device

    @property
    def sh_degree(self) -> int:
        return max(0, math.isqrt(self.sh.shape[1]) - 1)

    @property
    def dilation(self) -> float:
        """The variance in px² that rendering adds to each projected covariance."""
        return self.filter_variance if self.antialiased else DILATION

    def settings(
        self, background: Colour = (0.0, 0.0, 0.0), sh_degree: int = MAX_SH_DEGREE, look: Look | None = None
    ) -> Settings:
        """The rasteriser's settings for this model: by a `look` or its own, or else as it was trained."""
        if look := look or self.look:
            return Settings(background, look.antialiased, sh_degree, look.variance, rules=look.rules)
        style = ((self.field and self.field.style) or SurfelStyle()) if self.primitive.flat else None
        return Settings(background, self.antialiased, sh_degree, self.dilation, style)

    def tensors(self) -> dict[str, Tensor]:
        """Every per-Gaussian tensor by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Gaussians":
        """A model whose per-Gaussian tensors are `function` of this one's."""
        changed: dict = {name: function(value) for name, value in self.tensors().items()}
        return replace(self, **changed)

    def to(self, device: torch.device | str) -> "Gaussians":
        moved = self.map(lambda value: value.to(device).contiguous())
        return replace(moved, field=self.field and self.field.to(device))

    def copy(self, device: torch.device | str | None = None) -> "Gaussians":
        """A model that shares no tensor with this one, for work that is done in place."""

        def own(value: Tensor) -> Tensor:
            return value.detach().to(device or value.device, copy=True).contiguous()

        field = self.field and replace(self.field, grid=own(self.field.grid), mlp=own(self.field.mlp))
        return replace(self.map(own), field=field)

    def rebased(self, origin: Origin) -> "Gaussians":
        """The same Gaussians, with their means counted from another origin."""
        if origin == self.origin:
            return self
        shift = [old - new for old, new in zip(self.origin, origin, strict=True)]
        means, field = self.means.double(), self.field
        if field:
            x, y, z = (place + step for place, step in zip(field.config.centre, shift, strict=True))
            field = replace(field, config=replace(field.config, centre=(x, y, z)))
        return replace(self, means=(means + means.new_tensor(shift)).float(), field=field, origin=origin)

    def select(self, rows: Tensor) -> "Gaussians":
        """The rows named by an index [M] or a mask [N]."""
        return self.map(lambda value: value[rows])

    def flattened(self, log_thickness: float = FLAT_LOG_SCALE) -> "Gaussians":
        """The model with each scale that its primitive lacks, a surfel's third, set to `log_thickness`."""
        axes = self.primitive.axes
        if axes == 3:
            return self
        return replace(self, log_scales=pad(self.log_scales[:, :axes], (0, 3 - axes), value=log_thickness))

    def with_primitive(self, primitive: Primitive) -> "Gaussians":
        """Convert surfels to thin Gaussians, or Gaussians to surfels by dropping their thinnest axis."""
        if primitive == self.primitive:
            return self
        if not primitive.flat:
            planes = self.log_scales[:, :2]
            thin = torch.cat((planes, planes.amin(1, keepdim=True) + math.log(THIN)), dim=1)
            return replace(self, log_scales=thin, primitive=primitive)
        shifts = -self.log_scales.flip(1).argmin(1) % 3
        log_scales = self.log_scales.gather(1, (shifts[:, None] + torch.arange(3, device=self.device)) % 3)
        quats = multiply_quats(self.quats, self.quats.new_tensor(_AXIS_SHIFTS)[shifts])
        return replace(
            self, log_scales=log_scales, quats=quats, antialiased=False, primitive=primitive
        ).flattened()

    def with_field(self, field: ColourField, features: Tensor | None = None) -> "Gaussians":
        """The same shapes, coloured by `field` instead of SH. `features` [N,F] default to zeros."""
        count, width, zeros = len(self), field.config.feature_width, self.means.new_zeros
        features = zeros(count, width) if width and features is None else features
        return replace(self, sh=zeros(count, 0, 3), features=features, field=field)

    def with_sh_degree(self, degree: int) -> "Gaussians":
        """The model with higher SH bands cut off, or added as zeros. One with a field is unchanged."""
        if self.field:
            return self
        missing = (degree + 1) ** 2 - self.sh.shape[1]
        return replace(self, sh=pad(self.sh, (0, 0, 0, missing)).contiguous())


def joined(parts: Sequence[Gaussians]) -> Gaussians:
    """Concatenate parts of one model. Whatever is not per-Gaussian is taken from the first."""
    if len(parts) == 1:
        return parts[0]
    rows: dict = {name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0].tensors()}
    return replace(parts[0], **rows)


def harmonics(sh: Tensor) -> dict[str, Tensor]:
    """The keyword that gives Splats the colours `sh` [N,K,3]. With a field, K = 0: black until painted."""
    return {"sh": sh} if sh.shape[1] else {"colours": sh.new_zeros(len(sh), 3)}


def unpainted(gaussians: Gaussians) -> Splats:
    """The rasteriser's inputs for a model, but black if a field gives its colours."""
    return Splats(
        means=gaussians.means,
        opacities=gaussians.opacity_logits.sigmoid(),
        scales=gaussians.log_scales.exp(),
        quats=gaussians.quats,
        **harmonics(gaussians.sh),
    )


def method_of(gaussians: Gaussians) -> str:
    """The --method that names how the model is coloured: "sh", or its colour field's method."""
    return gaussians.field.config.method if gaussians.field else "sh"
