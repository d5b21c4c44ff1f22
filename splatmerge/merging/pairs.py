"""Choosing disjoint pairs of neighbours to merge. Everything stays on the model's device."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from splatmerge.kernels.kdtree import nearest_neighbours
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.geometry import covariance_matrices, pack_symmetric

RELATIVE_WIDENING = 0.1  # of a Gaussian's mean variance: flat ones that nearly coincide count as alike
COLOUR_TOLERANCE = 0.2  # the squared RGB distance at which similarity falls to 1/e
MAX_DISCOUNT = 0.9  # of the lesser score, for identical partners: no merge is quite free
MAX_LOG_PIXELS = 14.0  # scales beyond a million pixels count as that, so that determinants fit float32
EDGES_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 21}  # temporaries that fit a cache, and a few hundred MB
SHUFFLER = 2654435761  # odd, so multiplying permutes 32-bit numbers: ties break in no spatial order
UNMATCHED = torch.iinfo(torch.int64).max

Cost = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # [E] from scores [N], rows a and b [E], and ρ [E]


@dataclass(frozen=True)
class Pairs:
    """Disjoint pairs, cheapest first. A Gaussian paired with itself is "alone": merging it drops it."""

    rows: Tensor  # [M,2] int64: the parent with the greater score, then the lesser
    similarity: Tensor  # [M] ρ in [0,1]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def alone(self) -> Tensor:
        """Which pairs [M] are a single Gaussian."""
        return self.rows[:, 0] == self.rows[:, 1]

    def __getitem__(self, which: slice | Tensor) -> "Pairs":
        return Pairs(self.rows[which], self.similarity[which])


class Similarity:
    """How alike two Gaussians are: in shape and place, at the resolution of a `pixel`, and in colour."""

    def __init__(self, gaussians: Gaussians, colours: Tensor, pixel: float) -> None:
        scales = (gaussians.log_scales - torch.tensor(pixel).log()).clamp(max=MAX_LOG_PIXELS).exp()
        variances = scales.square()
        variances += gaussians.dilation + RELATIVE_WIDENING * variances.mean(1, keepdim=True)
        covariances = pack_symmetric(covariance_matrices(variances.sqrt(), gaussians.quats))
        columns = (gaussians.means, colours, covariances, variances.log().sum(1, keepdim=True))
        self._table = torch.cat([column.T for column in columns])  # [13,N]
        self._pixel = pixel

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """ρ [E] for rows a [E] and b [E]: the Bhattacharyya coefficient × exp(−‖Δrgb‖² / tolerance)."""
        size = EDGES_AT_ONCE[a.device.type]
        parts = zip(a.split(size), b.split(size), strict=True)
        return torch.cat([self._similarity(*part) for part in parts])

    def _similarity(self, a: Tensor, b: Tensor) -> Tensor:
        both, other = self._table.index_select(1, a), self._table.index_select(1, b)
        x, y, z = (both[:3] - other[:3]) / self._pixel
        colour_gap = (both[3:6] - other[3:6]).square().sum(0)
        xx, xy, xz, yy, yz, zz, log_det = both[6:].lerp_(other[6:], 0.5)
        # Σ = L·diag(xx, d1, d2)·Lᵀ gives both the distance and the determinant.
        l10, l20 = xy / xx, xz / xx
        d1, rest = yy - l10 * xy, yz - l10 * xz
        d2 = zz - l20 * xz - rest * rest / d1
        y = y - l10 * x
        z = z - l20 * x - rest / d1 * y
        distance = x * x / xx + y * y / d1 + z * z / d2
        exponent = 0.5 * (log_det - (xx * d1 * d2).log()) - distance / 8 - colour_gap / COLOUR_TOLERANCE
        return exponent.exp().nan_to_num(0).clamp(max=1)


def _match_greedily(a: Tensor, b: Tensor, costs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The matched rows [M,2], and those left over [count − 2M].

    Taking every edge that is the cheapest at both its ends, again and again, equals taking the cheapest
    free edge one at a time.
    """
    keys = torch.arange(len(costs), device=costs.device).mul_(SHUFFLER).bitwise_and_(0xFFFFFFFF)
    keys |= costs.view(torch.int32).long() << 32
    free = torch.ones(count, dtype=torch.bool, device=costs.device)
    matched = [a.new_empty(0, 2)]
    while len(keys):
        cheapest = torch.full((count,), UNMATCHED, device=keys.device)
        cheapest.scatter_reduce_(0, a, keys, "amin").scatter_reduce_(0, b, keys, "amin")
        won = ((cheapest[a] == keys) & (cheapest[b] == keys)).nonzero()[:, 0]
        matched.append(torch.stack((a[won], b[won]), dim=1))
        free[matched[-1].flatten()] = False
        remaining = (free[a] & free[b]).nonzero()[:, 0]
        a, b, keys = a[remaining], b[remaining], keys[remaining]
    return torch.cat(matched), free.nonzero()[:, 0]


