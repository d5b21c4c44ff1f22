"""A set of 3D Gaussians or surfels, as model files store them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as field_
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import numpy as np

from splatmerge.kernels.rasterizer.interface import DILATION, Colour, Rules, Settings, Splats, SurfelStyle
from splatmerge.kernels.rasterizer.interface import SH_C0 as SH_C0
from splatmerge.scene.cameras import NO_SHIFT, Origin
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.primitives import FLAT_LOG_SCALE, GAUSSIAN, Primitive
from splatmerge.utils.arrays import Array, cast, library_of, matching, to_numpy
from splatmerge.utils.geometry import multiply_quats

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from splatmerge.scene.colour_field import ColourField

MAX_SH_DEGREE = 3
MIP_VARIANCE = 0.1  # px²: the screen filter of Mip-Splatting, and of Brush and LichtFeld in their mip mode
THIN = 0.01  # the thickness of a Gaussian that stands for a surfel, as a share of its width
_ROW_FIELDS = ("means", "log_scales", "quats", "opacity_logits", "sh", "features", "columns")
_AXIS_SHIFTS = ((1, 0, 0, 0), (0.5, 0.5, 0.5, 0.5), (0.5, -0.5, -0.5, -0.5))  # turns to axes xyz, yzx and zxy
SogColours = tuple[list[float], list[int]]  # a codebook and the codes in use, which one viewer misreads


class Look(NamedTuple):
    """How a viewer draws 3D Gaussians, whatever they were trained for."""

    variance: float  # px², of its screen filter
    antialiased: bool  # it lowers opacities to make up for that filter
    rules: Rules


@dataclass(eq=False)
class Gaussians(Generic[Array]):
    """A model's parameters as stored (not activated), in float32, with one row for each Gaussian.

    They are torch's tensors. Only while a model file is read or written are they NumPy's: see `Piece`.
    """

    means: Array  # [N,3]
    log_scales: Array  # [N,3] natural log of the standard deviations
    quats: Array  # [N,4] w, x, y, z; any non-zero length
    opacity_logits: Array  # [N]
    sh: Array  # [N,K,3] with K = (degree + 1)², the constant term first; K = 0 with a field
    antialiased: bool = False  # trained for the opacity-compensating screen filter
    features: Array | None = None  # [N,F] for a field that takes them
    field: ColourField | None = None  # gives the colours in place of `sh`
    origin: Origin = NO_SHIFT  # `means` count from here, as float32 cannot hold map coordinates
    filter_variance: float = DILATION  # px², of the screen filter if `antialiased`
    metadata: Metadata = Metadata()  # noqa: RUF009 (it is frozen)
    primitive: Primitive = field_(default=GAUSSIAN, kw_only=True)  # surfels ignore their third scale
    # A PLY's other columns, such as normals, as each row's bytes [N,B]. Only a conversion carries them.
    columns: Array | None = field_(default=None, kw_only=True)
    column_types: tuple[tuple[str, str], ...] = field_(default=(), kw_only=True)  # names and NumPy codes
    look: Look | None = field_(default=None, kw_only=True)  # to draw it as a viewer does; no file holds this
    sog_colours: SogColours | None = field_(default=None, kw_only=True, repr=False)  # if read from a SOG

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
    def device(self: Gaussians[Tensor]) -> torch.device:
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

    def tensors(self) -> dict[str, Array]:
        """Every per-Gaussian tensor by field name."""
        return {
            name: value for name, value in vars(self).items() if name in _ROW_FIELDS and value is not None
        }

    def map(self, function: Callable[[Array], Array]) -> Gaussians[Array]:
        """A model whose per-Gaussian tensors are `function` of this one's."""
        return self._with_rows({name: function(value) for name, value in self.tensors().items()})

    def _with_rows(self, rows: dict[str, Any]) -> Gaussians[Any]:
        return replace(self, **rows)

    def in_numpy(self) -> Piece:
        """The model on the CPU, as NumPy's arrays. They share its memory, if it is there and in float32."""
        model: Gaussians[Any] = self.map(
            lambda value: value if value is self.columns else cast(value, "float32")
        )
        model = model._with_rows({name: to_numpy(value) for name, value in model.tensors().items()})
        return replace(model, field=self.field.to("cpu")) if self.field else model

    def in_torch(self) -> Gaussians[Tensor]:
        """The inverse of `in_numpy`. Tensors stay as they are."""
        import torch

        arrays = {name: value for name, value in self.tensors().items() if isinstance(value, np.ndarray)}
        return self._with_rows(
            {name: torch.from_numpy(np.require(v, None, ("C", "W"))) for name, v in arrays.items()}
        )

    def to(self: Gaussians[Tensor], device: torch.device | str) -> Gaussians[Tensor]:
        moved = self.map(lambda value: value.to(device).contiguous())
        return replace(moved, field=self.field and self.field.to(device))

    def copy(self: Gaussians[Tensor], device: torch.device | str | None = None) -> Gaussians[Tensor]:
        """A model that shares no tensor with this one, for work that is done in place."""

        def own(value: Tensor) -> Tensor:
            return value.detach().to(device or value.device, copy=True).contiguous()

        field = self.field and replace(self.field, grid=own(self.field.grid), mlp=own(self.field.mlp))
        return replace(self.map(own), field=field)

    def rebased(self, origin: Origin) -> Gaussians[Array]:
        """The same Gaussians, with their means counted from another origin."""
        if origin == self.origin:
            return self
        shift = [old - new for old, new in zip(self.origin, origin, strict=True)]
        means, field = cast(self.means, "float64"), self.field
        if field:
            x, y, z = (place + step for place, step in zip(field.config.centre, shift, strict=True))
            field = replace(field, config=replace(field.config, centre=(x, y, z)))
        return replace(
            self, means=cast(means + matching(means, shift), "float32"), field=field, origin=origin
        )

    def select(self, rows: Array) -> Gaussians[Array]:
        """The rows named by an index [M] or a mask [N]."""
        return self.map(lambda value: value[rows])

    def flattened(self, log_thickness: float = FLAT_LOG_SCALE) -> Gaussians[Array]:
        """The model with each scale that its primitive lacks, a surfel's third, set to `log_thickness`."""
        axes = self.primitive.axes
        if axes == 3:
            return self
        library = library_of(self.means)
        lacking = library.full_like(self.log_scales[:, axes:], log_thickness)
        return replace(self, log_scales=library.concatenate((self.log_scales[:, :axes], lacking), axis=1))

    def with_primitive(self, primitive: Primitive) -> Gaussians[Array]:
        """Convert surfels to thin Gaussians, or Gaussians to surfels by dropping their thinnest axis."""
        if primitive == self.primitive:
            return self
        library = library_of(self.means)
        if not primitive.flat:
            planes = self.log_scales[:, :2]
            thin = library.hstack((planes, library.amin(planes, 1)[:, None] + math.log(THIN)))
            return replace(self, log_scales=thin, primitive=primitive)
        shifts = -library.flip(self.log_scales, (1,)).argmin(1) % 3
        log_scales = self.log_scales
        for shift in (1, 2):
            log_scales = library.where(
                shifts[:, None] == shift, library.roll(self.log_scales, -shift, 1), log_scales
            )
        quats = multiply_quats(self.quats, matching(self.quats, _AXIS_SHIFTS)[shifts])
        return replace(
            self, log_scales=log_scales, quats=quats, antialiased=False, primitive=primitive
        ).flattened()

    def with_field(
        self: Gaussians[Tensor], field: ColourField, features: Tensor | None = None
    ) -> Gaussians[Tensor]:
        """The same shapes, coloured by `field` instead of SH. `features` [N,F] default to zeros."""
        count, width, zeros = len(self), field.config.feature_width, self.means.new_zeros
        features = zeros(count, width) if width and features is None else features
        return replace(self, sh=zeros(count, 0, 3), features=features, field=field)

    def with_sh_degree(self, degree: int) -> Gaussians[Array]:
        """The model with higher SH bands cut off, or added as zeros. One with a field is unchanged."""
        if self.field:
            return self
        count, library = (degree + 1) ** 2, library_of(self.sh)
        zeros = library.broadcast_to(matching(self.sh, 0), (len(self), max(0, count - self.sh.shape[1]), 3))
        return replace(self, sh=library.concatenate((self.sh[:, :count], zeros), axis=1))


Piece = Gaussians[np.ndarray]  # rows on their way from or to a file


def joined(parts: Sequence[Gaussians[Array]]) -> Gaussians[Array]:
    """Concatenate parts of one model. Whatever is not per-Gaussian is taken from the first."""
    if len(parts) == 1:
        return parts[0]
    concatenate = library_of(parts[0].means).concatenate
    rows: dict = {name: concatenate([getattr(part, name) for part in parts]) for name in parts[0].tensors()}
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


def method_of(gaussians: Gaussians[Any]) -> str:
    """The --method that names how the model is coloured: "sh", or its colour field's method."""
    return gaussians.field.config.method if gaussians.field else "sh"
