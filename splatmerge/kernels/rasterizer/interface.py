"""What every rasteriser back end takes and returns. N = Gaussians, K = SH coefficients, H×W = image."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np

from splatmerge.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from splatmerge.kernels.hashgrid.nest import NestLookup

# The reference rasteriser's conventions. The kernels receive these as macros.
TILE = 16  # pixels on a side; a Gaussian reaches only the tiles that its 3σ square touches
NEAR = 0.2  # centres no deeper than this are dropped; a camera's `near` by default
FOV_CLAMP = 1.3  # the Jacobian is taken at most this many half-images from the image's middle
DILATION = 0.3  # px² added to each screen covariance by default, so that nothing is thinner than a pixel
MIN_COMPENSATION = 2.5e-5  # floor on the determinant ratio in antialiased mode
MIN_ALPHA = 1 / 255  # fainter contributions are skipped
MAX_ALPHA = 0.99  # keeps 1 − α away from zero; gradients pass straight through this cap
MIN_TRANSMITTANCE = 1e-4  # a pixel stops before the Gaussian that would take it below this
SH_C0 = 0.28209479177387814  # the constant basis function: colour = 0.5 + SH_C0 · sh[:, 0]

# Surfels, with diff-surfel-rasterization's conventions.
FILTER_SHARPNESS = 2.0  # px⁻²: no surfel is fainter than a screen Gaussian of this inverse variance
DISTORTION_GAIN = (100 / (100 - NEAR)) ** 2  # depths are compared as NDC, whose far plane is at 100
MAX_DEPTH_RATIO = 1e6  # a ray that meets a surfel's plane at more times its centre's depth runs along it
MIN_COVER = 1e-6  # the least alpha that a depth is divided by
MAX_CHANNELS = 64  # of a texture, whose gradients at a block's pixels must fit in shared memory

Colour = tuple[float, float, float]


class Pinhole(Protocol):
    """A camera with OpenCV axes whose first pixel's centre is at (0.5, 0.5)."""

    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def fx(self) -> float: ...
    @property
    def fy(self) -> float: ...
    @property
    def cx(self) -> float: ...
    @property
    def cy(self) -> float: ...
    @property
    def world_to_camera(self) -> np.ndarray: ...  # [4,4]
    @property
    def centre(self) -> np.ndarray: ...  # [3]
    @property
    def near(self) -> float: ...


@dataclass(frozen=True)
class Splats:
    """Activated Gaussians. Give `scales` and `quats` or `covariances`, and `sh` or `colours`.

    A gate acts inside the blending: α = gate · min(MAX_ALPHA, opacity · falloff), and the MIN_ALPHA test
    ignores it. A Gaussian with gate 0 therefore leaves the image alone, yet its gate gets a gradient.
    """

    means: Tensor  # [N,3]
    opacities: Tensor  # [N] in [0,1]
    scales: Tensor | None = None  # [N,3] standard deviations
    quats: Tensor | None = None  # [N,4] w, x, y, z; normalised here
    covariances: Tensor | None = None  # [N,6] xx xy xz yy yz zz
    sh: Tensor | None = None  # [N,K,3]
    colours: Tensor | None = None  # [N,3] used as they are
    gates: Tensor | None = None  # [N] in [0,1]
    screen_probe: Tensor | None = None  # [N,2] never read; its gradient is that of the centres, in pixels

    def __post_init__(self) -> None:
        given = [name for name in ("scales", "quats", "covariances") if getattr(self, name) is not None]
        if given not in (["scales", "quats"], ["covariances"]):
            raise ValueError("give either scales and quats, or covariances")
        if (self.sh is None) == (self.colours is None):
            raise ValueError("give either sh or colours")
        if self.sh is not None and self.sh.shape[1:] not in ((1, 3), (4, 3), (9, 3), (16, 3)):
            raise ValueError(f"sh has shape {tuple(self.sh.shape)}, expected [N,K,3] with K = 1, 4, 9 or 16")
        rows = {
            "means": (3,),
            "opacities": (),
            "scales": (3,),
            "quats": (4,),
            "covariances": (6,),
            "sh": () if self.sh is None else self.sh.shape[1:],
            "colours": (3,),
            "gates": (),
            "screen_probe": (2,),
        }
        for name, row in rows.items():
            value, shape = getattr(self, name), (len(self.means), *row)
            if value is not None and value.shape != shape:
                raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {shape}")

    def select(self, rows: Tensor) -> Splats:
        return Splats(**{name: v.index_select(0, rows) for name, v in vars(self).items() if v is not None})

    def up_to_degree(self, sh_degree: int) -> Splats:
        return self if self.sh is None else replace(self, sh=self.sh[:, : (sh_degree + 1) ** 2])


class SurfelStyle(NamedTuple):
    """Where surfel rasterisers differ. The defaults are 2DGS's; NeST has (4, True, its `tg_beta`)."""

    cutoff: float = 3.0  # standard deviations of the outline that gives the tiles and the filter's centre
    centre_depth: bool = False  # where the screen filter prevails, depth is the centre's and not the plane's
    sharpening: float = 0.0  # β, which makes a falloff G into (1 + β)·G / (1 + β·G)


