"""The user's regulariser: the fused step against the autograd step, and that against torch's Adam."""

from dataclasses import replace

import pytest
import torch

import splatmerge
from examples import ideas
from splatmerge.kernels.adam import EPSILON
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.primitives import FLAT_LOG_SCALE, SURFEL
from splatmerge.scene.rows import Rows
from splatmerge.training.regulariser import Regularising
from splatmerge.training.step import AutogradStepper
from splatmerge.utils.errors import UserError
from tests.runs import RATES, fused_stepper, pictures_of, some_round, steps_over
from tests.scenes import random_gaussians, relative_error, ring_cameras
from tests.small_scene import small_model, write_scene
from tests.test_step import assert_rows_agree

HIDDEN = 20  # rows that no view shows


@pytest.fixture(scope="module")
def views():
    return pictures_of(random_gaussians(150, seed=9), ring_cameras(4, 40, 30, distance=2.0))


def model(sh_degree=3):
    start = random_gaussians(300, sh_degree=sh_degree, scale=0.07)
    start.means[:HIDDEN, 1] += 50
    return start


def opacity(gaussians, step):
    return 0.1 * gaussians.opacity_logits.sigmoid().mean()


def everything(gaussians, step):
    """It sits out one step, and reaches the colours in the last two."""
    if step == 2:
        return 0
    values = [value for name, value in gaussians.tensors().items() if name != "sh" or step > 2]
    return sum(0.05 * value.sin().mean() for value in values)


@pytest.mark.parametrize(
    ("regulariser", "stored", "pairs", "settings"),
    [
        (opacity, 3, 0, {"gather_stats": True}),
        (opacity, 3, 150, {}),
        (everything, 3, 150, {"sh_degree": 1}),
        (everything, 1, 0, {"catch_up": False, "depth_weight": 0.1}),
    ],
    ids=["plain", "round", "colours", "depths"],
)
def test_fused_steps_equal_autograd_steps(step_device, views, regulariser, stored, pairs, settings):
    sides = []
    for device, stepper in ((step_device, fused_stepper(step_device)), ("cpu", AutogradStepper())):
        rows = Rows.fresh(model(stored).to(device))
        merge = some_round(rows, pairs, 40) if pairs else None
        start = merge and merge.merged.base.copy("cpu")
        depth = {"inverse_depth": torch.ones(30, 40, device=device)} if "depth_weight" in settings else {}
        plan = steps_over(views.to(device), regulariser=regulariser, **settings, **depth)
        sides.append((stepper.run(rows, merge, range(1, 5), plan), rows, merge))
    (outcome, fused, actual), (wanted, plain, expected) = sides
    assert outcome.losses == pytest.approx(wanted.losses, rel=1e-3) and not outcome.rejected_rows
    assert_rows_agree(fused, plain, model(stored))
    assert relative_error(fused.stats, plain.stats) < 0.02 or not plain.stats.any()
    assert (fused.gaussians.opacity_logits.cpu() != model(stored).opacity_logits).all()
    if pairs:
        assert_rows_agree(actual.merged_rows, expected.merged_rows, start)
        assert (actual.merged.base.opacity_logits.cpu() != start.opacity_logits).all()
        assert relative_error(actual.merged.weights[:, 1], expected.merged.weights[:, 1]) < 5e-3


def test_rows_out_of_view_follow_torchs_adam(views):
    rows, own = Rows.fresh(model()), model()
    AutogradStepper().run(rows, None, range(1, 5), steps_over(views, regulariser=opacity))
    adam = torch.optim.Adam([own.opacity_logits.requires_grad_()], RATES.opacity_logits, eps=EPSILON)
    for step in range(1, 5):
        adam.zero_grad()
        opacity(own, step).backward()
        adam.step()
    torch.testing.assert_close(rows.gaussians.opacity_logits[:HIDDEN], own.opacity_logits.detach()[:HIDDEN])
    assert not rows.last_step[:HIDDEN].any() and rows.gaussians.sh[:HIDDEN].equal(own.sh[:HIDDEN])


@pytest.mark.parametrize("name", ["log_scales", "sh"])
def test_a_row_with_an_infinite_gradient_and_a_step_with_an_infinite_value_are_refused(
    step_device, views, name
):
    def faulty(gaussians, step):
        values = getattr(gaussians, name)[[0, -1]]
        return (values - values.detach()).sqrt().sum() + (torch.inf if step == 2 else 0)

    for device, stepper in ((step_device, fused_stepper(step_device)), ("cpu", AutogradStepper())):
        rows = Rows.fresh(model().to(device))
        outcome = stepper.run(rows, None, range(1, 3), steps_over(views.to(device), regulariser=faulty))
        assert (outcome.rejected_rows, outcome.losses[1]) == (2, torch.inf) and rows.last_step.max() == 1
        assert getattr(rows.gaussians, name).cpu()[[0, -1]].equal(getattr(model(), name)[[0, -1]])


def test_it_sees_one_model_of_which_only_what_it_reads_is_joined():
    parts, seen = [replace(small_model(n), primitive=SURFEL).flattened() for n in (5, 3)], {}

    def regulariser(gaussians, step):
        value = gaussians.log_scales.sum() / len(gaussians)
        seen.update(degree=gaussians.sh_degree, device=gaussians.device, joined=[*gaussians.read])
        seen.update(part=gaussians.select(torch.tensor([6])))
        return value

    value, gradients = Regularising(parts).penalty(regulariser, 1)
    assert (seen["degree"], seen["device"].type, seen["joined"]) == (1, "cpu", ["log_scales"])
    assert type(seen["part"]) is Gaussians and seen["part"].means.equal(parts[1].means[1:2])
    assert gradients.keys() == {"log_scales"} and value < FLAT_LOG_SCALE
    assert gradients["log_scales"].tolist() == [[1 / 8, 1 / 8, 0]] * 8


@pytest.mark.parametrize(
    ("regulariser", "message"),
    [
        (lambda gaussians, step: gaussians.means.mean().item(), "returned a float"),
        (lambda gaussians, step: gaussians.opacity_logits, r"of shape \[5\]"),
        (lambda gaussians, step: gaussians.means.detach().mean(), "has no gradient"),
    ],
)
def test_a_wrong_regulariser_is_refused(regulariser, message):
    with pytest.raises(UserError, match=message):
        Regularising([small_model(5)]).penalty(regulariser, 1)


def test_the_example_thins_a_merge_by_its_weight(tmp_path):
    data = splatmerge.load_scene(write_scene(tmp_path, small_model(), views=4))
    plain, thinned = (
        splatmerge.merge(
            small_model(), data, keep=0.8, iterations=10, regulariser=ideas.sparse, params={"weight": weight}
        ).model
        for weight in (0, 10)
    )
    assert thinned.opacity_logits.mean() < plain.opacity_logits.mean() - 0.2
