"""The fused step against the autograd step, and both against torch's Adam."""

from dataclasses import replace

import pytest
import torch

from splatmerge.kernels.adam import EPSILON, Rates, adam_update
from splatmerge.kernels.rasterizer.interface import Rules
from splatmerge.rendering.viewers import VIEWERS
from splatmerge.scene.gaussians import Look
from splatmerge.scene.primitives import SURFEL
from splatmerge.scene.rows import Rows
from splatmerge.training.field_step import FieldOptimiser
from splatmerge.training.fused_step import FusedStepper
from splatmerge.training.merge_stage import turn_moments
from splatmerge.training.step import AutogradStepper, move_along_axes
from splatmerge.utils.geometry import quats_to_matrices
from tests.runs import RATES, fused_stepper, pictures_of, some_round, steps_over, with_field
from tests.scenes import random_gaussians, relative_error, ring_cameras


@pytest.fixture(scope="module")
def views():
    return pictures_of(random_gaussians(150, seed=9), ring_cameras(4, 40, 30, distance=2.0))


def model(sh_degree=3, antialiased=False):
    return replace(random_gaussians(400, sh_degree=sh_degree, scale=0.07), antialiased=antialiased)


def assert_rows_agree(actual, expected, start):
    """First moments are sums of gradients, so they are held more tightly than Adam's normalised steps."""
    assert (actual.last_step.cpu() != expected.last_step).float().mean() < 0.01
    for name, before in start.tensors().items():
        assert relative_error(getattr(actual.first, name), getattr(expected.first, name)) < 5e-3, name
        assert relative_error(getattr(actual.second, name), getattr(expected.second, name)) < 5e-3, name
        moved = getattr(actual.gaussians, name).cpu() - before
        assert relative_error(moved, getattr(expected.gaussians, name) - before) < 0.03, name


@pytest.mark.parametrize(
    ("stored", "antialiased", "settings"),
    [
        (3, False, {}),
        (3, True, {"sh_degree": 2, "catch_up": False}),
        (2, False, {"beta2": 0.9}),
        (2, False, {"rms_share": 0.7}),
        (0, False, {"rates": RATES._replace(means_by_size=0)}),
    ],
)
def test_fused_steps_equal_autograd_steps(step_device, views, stored, antialiased, settings):
    fused, plain = (
        Rows.fresh(model(stored, antialiased).to(step_device)),
        Rows.fresh(model(stored, antialiased)),
    )
    numbers, settings = range(1, 6), settings | {"gather_stats": True}
    actual = fused_stepper(step_device).run(
        fused, None, numbers, steps_over(views.to(step_device), **settings)
    )
    expected = AutogradStepper().run(plain, None, numbers, steps_over(views, **settings))
    assert actual.losses == pytest.approx(expected.losses, rel=1e-3)
    assert 0 < (plain.last_step < 5).sum() < len(plain), "some rows must have steps to catch up on"
    assert_rows_agree(fused, plain, model(stored))
    assert relative_error(fused.stats[:, 0], plain.stats[:, 0]) < 5e-3
    assert relative_error(fused.stats[:, 1], plain.stats[:, 1]) < 0.02


@pytest.mark.parametrize("rules", [{"quota": 40, "alone": 50}, {"quota": None, "price": 1e-4}], ids=str)
def test_fused_round_equals_autograd_round(step_device, views, rules):
    fused, plain = Rows.fresh(model().to(step_device)), Rows.fresh(model())
    actual, expected = some_round(fused, 120, **rules), some_round(plain, 120, **rules)
    for merge in (actual, expected):  # away from the starting weights, where the core is the identity
        merge.merged.weights[:, 0] += torch.linspace(-1, 1, 120, device=merge.parents.device)
    start, weights = expected.merged.base.map(torch.clone), expected.merged.weights.clone()
    outcome = fused_stepper(step_device).run(
        fused, actual, range(1, 6), steps_over(views.to(step_device), beta2=0.99)
    )
    wanted = AutogradStepper().run(plain, expected, range(1, 6), steps_over(views, beta2=0.99))
    assert outcome.losses == pytest.approx(wanted.losses, rel=1e-3)
    assert_rows_agree(fused, plain, model())
    assert_rows_agree(actual.merged_rows, expected.merged_rows, start)
    assert relative_error(actual.merged.weights[:, 1], expected.merged.weights[:, 1]) < 5e-3
    assert relative_error(actual.merged.weights.cpu() - weights, expected.merged.weights - weights) < 0.03
    for column in range(4):
        assert relative_error(actual.decisions.state[:, column], expected.decisions.state[:, column]) < 0.01


