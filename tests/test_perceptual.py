"""The perceptual term: its value and gradient, in both steps, and where in a run it acts."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import avg_pool2d
from torch.overrides import TorchFunctionMode

import splatmerge
import train_merge
from splatmerge.blocks import phases
from splatmerge.evaluation.vgg import read_vgg
from splatmerge.kernels.fused_loss.plain import box_blur
from splatmerge.options.merge import MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.options.recipes import WORK, Source, schedule
from splatmerge.scene.rows import Rows
from splatmerge.training import perceptual
from splatmerge.training.loop import Loop
from splatmerge.training.merge_plan import start_merging
from splatmerge.training.perceptual import PerceptualTerm, local_moments
from splatmerge.training.step import AutogradStepper
from tests.networks import write_narrow_vgg
from tests.runs import fused_stepper, pictures_of, some_round, steps_over
from tests.scenes import random_gaussians, relative_error, ring_cameras
from tests.small_scene import call, small_model, with_seeds, write_model, write_scene
from tests.test_resume import interrupted, result
from tests.test_user_loss import BLACK, WAITING, red_error
from tests.wide_scene import row_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_narrow_vgg(tmp_path_factory.mktemp("vgg"))


@pytest.fixture(scope="module")
def term(weights):
    return PerceptualTerm(read_vgg(weights), 0.3)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = write_scene(tmp_path_factory.mktemp("scene"), small_model(), views=5)
    return with_seeds(folder, small_model(40).means)


@pytest.fixture
def steps(monkeypatch):
    """For each step that is taken, the name of its stage and whether it has the term."""
    seen, describe = [], Loop.describe

    def noting(loop, number):
        step = describe(loop, number)
        seen.append((type(loop.plan.stage).__name__, step.perceptual is not None))
        return step

    monkeypatch.setattr(Loop, "describe", noting)
    return seen


def grain(seed, height=40, width=56):
    return 0.3 + 0.4 * torch.rand(3, height, width, generator=torch.Generator().manual_seed(seed))


def as_photo(image):
    return (255 * image).round().byte().permute(1, 2, 0)


@pytest.mark.parametrize("spacing", [2, 4, 8])
def test_local_moments_equal_plain_pooling(spacing):
    random = torch.Generator().manual_seed(0)
    features = torch.randn(1, 5, 16, 24, generator=random).relu().double()
    features[:, 0] = 0  # where a norm's own gradient is not defined
    features.requires_grad_()
    plain = [avg_pool2d(avg_pool2d(f, spacing // 2), 3, 2, ceil_mode=True) for f in (features, features**2)]
    ours, upstream = local_moments(features, spacing), [torch.randn(m.shape, generator=random) for m in plain]
    torch.testing.assert_close(list(ours), plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(moments, features, upstream) for moments in (ours, plain))
    )


def test_other_grain_is_nearer_than_a_blur_which_pixels_prefer(term):
    photo, other, blurred = (255 * grain(0)).round() / 255, grain(1), box_blur(grain(0))
    same, near, far = (float(term(image, as_photo(photo), BLACK)[0]) for image in (photo, other, blurred))
    assert 0 <= same < 0.01 * near and near < 0.8 * far
    assert (other - photo).abs().mean() > (blurred - photo).abs().mean()


def test_the_gradient_is_that_of_the_value(term):
    image, photo, move = grain(1).double(), as_photo(grain(0)), 1e-7 * (grain(2).double() - 0.5)
    exact = PerceptualTerm(term.network, term.weight)
    after, before = (exact(image + sign * move, photo, BLACK)[0] for sign in (1, -1))
    assert float(after - before) / 2 == pytest.approx(
        float((exact(image, photo, BLACK)[1] * move).sum()), 1e-3
    )


def test_a_gradient_through_brightness_is_the_mean_of_the_colours(term, monkeypatch):
    monkeypatch.setattr(perceptual, "COLOUR_SHARE", 1.0)
    value, full = term(grain(1), as_photo(grain(0)), BLACK)
    monkeypatch.setattr(perceptual, "COLOUR_SHARE", 0.0)
    same, grey = term(grain(1), as_photo(grain(0)), BLACK)
    assert same == value and relative_error(grey, full.mean(0).expand_as(full)) < 1e-5


@pytest.mark.parametrize("shade", [0.0, 1.0])
def test_flat_images_give_a_finite_gradient_without_a_wait(term, shade):
    operations = set()

    class Listing(TorchFunctionMode):
        def __torch_function__(self, operation, types, args=(), kwargs=None):
            operations.add(operation.__name__)
            return operation(*args, **kwargs or {})

    with Listing():
        value, gradient = term(torch.full((3, 5, 7), shade), torch.zeros(5, 7, 4, dtype=torch.uint8), BLACK)
    assert (value > 1e-6) == bool(shade) and gradient.isfinite().all()
    assert "conv2d" in operations and not operations & WAITING


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_half_precision_keeps_the_gradient(term, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    half, image, photo = PerceptualTerm(term.network, term.weight), grain(1), as_photo(grain(0))
    half._placed[CPU] = term.network.to(CPU, torch.float16)
    (value, gradient), expected = half(image.to(device), photo.to(device), BLACK), term(image, photo, BLACK)
    assert float(value) == pytest.approx(float(expected[0]), rel=0.01)
    assert relative_error(gradient.cpu(), expected[1]) < 0.15  # rounding flips some ReLUs and maxima


@pytest.mark.parametrize("kind", ["plain", "round", "masked with alpha", "beside a user's loss"])
def test_the_fused_step_takes_the_term_as_the_autograd_step_does(step_device, term, kind):
    def trained(fused, term):
        views = pictures_of(random_gaussians(150, seed=9), ring_cameras(1, 32, 24, distance=2.0))
        rows = Rows.fresh(random_gaussians(100, scale=0.1).to(step_device))
        merge = some_round(rows, 30, 10) if kind == "round" else None
        step = replace(steps_over(views.to(step_device))(1), perceptual=term)
        if kind == "masked with alpha":
            target, mask = step.target[..., [0, 1, 2, 0]].contiguous(), step.target[..., 1] < 100
            step = replace(step, target=target, mask=mask, background=(0.2, 0.9, 0.5))
        elif kind == "beside a user's loss":
            step = replace(step, loss=red_error)
        stepper = fused_stepper(step_device) if fused else AutogradStepper()
        with torch.no_grad():
            return stepper.run(rows, merge, range(1, 2), lambda _: step).losses[0], rows.first.sh

    (loss, moment), expected, without = trained(True, term), trained(False, term), trained(True, None)
    assert loss == pytest.approx(expected[0], rel=2e-3) and loss > 1.05 * without[0]
    assert relative_error(moment, expected[1]) < 0.03 and relative_error(moment, without[1]) > 0.1


def test_a_merge_has_the_term_at_its_end_and_all_through_packing(scene, weights, steps):
    options = {"iterations": 8, "pack_iterations": 3, "perceptual": True, "vgg_weights": weights}
    splatmerge.merge(small_model(), splatmerge.load_scene(scene), keep=0.5, format="sog", **options)
    assert steps == 4 * [("MergeStage", False)] + 4 * [("MergeStage", True)] + 3 * [("Freezing", True)]


def test_training_has_the_term_at_its_end_and_not_while_it_grows(scene, weights, steps):
    data, options = splatmerge.load_scene(scene), {"perceptual": True, "vgg_weights": weights}
    splatmerge.train(data, iterations=4, **options)
    assert [has for _, has in steps] == [False, False, True, True]
    steps.clear()
    splatmerge.train(data, target_points=30, iterations=9, perceptual_iterations=2, **options)
    assert steps == 3 * [("Growth", False)] + 4 * [("MergeStage", False)] + 2 * [("MergeStage", True)]


def test_each_block_of_a_bare_model_ends_with_the_term(weights, steps, monkeypatch):
    monkeypatch.setattr(phases, "CPU_THREADS", 1)
    quick = {"iterations": 4, "teacher_views": 2, "teacher_size": 32, "lpips": False}
    splatmerge.merge(row_of(2), keep=0.5, blocks=2, perceptual=True, vgg_weights=weights, **quick)
    assert [has for _, has in steps] == 2 * [False, False, True, True]


@pytest.mark.parametrize(("device", "source"), WORK)
def test_the_term_comes_after_the_rounds(device, source):
    planned = schedule(device, source, {"perceptual": True})
    assert 0 < planned["perceptual_iterations"] <= (1 - planned["merge_share"]) * planned["iterations"]
    assert "perceptual_iterations" not in schedule(device, Source.PHOTOS, {})


@pytest.mark.parametrize(
    ("steps", "with_term", "cooling"),
    [(20_000, 0, 6000), (20_000, 2500, 1500), (1500, 150, 450), (500, 150, 150)],
)
def test_the_term_shortens_the_cooling_but_leaves_enough(steps, with_term, cooling):
    options = OptimizationOptions(
        iterations=steps, perceptual=bool(with_term), perceptual_iterations=with_term
    )
    model = small_model()
    stage = start_merging(model, pictures_of(model, ring_cameras(2)), MergeOptions(), options).plan.stage
    before, at, after = (stage.rates(steps - cooling + lag).quats for lag in (-1, 0, cooling // 10))
    assert at == pytest.approx(before, rel=0.01) and after == pytest.approx(0.9 * at, rel=0.03)


def test_a_resumed_run_ends_as_an_unbroken_one_and_unlike_a_plain_one(scene, weights, tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", small_model())
    plain = [
        "-s",
        scene,
        "--start_checkpoint",
        model,
        "--iterations",
        8,
        "--keep",
        0.5,
        "--random_background",
    ]
    flags = [*plain, "--perceptual", "--vgg_weights", weights]
    assert call(train_merge, *plain, "-m", tmp_path / "plain") == 0
    assert call(train_merge, *flags, "-m", tmp_path / "unbroken") == 0
    assert interrupted(monkeypatch, 6, train_merge, *flags, "-m", tmp_path / "broken") != 0
    assert call(train_merge, "--resume", "-m", tmp_path / "broken") == 0
    assert result(tmp_path / "broken")[1] == result(tmp_path / "unbroken")[1] != result(tmp_path / "plain")[1]


def test_without_weights_a_run_is_refused_before_it_makes_a_folder(scene, tmp_path, capsys):
    model = write_model(tmp_path / "model", small_model())
    flags = ["-s", scene, "--start_checkpoint", model, "--keep", 0.5, "--perceptual", "-m", tmp_path / "out"]
    assert call(train_merge, *flags) == 2
    assert "--vgg_weights" in capsys.readouterr().err and not (tmp_path / "out").exists()
