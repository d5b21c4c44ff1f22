"""What every rasteriser back end takes and returns. N = Gaussians, K = SH coefficients, H×W = image."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

# The reference rasteriser's conventions. The kernels receive these as macros.
TILE = 16  # pixels on a side; a Gaussian reaches only the tiles that its 3σ square touches
NEAR = 0.2  # centres no deeper than this are dropped, unless the camera has a `near` of its own
FOV_CLAMP = 1.3  # the Jacobian is taken at most this many half-images from the image's middle
DILATION = 0.3  # px² added to each screen covariance by default, so that nothing is thinner than a pixel
MIN_COMPENSATION = 2.5e-5  # floor on the determinant ratio in antialiased mode
MIN_ALPHA = 1 / 255  # fainter contributions are skipped
MAX_ALPHA = 0.99  # keeps 1 − α away from zero; gradients pass straight through this cap
MIN_TRANSMITTANCE = 1e-4  # a pixel stops before the Gaussian that would take it below this
SH_C0 = 0.28209479177387814  # the constant basis function: colour = 0.5 + SH_C0 · sh[:, 0]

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


def near_of(camera: Pinhole) -> float:
    """The depth up to which `camera` drops centres."""
    return getattr(camera, "near", NEAR)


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
        if (self.scales is None) != (self.quats is None) or (self.scales is None) == (
            self.covariances is None
        ):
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


@dataclass(frozen=True)
class Settings:
    """How to draw."""

    background: Colour = (0.0, 0.0, 0.0)
    antialiased: bool = False
    sh_degree: int = 3  # bands above this one are ignored
    dilation: float = DILATION  # px², above 0


@dataclass(frozen=True)
class Raster:
    """A rendered view. Only `image` carries gradients."""

    image: Tensor  # [3,H,W], not clamped
    alpha: Tensor | None  # [H,W] one minus the final transmittance; None from diff-gaussian-rasterization
    radii: Tensor  # [N] int32, the reference's 3σ radius in pixels; 0 outside the view
