"""The reference's helpers for spherical harmonics."""

from torch import Tensor

from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.scene.gaussians import MAX_SH_DEGREE
from splatmerge.scene.gaussians import SH_C0 as C0


def eval_sh(deg: int, sh: Tensor, dirs: Tensor) -> Tensor:
    """Values [...,C] of coefficients [...,C,K] along unit vectors [...,3]. A colour is 0.5 more."""
    if not 0 <= deg <= MAX_SH_DEGREE:
        raise ValueError(f"the degree must be from 0 to {MAX_SH_DEGREE}, not {deg}")
    count = (deg + 1) ** 2
    basis = sh_basis(dirs.reshape(-1, 3), count).view(*dirs.shape[:-1], 1, count)
    return (sh[..., :count] * basis).sum(-1)


def RGB2SH(rgb: Tensor) -> Tensor:
    """The constant term that gives a colour."""
    return (rgb - 0.5) / C0


def SH2RGB(sh: Tensor) -> Tensor:
    """The colour of a constant term."""
    return 0.5 + C0 * sh
