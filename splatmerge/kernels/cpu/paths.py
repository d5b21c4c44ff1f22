"""Greedy paths through runs of coded rows. Twin: `plain_walk` in kernels/paths, which explains arguments."""

import math

import numpy as np
import torch
from torch import Tensor

from splatmerge.kernels.cpu.compiler import kernel
from splatmerge.kernels.cpu.threads import in_parts, parts_for, share

LEAST_RUNS = 8  # for a thread


@kernel
def _walk(
    part: int,
    parts: int,
    runs: np.ndarray,
    tiers: np.ndarray,
    bits: np.ndarray,
    barred: np.ndarray,
    paths: np.ndarray,
) -> None:
    """`paths` [R,L] begin as 0, 1, ... The places that are still free keep their order, after those taken."""
    for run in range(*share(part, parts, len(runs))):
        rows, path = runs[run], paths[run]
        for taken in range(len(path)):
            here, best, least = rows[path[max(taken - 1, 0)]], taken, np.float32(math.inf)
            for index in range(taken, len(path)):
                place, cost = np.uint64(path[index]), np.float32(0)
                lengths = bits[np.uint64(tiers[run, place])]
                for channel in range(np.uint64(len(here) if taken else 0)):
                    cost += lengths[channel, np.uint8(rows[place, channel] - here[channel])]
                cost += barred[run, place]
                best, least = index if cost < least else best, min(cost, least)
            chosen = path[best]
            for index in range(best, taken, -1):
                path[index] = path[index - 1]
            path[taken] = chosen


def walk(runs: Tensor, tiers: Tensor, bits: Tensor, barred: Tensor) -> Tensor:
    paths = torch.arange(runs.shape[1]).repeat(len(runs), 1)
    arrays = (tensor.contiguous().numpy() for tensor in (runs, tiers, bits, barred, paths))
    in_parts(_walk, parts_for(len(runs), LEAST_RUNS), *arrays)
    return paths
