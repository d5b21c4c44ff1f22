"""Gaussians with their optimiser state."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import NOWHERE, Lineage


@dataclass(eq=False)
class Rows:
    """Gaussians with optimiser state: Adam's moments and the densification statistics of each.

    Every tensor has one row for each Gaussian. Rows are added, removed and reordered only by `rearrange`,
    which keeps the tensors aligned.
    """

    gaussians: Gaussians
    first: Gaussians  # Adam's first moments
    second: Gaussians  # Adam's second moments
    last_step: Tensor  # [N] int32, the step of each row's latest update
    stats: Tensor  # [N,2] for densification: summed screen gradient norms, and views that saw the row
    lineage: Lineage | None = None  # how they descend from a run's input, if that is followed

    @classmethod
    def fresh(cls, gaussians: Gaussians, step: int = 0, lineage: Lineage | None = None) -> "Rows":
        """Zero optimiser state for `gaussians` at `step`. They are not copied: training changes them."""
        count, device = len(gaussians), gaussians.device
        for name, value in gaussians.tensors().items():
            setattr(gaussians, name, value.detach().float().contiguous())
        return cls(
            gaussians,
            gaussians.map(torch.zeros_like),
            gaussians.map(torch.zeros_like),
            torch.full((count,), step, dtype=torch.int32, device=device),
            torch.zeros(count, 2, device=device),
            lineage,
        )

    @classmethod
    def followed(cls, gaussians: Gaussians, step: int = 0) -> "Rows":
        """`fresh` rows, with a lineage that starts from them."""
        return cls.fresh(gaussians, step, Lineage.start(len(gaussians), gaussians.device))

    def __len__(self) -> int:
        return len(self.gaussians)

    def _slots(self) -> list[tuple[Any, str]]:
        """The owner and attribute name of every tensor that has a row for each Gaussian."""
        models = (self.gaussians, self.first, self.second)
        slots: list[tuple[Any, str]] = [(model, name) for model in models for name in model.tensors()]
        return [*slots, (self, "last_step"), (self, "stats")]

    def rearrange(
        self, sources: Tensor, appended: "Rows | None" = None, parents: Tensor | None = None
    ) -> None:
        """Keep the rows `sources` [N'], in that order. Indices from `len(self)` up refer to `appended`.

        `parents` [M] are the rows that those descend from, if they do.
        Tensors are replaced one at a time, so the extra memory is one tensor's, not a whole model's.
        """
        count = len(self)
        places = (sources >= count).nonzero()[:, 0]
        own, new = sources.clamp(max=count - 1), sources[places] - count
        if self.lineage:
            descents = torch.full_like(new, NOWHERE) if parents is None else parents[new].to(new)
            self.lineage = self.lineage.moved(own.index_copy(0, places, descents))
        for (owner, name), (donor, _) in zip(self._slots(), (appended or self)._slots(), strict=True):
            setattr(owner, name, getattr(owner, name).index_select(0, own))
            getattr(owner, name).index_copy_(0, places, getattr(donor, name).index_select(0, new))

    def optimiser_state(self) -> dict[str, Any]:
        """The optimiser state, without the Gaussians, for a checkpoint."""
        moments = {"first": self.first.tensors(), "second": self.second.tensors()}
        return moments | {"last_step": self.last_step, "stats": self.stats}

    def load_optimiser_state(self, history: dict[str, Any]) -> None:
        """Restore the optimiser state that `history` gave."""
        for key, model in (("first", self.first), ("second", self.second)):
            for name, value in model.tensors().items():
                value.copy_(history[key][name])
        self.last_step.copy_(history["last_step"])
        self.stats.copy_(history["stats"])


def lineage_of(rows: Rows) -> Lineage:
    """Of rows that have been followed from their start, as those of every new merge are."""
    assert rows.lineage is not None
    return rows.lineage
