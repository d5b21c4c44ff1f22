"""Moving a model to other coordinates, so that it looks the same from cameras moved likewise."""

import math
from dataclasses import replace

import numpy as np
import scipy
from numpy.typing import ArrayLike

from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import other_columns
from splatmerge.scene.model_io.origin import FAR_FOR_DOUBLES, FAR_FOR_FLOATS, split_origin, user_positions
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.tally import defer_reports, warn_once
from splatmerge.utils.arrays import Array, matching, moved_to, to_numpy
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import fibonacci_sphere, multiply_quats

ORTHOGONALITY_TOLERANCE = 1e-3  # room for matrices that were printed with four decimals
FIT_DIRECTIONS = 64  # well over the 7 unknowns of the widest band, so that the fit is well conditioned


def similarity_matrix(rows: ArrayLike) -> np.ndarray:
    """Check that `rows` [3 or 4,4] are a similarity, which may mirror. Returns [4,4]; else ValueError."""
    given = np.array(rows, np.float64)
    if given.shape not in ((3, 4), (4, 4)) or not (np.abs(given) < np.finfo(np.float32).max).all():
        raise ValueError("expected a finite 3×4 or 4×4 matrix")
    gram = given[:3, :3] @ given[:3, :3].T
    square = gram.trace() / 3
    if not (
        square > np.finfo(np.float32).tiny
        and np.abs(gram / square - np.eye(3)).max() < ORTHOGONALITY_TOLERANCE
    ):
        raise ValueError("the matrix is not a similarity")
    return np.vstack((given[:3], (0, 0, 0, 1)))


def axes_matrix(axes: str) -> np.ndarray:
    """The matrix [4,4] for `axes` such as "x,-y,-z", which give the new x, y and z in terms of the old."""
    terms = [term.strip() for term in axes.lower().split(",")]
    letters = [term[1:] if term.startswith(("-", "+")) else term for term in terms]
    if sorted(letters) != ["x", "y", "z"]:
        raise UserError(f"Cannot read the axes {axes!r}. Name x, y and z once each, as in x,-y,-z or x,z,-y.")
    matrix = np.diag([0.0, 0.0, 0.0, 1.0])
    for row, (term, letter) in enumerate(zip(terms, letters, strict=True)):
        matrix[row, "xyz".index(letter)] = -1 if term.startswith("-") else 1
    return matrix


def turned_sh(sh: Array, turn: np.ndarray) -> Array:
    """Rotate SH coefficients [N,K,3]: the result gives towards turn·d what `sh` gives towards d.

    Each band maps linearly onto itself, so a fit at a few directions is exact.
    """
    if (count := sh.shape[1]) <= 1:
        return sh
    directions = fibonacci_sphere(FIT_DIRECTIONS)
    before, after = (sh_basis(d, count) for d in (directions, directions @ turn.T))
    mixing = np.eye(count)
    for degree in range(1, math.isqrt(count)):
        band = slice(degree**2, (degree + 1) ** 2)
        # Rounding makes a swap of axes exact where it only permutes coefficients.
        mixing[band, band] = np.linalg.lstsq(after[:, band], before[:, band], rcond=None)[0].round(12)
    return _mapped(sh.reshape(len(sh), 3 * count), np.kron(mixing, np.eye(3))).reshape(*sh.shape)


def _is_diagonal(matrix: np.ndarray) -> bool:
    return np.array_equal(matrix, np.diag(matrix.diagonal()))


def _mapped(rows: Array, matrix: np.ndarray) -> Array:
    """`matrix` [D,D] times each of the `rows` [N,D]. Formats turn by half turns, which only change signs."""
    return (
        rows * matching(rows, matrix.diagonal().copy())
        if _is_diagonal(matrix)
        else rows @ matching(rows, matrix.T)
    )


def _turned_quats(quats: Array, rotation: np.ndarray) -> Array:
    """The quaternions [N,4] of Gaussians after a `rotation` [3,3]."""
    if _is_diagonal(rotation):
        # Half a turn about its own axis changes no Gaussian. With it only signs change, as in other tools.
        return quats * matching(quats, (1, *np.sign(rotation.diagonal())))
    turn = scipy.spatial.transform.Rotation.from_matrix(rotation).as_quat(scalar_first=True)
    return multiply_quats(matching(quats, turn), quats)


def moved_metadata(metadata: Metadata, similarity: np.ndarray) -> Metadata:
    """What still holds after a `similarity` [4,4]. A warning names the rest."""
    kept, dropped = metadata.transformed(similarity)
    if dropped:
        warn_once(f"Dropped what may not hold in the new coordinates: {', '.join(dropped.names())}.")
    return kept


def transform_gaussians(
    gaussians: Gaussians[Array], matrix: ArrayLike, origin: Origin | None = None
) -> Gaussians[Array]:
    """The model after p → matrix·[p,1], for a similarity [3 or 4,4] of the user's frame. It may mirror.

    Its means count from `origin`, or else from one that is chosen if they end up far out.
    """
    similarity = similarity_matrix(matrix)
    if np.array_equal(similarity, np.eye(4)):
        return gaussians.rebased(origin or gaussians.origin)
    if gaussians.field is not None:
        raise UserError(
            "A colour field cannot be moved to other coordinates. Bake it first, with splatmerge export."
        )
    linear, shift = similarity[:3, :3], similarity[:3, 3]
    signed_scale = np.cbrt(np.linalg.det(linear))
    log_scales = gaussians.log_scales + math.log(abs(signed_scale))
    far = FAR_FOR_DOUBLES if any(gaussians.origin) else FAR_FOR_FLOATS
    positions = _mapped(user_positions(gaussians).astype(np.float64), linear) + shift
    means, origin = split_origin(positions, to_numpy(log_scales), far, origin)
    return replace(
        other_columns.turned(gaussians, linear / abs(signed_scale)),
        means=moved_to(gaussians.means, means),
        origin=origin,
        metadata=moved_metadata(gaussians.metadata, similarity),
        log_scales=log_scales,
        # A Gaussian is symmetric about its centre, so a mirroring M shapes it as the rotation −M does.
        quats=_turned_quats(gaussians.quats, linear / signed_scale),
        sh=turned_sh(gaussians.sh, linear / abs(signed_scale)),
    )


def transform_pieces(pieces: Pieces, matrix: ArrayLike) -> Pieces:
    """Apply `transform_gaussians` to every piece, with one origin for all of them."""
    if np.array_equal(matrix, np.eye(4)):
        return pieces
    with defer_reports():
        origin = transform_gaussians(pieces.sample(), matrix).origin
    return pieces.map(lambda piece: transform_gaussians(piece, matrix, origin))
