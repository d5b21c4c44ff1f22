"""A training step, a render, a scoring pass and a step inside a round, beside the installed peers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scripts.benchmarks.floor import step_floor
from scripts.benchmarks.measure import kernel_milliseconds, milliseconds, peak_gigabytes
from scripts.benchmarks.peers import installed_peers
from scripts.benchmarks.peers.base import Peer
from scripts.benchmarks.peers.reference import DISTORTION_WEIGHT, NORMAL_WEIGHT, SurfelReference
from scripts.benchmarks.surfel_parity import surfel_differences
from splatmerge.evaluation.quality import psnr
from splatmerge.kernels.adam import Rates
from splatmerge.kernels.rasterizer import rasterize
from splatmerge.merging.round import MergeRound
from splatmerge.merging.score import score
from splatmerge.merging.strategies import Request, learned
from splatmerge.options.field import FieldOptions
from splatmerge.options.merge import MergeOptions
from splatmerge.rendering import BLACK, activate, render
from splatmerge.scene.cameras import Views, camera_extent, composite
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.training.colour_model import with_new_field
from splatmerge.training.densify import sort_in_space
from splatmerge.training.field_step import FieldOptimiser
from splatmerge.training.step import AutogradStepper, Step
from splatmerge.training.steppers import fastest_stepper
from splatmerge.training.user_loss import Loss

MIN_AGREEMENT = 50.0  # dB; a peer that is further from our image is drawing something else
PASSES = 2  # over the views in one timed run of fused steps: about as many as the loop queues at once
ROUND_SHARE = 0.3  # of the rows to remove: enough that every row is in a pair, the slowest case

Figures = dict[str, Any]


def _final_rates(views: Views) -> Rates:
    """The reference's rates at the end of training, so that the model stays much as it is."""
    return Rates(1.6e-6 * camera_extent(views.cameras), 0.005, 0.001, 0.025, 0.0025, 0.000125, 0.05)


def _rows(model: Gaussians) -> Rows:
    rows = Rows.fresh(replace(model))
    sort_in_space(rows)  # copies the values
    return rows


def _steps(
    rows: Rows,
    merge: Any,
    views: Views,
    fused: bool,
    count: int,
    rates: Rates | None = None,
    loss: Loss | None = None,
) -> Callable[[], None]:
    """A function that takes `count` more steps, going round the views."""
    model, taken = rows.gaussians, 0
    field = FieldOptimiser(model.field) if model.field else None
    stepper = fastest_stepper(model, field) if fused else AutogradStepper(field=field)
    step_rates = rates or _final_rates(views)

    def plan(number: int) -> Step:
        view = number % len(views.cameras)
        return Step(
            *(number, views.cameras[view], views.image(view), BLACK, step_rates.corrected(number)),
            loss=loss,
            normal_weight=NORMAL_WEIGHT,  # these two count for surfels only
            distortion_weight=DISTORTION_WEIGHT,
        )

    def work() -> None:
        nonlocal taken
        stepper.run(rows, merge, range(taken + 1, taken + count + 1), plan)
        taken += count

    return work


def _step_ms(
    rows: Rows, views: Views, fused: bool, rates: Rates | None = None, loss: Loss | None = None
) -> float:
    count = PASSES * len(views.cameras) if fused else len(views.cameras)
    return milliseconds(_steps(rows, None, views, fused, count, rates, loss), rows.gaussians.device, count)


def _l1(image: Tensor, target: Tensor) -> Tensor:
    """A loss as a user would write it."""
    return (image - target).abs().mean()


def _field_step_ms(model: Gaussians, views: Views) -> float:
    """The same shapes under a new `baseline` field. Only the field learns, or it would wreck them."""
    rows = _rows(with_new_field(model, FieldOptions(method="baseline"), views.cameras, 0))
    field = rows.gaussians.field
    return _step_ms(rows, views, not (field and field.per_pixel), Rates(0, 0, 0, 0, 0, 0, field=0.01))


