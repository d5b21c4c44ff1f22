"""Cutting a model to a box or a sphere, and dropping its floaters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import scipy

from splatmerge.options.shipping import TidyOptions
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.tally import tally
from splatmerge.utils.arrays import Array, moved_to, sigmoid, to_numpy
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

if TYPE_CHECKING:
    from splatmerge.scene.lineage import Lineage

CELL_SIGMAS = 2.0  # a Gaussian's cell is the next power of two above this many of its longest deviation
TOUCHING = 2.0  # cells: Gaussians at most this far apart are connected, so that surfaces never fall apart
FLOATER_SHARE = 0.005  # of the model's Gaussians and of its opaque area; a floater has less of both
VISIBLE_OPACITY = 0.05  # fainter Gaussians connect nothing, as haze would join everything
HAZE_SIGMAS = 16.0  # a faint Gaussian belongs to the nearest visible one, up to this many deviations away


def tidied(gaussians: Gaussians[Array], options: TidyOptions) -> Gaussians[Array]:
    """The Gaussians that remain after the cropping and floater removal that `options` ask for."""
    if options == TidyOptions():
        return gaussians
    model = _within(gaussians, options)
    if options.drop_floaters and len(model):
        model = model.select(moved_to(model.means, ~floaters(model)))
    tally("tidied", _report, len(model), len(gaussians))
    return model


def inside(gaussians: Gaussians[Array], region: Sequence[float]) -> Array:
    """A mask [N] of the centres in a sphere X Y Z RADIUS or a box X Y Z X Y Z, in the file's coordinates."""
    positions = to_numpy(gaussians.means).astype(np.float64) + gaussians.origin
    if len(region) == 4:
        held = np.linalg.norm(positions - region[:3], axis=1) <= region[3]
    else:
        low, high = np.sort(np.reshape(region, (2, 3)), axis=0)
        held = ((low <= positions) & (positions <= high)).all(1)
    return moved_to(gaussians.means, held)


def tidied_with_lineage(gaussians: Gaussians, options: TidyOptions) -> tuple[Gaussians, Lineage | None]:
    """`tidied`, and where each row went; None if the `options` ask for nothing."""
    from splatmerge.scene.lineage import Lineage  # only these need torch
    from splatmerge.scene.model_io.row_order import with_sources

    if options == TidyOptions():
        return gaussians, None
    model, kept = with_sources(lambda numbered: tidied(numbered, options), gaussians)
    return model, Lineage.start(len(gaussians), gaussians.device).moved(kept)


def _within(gaussians: Gaussians[Array], options: TidyOptions) -> Gaussians[Array]:
    """The Gaussians inside the box and the sphere of `options`, where those are given."""
    for region in filter(None, (options.box, options.sphere)):
        gaussians = gaussians.select(inside(gaussians, region))
    return gaussians


def tidied_pieces(pieces: Pieces, options: TidyOptions) -> Pieces:
    """`tidied` for a model in pieces. Dropping floaters loads the whole cropped model into memory."""
    if options == TidyOptions():
        return pieces
    cropped = pieces.map(lambda piece: tidied(piece, replace(options, drop_floaters=False)))
    if not options.drop_floaters:
        return cropped
    return Pieces.of(tidied(cropped.held(), TidyOptions(drop_floaters=True)))


def _report(kept: int, count: int) -> None:
    if not kept:
        raise UserError(
            "No Gaussian lies within --box and --sphere. splatmerge info gives the model's bounds."
        )
    log.info(f"Tidying keeps {kept:,} of {count:,} Gaussians.")


def floaters(gaussians: Gaussians[Array]) -> np.ndarray:
    """A mask [N] of the Gaussians that lie in small clusters apart from the rest."""
    stored = (gaussians.means, gaussians.log_scales, gaussians.opacity_logits)
    means, log_scales, logits = (to_numpy(value).astype(np.float64) for value in stored)
    scales, opacities = np.exp(log_scales), sigmoid(logits)
    visible = opacities >= min(VISIBLE_OPACITY, np.median(opacities))
    clusters, sizes = np.empty(len(means), int), scales.max(1)
    clusters[visible] = _clusters(means[visible], sizes[visible])
    gaps, nearest = scipy.spatial.KDTree(means[visible]).query(means[~visible], workers=-1)
    clusters[~visible] = clusters[visible][nearest]
    reaches = np.maximum(sizes[~visible], sizes[visible][nearest]).clip(min=np.median(sizes))
    if len(apart := np.flatnonzero(~visible)[gaps > HAZE_SIGMAS * reaches]):
        clusters[apart] = clusters.max() + 1 + _clusters(means[apart], sizes[apart])
    # Area counts as it looks from the middle, so that a distant sky is not small, nor everything else.
    distances = np.linalg.norm(means - np.median(means, axis=0), axis=1)
    areas = opacities * np.sort(scales, axis=1)[:, 1:].prod(1)
    areas /= distances**2 + np.median(distances) ** 2 + 1e-300
    counts, covers = np.bincount(clusters), np.bincount(clusters, areas)
    small = (counts < FLOATER_SHARE * len(means)) & (covers < FLOATER_SHARE * areas.sum())
    # A model that is all specks has no body for them to be apart from.
    return small[clusters] if counts[~small].sum() > len(means) / 2 else np.zeros(len(means), bool)


def _clusters(means: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Label [N] the connected clusters. To bound the work, one Gaussian stands for its whole grid cell."""
    least = np.median(sizes)
    levels = np.ceil(np.log2(np.maximum(sizes / least, 1))).astype(int)
    edges, finer = [], np.empty(0, int)
    for level in np.unique(levels):
        rows, cell = np.flatnonzero(levels == level), CELL_SIGMAS * least * 2.0**level
        _, first, own = np.unique(
            np.floor(means[rows] / cell), axis=0, return_index=True, return_inverse=True
        )
        heads = rows[first]
        tree = scipy.spatial.KDTree(means[heads])
        gaps, nearest = tree.query(means[finer], distance_upper_bound=TOUCHING * cell, workers=-1)
        touch = np.isfinite(gaps)
        edges += [(rows, heads[own]), heads[tree.query_pairs(TOUCHING * cell, output_type="ndarray")].T]
        edges.append((finer[touch], heads[nearest[touch]]))
        finer = np.concatenate((finer, heads))
    ends = np.concatenate(edges, axis=1)
    graph = scipy.sparse.coo_array((np.ones(ends.shape[1], bool), ends), (len(means),) * 2)
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
