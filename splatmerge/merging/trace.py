"""Following a sample of a round's pairs: their weights and decisions as they are learned."""

import math
from typing import Any

import torch

from splatmerge.merging.round import MergeRound, RoundRules

MOMENTS = 40  # in a round, at most: enough for a smooth curve, and each makes a GPU wait
DECIMALS = 4


def traced_steps(rules: RoundRules) -> list[int]:
    """The steps after which to look at a round, from the one before its first to its last."""
    start, last = rules.first_step - 1, rules.last_step
    return [*range(start, last, max(1, math.ceil((last - start) / MOMENTS))), last]


def trace(merge: MergeRound, step: int, count: int) -> dict[str, Any]:
    """The state after `step` of the same `count` pairs, evenly spread. Lone Gaussians have no weight."""
    pairs = (merge.parents[:, 0] != merge.parents[:, 1]).nonzero()[:, 0]
    count = min(count, len(pairs))
    pairs = pairs[torch.arange(count, device=pairs.device) * len(pairs) // max(count, 1)]
    logits = torch.stack((merge.merged.weights[pairs, 0], merge.decisions.logits[pairs]))
    weights, probabilities = logits.double().sigmoid().round(decimals=DECIMALS).tolist()
    temperature = merge.draw(max(step, merge.rules.first_step)).temperature
    record = {"temperature": temperature, "weights": weights, "probabilities": probabilities}
    if step == merge.rules.last_step:
        record["merged"] = torch.isin(pairs, merge.chosen()).tolist()
    return record
