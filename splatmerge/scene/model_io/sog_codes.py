"""What a SOG file stores: whole-number codes, and the bounds and codebooks that give them their values."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from splatmerge.kernels.rasterizer.interface import DILATION
from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import Piece
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import quantise
from splatmerge.scene.model_io.sanitise import without_infinities
from splatmerge.scene.primitives import GAUSSIAN, Primitive
from splatmerge.utils.arrays import sigmoid

MAX_POSITION_CODE = 65535
CODEBOOK_SIZE = 256
MAX_PALETTE = {2: 1 << 16, 3: 1 << 18}  # entries, by version; 3 has room for more than its tools write
ROTATION_TAG = 252  # before version 3, a rotation's fourth byte is this plus its dropped component's index
OPAQUE_CODE = {2: 255, 3: 204}  # by version


@dataclass(frozen=True, eq=False)
class Palette:
    """The higher SH bands: Gaussian i has `codebook[entries[labels[i]]]`."""

    labels: np.ndarray  # [N] of any integer type
    entries: np.ndarray  # [E,K−1,3] uint8
    codebook: np.ndarray  # [≤256]

    @cached_property
    def values(self) -> np.ndarray:
        """Each entry's coefficients [E,K,3], with zeros for the constant term."""
        return np.pad(_look_up(self.codebook, self.entries), ((0, 0), (1, 0), (0, 0)))


@dataclass(frozen=True, eq=False)
class SogCodes:
    """A quantised model, in file order. Version 1, which is only read, has a codebook for each channel."""

    positions: np.ndarray  # [N,3] uint16: the place of `to_log(position)` between the bounds
    bounds: np.ndarray  # [2,3] float64: the `to_log` values of codes 0 and 65535, in the user's frame
    rotations: np.ndarray  # [N,4] uint8, as `rotation_codes` gives them
    scales: np.ndarray  # [N,3] uint8
    scale_codebook: np.ndarray  # [≤256] log-scales
    colours: np.ndarray  # [N,3] uint8
    colour_codebook: np.ndarray  # [≤256] constant SH terms; version 1's fourth column holds opacity logits
    opacities: np.ndarray  # [N] uint8, as `opacity_codes` gives them
    palette: Palette | None = None
    version: int = 2
    antialiased: bool = False
    comments: tuple[str, ...] = ()  # as `comments.users_comments` gives them
    filter_variance: float = DILATION
    primitive: Primitive = GAUSSIAN

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, rows: slice) -> "SogCodes":
        names = ("positions", "rotations", "scales", "colours", "opacities")
        palette = self.palette and replace(self.palette, labels=self.palette.labels[rows])
        return replace(self, palette=palette, **{name: getattr(self, name)[rows] for name in names})


def to_log(positions: np.ndarray) -> np.ndarray:
    """SOG's signed logarithm, on which positions are rounded: finely near zero, and coarsely far out."""
    return np.sign(positions) * np.log1p(np.abs(positions))


def from_log(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * np.expm1(np.abs(values))


def position_codes(gaussians: Piece, bounds: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """A model's position codes [N,3] and their bounds [2,3], which are the tightest unless given."""
    values = to_log(gaussians.means.astype(np.float64) + gaussians.origin)
    low, high = (values.min(axis=0), values.max(axis=0)) if bounds is None else bounds
    codes = np.rint((values - low) / np.where(high > low, high - low, 1) * MAX_POSITION_CODE)
    return codes.astype(np.uint16), np.stack((low, high))


def position_values(codes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Decode position codes [N,3] to float64 positions in the user's frame."""
    return from_log(bounds[0] + (bounds[1] - bounds[0]) * (np.asfortranarray(codes) / MAX_POSITION_CODE))


def rotation_codes(quats: np.ndarray, version: int) -> np.ndarray:
    """The nearest bytes [N,4] to unit wxyz quaternions [N,4].

    Version 2 keeps the three smallest components. Version 3 keeps the axis, times the angle over π.
    """
    if version < 3:
        largest, others = quantise.drop_largest(quats)
        return quantise.to_bytes(np.column_stack((255 * (others / np.sqrt(2) + 0.5), ROTATION_TAG + largest)))
    quats = np.where(quats[:, :1] < 0, -quats, quats)
    half_angles = np.arctan2(np.linalg.norm(quats[:, 1:], axis=1, keepdims=True), quats[:, :1])
    vectors = quats[:, 1:] / np.sinc(half_angles / np.pi) * (2 / np.pi)
    return quantise.to_bytes(np.column_stack((127 * vectors + 128, np.full(len(quats), 255))))


def rotation_values(codes: np.ndarray, version: int) -> np.ndarray:
    """Decode rotation bytes [N,4] to wxyz quaternions [N,4]."""
    codes = np.asfortranarray(codes)
    if version < 3:
        return quantise.restore_largest(codes[:, 3] - ROTATION_TAG, (codes[:, :3] / 255 - 0.5) * np.sqrt(2))
    vectors = (codes[:, :3] - 128.0) / 127
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.hstack((np.cos(np.pi / 2 * lengths), vectors * (np.pi / 2) * np.sinc(lengths / 2)))


def opacity_codes(alphas: np.ndarray, version: int) -> np.ndarray:
    """The nearest bytes [N] to opacities [N] in [0,1]. Version 3 keeps the square root."""
    return quantise.to_bytes(OPAQUE_CODE[version] * (np.sqrt(alphas) if version == 3 else alphas))


def opacity_values(codes: np.ndarray, version: int) -> np.ndarray:
    """Decode opacity bytes [N]. Version 3 can store opacities above 1, which are read as 1."""
    fractions = (codes / OPAQUE_CODE[version]).clip(max=1)
    return fractions**2 if version == 3 else fractions


def _look_up(codebook: np.ndarray, codes: np.ndarray) -> np.ndarray:
    codebook = codebook.astype(np.float32)
    return codebook.take(codes) if codebook.ndim == 1 else codebook[codes, np.arange(codes.shape[-1])]


def to_gaussians(codes: SogCodes, rows: slice = slice(None), origin: Origin | None = None) -> Piece:
    """Decode `rows` as a viewer does, to finite values. Without `origin`, a model far from zero gets one."""
    palette, codes = codes.palette, codes.select(rows)
    sh = constant = _look_up(codes.colour_codebook, codes.colours)[:, None]
    if palette:
        sh = palette.values.take(palette.labels[rows], axis=0)
        sh[:, :1] = constant
    if codes.version == 1:
        alphas = sigmoid(codes.colour_codebook[codes.opacities, 3])
    else:
        alphas = opacity_values(codes.opacities, codes.version)
    gaussians = quantise.from_arrays(
        position_values(codes.positions, codes.bounds),
        _look_up(codes.scale_codebook, codes.scales),
        rotation_values(codes.rotations, codes.version),
        alphas,
        sh,
        origin,
    )
    return replace(
        without_infinities(gaussians),
        antialiased=codes.antialiased,
        filter_variance=codes.filter_variance,
        metadata=Metadata(codes.comments),
        primitive=codes.primitive,
    )
