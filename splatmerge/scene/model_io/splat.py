"""antimatter15's .splat: 32 bytes per Gaussian, with no header and no view-dependent colour."""

from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import SH_C0, Gaussians, Piece
from splatmerge.scene.model_io import quantise
from splatmerge.scene.model_io.limits import check_count, damaged, size_of
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.tables import FileTable, records
from splatmerge.utils.log import log

BLACK_DC = -0.5 / SH_C0  # the constant SH term of colour 0; white is its negative

_ROW = np.dtype([("mean", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("quat", "u1", 4)])


def open_pieces(file: BinaryIO) -> Pieces:
    size = size_of(file)
    if size % _ROW.itemsize:
        raise damaged(f"its {size:,} bytes are not a whole number of {_ROW.itemsize}-byte rows")
    check_count(size // _ROW.itemsize)
    table = FileTable(file, 0, size // _ROW.itemsize, _ROW)
    count = len(table) - quantise.zeroed_rows(table, file, "are lost")
    check_count(count)

    def decode(wanted: slice, origin: Origin | None) -> Piece:
        rows = table[wanted]
        means, scales, rgba, quats = (np.asfortranarray(rows[name]) for name in _ROW.names or ())
        rgba = rgba / 255
        sh = (rgba[:, None, :3] - 0.5) / SH_C0
        log_scales = np.log(np.abs(scales))  # viewers square the scales
        return quantise.from_arrays(means, log_scales, quats / 128 - 1, rgba[:, 3], sh, origin)

    return Pieces.decoded(count, decode)


def write(gaussians: Gaussians[Any] | Pieces, file: BinaryIO, clip: bool) -> None:
    """Write a finite model with unit quaternions, the most conspicuous Gaussians first."""
    pieces, ranges = Pieces.of(gaussians), quantise.Ranges(".splat", clip)
    if any(pieces.like.origin):
        ranges.float_positions(pieces.sample())
    for rows in pieces.in_order(lambda piece: _rounded(piece, ranges)):
        file.write(rows["row"].tobytes())
    if degree := pieces.like.sh_degree:
        log.warning(f".splat has no view-dependent colour: SH degree {degree} was cut to 0.")


def _rounded(gaussians: Piece, ranges: quantise.Ranges) -> np.ndarray:
    """Records of the file's 32-byte rows, with their sorting keys."""
    # Renderers clamp colours at black, so raising darker ones to it loses nothing.
    constant = replace(gaussians, sh=gaussians.sh[:, :1].clip(min=BLACK_DC))
    dc = ranges.sh(constant, -BLACK_DC, 0.0)[:, 0]
    log_scales, alphas = gaussians.log_scales, quantise.opacities(gaussians)
    quats = gaussians.quats
    # A byte reaches −1 but not +1, and q and −q are one rotation.
    quats = np.where(quats.max(axis=1, keepdims=True) > 127.5 / 128, -quats, quats)
    rows = np.empty(len(gaussians), _ROW)
    rows["mean"] = user_positions(gaussians)
    rows["scale"] = np.exp(log_scales)
    rows["rgba"] = quantise.to_bytes(255 * np.column_stack((0.5 + SH_C0 * dc, alphas)))
    rows["quat"] = quantise.to_bytes(128 * quats + 128)
    return records(key=keys_of(gaussians), row=rows.view(f"V{_ROW.itemsize}"))


def keys_of(gaussians: Piece) -> np.ndarray:
    """Keys [N] that sort large and opaque Gaussians first."""
    return -np.exp(gaussians.log_scales.sum(axis=1, dtype=np.float64)) * quantise.opacities(gaussians)
