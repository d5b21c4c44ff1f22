"""A palette for the higher SH bands, with as many bands and entries as are worth their bytes.

A Gaussian is seen from some directions only, and its base colour can make up for an error that they share.
So the distance to an entry is not Euclidean: it is the loss's own curvature, with the base colour left free.
N = Gaussians, E = entries, R = coefficients above the constant term.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splatmerge.utils.kmeans import cheapest

MAX_ENTRIES = 1 << 16  # that a label can name
MAX_PAIRS = {"cuda": 1 << 35, "cpu": 1 << 28}  # of a Gaussian and an entry: a search takes a second or two
UNSEEN_DIRECTIONS = 0.1  # of a Gaussian's curvature goes to all directions alike, for views not yet taken
# Neighbours tend to share an entry and so its error, which training can hardly make up for.
WEIGHT = 1.5
OVERFIT = 2  # small clusters fit the noise in their curvature, so an entry must gain this many times its bits
FIRST_DOUBLINGS = 3  # the smallest palette tried has 8 entries
ITERATIONS = 3  # of Lloyd's, at each size
POLISHING = 6  # and at the size chosen
FILLING_STEPS = 4  # bisections of the last doubling, where bytes would otherwise go unused
MAX_DOUBLINGS = 64  # of a price: it stays finite
MIN_LABEL_BITS = 1.0  # of a Huffman code


def uniform_step(price: float, curvature: Tensor) -> Tensor:
    """The step Δ at which rounding's loss, curvature·Δ²/12, and `price` times its bits are least together."""
    return (6 * price / math.log(2) / curvature).sqrt()


@dataclass(frozen=True)
class BitPrice:
    """What a palette's bits cost in loss. The price rises as they are taken from the other attributes."""

    price: float  # of the first bit
    spare_bits: float  # that the others cannot use, so that the price stays
    doubling_bits: float  # beyond those, each time this many double it
    entry_cost: float  # an entry's bits in the file, over their entropy
    header_bits: int

    def marginal(self, bits: float) -> float:
        return self.price * 2 ** min(max(0, bits - self.spare_bits) / self.doubling_bits, MAX_DOUBLINGS)

    def total(self, bits: float) -> float:
        rise = (self.marginal(bits) - self.price) * self.doubling_bits / math.log(2)
        return self.price * min(bits, self.spare_bits) + rise


@dataclass(eq=False)
class Palette:
    entries: Tensor  # [E,R,3]
    labels: Tensor  # [N]
    bits: Tensor  # [E] of each label
    step: float  # to which the entries are worth rounding
    total_bits: float  # of labels and entries
    cost: float  # loss and priced bits, against no higher bands at all


