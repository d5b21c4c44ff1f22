"""Training steps on a CPU, as a plain sequence of the kernels in kernels/cpu.

Only the rows that a view touches get a gradient. Autograd runs only through a user's loss and regulariser,
the perceptual term, and steps that have a loss on depth. Twin: step.py.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from splatmerge.kernels.adam import Rates
from splatmerge.kernels.cpu import decisions
from splatmerge.kernels.cpu.adam import State, Update, adam
from splatmerge.kernels.cpu.backward import CENTRE, GATE_VALUE, MEAN, OPACITY_VALUE, QUAT, SCALES, SH
from splatmerge.kernels.cpu.buffers import Buffers
from splatmerge.kernels.cpu.frame import LEAST_ROWS, Frame, Gradients
from splatmerge.kernels.cpu.loss import CpuLoss
from splatmerge.kernels.cpu.source import Source, table_of
from splatmerge.kernels.cpu.threads import in_parts, parts_for
from splatmerge.kernels.cpu.view import View
from splatmerge.merging.decision import Draw
from splatmerge.merging.merged import MergedGaussians
from splatmerge.merging.round import MergeRound
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.training.image_loss import differentiate_image
from splatmerge.training.step import AutogradStepper, Outcome, Step, penalty_of

_COLUMNS = {"means": MEAN, "log_scales": SCALES, "quats": QUAT, "opacity_logits": OPACITY_VALUE, "sh": SH}


def _source(model: Gaussians, merged: MergedGaussians | None = None) -> Source:
    extras = (merged.terms, merged.sh_gaps, merged.weights) if merged else ()
    tensors = (*(getattr(model, name) for name in _COLUMNS), *extras)
    tables: list[Any] = [table_of(tensor) for tensor in tensors]
    return Source(*tables)


def _state(rows: Rows, merged: MergedGaussians | None = None) -> State:
    """The rows' own memory. Adam's updates to a copy would be lost."""
    tensors = [
        value for model in (rows.gaussians, rows.first, rows.second) for value in model.tensors().values()
    ]
    assert all(value.is_contiguous() for value in (*tensors, *([merged.weights] if merged else [])))
    return State(
        _source(rows.gaussians, merged), _source(rows.first), _source(rows.second), rows.last_step.numpy()
    )


def _with_penalty(
    of_image: Gradients, added: dict[str, torch.Tensor], source: Source
) -> tuple[Gradients, np.ndarray]:
    """The gradients of all N rows with a regulariser's `added`, and the rows [N] whose colours have any."""
    count, (rows, table) = len(source.means), of_image
    dense = np.zeros((count, SH + source.sh.shape[1] if "sh" in added else table.shape[1]), np.float32)
    dense[rows, : table.shape[1]] = table
    for name, grad in added.items():
        values = table_of(grad)
        dense[:, _COLUMNS[name] : _COLUMNS[name] + values.shape[1]] += values
    seen = np.full(count, "sh" in added, np.uint8)
    seen[rows] |= table[:, :CENTRE].any(1)
    return Gradients(np.arange(count), dense), seen


def _gather_stats(rows: Rows, grads: Gradients, radii: np.ndarray, step: Step) -> None:
    """As its namesake in step.py."""
    stats, (by_u, by_v) = rows.stats.numpy(), grads.table[:, CENTRE : CENTRE + 2].T
    norms = np.hypot(by_u * (step.camera.width / 2), by_v * (step.camera.height / 2))
    stats[grads.rows, 0] += np.nan_to_num(norms, posinf=0)
    stats[:, 1] += radii[: len(rows)] > 0


