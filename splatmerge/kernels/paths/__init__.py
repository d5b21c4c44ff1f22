"""Greedy paths through runs of coded rows, on which each row differs little from the one before."""

from pathlib import Path

import torch
from torch import Tensor

from splatmerge.kernels.loader import Module, runs_kernels

SYMBOLS = 256
LONGEST_RUN = 1024  # rows: each has a thread, and a block has no more
TAKEN = 1e9  # the cost of a row that is on the path already

_module = Module(Path(__file__).with_name("walk.cu"), defines={"LONGEST_RUN": LONGEST_RUN, "TAKEN": TAKEN})


def plain_walk(runs: Tensor, tiers: Tensor, bits: Tensor, barred: Tensor) -> Tensor:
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


def walk(runs: Tensor, tiers: Tensor, bits: Tensor, barred: Tensor) -> Tensor:
    """`plain_walk` by the device's kernel, for runs of up to LONGEST_RUN rows."""
    if not runs_kernels(runs):
        from splatmerge.kernels.cpu import paths  # on demand: Numba is slow to load

        return paths.walk(runs, tiers, bits, barred)
    (count, length, channels), places = runs.shape, tiers.new_empty(tiers.shape)
    given = (tensor.contiguous() for tensor in (runs, tiers, bits, barred))
    _module.launch("walk", count, length + -length % 32, *given, length, channels, places)
    return places
