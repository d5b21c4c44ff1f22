"""Ordering Gaussians so that each differs little from the one before, which compresses better."""

import torch
from torch import Tensor

SYMBOLS = 256
RUN = {"cuda": 1024, "cpu": 128}  # rows among which the next is chosen; the time grows with it
PASSES = 2  # the second has code lengths that suit a path
PRIOR = 0.5  # added to each symbol's count
# Added to a row's bits: it is in the run's next tier, lies beyond the model's end, or has been taken.
LATER, MISSING, TAKEN = 1e3, 1e6, 1e9


def _code_lengths(symbols: Tensor, tiers: Tensor) -> Tensor:
    """Bits [T,C,256] of each symbol, by how common it is among `symbols` [N,C] in its tier and channel."""
    tables = tiers[:, None] * symbols.shape[1] + torch.arange(symbols.shape[1], device=tiers.device)
    size = (int(tables.max()) + 1) * SYMBOLS
    counts = (tables * SYMBOLS + symbols).flatten().bincount(minlength=size).view(-1, SYMBOLS) + PRIOR
    return (counts.sum(1, keepdim=True) / counts).log2().view(-1, symbols.shape[1], SYMBOLS)


def walk(runs: Tensor, tiers: Tensor, bits: Tensor, barred: Tensor) -> Tensor:
    """The places [R,L] in each of `runs` [R,L,C] of bytes, in the order of a greedy walk.

    A move costs the `bits` [T,C,256] of its differences by the row's `tiers` [R,L], plus `barred` [R,L].
    """
    (count, length, channels), device, barred = runs.shape, runs.device, barred.clone()
    tables = ((tiers[:, :, None] * channels + torch.arange(channels, device=device)) * SYMBOLS).int()
    every, here, path, bits = torch.arange(count, device=device), barred.argmin(1), [], bits.flatten()
    for _ in range(length):
        path.append(here)
        barred.scatter_(1, here[:, None], TAKEN)
        symbols = tables + (runs - runs[every, here][:, None])
        here = (bits.index_select(0, symbols.flatten()).view(runs.shape).sum(2) + barred).argmin(1)
    return torch.stack(path, 1)


def shortest_path(planes: Tensor, tiers: Tensor, order: Tensor) -> Tensor:
    """Improve `order` [N], sorted by tier and place, so that successive bytes of `planes` [N,C] are close.

    Each run of neighbours is walked greedily, to the row whose differences have the shortest codes.
    """
    count, device, walker = len(planes), planes.device, walk
    if planes.is_cpu:
        from splatmerge.kernels.cpu import paths  # on demand: Numba is slow to load

        walker = paths.walk
    length = min(RUN[device.type], count)
    for index in range(PASSES):
        ordered, groups = planes[order].byte(), tiers[order]
        bits = _code_lengths(ordered - ordered.roll(1, 0), groups)
        lead = index * length // PASSES  # so that no row stays at the border of two runs
        places = torch.arange(-lead, count + -(count + lead) % length, device=device).view(-1, length)
        runs, groups = ordered[places.clamp(0, count - 1)], groups[places.clamp(0, count - 1)]
        barred = MISSING * ((places < 0) | (places >= count)) + LATER * (groups - groups[:, :1])
        places = places.gather(1, walker(runs, groups, bits, barred)).flatten()
        order = order[places[(places >= 0) & (places < count)]]
    return order
