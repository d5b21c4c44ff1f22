"""What a Gaussian's higher harmonics say about the directions from which it was trained.

Each view adds its basis functions to the coefficients, times an error, and Adam divides each by its root mean
square over the views. So the coefficients are close to a normal sample whose covariance is that of the views'
scaled basis functions. Only their direction is used, since the errors' size is unknown.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.scene.model_io.transform import turned_sh
from splatmerge.utils.geometry import fibonacci_sphere

COMMON_SHARE = 0.8  # of what all views agree on goes into the constant term, which learns much faster
NOISE = 0.06  # of the variance is unexplained: inherited from a parent, or rounded by a file format
LEAST_SQUARE = 1e-4  # a basis function with a smaller mean square changes sign between neighbouring views
BUNDLES, BUNDLE_VIEWS, BUNDLE_SPREAD = 300, 48, 0.17  # of views, in radians; together they fill the sphere
# The right frame stands out to 15°, and has eight equals, so some of these fall near it.
FRAMES = 200
REFINEMENTS = (0.15, 0.08, 0.04)  # radians about the best frames so far
FINALISTS = 4  # a quarter turn from the right frame is a lesser peak


def log_likelihoods(bands: Tensor, directions: Tensor, weights: Tensor) -> Tensor:
    """Nats [P] by which training along `directions` [P,V,3] explains `bands` [P,K,3] better than chance.

    `weights` [P,V] are the views' parts in each Gaussian's training. The density is the angular central
    Gaussian's.
    """
    factors = torch.linalg.cholesky_ex(_covariances(directions, weights, bands.shape[1])).L
    whitened = torch.linalg.solve_triangular(factors, _unit(bands), upper=False)
    log_roots = factors.diagonal(dim1=1, dim2=2).log().sum(1)
    return -bands.shape[1] / 2 * whitened.square().sum((1, 2)).log() - log_roots


def training_frame(sh: Tensor, rng: np.random.Generator) -> np.ndarray:
    """The rotation [3,3] back to axes like those in which harmonics [P,K,3] were trained.

    Adam's scaling belongs to those axes, and a scan has often been straightened since. The frame is the one
    in which each Gaussian is best explained by some narrow bundle of views.
    """
    from scipy.spatial.transform import Rotation

    sh, count = sh.cpu().float(), sh.shape[1] - 1
    views = fibonacci_sphere(BUNDLES)[:, None] + BUNDLE_SPREAD * rng.normal(size=(BUNDLE_VIEWS, 3))
    covariances = _covariances(normalize(sh.new_tensor(views), dim=2), torch.ones(views.shape[:2]), count)
    inverses, log_roots = covariances.inverse().flatten(1).T, covariances.logdet() / 2

    def misfit(turn: Rotation) -> float:
        bands = _unit(turned_sh(sh, turn.as_matrix())[:, 1:])
        nats = count / 2 * ((bands @ bands.mT).flatten(1) @ inverses).log() + log_roots
        return float(nats.amin(1).mean())

    as_given = Rotation.identity()
    best = sorted([as_given, *Rotation.from_quat(rng.normal(size=(FRAMES, 4)))], key=misfit)
    for spread in REFINEMENTS * (best[0] is not as_given):
        moves = Rotation.from_rotvec(spread * rng.normal(size=(FRAMES // FINALISTS // 4, 3)))
        best = sorted([near for turn in best[:FINALISTS] for near in (turn, *(moves * turn))], key=misfit)
    return best[0].as_matrix()


def _unit(bands: Tensor) -> Tensor:
    return normalize(bands.flatten(1), dim=1).view(bands.shape)


def _covariances(directions: Tensor, weights: Tensor, count: int) -> Tensor:
    """[P,count,count] of the higher bands, with a mean variance of about 1."""
    weights = normalize(weights, p=1, dim=1)[..., None]
    basis = sh_basis(directions.flatten(0, 1), count + 1)[:, 1:].unflatten(0, directions.shape[:2])
    basis = basis * ((weights * basis.square()).sum(1, keepdim=True) + LEAST_SQUARE).rsqrt()
    basis = basis - COMMON_SHARE * (weights * basis).sum(1, keepdim=True)
    covariances = (weights * basis).mT @ basis
    sizes = covariances.diagonal(dim1=1, dim2=2).mean(1).clamp(min=LEAST_SQUARE)
    return covariances / sizes[:, None, None] + NOISE * torch.eye(count, device=basis.device)
