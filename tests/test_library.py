"""The library's face, and the user's own functions from Python and from the shell."""

import re
from pathlib import Path

import pytest
import torch

import splatmerge
import train_merge
from splatmerge import UserError
from splatmerge.options.merge import MergeOptions
from splatmerge.scene.model_io import load_gaussians
from splatmerge.training.merge_plan import start_merging
from tests import small_scene
from tests.small_scene import call, read_json, small_model, write_model, write_scene

MINE = """
import pathlib
pathlib.Path(__file__).with_name("ran").touch()

def by_height(gaussians, views):
    return gaussians.means[:, 1]

def nothing(image, target):
    return 0 * image.sum()

def highest(rows, request):
    rows.rearrange(rows.gaussians.means[:, 1].argsort()[request.quota :].sort().values)
"""
CPU = {"device": "cpu"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    write_scene(folder / "DATA", small_model())
    splatmerge.save(small_model(), folder / "scan.ply")
    return folder


@pytest.fixture
def model(home):
    return splatmerge.load(str(home / "scan.ply"), **CPU)


@pytest.fixture(scope="module")
def data(home):
    return splatmerge.load_scene(str(home / "DATA"), eval=True, **CPU)


def heights(gaussians):
    return gaussians.means[:, 1].sort().values


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    for name in ("WIDTH", "HEIGHT", "FOCAL"):
        monkeypatch.setattr(small_scene, name, 4 * getattr(small_scene, name))
    write_scene(tmp_path / "DATA", small_model())
    splatmerge.save(small_model(), tmp_path / "scan.ply")
    page = (Path(__file__).parents[1] / "docs" / "library.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert (
        len(load_gaussians(tmp_path / "small.spz"))
        == len(names["result"].model)
        == len(names["pruned"].model)
        == 20
    )
    assert max(status.done for status in names["seen"] if status.phase == "merge") == 10
    assert (names["seen"][-1].fraction, names["seen"][-1].count) == (1, 50)
    assert len(names["further"]) == 100 and names["image"].shape == (3, 24, 32)


def test_a_merge_is_silent_leaves_its_input_and_equals_the_commands(
    home, model, data, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    given = splatmerge.to_tensors(model)
    result = splatmerge.merge(model, data, keep=0.25, iterations=12, **CPU)
    assert capfd.readouterr() == ("", "") and not any(tmp_path.iterdir())
    assert all(torch.equal(given[name], value) for name, value in model.tensors().items())
    assert result.before == splatmerge.evaluate(model, data)
    assert result.after == splatmerge.evaluate(result.model, data)

    flags = ["-s", home / "DATA", "--eval", "--start_checkpoint", home / "scan.ply", "-m", "out"]
    assert call(train_merge, *flags, "--keep", "25%", "--iterations", 12) == 0
    summary = read_json(tmp_path / "out" / "summary.json")
    assert summary["before"]["psnr"] == result.before.psnr
    assert summary["after"]["psnr"] == pytest.approx(result.after.psnr, abs=0.01)
    assert summary["version"] == splatmerge.__version__ and "commit" in summary


def test_without_photos_the_figures_are_agreement_with_the_input(model):
    effort = {"teacher_views": 4, "teacher_size": 32, "iterations": 4} | CPU
    result = splatmerge.merge(model, keep=(0.5, 0.25), **effort)
    assert result.views == "agreement" and [len(level) for level in result.levels] == [100, 50]
    assert result.before.psnr > 50 > result.after.psnr
    assert splatmerge.evaluate(result.model, model, **effort) == result.after


def test_the_users_score_and_loss_decide(model, data):
    result = splatmerge.merge(
        model,
        data,
        keep=0.25,
        strategy="prune",
        score=lambda gaussians, views: gaussians.means[:, 1],
        loss=lambda image, target: 0 * image.sum(),
        iterations=6,
        **CPU,
    )
    assert torch.equal(heights(result.model), heights(model)[-50:])


def test_a_score_may_use_gradients(model, data):
    def by_gradient(gaussians, views):
        logits = gaussians.opacity_logits.requires_grad_()
        return torch.autograd.grad(splatmerge.render(gaussians, views.cameras[0]).sum(), logits)[0].abs()

    assert len(splatmerge.merge(model, data, keep=0.5, score=by_gradient, iterations=2, **CPU).model) == 100


@pytest.mark.parametrize(
    "flags",
    [("--strategy", "mine.py:highest"), ("--strategy", "prune", "--merge_score", "mine.py:by_height")],
)
def test_flags_name_code_and_stored_files_cannot(home, model, tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    inputs = ["-s", home / "DATA", "--start_checkpoint", home / "scan.ply", "--keep", 0.25, "--iterations", 4]
    flags = [*flags, "--loss", "mine.py:nothing"]
    assert call(train_merge, *inputs, "-m", "out", *flags) == 0
    assert torch.equal(heights(load_gaussians(tmp_path / "out")), heights(model)[-50:])

    (tmp_path / "mine.py").write_text(MINE + "\n")
    (tmp_path / "ran").unlink()
    (tmp_path / "out" / "summary.json").unlink()
    for stored in (["--resume", "-m", "out"], ["--yaml", "out/config.yaml", "-m", "other"]):
        assert call(train_merge, *stored) == 2
        assert "only when the command line names it" in capsys.readouterr().err
    assert (
        len(
            splatmerge.merge(
                splatmerge.load("out"),
                splatmerge.load_scene(home / "DATA"),
                iterations=0,
                allow_mismatch=True,
            ).model
        )
        == 5
    )
    assert not (tmp_path / "ran").exists()
    assert call(train_merge, "--resume", "-m", "out", *flags) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 10}, "at most 1"),
        ({"keep": 0.1, "target_points": 5}, "not both"),
        ({"iteratons": 5}, "Did you mean iterations"),
        ({"strategy": "best"}, "must be one of"),
        ({"model_path": "out"}, "does not take"),
        ({"opacity_reset_interval": 5}, "never resets"),
        ({"score": lambda gaussians, views: torch.ones(3)}, r"\[200\]"),
        ({"score": lambda gaussians, views: torch.full((200,), torch.nan)}, "NaN"),
        ({"loss": lambda image, target: image - target}, "one float"),
    ],
)
def test_bad_options_are_named(model, data, options, message):
    with pytest.raises(UserError, match=message):
        splatmerge.merge(model, data, **{"iterations": 2} | CPU | options)


