"""Turning, scaling and moving a model for shipping, together with the cameras that see it."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from splatmerge.options.publishing import PlacingOptions
from splatmerge.scene.cameras import Camera, Origin, Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.tally import defer_reports
from splatmerge.scene.model_io.transform import moved_metadata, transform_gaussians
from splatmerge.scene.views import Moved
from splatmerge.utils.arrays import Array
from splatmerge.utils.log import log

SLOPE = 15.0  # degrees; unless the user asks, a ground that leans less is taken for a hillside, and left
DECIMALS = 14  # of a rotation's matrix, so that quarter turns are exact

Capture = Callable[[], Sequence[Camera]]  # gives the real cameras, if any, in the frame of a model's means


@dataclass(frozen=True, eq=False)
class Placement:
    """The motion from the coordinates that a model is worked on in to those of its shipped file."""

    matrix: np.ndarray  # [4,4] a similarity, of the user's frame

    def __bool__(self) -> bool:
        return not np.array_equal(self.matrix, np.eye(4))

    def of(self, model: Gaussians[Array], origin: Origin | None = None) -> Gaussians[Array]:
        """The model as it is shipped. Its means count from `origin`, or else from one that suits it."""
        with defer_reports():
            return transform_gaussians(model, self.matrix, origin)

    def of_pieces(self, pieces: Pieces) -> Pieces:
        if not self:
            return pieces
        origin = self.of(pieces.sample()).origin
        return pieces.map(lambda piece: self.of(piece, origin))

    def warn_of_losses(self, model: Gaussians[Array]) -> None:
        """Name the comments and tables that placing drops. Nothing else here does."""
        if self:
            moved_metadata(model.metadata, self.matrix)

    def undone(self, shipped: Gaussians[Array], origin: Origin) -> Gaussians[Array]:
        """A shipped model back where its views see it, with means that count from `origin`."""
        with defer_reports():
            return transform_gaussians(shipped, np.linalg.inv(self.matrix), origin)

    def middle_of(self, model: Pieces) -> np.ndarray:
        """The median position [3] of the model once it is placed, in the user's frame."""
        return self.matrix[:3] @ (*np.median(user_positions(model.sample()), axis=0), 1)

    def centred_on(self, point: np.ndarray) -> "Placement":
        """This motion, and then the one that takes a `point` [3] to zero."""
        matrix = self.matrix.copy()
        matrix[:3, 3] -= point
        return Placement(matrix)

    def between(self, before: Origin, after: Origin) -> np.ndarray:
        """The motion [3,4] from positions that count from `before`, to ones that count from `after`."""
        return np.column_stack((self.matrix[:3, :3], self.matrix[:3] @ (*before, 1) - after))

    def with_views(self, model: Gaussians, views: Views) -> tuple[Gaussians, Views]:
        """The placed model, and the same images with cameras that have moved along."""
        if not self:
            return model, views
        placed = self.of(model)
        return placed, Moved.by(self.between(model.origin, placed.origin), views)


UNMOVED = Placement(np.eye(4))


def placement_of(
    options: PlacingOptions, model: Pieces, capture: Capture, stand_up: bool = False
) -> Placement:
    """What the options ask for. If they leave it open, `stand_up` rights a model that clearly leans."""
    turn = np.eye(3)
    if options.upright or (stand_up and options.upright is None and not options.rotate):
        turn = _upright(model, capture(), asked=bool(options.upright))
    if options.rotate:
        turn = scipy.spatial.transform.Rotation.from_euler("xyz", options.rotate, True).as_matrix() @ turn
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = options.scale * turn.round(DECIMALS), options.translate or 0
    return Placement(matrix)


def _upright(model: Pieces, cameras: Sequence[Camera], asked: bool) -> np.ndarray:
    """The least turn [3,3] that takes the model's up to −y."""
    from splatmerge.scene.vertical import PLY_UP, SAMPLE_ROWS, find_vertical  # only this needs torch

    found = find_vertical(model.sample(SAMPLE_ROWS).in_torch(), cameras)
    turn = scipy.spatial.transform.Rotation.align_vectors([PLY_UP], [found.up])[0]
    degrees = math.degrees(turn.magnitude())
    if not asked and not (found.sure and degrees > (0 if cameras else SLOPE)):
        log.info("Up is taken to be −y. If the model leans, add --upright or --rotate.")
        return np.eye(3)
    x, y, z = found.up.round(3) + 0.0
    with warnings.catch_warnings(action="ignore"):  # at a quarter turn about y, any of the answers will do
        a, b, c = turn.as_euler("xyz", degrees=True).round(1) + 0.0
    action = f"is turned by {degrees:.1f}°, as by --rotate {a:g} {b:g} {c:g}" if degrees else "is upright"
    log.info(f"Up is ({x:g}, {y:g}, {z:g}), found from {found.source}. The model {action}.")
    if not found.sure:
        log.warning("That is a guess. Look at the result, and correct it with --rotate.")
    return turn.as_matrix()
