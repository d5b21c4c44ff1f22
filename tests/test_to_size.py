"""Training straight to a count or a file size, and --effort."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import splatmerge
import train
from splatmerge.evaluation.quality import rendered_bytes
from splatmerge.options.merge import MERGE_DEFAULTS, MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.options.recipes import Source
from splatmerge.options.run_name import tagged
from splatmerge.options.stored import read_cfg_args, read_stored
from splatmerge.options.train import MERGE, TRAIN
from splatmerge.pipeline import shipping
from splatmerge.pipeline.job import Job
from splatmerge.pipeline.preparing import prepare
from splatmerge.pipeline.resolving import resolve
from splatmerge.pipeline.starting import start
from splatmerge.rendering import BLACK
from splatmerge.runs.folder import RunFolder
from splatmerge.scene.model_io import load_gaussians
from splatmerge.scene.primitives import PRIMITIVES
from splatmerge.scene.rows import Rows
from splatmerge.training.densify import split_lengthwise
from splatmerge.training.growth import error_scores
from splatmerge.training.loop import Loop, Setup, Task
from splatmerge.training.merge_plan import Size, ToSize
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import covariance_matrices
from tests.small_scene import (
    HEIGHT,
    WIDTH,
    call,
    read_json,
    ring_camera,
    small_model,
    with_seeds,
    write_model,
    write_scene,
)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = write_scene(tmp_path_factory.mktemp("scene"), small_model())
    return with_seeds(folder, small_model().means[:40])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(scene, out, *flags):
    return call(train, "-s", scene, "-m", out, "--eval", "--iterations", 12, *flags)


def views_of(model, mask=None, count=4):
    cameras = [ring_camera(index, count) for index in range(count)]
    images = [rendered_bytes(camera, model, BLACK, "native") for camera in cameras]
    return SimpleNamespace(cameras=cameras, image=images.__getitem__, mask=lambda index: mask)


def test_a_count_is_grown_past_and_then_met(scene, out):
    assert run(scene, out, "--target_points", 50, "--iterations", 60) == 0
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    growing = [record["count"] for record in records if record["kind"] == "densify"]
    assert growing == sorted(growing) and 40 < growing[0] < growing[-1] == 400
    assert [record["step"] for record in records if record["kind"] == "grown"] == [20]
    summary = read_json(out / "summary.json")
    assert len(load_gaussians(out)) == summary["after"]["points"] == 50 and summary["steps"] == 60
    assert summary["after"]["psnr"] > summary["before"]["psnr"] + 1


@pytest.mark.parametrize(("suffix", "size"), [("sog", 2500), ("ply", 8000)])
def test_a_file_fills_its_budget_and_is_what_is_scored(scene, out, suffix, size):
    assert run(scene, out, "--max_bytes", size, "--export", suffix, "--pack_iterations", 2) == 0
    summary = read_json(out / "summary.json")
    shipped = out / summary["shipped"]
    assert 0.9 * size < shipped.stat().st_size == summary["after"]["bytes"] <= size
    scored = splatmerge.evaluate(splatmerge.load(shipped), splatmerge.load_scene(scene, eval=True))
    assert scored.psnr == pytest.approx(summary["after"]["psnr"], abs=1e-3)
    assert (
        read_cfg_args(out / "cfg_args")["sh_degree"] == load_gaussians(out / summary["model"]).sh_degree < 3
    )


@pytest.mark.parametrize("step", [2, 4, 6])  # growing, between the stages, merging
def test_a_resumed_run_ends_the_same(scene, out, step):
    assert (
        run(
            scene,
            out,
            "--max_bytes",
            3000,
            "--export",
            "splat",
            "--checkpoint_iterations",
            step,
            "--effort",
            0.01,
        )
        == 0
    )
    shipped = RunFolder(out).model(12, "splat")
    whole = shipped.read_bytes()
    for path in (out / "summary.json", out / "chkpnt12.pth", shipped):
        path.unlink()
    assert call(train, "--resume", "-m", out) == 0
    assert shipped.read_bytes() == whole


def test_a_run_that_is_older_than_rms_share_resumes_with_its_own_loss(scene, out):
    assert run(scene, out, "--target_points", 40, "--rms_share", 0, "--checkpoint_iterations", 6) == 0
    model, config = RunFolder(out).model(12), out / "config.yaml"
    whole, values = model.read_bytes(), yaml.safe_load(config.read_text())
    del values["rms_share"]
    config.write_text(yaml.safe_dump(values))
    for path in (out / "summary.json", out / "chkpnt12.pth", model):
        path.unlink()
    assert call(train, "--resume", "-m", out) == 0
    assert model.read_bytes() == whole


def test_its_configuration_repeats_it_and_the_recipe_can_go_on_from_it(scene, out, tmp_path):
    assert run(scene, out, "--target_points", 40) == 0
    assert call(train, "--yaml", out / "config.yaml", "-m", tmp_path / "again") == 0
    assert RunFolder(out).model(12).read_bytes() == RunFolder(tmp_path / "again").model(12).read_bytes()
    assert run(scene, tmp_path / "more", "--start_checkpoint", out / "chkpnt12.pth", "--iterations", 13) == 0
    assert read_stored(tmp_path / "more")["target_points"] is None


@pytest.mark.parametrize(
    "options",
    [{"primitive": "surfel"}, {"train_test_exp": True}, {"target_points": 1}, {"target_points": 700}],
)
def test_the_library_meets_a_count(scene, options):
    options = {"target_points": 40} | options
    result = splatmerge.train(splatmerge.load_scene(scene, device="cpu"), iterations=6, **options)
    assert len(result.model) == options["target_points"] and math.isfinite(result.after.psnr)
    assert result.model.primitive.name == options.get("primitive", "gaussian")


@pytest.mark.parametrize(
    "options", [{"primitive": "surfel"}, {"opacity_cull": 0.07}], ids=["surfels", "a high cull"]
)
def test_a_short_growth_does_not_cull_what_it_has_just_split(scene, options):
    data = splatmerge.load_scene(scene, device="cpu")
    result = splatmerge.train(data, target_points=80, iterations=18, opacity_lr=0, **options)
    growth = [record for record in result.records if record["kind"] == "densify"]
    assert 40 + sum(record["added"] for record in growth) == growth[-1]["count"] > 300
    result = splatmerge.train(data, target_points=300, iterations=30, **options)
    assert result.after.psnr > result.before.psnr + 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--target_points", 50, "--max_bytes", "1MB"), "give one, not both"),
        (("--target_points", 10**12), "too many"),
        (("--max_bytes", 10), "Raise --max_bytes"),
        (("--target_points", 50, "--iterations", 2), "Give more steps"),
        (("--target_points", 50, "--densify_until_iter", 13), "past --iterations"),
        (("--target_points", 50, "--method", "cat"), "--fit_field"),
        (("--target_points", 50, "--start_checkpoint", "MODEL"), "train_merge.py"),
        (("--effort", 2), "give --iterations"),
        (("--merge_rounds", 2), "goes with --target_points"),
        (("--target_points", 50, 20), "one size"),
    ],
)
def test_refusals_come_before_any_step(scene, out, tmp_path, capsys, flags, message):
    model = write_model(tmp_path / "model", small_model(), step=1)
    assert run(scene, out, *(model if flag == "MODEL" else flag for flag in flags)) == 2
    assert message in capsys.readouterr().err and not (out / "config.yaml").exists()


def test_without_a_size_the_recipe_keeps_its_defaults():
    assert resolve(TRAIN, {}, None).optimization == OptimizationOptions()


@pytest.mark.parametrize(
    ("given", "weights", "rest_lr"),
    [
        ({}, (0.2, 0), 0.0025 / 20),
        ({"sh_rest_share": 0.1, "rms_share": 0.5}, (0.2, 0.5), 0.0025 / 10),
        ({"target_points": 40}, (0.4, 0.5), 0.005 / 5),
        ({"target_points": 40, "lambda_dssim": 0.3, "rms_share": 0, "sh_rest_share": 0}, (0.3, 0), 0),
        ({"target_points": 40, "primitive": "surfel"}, (0.2, 0), 0.005 / 5),
    ],
    ids=str,
)
def test_the_loss_and_the_bands_rate_reach_the_steps(scene, given, weights, rest_lr):
    job = Job(TRAIN, given | {"device": "cpu", "source_path": str(scene)}, None, splatmerge.Scene())
    start(job, task := prepare(job, None))
    step = task.loop.describe(10**4)  # late enough for Adam's correction to have faded
    assert (step.ssim_weight, step.rms_share) == weights
    assert step.rates.sh_rest == pytest.approx(rest_lr, rel=1e-3)


def test_effort_scales_the_steps_that_were_not_given(scene, monkeypatch):
    def steps(command, source=Source.PHOTOS, **given):
        return resolve(command, given | {"device": "cpu"}, None, source).optimization

    assert steps(MERGE, effort=3).iterations == 15_000
    assert steps(MERGE, Source.RENDERS, effort=0.5).iterations == 750
    assert steps(MERGE, effort=3, iterations=7).iterations == 7
    assert tagged(MERGE.parse(["-m", "out", "--effort", "3"]).values, {"effort"}).endswith("_EFFORT_3.0")
    halved = steps(TRAIN, target_points=9, effort=0.5)
    assert (halved.iterations, halved.densify_until_iter) == (10_500, 3500)

    packed, pack = [], shipping.pack
    monkeypatch.setattr(shipping, "pack", lambda *args, **more: packed.append(args[3]) or pack(*args, **more))
    data = splatmerge.load_scene(scene, device="cpu")
    result = splatmerge.merge(small_model(), data, max_bytes=3000, format="splat", effort=0.01)
    splatmerge.pack(small_model(), data, format="splat", effort=0.02)
    assert (result.settings.optimization.iterations, packed) == (50, [10, 20])


def test_blame_falls_on_what_is_drawn_wrongly_and_not_masked():
    truth = small_model(20)
    model = truth.copy()
    model.sh[7, 0] += 3 * torch.where(model.sh[7, 0] > 0, -1, 1)
    assert error_scores(model, views_of(truth), range(4), BLACK).argmax() == 7
    corner = torch.zeros(HEIGHT, WIDTH, dtype=torch.bool)
    corner[0, 0] = True
    assert error_scores(model, views_of(truth, corner), range(4), BLACK)[7] == 0


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from(list(PRIMITIVES.values())))
def test_halves_lie_along_their_parents_longest_axis(seed, primitive):
    parent = small_model(1, seed).with_primitive(primitive)
    rows = Rows.fresh(parent.copy())
    split_lengthwise(rows, torch.tensor([0]), 0)
    halves, covariance = rows.gaussians, covariance_matrices(parent.log_scales.exp(), parent.quats)[0]
    gap, variance = halves.means[0] - halves.means[1], (2 * parent.log_scales.max()).exp()
    torch.testing.assert_close(halves.means.mean(0), parent.means[0])
    torch.testing.assert_close(covariance @ gap / variance, gap, atol=1e-5, rtol=1e-3)
    assert gap.norm() > variance.sqrt() and (halves.log_scales[:, :2] < parent.log_scales[:, :2]).all()
    assert torch.equal(halves.log_scales, halves.flattened().log_scales)


def test_the_kernels_take_the_steps_that_autograd_does(kernel_device):
    def losses(autograd):
        optimization = OptimizationOptions(**MERGE_DEFAULTS | {"iterations": 6})
        optimization = replace(
            optimization, densify_from_iter=0, densification_interval=1, densify_until_iter=2
        )
        views, setup = views_of(small_model().to(kernel_device), count=2), Setup(autograd=autograd)
        seeds, options = small_model(20, seed=1).to(kernel_device), MergeOptions(merge_rounds=1)
        plan = ToSize(seeds, 40, lambda grown: Size(30, 0), Task(views, options, optimization, setup))
        loop = Loop(plan, views, optimization, setup)
        taken = [loop.advance(step).loss for step in range(1, 7)]
        assert loop.done and (loop.count, loop.gaussians.sh_degree) == (30, 0)
        return taken

    assert losses(False) == pytest.approx(losses(True), rel=0.01)


def test_a_model_is_refused_by_the_library_too(scene):
    with pytest.raises(UserError, match="merge it"):
        splatmerge.train(splatmerge.load_scene(scene), small_model(), target_points=50)
