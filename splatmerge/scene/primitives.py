"""The kinds of primitive that a model is made of.

A surfel is stored as a Gaussian with no thickness: its first two axes span its plane, and the third is its
normal. So whatever handles rows, from the optimiser to the file formats, takes both kinds.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splatmerge.scene.colour_field import ColourField


FLAT_LOG_SCALE = -20.0  # stands for −inf: 2e-9 units, and a product of three still fits float32


@dataclass(frozen=True)
class Primitive:
    name: str  # as --primitive gives it
    plural: str
    axes: int  # how many of the three scales it has
    field_class: str  # names `field_type`, as MODULE:CLASS
    mark: str | None = None  # in a PLY's SplatRenderMode comment, and as a SOG's `model`
    recipe: Mapping[str, Any] = field(default_factory=dict, compare=False)  # defaults of options
    reducing: Mapping[str, Any] = field(default_factory=dict, compare=False)  # and in a run that reduces

    @property
    def field_type(self) -> type[ColourField]:
        """What --method baseline, add and cat give it. It is imported only now, as it needs torch."""
        return pkgutil.resolve_name(self.field_class)

    @property
    def flat(self) -> bool:
        """Whether it has a plane, and so a depth and a normal at each pixel."""
        return self.axes < 3


GAUSSIAN = Primitive("gaussian", "Gaussians", 3, "splatmerge.scene.colour_field:ColourField")
SURFEL = Primitive(
    *("surfel", "Surfels", 2, "splatmerge.scene.nest_field:NestField", "2dgs"),
    # 2DGS's, and NeST's for a field.
    recipe={
        "opacity_lr": 0.05,
        "opacity_cull": 0.05,
        "scale_cull": 0.0,  # 2DGS's 0.1 takes out the far background, and leaves holes in new views
        "lambda_normal": 0.05,
        "net_lr": 0.02,
        "net_lr_step": (),
    },
    reducing={"lambda_dssim": 0.2, "rms_share": 0.0},  # the surface losses are weighted against this one
)
PRIMITIVES = {primitive.name: primitive for primitive in (GAUSSIAN, SURFEL)}


def marked(mark: object) -> Primitive:
    """The kind that a file's mark names. Any other mark leaves it at Gaussians."""
    return next((primitive for primitive in PRIMITIVES.values() if primitive.mark == mark), GAUSSIAN)
