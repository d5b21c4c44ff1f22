"""Quantising a model to PlayCanvas's SOG, as finely as it allows. `packing` trains for coarser codes."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from splatmerge.scene.gaussians import Gaussians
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
from splatmerge.scene.model_io.tables import records
from splatmerge.scene.model_io.wide import CUT_OFF, SHELL_RATIO, Subject
from splatmerge.utils.errors import UserError
from splatmerge.utils.kmeans import kmeans, nearest

GAUSSIANS_PER_ENTRY = 4  # an entry takes about 35 bytes at degree 3, and a Gaussian 15
MIN_PALETTE = 1024  # up to this many entries cost too little to save on
GROUP_ENTRIES = 256  # a palette is clustered in groups of about this size, which keeps the time linear
MAX_SH = 1e4  # codebooks have no range, but viewers keep colours in half precision
QUANTILES = 4096  # summarise the values that a codebook is fitted to
MAX_GAP_SHARE = 1 / 16  # the most of a codebook that one gap between quantiles gets, as to an outlier
FITTED_ROWS = 1 << 20  # codebooks and palette are fitted to this many Gaussians at most: 16 for an entry
MAX_SIZE_RATIO = 20  # to the median size, beyond which a Gaussian's weight in the palette stays the same
WEIGHT_UNITS, OFFSET_UNITS = 1 << 10, 1 << 10  # steps in 1, which leave a model's sums far below 2⁶³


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


def _half_step(sample: Gaussians, spans: np.ndarray) -> float:
    """How far a typical position moves, if its signed logarithm is rounded to steps of `spans` [3]."""
    return float((spans * (1 + np.median(np.abs(user_positions(sample)), axis=0))).max()) / 2


def crowds_out(subject: Subject, corners: Gaussians) -> bool:
    """Whether bounds as wide as `corners` would cost the subject detail that it keeps on its own."""
    wide, own = (
        _half_step(subject.sample, np.ptp(sog_codes.position_codes(model)[1], axis=0) / MAX_POSITION_CODE)
        for model in (corners, subject.sample)
    )
    return wide > max(subject.max_shift, SHELL_RATIO * own)


def _check_positions(pieces: Pieces, sample: Gaussians, bounds: np.ndarray, ranges: quantise.Ranges) -> None:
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
        errors = sog_codes.position_values(codes, bounds) - sample.origin - sample.means.numpy()
        ranges.position_rounding(sample, 2 * float(np.median(np.abs(errors), axis=0).max()))


def _groups(labels: Tensor) -> list[tuple[int, Tensor]]:
    """Each label that occurs among `labels` [N], with its rows."""
    members = labels.argsort(stable=True).split(labels.bincount().tolist())
    return [(label, rows) for label, rows in enumerate(members) if len(rows)]


def _hashes(points: Tensor) -> np.ndarray:
    """A hash [N] of each row [N,D]. It finds the repeated rows of a model that had a palette before."""
    factors = np.uint64(0x9E3779B97F4A7C15) ** np.arange(points.shape[1], dtype=np.uint64)
    return np.einsum("nd,d->n", points.numpy().view(np.uint32), factors[::-1])


def _sizes(gaussians: Gaussians) -> Tensor:
    return gaussians.log_scales.topk(2, dim=1).values.mean(dim=1)


class PaletteFitter:
    """Chooses the palette of the higher SH bands, by two levels of k-means on a sample.

    Large, opaque Gaussians weigh most. Each entry ends up as the mean of all the Gaussians assigned to it.
    """

    def __init__(self, sample: Gaussians, count: int) -> None:
        self._median = _sizes(sample).median()
        points = sample.sh[:, 1:].flatten(1)
        self._hashes, firsts, kinds = np.unique(_hashes(points), return_index=True, return_inverse=True)
        points, weights = points[firsts], torch.from_numpy(np.bincount(kinds, self._weights(sample)))
        self._coarse, self._fine, self._labels = points[:1], [points], torch.arange(len(points))
        if len(points) > count:
            self._cluster(points, weights, count, math.ceil(count / GROUP_ENTRIES))
        self._centres, self._adding = torch.cat(self._fine), threading.Lock()
        self._starts = np.cumsum([0, *map(len, self._fine)])
        self._sums = torch.zeros(len(self._centres), points.shape[1] + 1, dtype=torch.int64)

    def _cluster(self, points: Tensor, weights: Tensor, count: int, group_count: int) -> None:
        coarse, groups = kmeans(points, group_count, weights)
        errors = (weights * (points - coarse[groups]).square().sum(dim=1)).double()
        members = _groups(groups)
        spare = (count - len(members)) / max(float(errors.sum()), np.finfo(float).tiny)
        self._coarse, self._fine, used = coarse[[group for group, _ in members]], [], 0
        for _, rows in members:
            centres, found = kmeans(points[rows], 1 + int(spare * errors[rows].sum()), weights[rows])
            self._labels[rows] = used + found
            self._fine.append(centres)
            used += len(centres)

    def _weights(self, gaussians: Gaussians) -> Tensor:
        ratios = (_sizes(gaussians) - self._median).exp().clamp(1 / MAX_SIZE_RATIO, MAX_SIZE_RATIO)
        # Not the area: large ones are mostly far.
        return gaussians.opacity_logits.double().sigmoid() * ratios.sqrt()

    def assign(self, gaussians: Gaussians) -> np.ndarray:
        """Assign Gaussians to palette entries, and return each one's entry [N]. Thread-safe."""
        points = gaussians.sh[:, 1:].flatten(1)
        keys = _hashes(points)
        places = np.searchsorted(self._hashes, keys).clip(max=len(self._hashes) - 1)
        labels, others = self._labels[places], torch.from_numpy(np.flatnonzero(self._hashes[places] != keys))
        for group, rows in _groups(nearest(points[others], self._coarse)):
            labels[others[rows]] = self._starts[group] + nearest(points[others[rows]], self._fine[group])
        # As whole numbers, the sums do not depend on which thread comes first.
        weights = (self._weights(gaussians) * WEIGHT_UNITS).ceil()[:, None]
        offsets = ((points - self._centres[labels]) * weights * OFFSET_UNITS).round()
        with self._adding:
            self._sums.index_add_(0, labels, torch.cat((offsets, weights), 1).long())
        return labels.numpy().astype(np.uint16)

    def entries(self) -> np.ndarray:
        """The palette's SH coefficients [E,K−1,3], once every Gaussian has been assigned."""
        shifts = self._sums[:, :-1] / self._sums[:, -1:].clamp(min=1) / OFFSET_UNITS
        return (self._centres + shifts).unflatten(1, (-1, 3)).numpy()


