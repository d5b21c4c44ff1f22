"""Niantic's SPZ: fixed-point values.

Its specified axes are right, up and back. Many tools keep a PLY's, so only a file that names its axes is
turned on reading. Those that are written here name theirs, if they are turned.
"""

from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import Gaussians, Piece
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import quantise
from splatmerge.scene.model_io import spz_container as container
from splatmerge.scene.model_io.limits import FormatError
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.transform import transform_gaussians, transform_pieces
from splatmerge.scene.model_io.wide import CUT_OFF, Subject
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

STARTS = (container.MAGIC, container.GZIP_MAGIC)
FRACTIONAL_BITS = 12  # the usual: steps of 1/4096 within ±2048
MAX_FIXED = 2 ** (container.POSITION_BITS - 1) - 1
DC_FACTOR = 0.15  # a byte spans ±0.5 of DC_FACTOR · dc
MIN_LOG_SCALE = -10.0  # byte 0: a fifth of a position step
MAX_LOG_SCALE = MIN_LOG_SCALE + 255 / 16
# Higher SH bytes are rounded to multiples of this, which packs better; readers need not know. At 4 the error
# is about that of the other fields. Niantic's default, 8 and 16, would cost more quality than merging does.
SH_STEP = 4

AXES_EXTENSION = 0xADBE0003  # SPZ_ADOBE_coordinate_system
RIGHT_UP_BACK = 4  # its code for the specified axes

_ROTATION_BITS = (2, 1, 9, 1, 9, 1, 9)  # the largest component's index, then three signs and magnitudes
_MAGNITUDE_STEPS = 511 * np.sqrt(2)


def _decode_quats(data: np.ndarray, version: int) -> np.ndarray:
    """wxyz [N,4] from the bytes [N,3 or 4] of xyzw quaternions."""
    if version == 2:
        xyzw = quantise.restore_largest(np.full(len(data), 3), data / 127.5 - 1)
    else:
        fields = quantise.unpack_bits(data.view("<u4")[:, 0], _ROTATION_BITS)
        others = (1 - 2.0 * fields[:, 1::2]) * fields[:, 2::2] / _MAGNITUDE_STEPS
        xyzw = quantise.restore_largest(fields[:, 0], others)
    return xyzw.T[[3, 0, 1, 2]].T


def _encode_quats(quats: np.ndarray) -> np.ndarray:
    """Words [N] from unit wxyz quaternions [N,4]."""
    largest, others = quantise.drop_largest(quats.T[[1, 2, 3, 0]].T)
    fields = np.empty((len(quats), len(_ROTATION_BITS)), np.uint32, order="F")
    fields[:, 0] = largest
    fields[:, 1::2] = others < 0
    fields[:, 2::2] = np.rint(np.abs(others) * _MAGNITUDE_STEPS).clip(max=511)
    return quantise.pack_bits(fields, _ROTATION_BITS)


def _to_ply_axes(code: int) -> np.ndarray:
    """The matrix [4,4] by which Niantic's library takes its coordinate system `code` to a PLY's.

    Less one, the code's bits say that x points right, y up and z forward, and that z is the vertical instead.
    """
    if not code:
        return np.eye(4)
    if code > 16:
        raise FormatError(f"is an SPZ file in the unknown coordinate system {code}. Convert it to PLY first.")
    right, up, forward, z_vertical = ((code - 1) >> bit & 1 for bit in range(4))
    x, y, z, w = np.diag([2.0 * right - 1, 1 - 2 * up, 2 * forward - 1, 1])
    return np.stack((x, z, -y, w) if z_vertical else (x, y, z, w))


def open_pieces(file: BinaryIO) -> Pieces:
    header, tables = container.open_tables(file)
    extensions = dict(header.extensions)
    code = int.from_bytes(extensions.pop(AXES_EXTENSION, b"")[:4], "little")
    axes, metadata = _to_ply_axes(code), Metadata(unnamed_axes=not code)
    if extensions:
        kinds = ", ".join(f"{kind:#010x}" for kind in [*extensions][:4])
        log.warning(
            f"This SPZ file's vendor extensions ({kinds}) are not read, and no output will have them."
        )

    def decode(rows: slice, origin: Origin | None) -> Piece:
        position, alpha, colour, scale, rotation, rest = (table[rows] for table in tables)
        n = len(position)
        words = np.zeros((n, 3, 4), np.uint8)
        words[..., 1:] = position.reshape(n, 3, 3)  # in the high bytes, so that the shift extends the sign
        means = np.asfortranarray(words.view("<i4")[..., 0] >> 8) / 2.0**header.fractional_bits
        dc = ((colour / 255 - 0.5) / DC_FACTOR).astype(np.float32)
        sh = np.hstack((dc, rest.astype(np.float32) / 128 - 1)).reshape(n, -1, 3)
        quats = _decode_quats(rotation, header.version)
        log_scales = np.asfortranarray(scale) / 16 + MIN_LOG_SCALE
        gaussians = quantise.from_arrays(means, log_scales, quats, alpha[:, 0] / 255, sh, origin)
        return replace(gaussians, antialiased=header.antialiased, metadata=metadata)

    return transform_pieces(Pieces.decoded(header.count, decode), axes)