def ours(model: Gaussians, views: Views) -> Figures:
    device, count = model.device, len(views.cameras)
    on_gpu, rows = device.type == "cuda", _rows(model)
    splats = activate(rows.gaussians)  # once, as a viewer would and as the peers do

    def renders() -> None:
        for camera in views.cameras:
            rasterize(splats, camera, model.settings())

    figures: Figures = {"render_ms": milliseconds(renders, device, count)}
    figures["score_ms"] = milliseconds(partial(score, rows.gaussians, views.cameras, BLACK), device, count)
    figures["step_ms"] = _step_ms(rows, views, True)
    figures["user_l1_step_ms"] = _step_ms(_rows(model), views, True, loss=_l1)
    figures["autograd_step_ms"] = _step_ms(_rows(model), views, False)
    if on_gpu:
        figures["step_gb"] = peak_gigabytes(lambda: _steps(_rows(model), None, views, True, count)(), device)
        figures["field_step_ms"] = _field_step_ms(model, views)
    if on_gpu and not model.primitive.flat:
        figures["floor"] = step_floor(model, views)
    return figures


def _round(model: Gaussians, views: Views) -> tuple[Rows, MergeRound]:
    """Rows, and a round on them that is long enough for every timed run."""
    count, rows = PASSES * len(views.cameras), _rows(model)
    request = Request(
        int(ROUND_SHARE * len(rows)),
        False,
        0,
        5 * count,
        views.cameras,
        BLACK,
        0,
        MergeOptions(),
        2 * len(rows),
    )
    merge = learned(rows, request)
    assert merge is not None
    return rows, merge


def in_a_round(model: Gaussians, views: Views) -> Figures:
    """A step of a round, and a plain step on a model made of the same N + M Gaussians."""
    (rows, merge), device, count = _round(model, views), model.device, PASSES * len(views.cameras)
    both = Rows.fresh(replace(rows.gaussians))
    both.rearrange(torch.arange(len(rows) + len(merge), device=device), merge.merged_rows)
    sort_in_space(both)
    figures: Figures = {
        "rendered_rows": len(both),
        "step_ms": milliseconds(_steps(rows, merge, views, True, count), device, count),
        "plain_step_ms": _step_ms(both, views, True),
    }
    return figures | {"ratio": figures["step_ms"] / figures["plain_step_ms"]}


def by_kernel(model: Gaussians, views: Views) -> Figures:
    """Each kernel's time in a plain step and in a step of a round."""
    count, cases = len(views.cameras), {"step": (_rows(model), None), "round": _round(model, views)}
    return {
        name: kernel_milliseconds(_steps(*case, views, True, count), count) for name, case in cases.items()
    }


def peer(kind: type[Peer], model: Gaussians, views: Views) -> Figures:
    """A peer's times, provided that its image agrees with ours."""
    device, count, rates = model.device, len(views.cameras), _final_rates(views)._asdict()
    instance = kind(model, rates)
    prepared = [instance.prepare(camera) for camera in views.cameras]
    expected = render(views.cameras[0], model).image.clamp(0, 1)
    figures: Figures = {"agreement_db": float(psnr(instance.render(prepared[0]).clamp(0, 1), expected))}
    if not figures["agreement_db"] >= MIN_AGREEMENT:
        return figures
    if isinstance(instance, SurfelReference):
        figures["differences"] = surfel_differences(instance, model, views.cameras[0])
    targets = [composite(views.image(index), BLACK) for index in range(count)]

    def renders() -> None:
        for view in prepared:
            instance.render(view)

    def steps() -> None:
        for view, target in zip(prepared, targets, strict=True):
            instance.step(view, target)

    figures["render_ms"] = milliseconds(renders, device, count)
    figures["step_ms"] = milliseconds(steps, device, count)
    figures["step_gb"] = peak_gigabytes(lambda: kind(model, rates).step(prepared[0], targets[0]), device)
    return figures


def compare(model: Gaussians, views: Views, with_peers: bool) -> Figures:
    """Everything for one model and one image size."""
    figures = {"splatmerge": ours(model, views)}
    if model.device.type == "cuda":
        figures["round"] = in_a_round(model, views)
        for name, kind in installed_peers(model.primitive).items() if with_peers else ():
            figures[name] = peer(kind, model, views)
    return figures