class EntryCosts:
    """The loss that each Gaussian adds by taking a palette entry in place of its own coefficients."""

    def __init__(self, curvature: Tensor) -> None:
        """`curvature` [N,R+1,R+1] is that of one colour channel's coefficients."""
        curvature, size = WEIGHT * curvature, curvature.shape[1] - 1
        base = curvature[:, :1, :1] * (1 + UNSEEN_DIRECTIONS)
        self.base_response = curvature[:, :1, 1:] / base  # [N,1,R] how the base colour makes up for a change
        self.blocks = torch.addcmul(curvature[:, 1:, 1:], curvature[:, 1:, :1], self.base_response, value=-1)
        self.blocks.diagonal(dim1=1, dim2=2).add_(UNSEEN_DIRECTIONS * base[:, 0])
        self.upper = torch.triu_indices(size, size, device=curvature.device).unbind()

    def terms(self, rest: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """[n,F] for coefficients `rest` [n,R,3]. Dotted with an entry's `factors`, they give its cost."""
        blocks = self.blocks[rows]
        return torch.cat((blocks[:, self.upper[0], self.upper[1]], (blocks @ rest).flatten(1)), 1)

    def factors(self, entries: Tensor) -> Tensor:
        entries = torch.nn.functional.pad(entries, (0, 0, 0, self.blocks.shape[1] - entries.shape[1]))
        first, second = self.upper
        products = (entries[:, first] * entries[:, second]).sum(2) * (1 + (first != second))
        return torch.cat((products, -2 * entries.flatten(1)), 1)

    def nearest(self, terms: Tensor, entries: Tensor, charges: Tensor) -> Tensor:
        """The labels [n] that cost least, with the entries' `charges` [E] added."""
        factors = self.factors(entries)
        if entries.shape[1] < self.blocks.shape[1]:  # most factors are then zeros, for the missing bands
            used = factors.any(dim=0)
            terms, factors = terms[:, used], factors[:, used]
        return cheapest(terms, factors, charges)

    def centres(self, terms: Tensor, labels: Tensor, count: int, ridge: Tensor) -> tuple[Tensor, Tensor]:
        """The best entries [E,r,3] for these labels under a `ridge` [r], and their curvature [E,r,r]."""
        sums = terms.new_zeros(count, terms.shape[1]).index_add_(0, labels, terms)
        size, (first, second), used = self.blocks.shape[1], self.upper, len(ridge)
        blocks = terms.new_zeros(count, size, size)
        blocks[:, first, second] = blocks[:, second, first] = sums[:, : len(first)]
        blocks, pulls = blocks[:, :used, :used], sums[:, len(first) :].view(count, size, 3)[:, :used]
        return torch.linalg.solve_ex(blocks + ridge.diag(), pulls).result, blocks


def _entry_bits(entries: Tensor, step: float) -> float:
    """The bits of the entries rounded to `step`: the entropy of green, and of red and blue less green."""
    codes = (entries / step).round().long().flatten(0, 1)
    codes[:, ::2] -= codes[:, 1:2]
    counts = torch.cat([(channel & 255).bincount() for channel in codes.T]).double()
    return float(-torch.xlogy(counts, counts / len(codes)).sum() / math.log(2))


def _refine(
    metric: EntryCosts, terms: Tensor, start: Palette, bit_price: BitPrice, iterations: int
) -> tuple[Palette, Tensor]:
    """Improve a palette by k-means, charging each label its bits. Also gives each Gaussian's loss [N]."""
    entries, bits, price = start.entries, start.bits, bit_price.marginal(start.total_bits)
    for _ in range(iterations):
        labels = metric.nearest(terms, entries, price * bits)
        _, labels, counts = labels.unique(return_inverse=True, return_counts=True)
        bits = (len(labels) / counts).log2()
        # The rate of a coefficient of variance v is that of a normal distribution: x² / (2·v·ln 2) bits.
        ridge = bit_price.entry_cost * price / (2 * math.log(2) * (entries.square().mean((0, 2)) + 1e-8))
        entries, blocks = metric.centres(terms, labels, len(counts), ridge)
    curvature = blocks.diagonal(dim1=1, dim2=2).mean()
    step = float(uniform_step(bit_price.entry_cost * price, curvature))
    rounding = float(curvature * (entries - step * (entries / step).round()).square().sum())
    losses = (terms * metric.factors(entries)[labels]).sum(1)
    label_bits = max(float(bits[labels].sum()), MIN_LABEL_BITS * len(labels))
    total = label_bits + OVERFIT * bit_price.entry_cost * _entry_bits(entries, step) + bit_price.header_bits
    cost = float(losses.sum()) + rounding + bit_price.total(total)
    return Palette(entries, labels, bits, step, total, cost), losses


def _grow(
    metric: EntryCosts, rest: Tensor, terms: Tensor, size: int, bit_price: BitPrice, random: torch.Generator
) -> Palette:
    """The best palette of `size` coefficients, found by adding entries where it is worst while that pays."""
    most = min(MAX_ENTRIES, len(rest), MAX_PAIRS[rest.device.type] // len(rest))
    losses = bare = (terms[:, -rest[0].numel() :] * rest.flatten(1)).sum(1)  # of having no higher bands
    best = Palette(torch.zeros_like(rest[:1, :size]), torch.empty(0), rest.new_zeros(1), 0, 0, math.inf)
    count, passed, failed, halvings = min(2**FIRST_DOUBLINGS, most), 1, None, 0
    while halvings <= FILLING_STEPS * (bit_price.spare_bits > bit_price.doubling_bits):
        draws = losses.clamp(min=1e-30).log() - torch.empty_like(losses).exponential_(generator=random).log()
        seeds = rest[draws.topk(count - len(best.entries)).indices, :size]
        bits = torch.cat((best.bits + 1, best.bits.new_full((len(seeds),), math.log2(count))))
        start = replace(best, entries=torch.cat((best.entries, seeds)), bits=bits)
        palette, changes = _refine(metric, terms, start, bit_price, ITERATIONS)
        if palette.cost < best.cost:
            best, losses, passed = palette, bare + changes, count
        else:
            failed = count
        halvings += failed is not None
        count = min(2 * passed, most) if failed is None else (passed + failed) // 2
        if count == passed:
            break
    return best


def choose_palette(
    metric: EntryCosts, rest: Tensor, bit_price: BitPrice, random: torch.Generator
) -> Palette | None:
    """The best palette for the higher bands `rest` [N,R,3]. None if no band is worth its bytes."""
    terms, best = metric.terms(rest), None
    for degree in range(math.isqrt(rest.shape[1] + 1) - 1, 0, -1):
        palette = _grow(metric, rest, terms, (degree + 1) ** 2 - 1, bit_price, random)
        if best and not palette.cost < best.cost:
            break
        best = palette
    if best is None or not best.cost < 0:
        return None
    best = _refine(metric, terms, best, bit_price, POLISHING)[0]
    order = best.bits.argsort(stable=True)  # so that a label's upper byte says how rare it is
    labels = order.argsort()[best.labels]
    return replace(best, entries=best.entries[order], labels=labels, bits=best.bits[order])


def band_losses(curvature: Tensor, sh: Tensor) -> list[float]:
    """The loss of cutting coefficients `sh` [N,R+1,3] to each degree, with base colours to match."""
    blocks, rest = EntryCosts(curvature).blocks, sh[:, 1:]
    cuts = ((degree + 1) ** 2 - 1 for degree in range(math.isqrt(sh.shape[1])))
    return [float((blocks[:, cut:, cut:] @ rest[:, cut:] * rest[:, cut:]).sum()) for cut in cuts]