def test_the_lower_functions_have_the_commands_defaults_and_checks(model, data):
    assert start_merging(model, data.train, MergeOptions()).total_steps == 5000
    with pytest.raises(UserError, match="at most 1"):
        MergeOptions(keep=10)


def test_tensors_go_in_and_out_as_copies(model):
    values = splatmerge.to_tensors(model)
    parameters = {name: torch.nn.Parameter(value) for name, value in values.items()}
    again = splatmerge.from_tensors(**parameters | {"opacity_logits": parameters["opacity_logits"][:, None]})
    assert isinstance(again, splatmerge.Gaussians)
    for name, value in again.tensors().items():
        assert torch.equal(value, values[name]) and value.data_ptr() != values[name].data_ptr()
    with pytest.raises(UserError, match="quats"):
        splatmerge.from_tensors(**values | {"quats": values["quats"][:, :3]})


def test_far_tensors_keep_their_precision(model):
    values = splatmerge.to_tensors(model)
    means = values["means"].double() + torch.tensor([4e5, 5e6, 100.0])
    back = splatmerge.to_tensors(splatmerge.from_tensors(**values | {"means": means}))["means"]
    assert (back - means).abs().max() < 1e-5


def test_training_counts_on_from_a_model(data, tmp_path):
    saved = splatmerge.load(write_model(tmp_path, small_model(seed=1), step=30), **CPU)
    seen = []
    result = splatmerge.train(data, saved, iterations=40, progress=seen.append, **CPU)
    steps = [status.done for status in seen if status.phase == "train" and status.done]
    assert (steps[0], steps[-1]) == (35, 40) and result.after.psnr > result.before.psnr
    with pytest.raises(UserError, match="at step 30 already"):
        splatmerge.train(data, saved, iterations=30, **CPU)
