"""One round of learned merging: each pair trains beside its merged Gaussian, and the commit keeps one.

A pair's "greater parent" is the Gaussian with the higher score, and its "lesser parent" the other.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splatmerge.merging.decision import FREE, Decisions, Draw
from splatmerge.merging.merged import MergedGaussians
from splatmerge.merging.pairs import Pairs
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import CLOSED_FORM, MASK_DROPPED, MASK_KEPT, MASK_MERGED, NO_MASK_MERGED
from splatmerge.scene.rows import Rows
from splatmerge.utils.seeding import derive

FIRST_TEMPERATURE, LAST_TEMPERATURE = 2.0, 0.5  # much lower, and most samples would carry no gradient
HISTOGRAM_BINS = 20

Merger = Callable[[Gaussians, Pairs, Tensor], MergedGaussians]  # from a model, pairs and weight logits [M]


@dataclass(frozen=True)
class RoundRules:
    """What is fixed for the length of a round."""

    first_step: int
    last_step: int  # the commit follows this step
    quota: int | None  # merges to commit; None leaves the number to the decisions
    price: float = 0.0  # what one Gaussian adds to the loss
    decision_rate: float = 0.3
    seed: int = 0


def merged_rows_of(rows: Rows, merged: Gaussians, greater_parents: Tensor) -> Rows:
    """`merged` with optimiser state: no momentum, and the second moments of `greater_parents` [M].

    Their first steps are then as large as their parents' were.
    """
    first, second = merged.map(torch.zeros_like), rows.second.select(greater_parents)
    return Rows(merged, first, second, rows.last_step[greater_parents], rows.stats[greater_parents])


def replace_pairs(rows: Rows, parents: Tensor, merged: Rows, chosen: Tensor, weights: Tensor) -> None:
    """Replace the pairs `parents` [M,2] that `chosen` [K] names by their rows of `merged`.

    Each takes its greater parent's place, which keeps neighbours in space near each other in memory.
    A lone Gaussian is its own lesser parent, and so just goes. `weights` [M] are the lesser parents'.
    """
    greater, lesser = parents[chosen].long().unbind(1)
    sources = torch.arange(len(rows), device=parents.device)
    sources[greater], sources[lesser] = len(rows) + chosen, -1
    if rows.lineage:
        rows.lineage = rows.lineage.merged(parents[chosen], weights[chosen])
    rows.rearrange(sources[sources >= 0], merged, parents[:, 0])


def replace_all_pairs(rows: Rows, parents: Tensor, merged: Gaussians, logits: Tensor | None = None) -> None:
    """Replace every pair of `parents` [M,2] by its row of `merged`, with no training in between.

    `logits` [M] are those of the lesser parents' weights, if the two do not count alike.
    """
    everything = torch.arange(len(parents), device=parents.device)
    weights = (torch.zeros_like(merged.opacity_logits) if logits is None else logits).sigmoid()
    replace_pairs(rows, parents, merged_rows_of(rows, merged, parents[:, 0]), everything, weights)
    if rows.lineage:
        rows.lineage = rows.lineage.counting({CLOSED_FORM: int((parents[:, 0] != parents[:, 1]).sum())})


def _histogram(values: Tensor) -> list[int]:
    return [int(count) for count in values.histc(HISTOGRAM_BINS, 0, 1).tolist()]


@dataclass(eq=False)
class MergeRound:
    """M candidate pairs of a model with N rows. A step renders N + M rows: the model's, then the merged."""

    rules: RoundRules
    parents: Tensor  # [M,2] int32
    merged: MergedGaussians
    merged_rows: Rows  # `merged.base` with its optimiser state
    decisions: Decisions
    starting_logits: Tensor  # [M] of the decisions
    pruned_before: int = 0  # lone Gaussians that were dropped to make room for the round

    @classmethod
    def begin(
        cls,
        rows: Rows,
        pairs: Pairs,
        weight_logits: Tensor,
        decision_logits: Tensor,
        rules: RoundRules,
        merger: Merger = MergedGaussians.of,
    ) -> "MergeRound":
        """Start from the given weight and decision logits [M]."""
        order = pairs.rows[:, 0].argsort()  # the model's own order, for locality
        pairs = pairs[order]
        merged = merger(rows.gaussians, pairs, weight_logits[order])
        decisions = Decisions.starting_at(decision_logits[order], _soft_quota(rules, len(pairs)))
        merged_rows = merged_rows_of(rows, merged.base, pairs.rows[:, 0])
        parents = pairs.rows.int().contiguous()
        return cls(rules, parents, merged, merged_rows, decisions, decisions.logits.clone())

    def __len__(self) -> int:
        return len(self.parents)

    def draw(self, step: int) -> Draw:
        """The settings for sampling the decisions at the run's step `step`. The temperature falls."""
        rules = self.rules
        progress = (step - rules.first_step) / max(1, rules.last_step - rules.first_step)
        return Draw(
            step=step - rules.first_step,
            key=derive(rules.seed, "gates", step),
            temperature=FIRST_TEMPERATURE * (LAST_TEMPERATURE / FIRST_TEMPERATURE) ** progress,
            quota=_soft_quota(rules, len(self)),
            price=rules.price,
            rate=rules.decision_rate,
        )

    def gates(self, merging: Tensor, model_rows: int) -> Tensor:
        """Gates [N+M] for all rendered rows, from those [M] of the merged Gaussians."""
        greater, lesser = self.parents.unbind(1)
        gates = merging.new_ones(model_rows).index_put((greater,), 1 - merging)
        return torch.cat((gates.index_put((lesser,), 1 - merging), merging))

    def chosen(self) -> Tensor:
        """The pairs [K] that a commit would merge now. No sampling is involved."""
        logits = self.decisions.logits
        if self.rules.quota is None:
            return (logits > 0).nonzero()[:, 0]
        return logits.argsort(descending=True, stable=True)[: self.rules.quota]

    def commit(self, rows: Rows) -> dict[str, Any]:
        """End the round: replace the chosen pairs in `rows`. Returns figures about it for the log."""
        chosen, logits = self.chosen(), self.decisions.logits
        weights, starting_weights = self.merged.weights[:, (0, 3)].sigmoid().unbind(1)
        paired = self.parents[:, 0] != self.parents[:, 1]
        merged = chosen[paired[chosen]]
        record = {
            "pairs": len(self),
            "merged": len(merged),
            "pruned": len(chosen) - len(merged) + self.pruned_before,
            "kept": len(self) - len(chosen),
            "temperature": self.draw(self.rules.last_step).temperature,
            "decision_shift": float((logits - self.starting_logits).abs().mean()),
            "weight_shift": float((weights - starting_weights).abs().sum() / paired.sum().clamp(min=1)),
            "decision_histogram": _histogram(logits.sigmoid()),
            "weight_histogram": _histogram(weights[merged]),
        }
        self.merged.fold_weights()
        replace_pairs(rows, self.parents, self.merged_rows, chosen, weights)
        if rows.lineage:
            rows.lineage = rows.lineage.counting(self._events(len(chosen), len(merged)))
        return record

    def _events(self, chosen: int, merged: int) -> dict[str, int]:
        """For the run's account. Only decisions that were learned, and had a choice, count as the mask's."""
        if not self.rules.decision_rate or (self.rules.quota or 0) >= len(self):
            return {NO_MASK_MERGED: merged}
        return {MASK_MERGED: merged, MASK_DROPPED: chosen - merged, MASK_KEPT: len(self) - chosen}

    def state_dict(self) -> dict[str, Any]:
        return {
            "rules": asdict(self.rules),
            "parents": self.parents,
            "base": self.merged.base.tensors(),
            "merged": {name: value for name, value in vars(self.merged).items() if isinstance(value, Tensor)},
            "history": self.merged_rows.optimiser_state(),
            "decisions": dict(vars(self.decisions)),
            "starting_logits": self.starting_logits,
            "pruned_before": self.pruned_before,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], model: Gaussians) -> "MergeRound":
        def moved(tensors: dict[str, Tensor]) -> dict[str, Any]:
            return {name: value.to(model.device, copy=True) for name, value in tensors.items()}

        merged_rows = Rows.fresh(replace(model, **moved(state["base"])))
        merged_rows.load_optimiser_state(state["history"])
        return cls(
            RoundRules(**state["rules"]),
            state["parents"].to(model.device),
            MergedGaussians(merged_rows.gaussians, **moved(state["merged"])),
            merged_rows,
            Decisions(**moved(state["decisions"])),
            state["starting_logits"].to(model.device),
            state.get("pruned_before", 0),
        )


def _soft_quota(rules: RoundRules, pairs: int) -> float:
    """The merges that sampling should expect; FREE if there is no quota or every pair must merge."""
    return FREE if rules.quota is None or rules.quota >= pairs else float(rules.quota)
