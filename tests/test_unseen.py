"""Without photos, what the views miss may get coarser, but neither opens nor drifts."""

import math

import pytest
import torch

from splatmerge.evaluation.quality import evaluate
from splatmerge.evaluation.renders import Renders, are_renders, layer_of
from splatmerge.merging.unseen import evened
from splatmerge.options.merge import MERGE_DEFAULTS, MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.photo_free.teacher import position_rates
from splatmerge.rendering import BLACK
from splatmerge.scene.gaussians import Gaussians, joined
from splatmerge.scene.views import Chain, sample_views
from splatmerge.training.fused_step import FusedStepper
from splatmerge.training.loop import finish
from splatmerge.training.merge_plan import start_merging
from splatmerge.training.step import AutogradStepper
from tests.runs import pictures_of
from tests.scenes import look_at

CPU = torch.device("cpu")
SIDE = 24  # Gaussians along a wall


def wall(z, seed=0):
    """An opaque, mottled square of side 2 across the z axis."""
    random, count, line = torch.Generator().manual_seed(seed), SIDE**2, torch.linspace(-1, 1, SIDE)
    means = torch.cartesian_prod(line, line, torch.tensor([float(z)]))
    means += torch.tensor([0.01, 0.01, 0.03]) * torch.randn(count, 3, generator=random)
    return Gaussians(
        means,
        torch.tensor([1.4 / SIDE, 1.4 / SIDE, 0.004]).log().repeat(count, 1),
        torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        torch.full((count,), 3.0),
        (4 * means[:, None, :1] + seed).sin() + 0.3 * torch.randn(count, 1, 3, generator=random),
    )


def facing(z, distance):
    """Cameras on the wall at `z`, from `distance` along the axis."""
    places = [(0.2 * math.cos(turn), 0.2 * math.sin(turn), z + distance) for turn in range(4)]
    return [look_at(place, 32, 32, target=(0, 0, z)) for place in places]


def merging(model, views, steps, strategy, rounds=2):
    rates = position_rates(model, views)
    by_size = rates.pop("position_lr_by_size")
    options = MergeOptions(keep=(0.3,), strategy=strategy, merge_rounds=rounds, position_lr_by_size=by_size)
    optimization = OptimizationOptions(
        **MERGE_DEFAULTS | rates | {"iterations": steps}, random_background=True
    )
    return start_merging(model.copy(), views, options, optimization)


def merged(model, cameras, steps, strategy):
    loop = merging(model, Renders(model, cameras, CPU), steps, strategy)
    finish(loop, "merge")
    return loop.gaussians


@pytest.mark.parametrize("strategy", ["learned", "closed_form", "instant", "prune"])
def test_a_wall_behind_every_camera_stays_closed(strategy):
    model, behind = joined((wall(0), wall(3, seed=1))), facing(3, -1.2)[0]
    assert layer_of(behind, model)[3].min() > 0.9
    result = merged(model, facing(0, 1.5), 20, strategy)
    assert layer_of(behind, result)[3].min() > 0.7


def test_evening_narrows_the_gap_between_neighbourhoods_and_keeps_the_ranking_within_each():
    random = torch.Generator().manual_seed(0)
    means, own = torch.rand(2, 8000, 3, generator=random)
    near = torch.arange(8000) % 2 == 0
    seen = (0.1 + own[:, 0]) * torch.where(near, 100, 1)
    scores = evened(means + 5 * near[:, None], seen, torch.full((8000,), 1e-3))
    assert 2 < scores[near].median() / scores[~near].median() < 10
    assert torch.corrcoef(torch.stack((scores[near], seen[near])))[0, 1] > 0.95


def test_an_opaque_bush_does_not_swell():
    random = torch.Generator().manual_seed(0)
    bush = wall(0)
    bush.means = torch.nn.functional.normalize(torch.randn(len(bush), 3, generator=random)) * 0.4
    bush.means *= torch.rand(len(bush), 1, generator=random) ** (1 / 3)
    bush.log_scales = torch.full_like(bush.log_scales, math.log(0.04))
    cameras = facing(0, 2.5)
    before, after = (layer_of(cameras[0], m)[3].mean() for m in (bush, merged(bush, cameras, 0, "instant")))
    assert after / before == pytest.approx(1, abs=0.1)


def test_steps_on_the_front_of_a_wall_do_not_spoil_its_back():
    model = joined((wall(0), wall(-0.2, seed=1)))
    front, back = facing(0, 1.4), facing(-0.2, -1.5)
    before, after = (merged(model, front, steps, "instant") for steps in (0, 120))
    seen, unseen = Renders(model, front, CPU), Renders(model, back, CPU)
    assert evaluate(after, seen, BLACK).psnr > evaluate(before, seen, BLACK).psnr + 0.5
    assert evaluate(after, unseen, BLACK).psnr > evaluate(before, unseen, BLACK).psnr - 0.5


@pytest.mark.parametrize(
    ("distance", "rounds", "photos"), [(0.6, 1, False), (0.6, 2, False), (0.6, 1, True), (4.0, 1, False)]
)
def test_the_learned_strategy_learns_whatever_the_views_and_rounds(distance, rounds, photos):
    model, cameras = wall(0), facing(0, distance)
    views = pictures_of(model, cameras) if photos else Renders(model, cameras, CPU)
    loop = merging(model, views, 20, "learned", rounds)
    loop.advance(1)
    assert loop.plan.stage.round is not None


def test_a_resumed_stage_goes_on_as_it_began():
    model = wall(0)
    place, whole = (merging(model, Renders(model, facing(0, d), CPU), 20, "learned") for d in (0.6, 4.0))
    assert place.plan.stage.rates(1).opacity_logits < whole.plan.stage.rates(1).opacity_logits
    whole.plan.load_state_dict(place.plan.state_dict())
    assert place.plan.stage.rates(1).opacity_logits == whole.plan.stage.rates(1).opacity_logits


def test_renders_are_told_from_photos_through_selections_and_chains():
    model, cameras = wall(0), facing(0, 2.0)
    own, photos = Renders(model, cameras, CPU), pictures_of(model, cameras)
    assert are_renders(sample_views(Chain(own, own, cameras * 2), 3))
    assert not are_renders(sample_views(Chain(own, photos, cameras * 2), 3))
    assert not are_renders(photos)


def test_the_kernels_learn_a_round_on_renders_as_the_plain_step_does(kernel_device):
    model, cameras = wall(0).select(torch.arange(0, SIDE**2, 4)), facing(0, 1.0)
    losses = []
    for device, stepper in ((kernel_device, FusedStepper(kernel_device)), (CPU, AutogradStepper())):
        loop = merging(model.to(device), Renders(model.to(device), cameras, device), 40, "learned")
        loop.stepper = stepper
        losses.append([loop.advance(step).loss for step in range(1, 9)])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
