"""A loss that the user wrote, on the fused step and on the autograd step."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from splatmerge.kernels.fused_loss.plain import ssim
from splatmerge.options.merge import MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.scene.cameras import composite
from splatmerge.scene.rows import Rows
from splatmerge.training.field_step import FieldOptimiser
from splatmerge.training.loop import Setup
from splatmerge.training.merge_plan import start_merging
from splatmerge.training.step import AutogradStepper
from splatmerge.training.user_loss import loss_and_gradient
from splatmerge.utils.errors import UserError
from tests.runs import fused_stepper, pictures_of, some_round, steps_over, with_field
from tests.scenes import random_gaussians, relative_error, ring_cameras

BLACK = (0.0, 0.0, 0.0)
WAITING = {"item", "tolist", "cpu", "__bool__", "__float__", "tensor", "new_tensor"}  # reads and uploads


@pytest.fixture(scope="module")
def views():
    return pictures_of(random_gaussians(150, seed=9), ring_cameras(2, 32, 24, distance=2.0))


def red_error(image, target):
    return (image - target)[0].square().mean()


def trained(views, device, fused, loss, kind="plain"):
    """The losses of two steps, and Adam's first moments after them."""
    model = random_gaussians(100, scale=0.1)
    rows = Rows.fresh((with_field(model, "add") if kind == "field" else model).to(device))
    merge = some_round(rows, 30, 10) if kind == "round" else None
    field = FieldOptimiser(rows.gaussians.field) if kind == "field" else None
    stepper = fused_stepper(device, field) if fused else AutogradStepper(field=field)
    with torch.no_grad():
        losses = stepper.run(rows, merge, range(1, 3), steps_over(views.to(device), loss=loss)).losses
    moments = {name: value for name, value in rows.first.tensors().items() if value.numel()}
    moments |= {"weights": merge.merged.weights[:, 1]} if merge else {}
    return losses, moments | (field.state_dict() if field else {})


@pytest.mark.parametrize("kind", ["plain", "round", "field"])
def test_the_fused_step_follows_a_users_loss_as_the_autograd_step_does(step_device, views, kind):
    losses, moments = trained(views, step_device, True, red_error, kind)
    expected_losses, expected = trained(views, torch.device("cpu"), False, red_error, kind)
    tolerance = 0.05 if kind == "field" else 5e-3  # the field's kernels run at reduced precision
    assert losses == pytest.approx(expected_losses, rel=tolerance)
    for name, moment in moments.items():
        assert moment.any() and relative_error(moment, expected[name]) < tolerance, name
    if kind != "field":
        assert not moments["sh"][..., 1:].any(), "only red is in this loss"


@pytest.mark.parametrize("fused", [True, False])
def test_our_loss_written_by_a_user_trains_as_ours_does(kernel_device, views, fused):
    def written(image, target):
        return 0.8 * (image - target).abs().mean() + 0.2 * (1 - ssim(image, target))

    (losses, moments), (expected_losses, expected) = (
        trained(views, kernel_device, fused, loss) for loss in (written, None)
    )
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert all(relative_error(moments[name], expected[name]) < 1e-3 for name in expected)


@pytest.mark.parametrize("channels", [3, 4])
def test_the_loss_gets_a_clamped_render_and_the_composited_photo_without_a_wait(channels):
    random, seen, operations = torch.Generator().manual_seed(0), [], set()
    image, background = 2 * torch.rand(3, 6, 5, generator=random) - 0.5, (0.1, 0.5, 0.9)
    target = torch.randint(256, (6, 5, channels), generator=random).byte()
    weight = torch.ones(1, 1, requires_grad=True)  # as in a perceptual network

    def loss(*pair):
        seen.extend(pair)
        return weight * pair[0].sum()

    class Listing(TorchFunctionMode):
        def __torch_function__(self, operation, types, args=(), kwargs=None):
            operations.add(operation.__name__)
            return operation(*args, **kwargs or {})

    with Listing():
        value, gradient = loss_and_gradient(loss, image, target, background)
    assert torch.equal(seen[0], image.clamp(0, 1)) and seen[1].is_contiguous()
    assert torch.allclose(seen[1], composite(target, background), atol=1e-6)
    assert value == image.clamp(0, 1).sum() and torch.equal(gradient, (image == seen[0]).float())
    assert weight.grad is None
    assert "clamp" in operations and not operations & WAITING


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda image, target: (image - target).abs(), r"shape \[3, 4, 4\]"),
        (lambda image, target: (image - target).abs().mean().item(), "returned a float"),
        (lambda image, target: (image.mean(), {}), "returned a tuple"),
        (lambda image, target: (image > target).sum(), "torch.int64"),
        (lambda image, target: image.detach().mean(), "no gradient"),
        (lambda image, target: target.mean() * torch.ones((), requires_grad=True), "no gradient"),
    ],
)
def test_a_loss_that_is_no_differentiable_scalar_is_refused(loss, message):
    with pytest.raises(UserError, match=message):
        loss_and_gradient(loss, torch.rand(3, 4, 4), torch.zeros(4, 4, 3, dtype=torch.uint8), BLACK)


@pytest.mark.parametrize("fused", [True, False])
def test_a_gradient_that_is_not_finite_skips_the_step(kernel_device, views, fused):
    def root_of_zero(image, target):
        return red_error(image, target) + (0 * image[:, :8]).sqrt().mean()

    losses, moments = trained(views, kernel_device, fused, root_of_zero)
    assert torch.tensor(losses).isnan().all() and not any(moment.any() for moment in moments.values())


def test_a_merge_takes_the_loss_from_its_setup(views):
    model = random_gaussians(100, scale=0.1)
    options, optimization = MergeOptions(keep=0.5, strategy="prune"), OptimizationOptions(iterations=10)
    setup = Setup(loss=lambda image, target: 7 + 0 * image.sum())
    loop = start_merging(replace(model), views, options, optimization, setup)
    while not loop.done:
        assert loop.advance(10).loss == 7
    assert loop.count == 50
