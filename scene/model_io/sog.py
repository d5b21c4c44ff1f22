"""PlayCanvas's SOG, rounded as finely as it allows. `packing` chooses coarser codes, and trains for them."""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import quantise, sog_codes, sog_reader, sog_writer
from splatmerge.scene.model_io.comments import users_comments
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.sog_codes import CODEBOOK_SIZE, MAX_PALETTE, Palette, SogCodes
from splatmerge.utils.errors import UserError
from splatmerge.utils.kmeans import kmeans
from splatmerge.utils.log import log

GAUSSIANS_PER_ENTRY = 4  # an entry takes about 35 bytes at degree 3, and a Gaussian 15
MIN_PALETTE = 1024  # up to this many entries cost too little to save on
GROUP_ENTRIES = 256  # a palette is clustered in groups of about this size, which keeps the time linear
MAX_SH = 1e4  # codebooks have no range, but viewers keep colours in half precision
MAX_SIZE_RATIO = 20  # to the median size, beyond which a Gaussian's weight in the palette stays the same
QUANTILES = 4096  # that describe the values of a codebook
MAX_GAP_SHARE = 1 / 16  # of a codebook, for the gap between two quantiles, as that to an outlier


def _codebook(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes of `values`, in their shape, and the rising codebook [≤256] that they index.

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
    return np.searchsorted(levels[:-1] / 2 + levels[1:] / 2, values).astype(np.uint8), levels


def _clusters(points: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At most `count` centres [E,D] of points [N,D] and the labels [N], by k-means within k-means."""
    if len(points) <= count:
        return points, torch.arange(len(points))
    coarse, groups = kmeans(points, math.ceil(count / GROUP_ENTRIES), weights)
    errors = (weights * (points - coarse[groups]).square().sum(dim=1)).double()
    members = [rows for rows in groups.argsort(stable=True).split(groups.bincount().tolist()) if len(rows)]
    spare = (count - len(members)) / max(float(errors.sum()), np.finfo(float).tiny)
    entries: list[Tensor] = []
    labels, used = torch.empty_like(groups), 0
    for rows in members:
        centres, found = kmeans(points[rows], 1 + int(spare * errors[rows].sum()), weights[rows])
        labels[rows] = used + found
        entries.append(centres)
        used += len(centres)
    return torch.cat(entries), labels


def _palette(gaussians: Gaussians, rest: np.ndarray) -> Palette:
    """Entries for the higher bands `rest` [N,K−1,3], which serve large and opaque Gaussians best."""
    keys = np.zeros(len(rest), np.uint64)  # equal for equal rows, as in a model that had a palette before
    for column in rest.reshape(len(rest), -1).T:
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + column.view(np.uint32)
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    sizes = gaussians.log_scales.topk(2, dim=1).values.mean(dim=1)
    ratios = (sizes - sizes.median()).exp().clamp(1 / MAX_SIZE_RATIO, MAX_SIZE_RATIO)
    weights = quantise.opacities(gaussians) * ratios.sqrt().numpy()  # not the area: large ones are mostly far
    count = min(max(MIN_PALETTE, len(rest) // GAUSSIANS_PER_ENTRY), MAX_PALETTE[2])
    points, totals = torch.from_numpy(rest[firsts]).flatten(1), torch.from_numpy(np.bincount(kinds, weights))
    centres, labels = _clusters(points, totals, count)
    return Palette(labels.numpy()[kinds], *_codebook(centres.unflatten(1, (-1, 3)).numpy()))


def to_codes(gaussians: Gaussians, clip: bool = False, version: int = 2) -> SogCodes:
    """The codes of a finite CPU model with unit quaternions, in Morton order."""
    if version not in MAX_PALETTE:
        raise UserError(f"Cannot write SOG version {version}. Choose 2 or 3.")
    gaussians = gaussians.select(torch.from_numpy(quantise.morton_order(gaussians.means.numpy())))
    ranges = quantise.Ranges("SOG", clip)
    positions, bounds = sog_codes.position_codes(gaussians)
    errors = sog_codes.position_values(positions, bounds) - gaussians.origin - gaussians.means.numpy()
    ranges.position_rounding(gaussians, 2 * float(np.median(np.abs(errors), axis=0).max()))
    if quantise.too_far_for_floats(gaussians):
        log.warning(
            "The model is far from the origin. The SOG file holds its place, but viewers compute in single "
            "precision and will draw it scrambled. For them, write .glb."
        )
    sh = ranges.sh(gaussians, MAX_SH, MAX_SH)
    return SogCodes(
        positions,
        bounds,
        sog_codes.rotation_codes(gaussians.quats.numpy(), version),
        *_codebook(gaussians.log_scales.numpy()),
        *_codebook(sh[:, 0]),
        sog_codes.opacity_codes(quantise.opacities(gaussians), version),
        _palette(gaussians, sh[:, 1:]) if gaussians.sh_degree else None,
        version,
        gaussians.antialiased,
        users_comments(gaussians),
        gaussians.filter_variance,
    )


def write(gaussians: Gaussians, file: BinaryIO, clip: bool, version: int) -> None:
    file.write(sog_writer.to_bytes(to_codes(gaussians, clip, version), "quick"))


def read(file: BinaryIO, path: Path) -> LoadedModel:
    """A bundle, or a meta.json with its images beside `path`."""
    loose = sog_reader.is_loose(file)
    codes, parts = sog_reader.read_loose(file, path.parent) if loose else (sog_reader.read_bundle(file), [])
    gaussians = sog_codes.to_gaussians(codes)
    return LoadedModel(gaussians, path, antialiasing_recorded=codes.antialiased, parts=tuple(parts))