class Rules(NamedTuple):
    """Where a viewer of 3D Gaussians differs from the reference, besides its screen filter."""

    cutoff: float = 8.0  # the squared number of standard deviations beyond which nothing is drawn
    lowered: bool = False  # the falloff G becomes (G − g) / (1 − g), with g its value at the cut-off
    by_distance: bool = False  # the order is that of distance from the camera, not of depth
    min_variance: float = 0.0  # px², before the filter; a Gaussian that is narrower both ways is skipped
    margin: float = math.inf  # so is one whose centre is over this many half-images from the middle
    max_radius: float = math.inf  # px; an axis whose cut-off lies further out is shrunk
    radius_within_image: bool = False  # and so is one that is longer than the image's shorter side
    max_colour: float = math.inf  # this and the next act on colours from harmonics
    clamps_base: bool = False  # the constant term's colour is held within 0 and 1 before the others are added

    @property
    def edge(self) -> float:
        """The falloff at the cut-off."""
        return math.exp(-self.cutoff / 2)

    @property
    def drop(self) -> float:
        """What is taken from every falloff."""
        return self.edge * self.lowered

    def max_variance(self, camera: Pinhole) -> float:
        """In px², along either axis, after the filter."""
        side = min(camera.width, camera.height) if self.radius_within_image else math.inf
        return min(self.max_radius, side) ** 2 / self.cutoff


@dataclass(frozen=True)
class Texture:
    """C values for surfels to blend in place of colours: a hash grid's, plus each surfel's own.

    The grid is read where the ray meets the surfel, or at its centre where the screen filter prevails.
    """

    lookup: NestLookup
    grid: Tensor  # flat
    features: Tensor | None = None  # [N,F], added to the first F values

    def __post_init__(self) -> None:
        lookup = self.lookup
        size = len(lookup.scales) * lookup.rows * lookup.level_width
        if self.grid.shape != (size,) or lookup.rows.bit_count() != 1:
            raise ValueError(f"the grid must have shape ({size},), and levels of a power of two of rows")
        if lookup.channels > MAX_CHANNELS:
            raise UserError(
                f"The grid has {lookup.channels} values in all its levels. At most {MAX_CHANNELS} fit."
            )
        if self.features is not None and self.features.shape[1] > lookup.channels:
            raise ValueError(f"the grid has only {lookup.channels} columns to add features to")


@dataclass(frozen=True)
class Settings:
    """Everything about a render that belongs to neither the splats nor the camera."""

    background: Colour = (0.0, 0.0, 0.0)
    antialiased: bool = False
    sh_degree: int = 3  # bands above this one are ignored
    dilation: float = DILATION  # px², above 0
    # Draw each row as a disc on its first two axes, in place of the two screen filters above.
    surfels: SurfelStyle | None = None
    rules: Rules | None = None  # of a viewer, in place of the reference's

    def __post_init__(self) -> None:
        if self.surfels and self.rules:
            raise ValueError("a viewer's rules are for 3D Gaussians, not surfels")


@dataclass(frozen=True)
class Maps:
    """Depth and normal maps of surfels, from their blending weights w and depths z. All have gradients."""

    PLANES: ClassVar[int] = 8
    NEARNESS: ClassVar[int] = 6  # the plane of Σw·m
    sums: Tensor  # [8,H,W] Σw, Σw·z, Σw·normal, the median z, Σw·m and Σw·m², with m = near / z

    @property
    def alpha(self) -> Tensor:
        """[H,W] the accumulated opacity."""
        return self.sums[0]

    @property
    def depth(self) -> Tensor:
        """[H,W] the expected depth; 0 where nothing is drawn."""
        return self.sums[1] / self.alpha.clamp(min=MIN_COVER)

    @property
    def normals(self) -> Tensor:
        """[3,H,W] in the camera's frame and facing it. Their length is at most `alpha`."""
        return self.sums[2:5]

    @property
    def median_depth(self) -> Tensor:
        """[H,W] of the last surfel that more than half of the light reaches."""
        return self.sums[5]

    @property
    def distortion(self) -> Tensor:
        """[H,W] the sum over pairs of surfels of w·w′·(their distance in NDC depth)²."""
        return DISTORTION_GAIN * (self.alpha * self.sums[7] - self.sums[6].square())

    def surface_depth(self, depth_ratio: float) -> Tensor:
        """[H,W] from the expected depth at 0 to the median at 1."""
        return self.depth.lerp(self.median_depth, depth_ratio)


@dataclass(frozen=True)
class Raster:
    """A rendered view. Of 3D Gaussians, only `image` carries gradients."""

    image: Tensor  # [3,H,W], not clamped; with a texture [C,H,W], over zeros
    alpha: Tensor | None  # [H,W] one minus the final transmittance; None from diff-gaussian-rasterization
    radii: Tensor  # [N] int32, the reference's 3σ radius in pixels; 0 outside the view
    maps: Maps | None = None  # of surfels
