"""Telling a model's subject from what lies far around it, such as a sky or strays.

Formats round positions between bounds, so far Gaussians would take the subject's precision.
"""

from dataclasses import dataclass, replace

import numpy as np

from splatmerge.scene.gaussians import Piece
from splatmerge.scene.model_io import quantise
from splatmerge.scene.model_io.pieces import Pieces, drawn_rows
from splatmerge.utils.log import log

FINE_SHARE = 0.25  # the smallest Gaussians mark the subject, even where a sky has most of the count
SHELL_RATIO = 4  # of a shell's width to the one inside it: Gaussians that share one lose at most two bits
SHELL_BITS = 6  # of a sorting key; the shells then reach beyond any position
MAX_SHIFT = 1 / 8  # of the subject's typical size: rounding positions by more shows as much as a merge does
CUT_OFF = "--sphere or --drop_floaters can also cut the far ones off"


@dataclass(frozen=True, eq=False)
class Subject:
    """The place where a model's detail is. It is shell 0, and further shells are nested cubes around it."""

    centre: np.ndarray  # [3] counted from the model's origin
    reach: float  # half the side of shell 0
    sample: Piece  # of the Gaussians that are drawn in shell 0

    @staticmethod
    def of(pieces: Pieces) -> "Subject":
        sample = pieces.sample()
        sample = sample.select(drawn) if (drawn := drawn_rows(sample)).any() else sample
        means, sizes = sample.means.astype(np.float64), sample.log_scales.max(axis=1)
        fine = means[sizes <= np.quantile(sizes, FINE_SHARE)]
        centre = np.median(fine, axis=0)
        radius = max(float(np.median(np.linalg.norm(fine - centre, axis=1))), float(np.exp(sizes.min())))
        everything = Subject(centre, SHELL_RATIO * radius, sample)
        return replace(everything, sample=everything.within(sample))

    @property
    def max_shift(self) -> float:
        """How far rounding may move the subject's Gaussians for the sake of far ones."""
        return MAX_SHIFT * quantise.typical_size(self.sample)

    @property
    def holder(self) -> str:
        """The smallest format that keeps this subject whatever lies around it."""
        return ".glb" if quantise.too_far_for_floats(self.sample) else ".compressed.ply"

    def shells(self, means: np.ndarray) -> np.ndarray:
        """The shell [N] of each position [N,3]."""
        distances = np.maximum.reduce([np.abs(means[:, axis] - self.centre[axis]) for axis in range(3)])
        shells = np.log((distances / self.reach).clip(min=1)) / np.log(SHELL_RATIO)
        return np.ceil(shells).clip(max=2**SHELL_BITS - 1).astype(np.int64)

    def within(self, gaussians: Piece, inside: bool = True) -> Piece:
        """The Gaussians in shell 0, or those that are not."""
        return gaussians.select((self.shells(gaussians.means) == 0) == inside)

    def keys(self, means: np.ndarray, extremes: np.ndarray) -> np.ndarray:
        """Keys [N] that sort positions [N,3] within `extremes` [2,3] by shell, inwards, then by place."""
        shells, keys = self.shells(means), np.empty(len(means), np.int64)
        for shell in np.flatnonzero(np.bincount(shells)).tolist():
            rows, reach = np.flatnonzero(shells == shell), self.reach * float(SHELL_RATIO) ** shell
            cube = extremes.clip(self.centre - reach, self.centre + reach)
            places = quantise.morton_keys(means.take(rows, axis=0), cube)
            keys[rows] = (places >> SHELL_BITS) - (shell << 63 - SHELL_BITS)
        return keys


def shells_of(keys: np.ndarray) -> np.ndarray:
    """The shells [N] that `Subject.keys` put in `keys` [N]."""
    return -(keys >> 63 - SHELL_BITS)


def without_strays(pieces: Pieces) -> Pieces:
    """Leave out the Gaussians that are never drawn, if they lie further from the rest than that is wide."""
    survey = pieces.survey
    width = float((survey.drawn[1] - survey.drawn[0]).max())
    if width < 0:  # none is drawn
        return pieces
    low, high = survey.drawn + np.array([[-width], [width]])

    def near(piece: Piece) -> Piece:
        return piece.select(((low <= piece.means) & (piece.means <= high)).all(1))

    if len(near(survey.corners)) == len(survey.corners):
        return pieces
    kept = pieces.map(near)
    log.info(
        f"Leaving out {survey.count - kept.survey.count:,} far Gaussians that are too faint to be drawn."
    )
    return kept
