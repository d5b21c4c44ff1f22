"""Training steps as a plain sequence of kernel launches, with no wait for the GPU.

Autograd runs only through a user's loss and regulariser, and the perceptual term.
The host queues a whole run of steps and only then reads the frame's status. If a view overflowed the tile
lists, that step and all after it have changed nothing; the lists regrow and those steps are queued again.
Twin: step.py.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import ClassVar

import torch
from torch import Tensor

from splatmerge.kernels.adam import Rates
from splatmerge.kernels.fused_loss.fused import LossKernels
from splatmerge.kernels.fused_loss.surface import add_surface_loss
from splatmerge.kernels.fused_step import (
    DECISION_BLOCKS,
    DECISION_THREADS,
    ROW_THREADS,
    ROWS_PER_BLOCK,
    decision_kernels,
    row_kernels,
)
from splatmerge.kernels.loader.arguments import check_aligned
from splatmerge.kernels.loader.module import Call
from splatmerge.kernels.rasterizer.frame import MIN_CAPACITY, VIEW, blocks, pack_pointers, pack_view
from splatmerge.kernels.rasterizer.interface import Maps
from splatmerge.kernels.rasterizer.surfel_frame import new_frame
from splatmerge.merging.merged import MergedGaussians
from splatmerge.merging.round import MergeRound
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.training.field_step import FieldOptimiser, FusedField
from splatmerge.training.image_loss import differentiate_image
from splatmerge.training.regulariser import GEOMETRY, Regularising
from splatmerge.training.step import Outcome, Step, depth_errors

_DRAW, _UPDATE = struct.Struct("3iI4f"), struct.Struct(f"{len(Rates._fields)}f2if")
_VALUES = (*GEOMETRY, "sh")  # in the order of the kernels' struct


def _with_pointers(update: bytes, tensors: Sequence[Tensor | None]) -> bytes:
    """The kernels' Update struct in a variant that ends in pointers, which start on a multiple of 8 bytes."""
    return update + bytes(-len(update) % 8) + pack_pointers(*tensors) if tensors else update


def _add_depth_loss(step: Step, loss: Tensor, inverse_depth: Tensor) -> Tensor:
    """Add the loss of a rendered `inverse_depth` [H,W] to `loss` [1], and return its gradient."""
    errors = depth_errors(inverse_depth, step)
    loss.add_(errors.abs().mean(), alpha=step.depth_weight)
    return errors.sign_().mul_(step.depth_weight / errors.numel())


class _Group:
    """The model's rows or a round's merged rows, with the launches that project and update them."""

    def __init__(
        self, pipeline: "_Pipeline", rows: Rows, offset: int, merged: MergedGaussians | None
    ) -> None:
        self.rows, self.offset, self.merged = rows, offset, merged
        has_features = merged is not None and merged.feature_gaps is not None
        self.grad_weights = pipeline.masses.new_zeros(len(rows)) if has_features else None
        kind, frame = "rows" if merged is None else "merged", pipeline.frame
        shared = (ROW_THREADS, frame.packed, bytes(VIEW.size), self._pack())
        projecting = (
            f"project_{kind}",
            blocks(len(rows), ROW_THREADS),
            *shared,
            pipeline.gates,
            frame.status,
        )
        leading = (f"update_{kind}", blocks(len(rows), ROWS_PER_BLOCK), *shared)
        sums = (pipeline.moments, pipeline.masses, None, None)

        # Bound on demand, so that a variant is compiled only if a step has a viewer's rules, depths or
        # a regulariser.
        def project(viewer: bool) -> Call:
            return frame.kernels(row_kernels, viewer).bind(*projecting)

        def update(viewer: bool, depths: bool, regularised: bool) -> Call:
            kernels = frame.kernels(row_kernels, viewer).variant(DEPTHS=depths, REGULARISED=regularised)
            pointers = [None] * (depths + regularised * len(_VALUES))
            return kernels.bind(*leading, _with_pointers(bytes(_UPDATE.size), pointers), *sums)

        self.project, self.update = cache(project), cache(update)

    def _pack(self) -> bytes:
        """The bytes of the kernels' Rows struct."""
        rows, merged = self.rows, self.merged
        values = [
            value
            for model in (rows.gaussians, rows.first, rows.second)
            for value in (model.means, model.log_scales, model.quats, model.opacity_logits, model.sh)
        ]
        extras = (None,) * 3 if merged is None else (merged.terms, merged.sh_gaps, merged.weights)
        check_aligned(*values, *extras)
        sizes = struct.pack("4i", len(rows), self.offset, rows.gaussians.sh.shape[1], 0)
        return pack_pointers(*values, rows.last_step, *extras, self.grad_weights) + sizes


