"""Where each row of an input model has gone, as rows are merged, dropped, copied and reordered."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

NOWHERE = -1  # as an index it names the padding that each table here gets at its end
VALUES_AT_ONCE = 1 << 24  # bounds the temporaries for wide attributes, such as language features

# What a run's account counts. The decision mask merges or keeps a pair, and keeps or drops a lone Gaussian.
MASK_MERGED, MASK_KEPT, MASK_DROPPED = "mask_merged", "mask_kept", "mask_dropped"
NO_MASK_MERGED = "merged_without_mask"  # with learned weights, but no choice
CLOSED_FORM = "merged_in_closed_form"
DROPPED, ADDED = "dropped", "added"
REMOVING = (MASK_MERGED, MASK_DROPPED, NO_MASK_MERGED, CLOSED_FORM)


def _looked_up(table: Tensor, rows: Tensor) -> Tensor:
    return pad(table, (0, 1), value=NOWHERE)[rows]


def account_of(events: Mapping[str, int], before: int, after: int) -> dict[str, int]:
    """All that took `before` rows to `after`. Those that no other event removed were plainly dropped."""
    counts = {name: events.get(name, 0) for name in (MASK_MERGED, MASK_KEPT, *REMOVING, DROPPED, ADDED)}
    return counts | {DROPPED: before + counts[ADDED] - sum(counts[name] for name in REMOVING) - after}


@dataclass(frozen=True)
class Lineage:
    """How a model of N rows descends from an input of I rows."""

    destination: Tensor  # [I] int32, the row that each input is now part of, or NOWHERE
    shares: Tensor  # [I] the product of its weights in the merges on the way
    leads: Tensor  # [N] int32, the input that each row reaches through its greater parents, or NOWHERE
    events: Counter[str] = field(default_factory=Counter)

    @classmethod
    def start(cls, count: int, device: torch.device) -> "Lineage":
        """Of an input that nothing has changed yet."""
        rows = torch.arange(count, dtype=torch.int32, device=device)
        return cls(rows, torch.ones(count, device=device), rows)

    @classmethod
    def side_by_side(cls, parts: Sequence[tuple[Tensor, "Lineage"]], count: int) -> "Lineage":
        """Of concatenated models, each made from the given rows [I] of one input of `count` rows."""
        destination, shares = torch.full((count,), NOWHERE, dtype=torch.int32), torch.ones(count)
        leads, offset = [], 0
        for rows, part in parts:
            destination[rows] = (part.destination + offset).where(part.destination != NOWHERE, NOWHERE)
            shares[rows], offset = part.shares, offset + len(part.leads)
            leads.append(_looked_up(rows, part.leads))
        return cls(destination, shares, torch.cat(leads), sum((part.events for _, part in parts), Counter()))

    @property
    def account(self) -> dict[str, int]:
        return account_of(self.events, len(self.destination), len(self.leads))

    def inputs_held(self) -> Tensor:
        """How many inputs [N] have ended in each row."""
        return (self.destination + 1).bincount(minlength=len(self.leads) + 1)[1:]

    def moved(self, sources: Tensor) -> "Lineage":
        """For new rows that come from the rows `sources` [N'], or from NOWHERE.

        The inputs of a row that is named several times go to the first of its copies.
        """
        count, sources = len(self.leads), sources.to(self.leads.device).long()
        rows = torch.arange(len(sources), dtype=torch.int32, device=sources.device)
        places = rows.new_full((count + 1,), NOWHERE)
        places.scatter_reduce_(0, sources % (count + 1), rows, "amin", include_self=False)
        places[count] = NOWHERE
        moved = replace(self, destination=places[self.destination], leads=_looked_up(self.leads, sources))
        return moved.counting({ADDED: len(sources) - int((places != NOWHERE).sum())})

    def merged(self, parents: Tensor, weights: Tensor) -> "Lineage":
        """With the inputs of each pair of `parents` [M,2] in its first row, which `moved` then places.

        `weights` [M] are those of the second rows. A row that is paired with itself is dropped.
        """
        greater, lesser = parents.long().unbind(1)
        into = pad(torch.arange(len(self.leads), device=lesser.device), (0, 1), value=NOWHERE)
        into[lesser] = greater.where(greater != lesser, NOWHERE)
        factors = weights.new_ones(len(into))
        factors[greater], factors[lesser] = 1 - weights, weights
        shares = self.shares * factors[self.destination]
        return replace(self, destination=into.int()[self.destination], shares=shares)

    def counting(self, events: Mapping[str, int]) -> "Lineage":
        return replace(self, events=self.events + Counter(events))

    def then(self, later: "Lineage") -> "Lineage":
        """Followed by a `later` one, whose input is this one's model."""
        later = later.to(self.leads.device)
        return Lineage(
            _looked_up(later.destination, self.destination),
            self.shares * pad(later.shares, (0, 1))[self.destination],
            _looked_up(self.leads, later.leads),
            self.events + later.events,
        )

    def carry(self, values: Tensor) -> Tensor:
        """The inputs' `values` [I,...] as [N,...]: floats by the merge weights, others from the lead.

        A copy of a row has its lead's values, and a row that comes from no input has zeros.
        """
        own = self.to(values.device)
        column = (-1, *[1] * (values.ndim - 1))
        led = values[own.leads].where((own.leads != NOWHERE).view(column), values.new_zeros(()))
        if not values.is_floating_point():
            return led
        places, kind = own.destination + 1, torch.promote_types(values.dtype, torch.float32)
        sums, shares = values.new_zeros(len(led) + 1, *led.shape[1:], dtype=kind), own.shares.to(kind)
        totals = shares.new_zeros(len(sums)).index_add_(0, places, shares)[1:].view(column)
        stride = max(1, VALUES_AT_ONCE // max(1, values[0].numel()))
        for rows in (slice(start, start + stride) for start in range(0, len(values), stride)):
            sums.index_add_(0, places[rows], values[rows] * shares[rows].view(column))
        return (sums[1:] / totals).to(values.dtype).where(totals > 0, led)

    def to(self, device: torch.device | str) -> "Lineage":
        return self.from_state(self.state_dict(), device)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"events": dict(self.events)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], device: torch.device | str) -> "Lineage":
        destination, shares, leads = (state[name].to(device) for name in ("destination", "shares", "leads"))
        return cls(destination, shares, leads, Counter(state["events"]))
