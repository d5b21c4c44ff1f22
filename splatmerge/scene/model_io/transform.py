"""Moving a model to other coordinates, so that it looks the same from cameras moved likewise."""

import math
from dataclasses import replace

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike

from splatmerge.kernels.rasterizer.projection import sh_basis
from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import other_columns
from splatmerge.scene.model_io.origin import FAR_FOR_DOUBLES, FAR_FOR_FLOATS, split_origin, user_positions
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.tally import defer_reports, warn_once
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import multiply_quats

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


def turned_sh(sh: torch.Tensor, turn: np.ndarray) -> torch.Tensor:
    """Rotate SH coefficients [N,K,3]: the result gives towards turn·d what `sh` gives towards d.

    Each band maps linearly onto itself, so a fit at a few directions is exact.
    """
    directions = np.random.default_rng(0).normal(size=(FIT_DIRECTIONS, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    before, after = (sh_basis(torch.from_numpy(d), sh.shape[1]) for d in (directions, directions @ turn.T))
    bands = [sh[:, :1]]
    for degree in range(1, math.isqrt(sh.shape[1])):
        band = slice(degree**2, (degree + 1) ** 2)
        mixing = np.linalg.lstsq(after[:, band].numpy(), before[:, band].numpy(), rcond=None)[0]
        # Rounding makes a swap of axes exact where it only permutes coefficients.
        bands.append(torch.einsum("jk,nkc->njc", sh.new_tensor(mixing.round(12)), sh[:, band]))
    return torch.cat(bands, dim=1)


def moved_metadata(metadata: Metadata, similarity: np.ndarray) -> Metadata:
    """What still holds after a `similarity` [4,4]. A warning names the rest."""
    kept, dropped = metadata.transformed(similarity)
    if dropped:
        warn_once(f"Dropped what may not hold in the new coordinates: {', '.join(dropped.names())}.")
    return kept


def transform_gaussians(gaussians: Gaussians, matrix: ArrayLike, origin: Origin | None = None) -> Gaussians:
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
    # A Gaussian is symmetric about its centre, so a mirroring M shapes it as the rotation −M does.
    rotation = scipy.spatial.transform.Rotation.from_matrix(linear / signed_scale)
    turn = gaussians.quats.new_tensor(rotation.as_quat(scalar_first=True))
    quats = multiply_quats(turn, gaussians.quats)
    if np.array_equal(linear, np.diag(linear.diagonal())):
        # Half a turn about its own axis changes no Gaussian. With it only signs change, as in other tools.
        quats = multiply_quats(quats, turn * turn.new_tensor([1, -1, -1, -1]))
    log_scales = gaussians.log_scales + math.log(abs(signed_scale))
    far = FAR_FOR_DOUBLES if any(gaussians.origin) else FAR_FOR_FLOATS
    means, origin = split_origin(user_positions(gaussians) @ linear.T + shift, log_scales, far, origin)
    return replace(
        other_columns.turned(gaussians, linear / abs(signed_scale)),
        means=means.to(gaussians.device),
        origin=origin,
        metadata=moved_metadata(gaussians.metadata, similarity),
        log_scales=log_scales,
        quats=quats,
        sh=turned_sh(gaussians.sh, linear / abs(signed_scale)),
    )


def transform_pieces(pieces: Pieces, matrix: ArrayLike) -> Pieces:
    """Apply `transform_gaussians` to every piece, with one origin for all of them."""
    if np.array_equal(matrix, np.eye(4)):
        return pieces
    with defer_reports():
        origin = transform_gaussians(pieces.sample(), matrix).origin
    return pieces.map(lambda piece: transform_gaussians(piece, matrix, origin))
