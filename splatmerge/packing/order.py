"""Ordering Gaussians so that each differs little from the one before, which compresses better."""

import torch
from torch import Tensor

from splatmerge.kernels.paths import LONGEST_RUN, SYMBOLS, walk

RUN = {"cuda": LONGEST_RUN, "cpu": 128}  # rows among which the next is chosen; the time grows with it
PASSES = 2  # the second has code lengths that suit a path
PRIOR = 0.5  # added to each symbol's count
# Added to a row's bits: it is in the run's next tier, or lies beyond the model's end.
LATER, MISSING = 1e3, 1e6


def _code_lengths(symbols: Tensor, tiers: Tensor) -> Tensor:
    """Bits [T,C,256] of each symbol, by how common it is among `symbols` [N,C] in its tier and channel."""
    tables = tiers[:, None] * symbols.shape[1] + torch.arange(symbols.shape[1], device=tiers.device)
    size = (int(tables.max()) + 1) * SYMBOLS
    counts = (tables * SYMBOLS + symbols).flatten().bincount(minlength=size).view(-1, SYMBOLS) + PRIOR
    return (counts.sum(1, keepdim=True) / counts).log2().view(-1, symbols.shape[1], SYMBOLS)


def shortest_path(planes: Tensor, tiers: Tensor, order: Tensor) -> Tensor:
    """Improve `order` [N], sorted by tier and place, so that successive bytes of `planes` [N,C] are close.

    Each run of neighbours is walked greedily, to the row whose differences have the shortest codes.
    """
    count, device = len(planes), planes.device
    length = min(RUN[device.type], count)
    for index in range(PASSES):
        ordered, groups = planes[order].byte(), tiers[order]
        bits = _code_lengths(ordered - ordered.roll(1, 0), groups)
        lead = index * length // PASSES  # so that no row stays at the border of two runs
        places = torch.arange(-lead, count + -(count + lead) % length, device=device).view(-1, length)
        runs, groups = ordered[places.clamp(0, count - 1)], groups[places.clamp(0, count - 1)]
        barred = MISSING * ((places < 0) | (places >= count)) + LATER * (groups - groups[:, :1])
        places = places.gather(1, walk(runs, groups, bits, barred)).flatten()
        order = order[places[(places >= 0) & (places < count)]]
    return order
