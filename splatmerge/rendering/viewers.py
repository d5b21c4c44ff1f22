"""How each web viewer draws a model at its default settings, and which files it opens.

The entries describe PlayCanvas 2.24, SuperSplat 1.44, Spark 2.4, Babylon.js 9.28 and CesiumJS 1.148.
Their 8-bit frame buffers, which round and clip after every Gaussian, are not imitated.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from splatmerge.kernels.rasterizer.interface import DILATION, Rules
from splatmerge.rendering.babylon import misread_sog
from splatmerge.scene.gaussians import Gaussians, Look
from splatmerge.scene.primitives import GAUSSIAN
from splatmerge.utils.errors import UserError

LOG_SCALES = (-12.0, 9.0)  # the range that a byte spans, in the viewers that hold each scale in one
Versions = Collection[int]  # of a format; empty for one that has none


@dataclass(frozen=True)
class Viewer:
    """One viewer. Without a `look` it is our own rasteriser, which draws a model as it was trained."""

    name: str  # as --viewer gives it
    title: str
    look: Look | None = None  # of a file with no mark that it reads
    marked_variance: float = 0.0  # px², of the compensated filter for a file that is marked antialiased
    reads_mark: Collection[str] = ()  # the formats in which it does
    opens: Mapping[str, Versions] = field(default_factory=dict)  # by suffix
    streams: Collection[str] = ()  # the formats in whose chunks it streams levels of detail
    spz_axes: str | None = None  # that it needs, if it does not take the format's own
    draws_surfels: bool = False  # if not, it takes them for flat Gaussians
    scale_steps: int = 0  # that it rounds log scales to, across LOG_SCALES
    half_centres: bool = False  # it rounds centres to float16. We do so in the frame that we hold them in
    misreads_sog: bool = False  # it takes the images through a 2D canvas, and rounds their values to bytes

    @property
    def filters_as_reference(self) -> bool:
        """Whether it gives a file without a mark the reference rasteriser's screen filter."""
        return self.look is None or (self.look.variance, self.look.antialiased) == (DILATION, False)

    def reads(self, suffix: str, version: int | None = None) -> bool:
        """Whether it opens a format, and that `version` of it if one is given."""
        if self.look is None:
            return True
        return suffix in self.opens and (version is None or version in self.opens[suffix])

    def look_for(self, suffix: str, marked: bool) -> Look | None:
        """How it draws a file of a format, which is `marked` as antialiased or not."""
        if self.look and marked and suffix in self.reads_mark:
            return self.look._replace(variance=self.marked_variance, antialiased=True)
        return self.look

    def shown(self, model: Gaussians, suffix: str) -> Gaussians:
        """`model`, to be drawn as this viewer draws it from a file of a format. Gradients pass through."""
        if self.look is None or (model.primitive.flat and self.draws_surfels):
            return model
        if model.field:
            raise UserError(
                f"{self.title} cannot draw a colour field. Bake it with export, and draw that file."
            )
        means, log_scales = model.means, model.log_scales
        if self.half_centres:
            means = _rounded_to(means, means.half().float())
        if self.scale_steps:
            low, high = LOG_SCALES
            step = (high - low) / self.scale_steps
            log_scales = _rounded_to(
                log_scales, low + step * ((log_scales.clamp(low, high) - low) / step).round()
            )
        if self.misreads_sog and suffix == "sog":
            quats, sh = misread_sog(model)
            model = replace(model, quats=_rounded_to(model.quats, quats), sh=_rounded_to(model.sh, sh))
        look = self.look_for(suffix, model.antialiased)
        return replace(model, means=means, log_scales=log_scales, primitive=GAUSSIAN, look=look)


def _rounded_to(value: Tensor, rounded: Tensor) -> Tensor:
    return value + (rounded - value).detach()


_PLYS: dict[str, Versions] = {"ply": (), "compressed.ply": ()}
_ENGINE = Rules(lowered=True, min_variance=0.05, max_radius=1024, radius_within_image=True, max_colour=4)
_PLAYCANVAS = Viewer(
    "playcanvas",
    "PlayCanvas",
    Look(0.3, False, _ENGINE),
    marked_variance=0.1,
    reads_mark=(*_PLYS, "sog", "spz"),
    opens=_PLYS | {"sog": (2, 3), "spz": (3,), "glb": ()},  # SPZ 4 needs a zstd module from the page
    streams=("sog",),
    draws_surfels=True,
    scale_steps=255,
)
REFERENCE = Viewer("reference", "the reference rasteriser")
_VIEWERS = (
    _PLAYCANVAS,
    replace(
        _PLAYCANVAS,
        name="supersplat",
        title="SuperSplat",
        look=Look(0.3, False, _ENGINE._replace(by_distance=True)),
        opens=_PLYS | {"sog": (2, 3), "spz": (3, 4)},
    ),
    Viewer(
        "spark",
        "Spark",
        Look(0.3, True, Rules(by_distance=True, margin=1.4, max_radius=512, max_colour=1, clamps_base=True)),
        opens=_PLYS | {"sog": (2,), "spz": (3, 4), "splat": ()},
        scale_steps=254,
        half_centres=True,
    ),
    # The shaders of the next two measure in half and quarter pixels, which divides their 0.3 by 4 and by 16.
    Viewer(
        "babylon",
        "Babylon.js",
        Look(0.3 / 4, False, Rules(margin=1.2, max_radius=1024, max_colour=1, clamps_base=True)),
        marked_variance=0.1 / 4,
        reads_mark=("spz",),
        spz_axes="ply",
        opens=_PLYS | {"sog": (2,), "spz": (3, 4), "splat": (), "glb": ()},
        streams=("sog",),
        misreads_sog=True,
    ),
    Viewer(
        "cesium",
        "CesiumJS",
        # It cuts off at a square of ±√8 deviations. This is the circle of the same area.
        Look(
            0.3 / 16,
            False,
            Rules(32 / math.pi, min_variance=1.7 / 16, margin=1.2, max_radius=578, clamps_base=True),
        ),
        opens={"spz": (3,)},  # inside 3D Tiles
        streams=("spz",),
    ),
    REFERENCE,
)
VIEWERS = {viewer.name: viewer for viewer in _VIEWERS}