class _Deciding(NamedTuple):
    """The leading arguments of the kernels for a round's decisions."""

    draw: Draw
    state: np.ndarray
    totals: np.ndarray
    parents: np.ndarray

    @classmethod
    def of(cls, merge: MergeRound, number: int) -> "_Deciding":
        draw, held = merge.draw(number), merge.decisions
        draw = Draw(draw.step, draw.key, *map(float, draw[2:]))
        return cls(draw, held.state.numpy(), held.totals.numpy(), merge.parents.numpy())

    def gates(self, model_rows: int, all_rows: int) -> torch.Tensor:
        """Sample the gates of the model's rows, the merged ones, and any others."""
        gates = np.ones(all_rows, np.float32)
        decisions.sample(*self, gates, gates[model_rows : model_rows + len(self.parents)])
        return torch.from_numpy(gates)

    def learn(self, model_rows: int, grads: list[Gradients]) -> None:
        """From the gradients of the model's rows and of the merged ones. A skipped step has none."""
        by_gates = [
            np.full(count, 0 if grads else np.nan, np.float32) for count in (model_rows, len(self.parents))
        ]
        for dense, (rows, table) in zip(by_gates, grads, strict=False):
            dense[rows] = table[:, GATE_VALUE]
        decisions.learn(*self, *by_gates)


class CpuStepper:
    """Takes steps on 3D Gaussians with harmonics, on as many threads as torch uses."""

    STRIDE: ClassVar[int] = 5  # steps in one `run`: progress and Ctrl-C should be seen soon

    def __init__(self, surroundings: Gaussians | None = None) -> None:
        self._around = [_source(surroundings)] if surroundings else []  # drawn, but held still
        self._frame, self._loss, self._buffers = Frame(), CpuLoss(), Buffers()
        self._with_depths = AutogradStepper(surroundings=surroundings)

    def run(
        self, rows: Rows, merge: MergeRound | None, numbers: range, plan: Callable[[int], Step]
    ) -> Outcome:
        """Take the steps `plan(number)`, inside the round `merge` if there is one."""
        return Outcome.of(
            self._step(rows, merge, step)
            if step.inverse_depth is None
            else self._with_depths.step(rows, merge, step)
            for step in map(plan, numbers)
        )

    def _step(self, rows: Rows, merge: MergeRound | None, step: Step) -> tuple[float, int]:
        states = [_state(rows), *([_state(merge.merged_rows, merge.merged)] if merge else [])]
        sources = [state.values for state in states] + ([] if step.alone else self._around)
        deciding = _Deciding.of(merge, step.number) if merge else None
        gates = deciding.gates(len(rows), sum(len(source.means) for source in sources)) if deciding else None
        view, frame = View.of(step.camera, step.settings(rows.gaussians)), self._frame
        frame.project(view, sources, gates)
        image, _ = frame.blend(step.background)

        loss, room = torch.zeros(1), torch.from_numpy(self._buffers.get("gradient", image.shape))
        grad_image, grad_exposure = differentiate_image(step, image, self._loss.run, loss, room)
        penalty = penalty_of(step, rows.gaussians, *([merge.merged.base] if merge else []))
        loss += penalty.value
        grads = frame.gradients(image, grad_image, sources[: len(states)]) if loss.isfinite() else []
        if deciding:
            deciding.learn(len(rows), grads)
        if not grads:
            return loss.item(), 0

        if step.learn_exposure and grad_exposure is not None:
            step.learn_exposure(grad_exposure)
        if step.gather_stats and not merge:
            _gather_stats(rows, grads[0], frame.screen.radii, step)
        rates, regularised = Rates(*map(float, step.rates)), step.regulariser is not None
        update, refused = (
            Update(rates, int(step.number), bool(step.catch_up), float(step.beta2), regularised),
            0,
        )
        for state, own, added in zip(
            states, grads, (penalty.of_rows(0, len(rows)), penalty.of_rows(len(rows))), strict=False
        ):
            own, seen = (
                _with_penalty(own, added, state.values)
                if regularised
                else (own, np.ones(len(own.rows), np.uint8))
            )
            refused += sum(in_parts(adam, parts_for(len(seen), LEAST_ROWS), view, state, update, *own, seen))
        return loss.item(), refused