def _fitted(
    pieces: Pieces, bounds: np.ndarray, ranges: quantise.Ranges
) -> tuple[np.ndarray, np.ndarray, PaletteFitter | None]:
    """Fit the scale and colour codebooks, which span the model's whole range, and the SH palette."""

    def clipped(piece: Gaussians) -> Gaussians:
        return replace(piece, sh=piece.sh.clamp(-MAX_SH, MAX_SH))

    def extremes(piece: Gaussians) -> np.ndarray:
        return np.array(
            [[values.min(), values.max()] for values in (piece.log_scales, clipped(piece).sh[:, 0])]
        )

    sample = clipped(pieces.sample(FITTED_ROWS * pieces.rows // pieces.survey.count))  # a crop drops some
    _check_positions(pieces, sample, bounds, ranges)
    ends = np.hstack(list(pieces.each(extremes)))
    scales = _codebook(np.append(sample.log_scales, (ends[0].min(), ends[0].max())))
    colours = _codebook(np.append(sample.sh[:, 0], (ends[1].min(), ends[1].max())))
    count = min(max(MIN_PALETTE, pieces.survey.count // GAUSSIANS_PER_ENTRY), MAX_PALETTE[2])
    return scales, colours, PaletteFitter(sample, count) if sample.sh_degree else None


def sort_keys(pieces: Pieces) -> Callable[[Gaussians], np.ndarray]:
    """The function that gives the keys [N] by which a piece's rows are stored."""
    corners = pieces.survey.corners.means.numpy()
    return lambda piece: quantise.morton_keys(piece.means.numpy(), corners)


def to_codes(gaussians: Gaussians | Pieces, clip: bool = False, version: int = 2) -> SogCodes:
    """Quantise a finite model with unit quaternions, in Morton order. Codes take 19 bytes a Gaussian."""
    if version not in MAX_PALETTE:
        raise UserError(f"Cannot write SOG version {version}. Choose 2 or 3.")
    pieces, ranges = Pieces.of(gaussians), quantise.Ranges("SOG", clip)
    corners, keys = pieces.survey.corners, sort_keys(pieces)
    _, bounds = sog_codes.position_codes(corners)
    scales, colours, fitter = _fitted(pieces, bounds, ranges)

    def encode(piece: Gaussians) -> np.ndarray:
        sh = ranges.sh(piece, MAX_SH, MAX_SH)
        return records(
            key=keys(piece),
            positions=sog_codes.position_codes(piece, bounds)[0],
            rotations=sog_codes.rotation_codes(piece.quats.numpy(), version),
            scales=_codes(piece.log_scales.numpy(), scales),
            colours=_codes(sh[:, 0], colours),
            opacities=sog_codes.opacity_codes(quantise.opacities(piece), version),
            **({"labels": fitter.assign(replace(piece, sh=torch.from_numpy(sh)))} if fitter else {}),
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
    stride = CODEBOOK_SIZE // len(colours)  # few colours are set apart, for the sake of `nearest_used`
    codes["colours"] *= min(stride, CODEBOOK_SIZE - 1)
    return SogCodes(
        **codes,
        bounds=bounds,
        scale_codebook=scales,
        colour_codebook=sog_codes.nearest_used(colours.repeat(stride), codes["colours"])
        if stride > 1
        else colours,
        palette=palette,
        version=version,
        antialiased=corners.antialiased,
        comments=users_comments(corners),
        filter_variance=corners.filter_variance,
        primitive=corners.primitive,
    )


def write(
    gaussians: Gaussians | Pieces, file: BinaryIO, clip: bool, version: int, chunk_degree: int | None
) -> None:
    files = sog_writer.to_files(to_codes(gaussians, clip, version), "quick", chunk_degree=chunk_degree)
    sog_writer.write_bundle(files, file, deflate=chunk_degree is None)