class _Pipeline:
    """The buffers and bound launches for one fixed set of rows."""

    def __init__(
        self,
        rows: Rows,
        merge: MergeRound | None,
        capacity: int,
        loss: LossKernels,
        field: FusedField | None,
        surroundings: Gaussians | None,
    ) -> None:
        self.model, self.merge, self.loss, self.field = rows.gaussians, merge, loss, field
        device, total = rows.gaussians.device, len(rows) + (len(merge) if merge else 0)
        moving, total = total, total + len(surroundings or ())
        self.frame = new_frame(device, total, capacity or MIN_CAPACITY + total, self.model.settings().surfels)
        self.moments = torch.zeros(total, self.frame.SUMS, device=device)
        self.masses = torch.zeros(total, device=device)
        self.grad_depths = torch.empty_like(self.masses)  # read only in a step that has written it
        self.gates = torch.ones(total, device=device) if merge else None
        self.image = self.grad_image = torch.empty(0, 0, 0, device=device)
        self.maps: tuple[Tensor, ...] = ()  # of surfels: their sums, then those sums' gradient
        self.groups = [_Group(self, rows, 0, None)]
        self.still = None
        if surroundings:  # only ever projected, so they need no optimiser state of their own
            held = Rows(surroundings, surroundings, surroundings, rows.last_step, rows.stats)
            self.still = _Group(self, held, moving, None)
        if merge:
            self.groups.append(_Group(self, merge.merged_rows, len(rows), merge.merged))
            deciding = (bytes(_DRAW.size), merge.decisions.state, merge.decisions.totals, merge.parents)
            grid = blocks(len(merge), DECISION_THREADS)
            self.sample = decision_kernels.bind("sample_gates", grid, DECISION_THREADS, *deciding, self.gates)
            self.decide = decision_kernels.bind(
                *("update_decisions", min(grid, DECISION_BLOCKS), DECISION_THREADS),
                *(self.frame.packed, *deciding, self.masses, None),
            )
        self.regularising = Regularising([group.rows.gaussians for group in self.groups])

    def queue(self, step: Step, loss: Tensor) -> None:
        """Queue one step, which adds its loss to `loss` [1]."""
        frame, merge, camera, model = self.frame, self.merge, step.camera, self.model
        if self.image.shape[1:] != (camera.height, camera.width):
            # Zeros, as a halted frame draws nothing and a user's loss still reads the image.
            self.image, self.grad_image = (loss.new_zeros(3, camera.height, camera.width) for _ in range(2))
            if frame.surfels:
                self.maps = loss.new_zeros(2, Maps.PLANES, camera.height, camera.width).unbind()
        settings = step.settings(model)
        view, viewer = pack_view(camera, settings, model.sh.shape[1]), settings.rules is not None

        if merge:
            draw = _DRAW.pack(len(merge), len(model), *merge.draw(step.number))
            self.sample(draw=draw)
        for group in self.groups:
            group.project(viewer)(view=view)
            if self.field:
                self.field.shade(frame, group.rows, group.offset, camera, group.merged)
        if self.still:
            blind = replace(camera, near=math.inf)
            self.still.project(viewer)(view=pack_view(blind, settings, 0) if step.alone else view)
        frame.build_lists(camera, step.background, settings.rules)
        frame.blend(self.image, self.maps[0] if self.maps else None)
        self.grad_image, grad_exposure = differentiate_image(
            step, self.image, self.loss.run, loss, self.grad_image
        )
        surface = self._differentiate_shape(step, loss)
        frame.blend_backward(self.image, self.grad_image, self.moments, self.masses, *surface)
        regularised = self._regularise(step, loss)

        if step.learn_exposure:
            step.learn_exposure(grad_exposure, loss.isfinite() & (frame.status[:1] == 0))  # and not halted
        if merge:
            self.decide(draw=draw, loss=loss)
        if self.field:
            self._update_field(self.field, step, loss)
        update = _UPDATE.pack(*step.rates, step.number, step.catch_up, step.beta2)
        depths = step.inverse_depth is not None and not self.maps
        update = _with_pointers(update, [*[self.grad_depths] * depths, *regularised])
        for group in self.groups:
            stats = pack_pointers(group.rows.stats if step.gather_stats and not merge else None)
            group.update(viewer, depths, bool(regularised))(view=view, update=update, loss=loss, stats=stats)

    def _regularise(self, step: Step, loss: Tensor) -> list[Tensor | None]:
        """Add the step's regulariser to `loss`, if it has one. Returns its gradient for each of _VALUES."""
        if step.regulariser is None:
            return []
        value, gradients = self.regularising.penalty(step.regulariser, step.number)
        if gradients:
            loss.add_(value)
        return [gradients.get(name) for name in _VALUES]

    def _differentiate_shape(self, step: Step, loss: Tensor) -> tuple[Tensor, ...]:
        """Add the surface's and the depth's losses to `loss`. Returns `maps` if they have a gradient."""
        surface = self.maps if step.normal_weight or step.distortion_weight else ()
        if surface:
            add_surface_loss(surface[0], step.camera, step.surface, step.mask, loss, surface[1])
        if step.inverse_depth is None:
            return surface
        gradient_of, near = partial(_add_depth_loss, step, loss), step.camera.near
        if not self.maps:
            self.frame.depth_pass(gradient_of, self.moments, self.masses, self.grad_depths)
        else:
            sums, grads = self.maps
            if not surface:
                grads.zero_()
            grads[Maps.NEARNESS] += gradient_of(sums[Maps.NEARNESS] / near) / near
        return self.maps

    def _update_field(self, field: FusedField, step: Step, loss: Tensor) -> None:
        for group in self.groups:
            field.backward(
                *(self.frame, group.rows, group.offset, group.merged, self.moments, self.masses),
                *(loss, step.number, step.rates.features, step.catch_up, group.grad_weights),
            )
        field.update(self.frame, loss, step.rates.field)


class FusedStepper:
    """Takes steps with the fused kernels."""

    STRIDE: ClassVar[int] = 100  # steps queued between looks at the GPU: the wait then costs well under 1%

    def __init__(
        self, device: torch.device, field: FieldOptimiser | None = None, surroundings: Gaussians | None = None
    ) -> None:
        self._surroundings = surroundings  # drawn, but held still
        self.capacity = 0  # list entries that have sufficed so far
        self._loss = LossKernels(device)
        self._field = FusedField(field) if field else None

    def run(
        self, rows: Rows, merge: MergeRound | None, numbers: range, plan: Callable[[int], Step]
    ) -> Outcome:
        """Take the steps `plan(number)`, inside the round `merge` if there is one."""
        pipeline = _Pipeline(rows, merge, self.capacity, self._loss, self._field, self._surroundings)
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