@pytest.mark.parametrize(("stored", "pairs"), [(3, 120), (1, 0)])
def test_fused_steps_by_viewers_rules_equal_autograd_steps(step_device, views, stored, pairs):
    strict = Look(0.1, True, Rules(6.0, True, True, 0.2, 0.9, 5.0, False, 0.9, True))
    looks = (strict, VIEWERS["babylon"].look, None, VIEWERS["spark"].look, strict)
    start, sides = model(stored), []
    start.sh[:, 0] *= 3  # many colours are clamped
    for device, stepper in ((step_device, fused_stepper(step_device)), ("cpu", AutogradStepper())):
        rows, steps = Rows.fresh(start.copy(device)), steps_over(views.to(device))
        merge = some_round(rows, pairs, 40) if pairs else None
        outcome = stepper.run(rows, merge, range(1, 6), lambda n, s=steps: replace(s(n), look=looks[n - 1]))
        sides.append((outcome.losses, rows, merge))
    (losses, fused, actual), (wanted, plain, expected) = sides
    assert losses == pytest.approx(wanted, rel=1e-3)
    assert_rows_agree(fused, plain, start)
    if pairs:
        assert relative_error(actual.merged_rows.first.sh, expected.merged_rows.first.sh) < 5e-3
        assert relative_error(actual.merged.weights[:, 1], expected.merged.weights[:, 1]) < 5e-3
        assert relative_error(actual.decisions.state[:, 1], expected.decisions.state[:, 1]) < 0.01


@pytest.mark.parametrize("pairs", [0, 60])
def test_surroundings_are_drawn_and_held_still(step_device, views, pairs):
    around, results = random_gaussians(100, seed=5, scale=0.1), []
    for stepper, device in (
        (fused_stepper(step_device, surroundings=(held := around.copy(step_device))), step_device),
        (AutogradStepper(surroundings=around), "cpu"),
        (AutogradStepper(), "cpu"),
    ):
        rows, steps = Rows.fresh(model().to(device)), steps_over(views.to(device))
        merge = some_round(rows, pairs, 20) if pairs else None
        outcome = stepper.run(rows, merge, range(1, 5), lambda n, s=steps: replace(s(n), alone=n % 2 == 1))
        results.append((rows, outcome.losses))
    (fused, actual), (plain, expected), (_, bare) = results
    assert actual == pytest.approx(expected, rel=1e-3)
    assert expected[0] == bare[0] and expected[1] != pytest.approx(bare[1], rel=0.01)
    assert_rows_agree(fused, plain, model())
    assert all(torch.equal(getattr(held, name).cpu(), value) for name, value in around.tensors().items())


@pytest.mark.parametrize(
    ("in_round", "settings"),
    [
        (False, {"gather_stats": True}),
        (False, {"normal_weight": 0.5, "distortion_weight": 100.0, "mask": True}),
        (True, {"normal_weight": 0.5, "depth_ratio": 0.3}),
    ],
    ids=str,
)
def test_fused_surfel_steps_equal_autograd_steps(kernel_device, views, in_round, settings):
    start, sides = replace(random_gaussians(150, scale=0.12), primitive=SURFEL).flattened(), []
    mask = torch.rand(30, 40, generator=torch.Generator().manual_seed(0)) < 0.8
    for device, stepper in ((kernel_device, FusedStepper(kernel_device)), ("cpu", AutogradStepper())):
        rows = Rows.fresh(start.copy(device))
        merge = some_round(rows, 40, 15) if in_round else None
        plan = steps_over(
            views.to(device), **settings | {"mask": mask.to(device) if "mask" in settings else None}
        )
        sides.append((stepper.run(rows, merge, range(1, 3), plan).losses, rows, merge))
    (losses, fused, actual), (wanted, plain, expected) = sides
    assert losses == pytest.approx(wanted, rel=1e-3)
    assert_rows_agree(fused, plain, start)
    assert relative_error(fused.stats, plain.stats) < 5e-3
    assert torch.equal(fused.gaussians.log_scales[:, 2].cpu(), start.log_scales[:, 2])
    if in_round:
        assert relative_error(actual.merged_rows.first.quats, expected.merged_rows.first.quats) < 5e-3
        assert relative_error(actual.merged.weights[:, 1], expected.merged.weights[:, 1]) < 5e-3
        assert relative_error(actual.decisions.state[:, 1], expected.decisions.state[:, 1]) < 0.01


def test_an_overflow_regrows_and_redoes_the_step(kernel_device, views):
    wide = pictures_of(random_gaussians(20), ring_cameras(1, 96, 80))
    mixed = replace(
        views, cameras=[*views.cameras[:3], *wide.cameras], images=[*views.images[:3], *wide.images]
    )
    results = []
    for capacity in (1000, 100_000):
        rows, stepper = Rows.fresh(model().to(kernel_device)), FusedStepper(kernel_device)
        merge, stepper.capacity = some_round(rows, 60, 20), capacity
        losses = stepper.run(rows, merge, range(1, 6), steps_over(mixed.to(kernel_device))).losses
        results.append((torch.tensor(losses), rows.first.means, merge.decisions.logits))
        assert stepper.capacity > 1000
    for cramped, roomy in zip(*results, strict=True):
        assert relative_error(cramped, roomy) < 2e-3


