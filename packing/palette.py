"""A palette for the higher SH bands, with the bands and the size that are worth their bytes.

A Gaussian is seen from some directions only, and its base colour can make up for an error that they share.
So the distance to an entry is not Euclidean: it is the loss's own curvature, with the base colour left free.
N = Gaussians, E = entries, R = coefficients above the constant term.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_ENTRIES = 1 << 16  # that a label can name
MAX_PAIRS = {"cuda": 1 << 35, "cpu": 1 << 28}  # of a Gaussian and an entry: a search takes a second or two
BLOCK_PAIRS = {"cuda": 1 << 27, "cpu": 1 << 22}  # compared at once
UNSEEN_DIRECTIONS = 0.1  # of a Gaussian's curvature goes to all directions alike, for views not yet taken
# Neighbours tend to share an entry and so its error, which training can hardly make up for.
WEIGHT = 2.5
FIRST_ENTRIES = 8
ITERATIONS = 3  # of Lloyd's, at each size
POLISHING = 6  # and at the size chosen
MIN_LABEL_BITS = 1.0  # of a Huffman code
HEADER_BITS = 8 * 900  # two more images and a codebook


def uniform_step(price: float, curvature: Tensor) -> Tensor:
    """The step Δ at which rounding's loss, curvature·Δ²/12, and `price` times its bits are least together."""
    return (6 * price / math.log(2) / curvature).sqrt()


@dataclass(eq=False)
class Palette:
    entries: Tensor  # [E,R,3]
    labels: Tensor  # [N]
    bits: Tensor  # [E] of each label
    step: float  # to which the entries are worth rounding
    cost: float  # loss and priced bits, against no higher bands at all


