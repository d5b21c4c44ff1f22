"""Choosing each attribute's rounding steps and codes, so that the loss plus the priced bits is least.

Gaussians are sorted into tiers by their curvature, and each tier has its own step in each channel. A tier is
one run of the file, so the format's entropy coder adapts to it, and the tier itself is never stored.
N = Gaussians, T = tiers, C = channels of a code, V = of a value, M = candidates.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatmerge.packing.codings import Coding
from splatmerge.packing.curvature import Curvature, drawn_log_scales, turns
from splatmerge.packing.palette import uniform_step
from splatmerge.scene.gaussians import Gaussians

MAX_LOGIT = 7.0  # an opacity within a thousandth of 1, and far from where its gradient vanishes
BLOCK_ROWS = {"cuda": 1 << 18, "cpu": 1 << 11}  # whose candidates are compared at once
NEARBY = 4  # codes that are tried in each channel, half of them on either side of the value
MAX_TIERS = 4  # each spreads its Gaussians thinner, so that their positions take more bits
MIN_TIER_ROWS = 4096  # a tier has code tables of its own, which fewer would not pay for
TIER_ITERATIONS = 15
MIN_SEARCH_GAIN = 0.01  # a determinant below this promises more than the few codes tried can give


class Attribute(NamedTuple):
    """Where one rounded attribute lives in a model, and how its errors are weighed."""

    stored: str  # the field of Gaussians that holds it
    weight: float  # of its curvature: less where training makes up for more of an error
    isotropy: float = 0.0  # the share of its mean curvature that every direction gets, for other views' sake
    columns: Callable[[Tensor], Tensor] = lambda value: value  # a view [N,V] of that field
    activate: Callable[[Tensor], Tensor] = lambda value: value
    deactivate: Callable[[Tensor], Tensor] = lambda value: value
    # From values [n,1,V] to others [n,M,V], given the blur [n,1,1]: the change as Curvature measures it.
    change: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda values, others, _: others - values

    def of(self, gaussians: Gaussians) -> Tensor:
        return self.columns(getattr(gaussians, self.stored))


ATTRIBUTES = {
    "means": Attribute("means", 0.5, 0.1),
    "quats": Attribute(
        *("quats", 0.6, 0.1),
        activate=lambda quats: normalize(quats, dim=1) * (1 - 2 * (quats[:, :1] < 0)),
        change=lambda values, others, _: (
            (others - values) @ turns(values, torch.eye(4, device=values.device))
        ),
    ),
    "log_scales": Attribute(
        *("log_scales", 1.0),
        change=lambda values, others, blur: drawn_log_scales(others, blur) - drawn_log_scales(values, blur),
    ),
    "opacity": Attribute(
        *("opacity_logits", 0.5),
        columns=lambda logits: logits[:, None],
        activate=torch.sigmoid,
        deactivate=lambda opacities: opacities.logit().clamp(max=MAX_LOGIT),
    ),
    "colour": Attribute("sh", 1.5, columns=lambda sh: sh[:, 0]),
}


class Rounder:
    """One attribute's step and code for each Gaussian. It reads the current values of `gaussians`."""

    def __init__(self, name: str, coding: Coding, gaussians: Gaussians, curvature: Curvature) -> None:
        self.coding, self.gaussians, self.attribute = coding, gaussians, ATTRIBUTES[name]
        blocks, self.blur = self.attribute.weight * getattr(curvature, name), curvature.blur[:, None]
        self.eye = torch.eye(blocks.shape[1], device=blocks.device)
        mean = blocks.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
        self.blocks = blocks + self.attribute.isotropy * mean * self.eye
        self.steps = torch.ones(blocks.shape[:2], dtype=torch.int64, device=blocks.device)  # [N,C]
        self.codes = torch.zeros_like(self.steps)

    def values(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.attribute.activate(self.attribute.of(self.gaussians)[rows])

    def stiffness(self) -> Tensor:
        """The loss [N,C] per squared error of one code, less what searching nearby codes will save."""
        codes, decode = self.coding.encode(self.values())[:, None], self.coding.decode
        changes = self.attribute.change(decode(codes), decode(codes + self.eye), self.blur)
        blocks = (changes @ self.blocks @ changes.mT).double().nan_to_num(0, 0, 0)
        diagonal = blocks.diagonal(dim1=1, dim2=2).clamp(min=torch.finfo(torch.float32).tiny)
        if len(self.eye) == 3:
            correlations = blocks / (diagonal[:, None] * diagonal[:, :, None]).sqrt()
            a, b, c = correlations[:, 0, 1], correlations[:, 0, 2], correlations[:, 1, 2]
            determinants = 1 + 2 * a * b * c - a * a - b * b - c * c
            diagonal = diagonal * determinants.clamp(MIN_SEARCH_GAIN, 1)[:, None] ** (1 / 3)
        return diagonal.float()

    def set_price(self, price: float, tiers: Tensor) -> None:
        """Choose each tier's steps for `price`, in loss per bit, and round all rows to them."""
        stiffness, sizes = self.stiffness(), tiers.bincount()[:, None]
        means = stiffness.new_zeros(len(sizes), len(self.eye)).index_add_(0, tiers, stiffness) / sizes
        steps = uniform_step(price, means.double()).clamp(1, self.coding.max_step)
        self.steps = (steps.log2().round().exp2() if self.coding.binary else steps.round()).long()[tiers]
        self.round(torch.arange(len(tiers), device=tiers.device))

    def round(self, rows: Tensor) -> None:
        """Give these rows the codes that cost least for the values that they have now."""
        for part in rows.split(BLOCK_ROWS[rows.device.type]):
            self.codes[part] = self._best(part)

    def _best(self, rows: Tensor) -> Tensor:
        """The nearby codes [n,C] of least loss: a flat Gaussian minds a shift across it, not along it."""
        coding, values, steps = self.coding, self.values(rows), self.steps[rows, None]
        below = ((coding.encode(values)[:, None] - coding.anchor) / steps).floor().long()
        tried = torch.arange(NEARBY, device=rows.device)
        nearby = coding.on_lattice(below + (tried - (NEARBY // 2 - 1))[:, None], steps)  # [n,NEARBY,C]
        choices = torch.cartesian_prod(*[tried] * len(self.eye)).view(-1, len(self.eye))  # [M,C]
        # [n,M,C] with the candidates innermost in memory, along which a CPU can vectorise.
        codes = nearby.mT.float().gather(2, choices.T.contiguous().expand(len(rows), -1, -1)).mT
        changes = self.attribute.change(values[:, None], coding.decode(codes), self.blur[rows]).mT
        best = (self.blocks[rows] @ changes).mul_(changes).sum(1).nan_to_num(torch.inf).argmin(1)
        return nearby.gather(1, choices[best, None])[:, 0]

    def fix(self, rows: Tensor) -> None:
        """Round these rows, and give the model the values that their codes stand for."""
        self.round(rows)
        values = self.coding.decode(self.codes[rows].float())
        self.attribute.of(self.gaussians)[rows] = self.attribute.deactivate(values)


def tiers_of(rounders: dict[str, Rounder], band: int) -> Tensor:
    """A tier [N] for each Gaussian, the most important first: k-means on the logarithm of their stiffness."""
    parts = {name: rounder.stiffness().log() for name, rounder in rounders.items()}
    parts["log_scales"] = parts["log_scales"][:, :2]  # the thinnest axis mostly does not show at all
    parts["quats"] = parts["quats"].mean(1, keepdim=True).expand(-1, 3)  # their channels are not own axes
    features = torch.cat(list(parts.values()), 1)
    count = max(1, min(MAX_TIERS, len(features) // max(2 * band, MIN_TIER_ROWS)))
    tiers = features.sum(1).argsort(descending=True).argsort() * count // len(features)
    for _ in range(TIER_ITERATIONS):
        members = (tiers == torch.arange(count, device=tiers.device)[:, None]).float()
        centres = members @ features / members.sum(1, keepdim=True).clamp(min=1)
        tiers = torch.cdist(features, centres).argmin(1)
    distances = torch.cdist(features, centres[centres.sum(1).argsort(descending=True)]).square()
    rows, tiers = torch.arange(len(features), device=tiers.device), torch.full_like(tiers, count - 1)
    for tier in range(count - 1):  # each takes a whole number of bands, of those that suit it best
        margins = distances[rows, tier] - distances[rows, tier + 1 :].amin(1)
        size = min(round(int((margins < 0).sum()) / band), len(rows) // band - 1) * band
        rows = rows[margins.argsort()]
        tiers[rows[:size]], rows = tier, rows[size:]
    return tiers.unique(return_inverse=True)[1]