def bits_within(farthest: float) -> int:
    """The fractional bits of positions: the usual 12, or fewer, so that a coordinate of `farthest` fits."""
    return next((bits for bits in range(FRACTIONAL_BITS, 0, -1) if farthest * 2**bits <= MAX_FIXED), 0)


def _fractional_bits(pieces: Pieces, ranges: quantise.Ranges) -> int:
    """The most bits with which all Gaussians fit. Too few for the model's detail are reported as a loss."""
    farthest = float(np.abs(user_positions(pieces.survey.corners)).max())
    bits = bits_within(farthest)
    if bits < FRACTIONAL_BITS:
        subject, limit = Subject.of(pieces), MAX_FIXED / 2**FRACTIONAL_BITS
        if farthest > MAX_FIXED:
            raise UserError(
                f"SPZ cannot hold positions as far out as {farthest:.3g}. Save it as {subject.holder}."
            )
        if 2.0**-bits / 2 > subject.max_shift:
            beyond = sum(pieces.each(lambda piece: int((np.abs(user_positions(piece)) > limit).any(1).sum())))
            advice = f" ({CUT_OFF})" * (beyond < pieces.survey.count)
            ranges.report_loss(
                f"{beyond:,} Gaussians lie beyond ±{limit:.0f}, too far out to keep its detail{advice}",
                f"round all positions to steps of {2.0**-bits:.2g}",
                subject.holder,
            )
            return bits
    ranges.position_rounding(pieces.sample(), 2.0**-bits / 2)
    return bits


def write(
    gaussians: Gaussians[Any] | Pieces,
    file: BinaryIO,
    clip: bool,
    version: int,
    axes: str | None,
    degree: int | None = None,
) -> None:
    """Write a finite model with unit quaternions, as version 3 or 4, with the `axes` "rub" or "ply".

    By default they are the former, but a model from an SPZ file that does not name its own keeps those.
    Higher bands of zeros bring it up to a `degree`.
    """
    if axes not in ("rub", "ply", None):
        raise UserError(f"Cannot write SPZ with the axes {axes!r}. Choose rub or ply.")
    if version not in (3, 4):
        raise UserError(f"Cannot write SPZ version {version}. Choose 3 or 4.")
    pieces, ranges = Pieces.of(gaussians), quantise.Ranges("SPZ", clip)
    if degree and degree > pieces.like.sh_degree:
        pieces = pieces.map(lambda piece: piece.with_sh_degree(degree))
    bits = _fractional_bits(pieces, ranges)
    turned = axes == "rub" or (axes is None and not pieces.like.metadata.unnamed_axes)

    def encode(piece: Piece) -> list[bytes]:
        if turned:  # half a turn is its own inverse, and changes only signs
            origin = (piece.origin[0], -piece.origin[1], -piece.origin[2])
            bare = replace(piece, metadata=Metadata())
            piece = transform_gaussians(bare, _to_ply_axes(RIGHT_UP_BACK), origin)
        log_scales = ranges.log_scales(piece, MIN_LOG_SCALE, MAX_LOG_SCALE, ".compressed.ply")
        sh = ranges.sh(piece, 0.5 / DC_FACTOR, 1.0)
        fixed = np.rint(user_positions(piece) * 2.0**bits).astype("<i4")
        arrays = (
            fixed.reshape(-1, 1).view(np.uint8)[:, :3],
            quantise.to_bytes(255 * quantise.opacities(piece)),
            quantise.to_bytes(255 * (DC_FACTOR * sh[:, 0] + 0.5)),
            quantise.to_bytes(16 * (log_scales - MIN_LOG_SCALE)),
            _encode_quats(piece.quats),
            quantise.to_bytes(np.rint(128 * sh[:, 1:] / SH_STEP) * SH_STEP + 128),
        )
        return [array.tobytes() for array in arrays]

    header = container.Header(
        version, pieces.survey.count, pieces.like.sh_degree, bits, pieces.like.antialiased
    )
    if turned:
        named = (AXES_EXTENSION, RIGHT_UP_BACK.to_bytes(4, "little"))
        header = replace(header, extended=True, extensions=(named,))
    container.write(file, header, pieces.each(encode))