class Metric:
    """What it costs each Gaussian to take an entry in place of its own coefficients."""

    def __init__(self, curvature: Tensor) -> None:
        """`curvature` [N,R+1,R+1] is that of one colour channel's coefficients."""
        curvature, size = WEIGHT * curvature, curvature.shape[1] - 1
        base = curvature[:, :1, :1] * (1 + UNSEEN_DIRECTIONS)
        self.leaning = curvature[:, :1, 1:] / base  # [N,1,R] how the base colour makes up for a change
        self.blocks = torch.addcmul(curvature[:, 1:, 1:], curvature[:, 1:, :1], self.leaning, value=-1)
        self.blocks.diagonal(dim1=1, dim2=2).add_(UNSEEN_DIRECTIONS * base[:, 0])
        self.upper = torch.triu_indices(size, size, device=curvature.device).unbind()

    def terms(self, rest: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """[n,F] for coefficients `rest` [n,R,3]. Dotted with an entry's `_factors`, they give its cost."""
        blocks = self.blocks[rows]
        return torch.cat((blocks[:, *self.upper], (blocks @ rest).flatten(1)), 1)

    def _factors(self, entries: Tensor) -> Tensor:
        entries = torch.nn.functional.pad(entries, (0, 0, 0, self.blocks.shape[1] - entries.shape[1]))
        first, second = self.upper
        products = (entries[:, first] * entries[:, second]).sum(2) * (1 + (first != second))
        return torch.cat((products, -2 * entries.flatten(1)), 1)

    def nearest(self, terms: Tensor, entries: Tensor, charges: Tensor) -> tuple[Tensor, Tensor]:
        """The costs [n], against all zeros and with the entries' `charges` [E], and the labels [n]."""
        factors, rows = self._factors(entries).T, BLOCK_PAIRS[terms.device.type] // len(entries)
        costs, labels = zip(
            *(torch.addmm(charges, part, factors).min(1) for part in terms.split(rows)), strict=True
        )
        return torch.cat(costs), torch.cat(labels)

    def centres(self, terms: Tensor, labels: Tensor, count: int, ridge: Tensor) -> tuple[Tensor, Tensor]:
        """The best entries [E,r,3] for these labels under a `ridge` [r], and their curvature [E,r,r]."""
        sums = terms.new_zeros(count, terms.shape[1]).index_add_(0, labels, terms)
        size, (first, second), used = self.blocks.shape[1], self.upper, len(ridge)
        blocks = terms.new_zeros(count, size, size)
        blocks[:, first, second] = blocks[:, second, first] = sums[:, : len(first)]
        blocks, pulls = blocks[:, :used, :used], sums[:, len(first) :].view(count, size, 3)[:, :used]
        return torch.linalg.solve_ex(blocks + ridge.diag(), pulls).result, blocks


def _entry_bits(entries: Tensor, step: float) -> float:
    """What the entries take once rounded: the entropy of green, and of the others less green."""
    codes = (entries / step).round().long().flatten(0, 1)
    codes[:, ::2] -= codes[:, 1:2]
    counts = torch.cat([(channel & 255).bincount() for channel in codes.T]).double()
    return float(-torch.xlogy(counts, counts / len(codes)).sum() / math.log(2))


def _settle(
    metric: Metric, terms: Tensor, entries: Tensor, bits: Tensor, price: float, iterations: int
) -> tuple[Palette, Tensor]:
    """Lloyd's iterations with each label charged its bits. Also gives each Gaussian's cost [N]."""
    for _ in range(iterations):
        costs, labels = metric.nearest(terms, entries, price * bits)
        _, labels, counts = labels.unique(return_inverse=True, return_counts=True)
        bits = (len(labels) / counts).log2()
        # The rate of a coefficient of variance v is that of a normal distribution: x² / (2·v·ln 2) bits.
        ridge = price / (2 * math.log(2) * (entries.square().mean((0, 2)) + 1e-8))
        entries, blocks = metric.centres(terms, labels, len(counts), ridge)
    curvature = blocks.diagonal(dim1=1, dim2=2).mean()
    step = float(uniform_step(price, curvature))
    rounding = float(curvature * (entries - step * (entries / step).round()).square().sum())
    loss = float((terms * metric._factors(entries)[labels]).sum()) + rounding
    label_bits = max(float(bits[labels].sum()), MIN_LABEL_BITS * len(labels))
    total = label_bits + _entry_bits(entries, step) + HEADER_BITS
    return Palette(entries, labels, bits, step, loss + price * total), costs


def _grow(
    metric: Metric, rest: Tensor, terms: Tensor, size: int, price: float, random: torch.Generator
) -> Palette:
    """The best palette of `size` coefficients: doubled, where it serves worst, while that pays."""
    most = min(MAX_ENTRIES, len(rest), MAX_PAIRS[rest.device.type] // len(rest))
    costs = whole = (terms[:, -rest[0].numel() :] * rest.flatten(1)).sum(1)  # of having no higher bands
    entries, bits, best, wanted = torch.zeros_like(rest[:1, :size]), rest.new_zeros(1), None, FIRST_ENTRIES
    while True:
        draws = costs.clamp(min=1e-30).log() - torch.empty_like(costs).exponential_(generator=random).log()
        seeds = rest[draws.topk(min(wanted, most) - len(entries)).indices, :size]
        bits = torch.cat((bits, bits.new_full((len(seeds),), math.log2(wanted / 2)))) + 1
        palette, costs = _settle(metric, terms, torch.cat((entries, seeds)), bits, price, ITERATIONS)
        if best and not palette.cost < best.cost:
            return best
        if wanted >= most:
            return palette
        costs = costs + whole - price * palette.bits[palette.labels]
        entries, bits, best, wanted = palette.entries, palette.bits, palette, 2 * wanted


def choose_palette(metric: Metric, rest: Tensor, price: float, random: torch.Generator) -> Palette | None:
    """For coefficients `rest` [N,R,3], at `price` in loss per bit. None if no band is worth its bytes."""
    terms, best = metric.terms(rest), None
    for degree in range(math.isqrt(rest.shape[1] + 1) - 1, 0, -1):
        palette = _grow(metric, rest, terms, (degree + 1) ** 2 - 1, price, random)
        if best and not palette.cost < best.cost:
            break
        best = palette
    if best is None or not best.cost < 0:
        return None
    best = _settle(metric, terms, best.entries, best.bits, price, POLISHING)[0]
    order = best.bits.argsort(stable=True)  # so that a label's upper byte says how rare it is
    return Palette(best.entries[order], order.argsort()[best.labels], best.bits[order], best.step, best.cost)


def band_losses(curvature: Tensor, sh: Tensor) -> list[float]:
    """The loss of cutting coefficients `sh` [N,R+1,3] to each degree, with base colours to match."""
    blocks, rest = Metric(curvature).blocks, sh[:, 1:]
    cuts = ((degree + 1) ** 2 - 1 for degree in range(math.isqrt(sh.shape[1])))
    return [float((blocks[:, cut:, cut:] @ rest[:, cut:] * rest[:, cut:]).sum()) for cut in cuts]
