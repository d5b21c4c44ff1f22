"""Quantising a model to PlayCanvas's SOG, as finely as it allows. `packing` trains for coarser codes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from splatmerge.scene.gaussians import Gaussians, Piece
from splatmerge.scene.model_io import quantise, sog_codes, sog_writer
from splatmerge.scene.model_io.comments import users_comments
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.sog_codes import (
    CODEBOOK_SIZE,
    MAX_PALETTE,
    MAX_POSITION_CODE,
    Palette,
    SogCodes,
)
from splatmerge.scene.model_io.sog_gaps import set_apart
from splatmerge.scene.model_io.tables import records
from splatmerge.scene.model_io.wide import CUT_OFF, SHELL_RATIO, Subject
from splatmerge.utils.errors import UserError

if TYPE_CHECKING:
    from splatmerge.scene.model_io.sog_palette import PaletteFitter

GAUSSIANS_PER_ENTRY = 4  # an entry takes about 35 bytes at degree 3, and a Gaussian 15
MIN_PALETTE = 1024  # up to this many entries cost too little to save on
MAX_SH = 1e4  # codebooks have no range, but viewers keep colours in half precision
QUANTILES = 4096  # summarise the values that a codebook is fitted to
MAX_GAP_SHARE = 1 / 16  # the most of a codebook that one gap between quantiles gets, as to an outlier
FITTED_ROWS = 1 << 20  # codebooks and palette are fitted to this many Gaussians at most: 16 for an entry


def _codebook(values: np.ndarray) -> np.ndarray:
    """Choose up to 256 levels for `values`, in ascending order.

    The levels' density follows the cube root of the values', which makes the squared error least.
    """
    ordered = np.sort(values, axis=None)
    levels = ordered[np.append(True, ordered[1:] > ordered[:-1])]
    if len(levels) > CODEBOOK_SIZE:
        knots = ordered[np.linspace(0, len(ordered) - 1, min(QUANTILES, len(ordered))).astype(int)]
        lengths = np.diff(knots.astype(np.float64)) ** (2 / 3)
        for _ in range(8):
            lengths = lengths.clip(max=MAX_GAP_SHARE * lengths.sum())
        places = np.append(0, lengths.cumsum())
        levels = np.interp(np.linspace(0, places[-1], CODEBOOK_SIZE), places, knots).astype(np.float32)
    return levels


def _codes(values: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    return np.searchsorted(codebook[:-1] / 2 + codebook[1:] / 2, values).astype(np.uint8)


def _half_step(sample: Piece, spans: np.ndarray) -> float:
    """How far a typical position moves, if its signed logarithm is rounded to steps of `spans` [3]."""
    return float((spans * (1 + np.median(np.abs(user_positions(sample)), axis=0))).max()) / 2


def crowds_out(subject: Subject, corners: Piece) -> bool:
    """Whether bounds as wide as `corners` would cost the subject detail that it keeps on its own."""
    wide, own = (
        _half_step(subject.sample, np.ptp(sog_codes.position_codes(model)[1], axis=0) / MAX_POSITION_CODE)
        for model in (corners, subject.sample)
    )
    return wide > max(subject.max_shift, SHELL_RATIO * own)


def _check_positions(pieces: Pieces, sample: Piece, bounds: np.ndarray, ranges: quantise.Ranges) -> None:
    subject = Subject.of(pieces)
    logs = np.float32(sog_codes.to_log(np.abs(subject.centre + sample.origin)))
    if (error := _half_step(subject.sample, np.spacing(logs))) > subject.max_shift:
        problem = f"so far from the origin, viewers' single precision moves its Gaussians by {error:.2g}"
        ranges.report_loss(problem, "write it all the same", ".glb")
    elif crowds_out(subject, pieces.survey.corners):
        problem = f"its far Gaussians leave too little precision for its detail ({CUT_OFF})"
        ranges.report_loss(problem, "round it all the same", f"{subject.holder} or as FOLDER/lod-meta.json")
    else:
        codes, _ = sog_codes.position_codes(sample, bounds)
        errors = sog_codes.position_values(codes, bounds) - sample.origin - sample.means
        ranges.position_rounding(sample, 2 * float(np.median(np.abs(errors), axis=0).max()))


def _fitted(
    pieces: Pieces, bounds: np.ndarray, ranges: quantise.Ranges
) -> tuple[np.ndarray, np.ndarray, PaletteFitter | None]:
    """Fit the scale and colour codebooks, which span the model's whole range, and the SH palette."""

    def clipped(piece: Piece) -> Piece:
        return replace(piece, sh=piece.sh.clip(-MAX_SH, MAX_SH))

    def extremes(piece: Piece) -> np.ndarray:
        return np.array(
            [[values.min(), values.max()] for values in (piece.log_scales, clipped(piece).sh[:, 0])]
        )

    sample = clipped(pieces.sample(FITTED_ROWS * pieces.rows // pieces.survey.count))  # a crop drops some
    _check_positions(pieces, sample, bounds, ranges)
    ends = np.hstack(list(pieces.each(extremes)))
    scales = _codebook(np.append(sample.log_scales, (ends[0].min(), ends[0].max())))
    colours = _codebook(np.append(sample.sh[:, 0], (ends[1].min(), ends[1].max())))
    if not sample.sh_degree:
        return scales, colours, None
    from splatmerge.scene.model_io.sog_palette import PaletteFitter  # only k-means needs torch

    count = min(max(MIN_PALETTE, pieces.survey.count // GAUSSIANS_PER_ENTRY), MAX_PALETTE[2])
    return scales, colours, PaletteFitter(sample.in_torch(), count)


def sort_keys(pieces: Pieces) -> Callable[[Piece], np.ndarray]:
    """The function that gives the keys [N] by which a piece's rows are stored."""
    corners = pieces.survey.corners.means
    return lambda piece: quantise.morton_keys(piece.means, corners)


def to_codes(gaussians: Gaussians[Any] | Pieces, clip: bool = False, version: int = 2) -> SogCodes:
    """Quantise a finite model with unit quaternions, in Morton order. Codes take 19 bytes a Gaussian."""
    if version not in MAX_PALETTE:
        raise UserError(f"Cannot write SOG version {version}. Choose 2 or 3.")
    pieces, ranges = Pieces.of(gaussians), quantise.Ranges("SOG", clip)
    corners, keys = pieces.survey.corners, sort_keys(pieces)
    _, bounds = sog_codes.position_codes(corners)
    scales, colours, fitter = _fitted(pieces, bounds, ranges)

    def encode(piece: Piece) -> np.ndarray:
        sh = ranges.sh(piece, MAX_SH, MAX_SH)
        return records(
            key=keys(piece),
            positions=sog_codes.position_codes(piece, bounds)[0],
            rotations=sog_codes.rotation_codes(piece.quats, version),
            scales=_codes(piece.log_scales, scales),
            colours=_codes(sh[:, 0], colours),
            opacities=sog_codes.opacity_codes(quantise.opacities(piece), version),
            **({"labels": fitter.assign(replace(piece, sh=sh).in_torch())} if fitter else {}),
        )

    codes: dict[str, np.ndarray] = {}
    end = 0
    for rows in pieces.in_order(encode):
        for name in set(rows.dtype.names or ()) - {"key"}:
            column = codes.setdefault(name, np.empty(pieces.survey.count, rows.dtype[name]))
            column[end : end + len(rows)] = rows[name]
        end += len(rows)
    palette = None
    if fitter:
        codebook = _codebook(entries := fitter.entries())
        palette = Palette(codes.pop("labels"), _codes(entries, codebook), codebook)
    colours, codes["colours"] = set_apart(colours, codes["colours"], codes["opacities"])
    return SogCodes(
        **codes,
        bounds=bounds,
        scale_codebook=scales,
        colour_codebook=colours,
        palette=palette,
        version=version,
        antialiased=corners.antialiased,
        comments=users_comments(corners),
        filter_variance=corners.filter_variance,
        primitive=corners.primitive,
    )


def write(
    gaussians: Gaussians[Any] | Pieces, file: BinaryIO, clip: bool, version: int, chunk_degree: int | None
) -> None:
    files = sog_writer.to_files(to_codes(gaussians, clip, version), "quick", chunk_degree=chunk_degree)
    sog_writer.write_bundle(files, file, deflate=chunk_degree is None)