@pytest.mark.parametrize("fused", [True, False])
def test_a_non_finite_loss_changes_nothing(step_device, views, fused):
    rows, good = Rows.fresh(model().to(step_device)), steps_over(views.to(step_device))
    stepper = fused_stepper(step_device) if fused else AutogradStepper()
    outcome = stepper.run(rows, None, range(1, 3), lambda n: replace(good(n), background=(torch.nan, 0, 0)))
    assert torch.tensor(outcome.losses).isnan().all()
    for name, value in model().tensors().items():
        assert torch.equal(getattr(rows.gaussians, name).cpu(), value)
        assert not getattr(rows.first, name).any()


@pytest.mark.parametrize("fused", [True, False])
def test_an_overflowing_gradient_is_refused_and_counted(step_device, views, fused):
    rows = Rows.fresh(model().to(step_device))
    stepper = fused_stepper(step_device) if fused else AutogradStepper()
    outcome = stepper.run(rows, None, range(1, 2), steps_over(views.to(step_device), ssim_weight=1e25))
    assert outcome.rejected_rows > 0
    for held in (rows.gaussians, rows.first, rows.second):
        assert all(value.isfinite().all() for value in held.tensors().values())


@pytest.mark.parametrize("beta2", [0.999, 0.95])
def test_catching_up_lands_where_dense_adam_does(beta2):
    generator = torch.Generator().manual_seed(0)
    dense = torch.zeros(50, 2, requires_grad=True)
    optimiser = torch.optim.Adam([dense], lr=0.01, betas=(0.9, beta2), eps=EPSILON)
    start = 20_000  # past the bias correction, which the catch-up takes at its own step
    optimiser.state[dense] = {
        "step": torch.tensor(float(start)),
        "exp_avg": torch.zeros(50, 2),
        "exp_avg_sq": torch.zeros(50, 2),
    }
    lazy, first, second, last = *torch.zeros(3, 50, 2), torch.full((50,), start)
    for step in range(start + 1, start + 41):
        seen = (torch.rand(50, generator=generator) < 0.2) | (step == start + 40)
        dense.grad = torch.randn(50, 2, generator=generator) * seen[:, None]
        optimiser.step()
        adam_update(
            lazy,
            first,
            second,
            dense.grad,
            seen * (step - last),
            Rates(*[0.01] * 6).corrected(step, beta2).means,
            beta2=beta2,
        )
        last[seen] = step
    assert relative_error(lazy, dense) < 1e-4


@pytest.mark.parametrize("method", ["baseline", "add", "cat"])
@pytest.mark.parametrize("in_round", [False, True])
def test_fused_field_steps_equal_autograd_steps(kernel_device, views, method, in_round):
    """The kernels run the MLP at reduced precision, hence the wide tolerances."""
    results = []
    for device, fused in ((kernel_device, True), (torch.device("cpu"), False)):
        rows = Rows.fresh(with_field(random_gaussians(100), method).to(device))
        merge, optimiser = (
            some_round(rows, 30, 10) if in_round else None,
            FieldOptimiser(rows.gaussians.field),
        )
        stepper = FusedStepper(device, optimiser) if fused else AutogradStepper(field=optimiser)
        stepper.run(rows, merge, range(1, 3), steps_over(views.to(device)))
        moments = [*optimiser.state_dict().values(), *rows.first.tensors().values()]
        moments += [merge.merged.weights[:, 1], *merge.merged_rows.first.tensors().values()] if merge else []
        results.append([moment for moment in moments if moment.numel()])
    for actual, expected in zip(*results, strict=True):
        assert expected.any() and relative_error(actual, expected) < 0.05


def test_a_first_step_moves_each_gaussian_by_a_share_of_its_width_on_each_axis():
    rows, camera = Rows.fresh(model()), ring_cameras(1, 40_000, 30_000)[0]  # pixels too small to widen any
    grad = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    rates = Rates(*[0] * 6, means_by_size=0.1).corrected(1, 0.99)
    move_along_axes(rows, grad, torch.ones(400), camera, rates, 0.99)
    axes = quats_to_matrices(model().quats)
    moved, pull = ((vector[:, None] @ axes)[:, 0] for vector in (rows.gaussians.means - model().means, grad))
    assert relative_error(moved, -0.1 * model().log_scales.exp() * pull.sign()) < 1e-3


def test_turned_moments_are_those_gathered_along_own_axes():
    grad = torch.zeros(400, 3).index_fill(1, torch.tensor(1), 2.0)  # on one axis, so no covariance is lost
    world, own, gaps = Rows.fresh(model()), Rows.fresh(model()), torch.ones(400)
    adam_update(world.gaussians.means, world.first.means, world.second.means, grad, gaps, 0.0)
    turn_moments(world)
    move_along_axes(own, grad, gaps, ring_cameras(1)[0], RATES, 0.999)
    assert relative_error(world.first.means, own.first.means) < 1e-5
    assert relative_error(world.second.means, own.second.means) < 1e-5
