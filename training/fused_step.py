"""Training steps as a plain sequence of kernel launches, with no autograd and no wait for the GPU.

The host queues a whole run of steps and only then reads the frame's status. If a view overflowed the tile
lists, that step and all after it have changed nothing; the lists regrow and those steps are queued again.
Twin: step.py.
"""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from merging.merged import MergedGaussians
from merging.round import MergeRound
from scene.rows import Rows
from submodules.fused_loss import LossKernels
from submodules.fused_step import (
    DECISION_BLOCKS,
    DECISION_THREADS,
    ROW_THREADS,
    ROWS_PER_BLOCK,
    decision_kernels,
    row_kernels,
)
from submodules.rasterizer import Settings
from submodules.rasterizer.frame import Frame, blocks, pack_pointers, pack_view
from training.step import Outcome, Step

MIN_CAPACITY = 1 << 12  # list entries to start with, beside one for each row


def _pack_rows(rows: Rows, frame_offset: int, merged: MergedGaussians | None = None) -> bytes:
    """The kernels' Rows."""
    values = [
        value
        for model in (rows.gaussians, rows.first, rows.second)
        for value in (model.means, model.log_scales, model.quats, model.opacity_logits, model.sh)
    ]
    extras = (None,) * 3 if merged is None else (merged.terms, merged.sh_gaps, merged.weights)
    for value in (*values, *extras):
        if value is not None and not (
            value.dtype is torch.float32 and value.is_contiguous() and value.data_ptr() % 16 == 0
        ):
            raise ValueError("the fused step needs contiguous, 16-byte aligned float32 tensors")
    sizes = struct.pack("4i", len(rows), frame_offset, rows.gaussians.sh.shape[1], 0)
    return pack_pointers(*values, rows.last_step, *extras) + sizes


class _Pipeline:
    """The buffers and packed arguments for one fixed set of rows."""

    def __init__(self, rows: Rows, merge: MergeRound | None, capacity: int, loss: LossKernels) -> None:
        self.rows, self.merge, self.loss = rows, merge, loss
        device, total = rows.gaussians.device, len(rows) + (len(merge) if merge else 0)
        self.frame = Frame(device, total, capacity or MIN_CAPACITY + total)
        self.moments, self.masses = torch.zeros(total, 8, device=device), torch.zeros(total, device=device)
        self.gates = torch.ones(total, device=device) if merge else None
        self.groups = [("rows", len(rows), _pack_rows(rows, 0))]
        if merge:
            self.groups.append(("merged", len(merge), _pack_rows(merge.merged_rows, len(rows), merge.merged)))
        self.image = self.grad_image = torch.empty(0, 0, 0, device=device)

    def queue(self, step: Step, loss: Tensor) -> None:
        """Queue one step, which adds its loss to `loss` [1]."""
        frame, merge, camera, model = self.frame, self.merge, step.camera, self.rows.gaussians
        if self.image.shape[1:] != (camera.height, camera.width):
            self.image, self.grad_image = (loss.new_empty(3, camera.height, camera.width) for _ in range(2))
        view = pack_view(
            camera, Settings(step.background, model.antialiased, step.sh_degree), model.sh.shape[1]
        )

        if merge:
            draw = struct.pack("3iI4fi", len(merge), len(model), *merge.draw(step.number))
            deciding = (draw, merge.decisions.state, merge.decisions.totals, merge.parents)
            grid = blocks(len(merge), DECISION_THREADS)
            decision_kernels.launch("sample_gates", grid, DECISION_THREADS, *deciding, self.gates)
        for kind, count, packed in self.groups:
            row_kernels.launch(
                *(f"project_{kind}", blocks(count, ROW_THREADS), ROW_THREADS),
                *(frame.packed, view, packed, self.gates, frame.status),
            )
        frame.build_lists(camera, step.background)
        frame.blend(self.image, None)
        self.loss.run(self.image, step.target, step.background, step.ssim_weight, loss, self.grad_image)
        frame.blend_backward(self.image, self.grad_image, self.moments, self.masses)

        if merge:
            decision_kernels.launch(
                *("update_decisions", min(grid, DECISION_BLOCKS), DECISION_THREADS),
                *(frame.packed, *deciding, self.masses, loss),
            )
        update = struct.pack("7f2i", *step.rates, step.number, step.catch_up)
        stats = self.rows.stats if step.gather_stats and not merge else None
        for kind, count, packed in self.groups:
            row_kernels.launch(
                *(f"update_{kind}", blocks(count, ROWS_PER_BLOCK), ROW_THREADS),
                *(frame.packed, view, packed, update, self.moments, self.masses, loss, stats),
            )


class FusedStepper:
    """Takes steps with the fused kernels."""

    def __init__(self, device: torch.device) -> None:
        self.capacity = 0  # list entries that have sufficed so far
        self._loss = LossKernels(device)

    def run(
        self, rows: Rows, merge: MergeRound | None, numbers: range, plan: Callable[[int], Step]
    ) -> Outcome:
        """Take the steps `plan(number)`, inside the round `merge` if there is one."""
        pipeline = _Pipeline(rows, merge, self.capacity, self._loss)
        losses = torch.zeros(len(numbers), 1, device=rows.gaussians.device)
        done = rejected = 0
        while done < len(numbers):
            for number, loss in zip(numbers[done:], losses[done:], strict=True):
                pipeline.queue(plan(number), loss)
            status = pipeline.frame.read_status()
            done, rejected = done + status.drawn, rejected + status.rejected_rows
            if status.halted:
                pipeline.frame.reset(status)
                losses[done:] = 0
        self.capacity = pipeline.frame.capacity
        return Outcome(losses[:, 0].tolist(), rejected)