def match(a: Tensor, b: Tensor, costs: Tensor, count: int) -> Tensor:
    """The greedy matching [M,2] of `count` rows, by edges (a, b) [E] with non-negative float32 `costs` [E].

    Rows left over are paired in their stored order, so that M = count // 2 even where many Gaussians share
    one place and so one set of neighbours.
    """
    matched, left_over = _match_greedily(a, b, costs, count)
    return torch.cat((matched, left_over[: len(left_over) // 2 * 2].view(-1, 2)))


def _neighbour_edges(means: Tensor, neighbours: int) -> tuple[Tensor, Tensor]:
    nearest = nearest_neighbours(means, neighbours)[1]
    rows = torch.arange(len(means), device=means.device)
    return rows.repeat_interleave(nearest.shape[1]), nearest.flatten()


def _cost(scores: Tensor, a: Tensor, b: Tensor, similarity: Tensor) -> Tensor:
    return torch.minimum(scores[a], scores[b]).mul_(1 - MAX_DISCOUNT * similarity)


def _ranked(rows: Tensor, similarity_of: Similarity, scores: Tensor, cost: Cost = _cost) -> Pairs:
    a, b = rows.unbind(1)
    similarity = similarity_of(a, b) * (a != b)
    rows = torch.where((scores[a] >= scores[b])[:, None], rows, rows.flip(1))
    return Pairs(rows, similarity)[cost(scores, a, b, similarity).argsort(stable=True)]


def cheapest_pairs(
    gaussians: Gaussians,
    colours: Tensor,
    scores: Tensor,
    pixel: float,
    neighbours: int,
    cost: Cost | None = None,
) -> Pairs:
    """N // 2 pairs of near neighbours. The default cost is the lesser of `scores` [N], less if alike."""
    a, b = _neighbour_edges(gaussians.means, neighbours)
    similarity_of, cost = Similarity(gaussians, colours, pixel), cost or _cost
    return _ranked(
        match(a, b, cost(scores, a, b, similarity_of(a, b)), len(gaussians)), similarity_of, scores, cost
    )


def most_similar_pairs(
    gaussians: Gaussians,
    colours: Tensor,
    scores: Tensor,
    pixel: float,
    neighbours: int,
    share: float,
    cost: Cost | None = None,
) -> Pairs:
    """Every Gaussian, paired or alone. Only the most similar `share` of all neighbours may pair.

    In a pair only the lesser Gaussian can go, so without lone ones a floater could outlast every round.
    A `cost` matches them in place of their similarity, and ranks the pairs. Lone ones keep their ranks.
    """
    a, b = _neighbour_edges(gaussians.means, neighbours)
    similarity_of = Similarity(gaussians, colours, pixel)
    similarity, edges = similarity_of(a, b).sort(descending=True, stable=True)
    allowed = math.ceil(share * len(edges))
    a, b = a[edges[:allowed]], b[edges[:allowed]]
    costs = cost(scores, a, b, similarity[:allowed]) if cost else 1 - similarity[:allowed]
    matched, alone = _match_greedily(a, b, costs, len(gaussians))
    pairs = _ranked(torch.cat((matched, alone[:, None].expand(-1, 2))), similarity_of, scores)
    if cost:
        own, paired = _ranked(matched, similarity_of, scores, cost), ~pairs.alone
        pairs.rows[paired], pairs.similarity[paired] = own.rows, own.similarity
    return pairs


def random_pairs(means: Tensor, neighbours: int, generator: torch.Generator) -> Tensor:
    """N // 2 pairs [M,2] in random order, each Gaussian with its nearest free neighbour."""
    a, b = _neighbour_edges(means, neighbours)
    turns = torch.randperm(len(means), generator=generator, device=means.device)
    nearness = torch.arange(len(a), device=means.device) % (len(a) // len(means))
    rows = match(a, b, (turns[a] * neighbours + nearness).float(), len(means))
    return rows[turns[rows].amin(1).argsort(stable=True)]
