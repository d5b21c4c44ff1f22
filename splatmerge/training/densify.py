"""Adding Gaussians where the screen gradient is high, and clearing out useless ones."""

import math

import torch
from torch import Tensor

from splatmerge.kernels.kdtree import morton_order
from splatmerge.options.optimization import MAX_RELATIVE_SCALE
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.utils.geometry import quats_to_matrices

# The reference recipe's constants.
SPLIT_SHRINK = 1.6
MIN_OPACITY = 0.005
RESET_OPACITY = 0.01

# The halves of a lengthwise split, in proportion to their parent. Wider or denser ones did no better.
HALF_OFFSET, HALF_LENGTH, HALF_WIDTH, HALF_OPACITY = 0.75, 0.5, 0.85, 0.6


def _logit(opacity: float) -> float:
    return math.log(opacity / (1 - opacity))


def densify(
    rows: Rows,
    step: int,
    threshold: float,
    split_above: float,
    random: torch.Generator,
    limit: int | None = None,
) -> int:
    """Clone or split the rows whose mean screen gradient reaches `threshold`, and reset the statistics.

    Rows with a scale over `split_above` are split. Returns the growth, which is at most `limit`.
    """
    gradients = rows.stats[:, 0] / rows.stats[:, 1].clamp(min=1)
    chosen = (gradients >= threshold).nonzero()[:, 0]
    if limit is not None:
        chosen = chosen[gradients[chosen].argsort(descending=True, stable=True)[:limit]]
    large = rows.gaussians.log_scales[chosen].amax(1) > math.log(split_above) if split_above else chosen >= 0
    cloned, split = chosen[~large], chosen[large]

    parents = torch.cat((cloned, split, split))
    new = rows.gaussians.select(parents)
    children = new.map(lambda value: value[len(cloned) :])
    noise = torch.randn(children.means.shape, generator=random, device=new.device)
    offsets = noise * children.log_scales.exp()
    children.means += (quats_to_matrices(children.quats) * offsets[:, None]).sum(2)
    children.log_scales -= math.log(SPLIT_SHRINK)

    _replace(rows, split, new, parents, step)
    rows.stats.zero_()
    return len(chosen)


def split_lengthwise(rows: Rows, chosen: Tensor, step: int, least_opacity: float = 0) -> None:
    """Replace each of the rows `chosen` [K] by two along its longest axis, which draw about what it did.

    The halves are fainter than their parent, but splitting never takes them below `least_opacity`.
    """
    halves = rows.gaussians.select(chosen.repeat(2))
    longest = torch.nn.functional.one_hot(halves.log_scales.argmax(1), 3).bool()
    lengths = halves.log_scales.exp() * longest
    lengths[len(chosen) :] *= -1
    halves.means += HALF_OFFSET * (quats_to_matrices(halves.quats) * lengths[:, None]).sum(2)
    halves.log_scales += torch.where(longest, math.log(HALF_LENGTH), math.log(HALF_WIDTH))
    opacities = halves.opacity_logits.sigmoid()
    halves.opacity_logits = (
        (HALF_OPACITY * opacities).clamp(min=least_opacity).minimum(opacities).logit(eps=1e-6)
    )
    _replace(rows, chosen, halves.flattened(), chosen.repeat(2), step)


def _replace(rows: Rows, gone: Tensor, new: Gaussians, parents: Tensor, step: int) -> None:
    stays = torch.ones(len(rows) + len(new), dtype=torch.bool, device=new.device)
    stays[gone] = False
    order = morton_order(torch.cat((rows.gaussians.means, new.means)))
    rows.rearrange(order[stays[order]], Rows.fresh(new, step), parents)


def sort_in_space(rows: Rows) -> None:
    """Put neighbours next to each other, so that the rows of a view are read in long runs."""
    rows.rearrange(morton_order(rows.gaussians.means))


def prune_useless(
    rows: Rows, extent: float | None, min_opacity: float = MIN_OPACITY, max_scale: float = MAX_RELATIVE_SCALE
) -> None:
    """Drop nearly transparent rows and, given the scene's `extent`, huge ones; but never every row."""
    useful = rows.gaussians.opacity_logits >= _logit(min_opacity)
    if extent is not None:
        useful &= rows.gaussians.log_scales.amax(1) <= math.log(max_scale * extent)
    if useful.any():
        rows.rearrange(useful.nonzero()[:, 0])


def reset_opacity(rows: Rows) -> None:
    """Make everything nearly transparent, so that only what is needed grows back."""
    rows.gaussians.opacity_logits.clamp_(max=_logit(RESET_OPACITY))
    rows.first.opacity_logits.zero_()
    rows.second.opacity_logits.zero_()
