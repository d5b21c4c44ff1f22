"""train.py and train_merge.py: what a run writes, what it refuses, and how it reads its input."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import metrics
import render
import train
import train_merge
from splatmerge.options.stored import read_cfg_args, read_stored
from splatmerge.options.train import MERGE
from splatmerge.rendering import WHITE
from splatmerge.runs.folder import RunFolder
from splatmerge.scene.camera_json import read_cameras_json
from splatmerge.scene.model_io import FORMATS, load_gaussians
from tests.small_scene import call, read_json, small_model, write_model, write_scene

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"), small_model())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), small_model())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def merge(scene, model, out, *flags):
    quick = ("--iterations", 4, "--merge_rounds", 1, "--keep", 0.5)
    return call(train_merge, "-s", scene, "--start_checkpoint", model, "-m", out, *quick, *flags)


def train_on(scene, model, out, *flags):
    """`model` is at step 30."""
    return call(train, "-s", scene, "--start_checkpoint", model, "-m", out, *flags)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def records(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_help_does_not_import_torch():
    code = """
import contextlib, sys, train, train_merge, render, metrics
for script in (train, train_merge, render, metrics):
    with contextlib.suppress(SystemExit):
        script.main(["--help"])
sys.exit("torch" in sys.modules)
"""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert result.stdout.count("usage:") == 4


def test_reading_and_writing_do_not_wait_for_scipy(scene, model, tmp_path):
    code = """
import sys, splatmerge, splatmerge.cli.train
splatmerge.load_scene(sys.argv[1]).train.image(0)
splatmerge.save(splatmerge.load(sys.argv[2]), sys.argv[3])
sys.exit(sorted(sys.modules.keys() & {"scipy.spatial", "scipy.special", "scipy.sparse"}) or 0)
"""
    subprocess.run([sys.executable, "-c", code, scene, model, tmp_path / "saved.ply"], cwd=ROOT, check=True)


def test_only_a_checkpoint_that_steps_can_follow_holds_the_optimiser(scene, model, out):
    assert merge(scene, model, out, "--checkpoint_iterations", 3) == 0
    assert (out / "chkpnt4.pth").stat().st_size < 0.6 * (out / "chkpnt3.pth").stat().st_size
    saved = RunFolder(out).model(4).read_bytes()
    (out / "summary.json").unlink()  # as after a kill while it packs
    assert call(train_merge, "--resume", "-m", out) == 0
    assert RunFolder(out).model(4).read_bytes() == saved and (out / "summary.json").exists()


def test_a_merge_writes_its_run_folder(scene, model, out, capsys):
    steps = ("--test_iterations", 2, "--save_iterations", 1, "--checkpoint_iterations", 3)
    assert merge(scene, model, out, "--eval", "--export", "spz", "splat", *steps) == 0
    assert {path.relative_to(out).as_posix() for path in contents(out)} == {
        ".input",
        *("cfg_args", "config.yaml", "cameras.json", "train.log", "metrics.jsonl", "summary.json"),
        *("report.html", "training_output/2.png", "training_output/2_gt.png"),
        *(f"final_test_renders/{name}" for name in ("000_gt.png", "000_render.png", "metrics.txt")),
        *("chkpnt3.pth", "chkpnt4.pth", "point_cloud/iteration_1/point_cloud.ply"),
        *(f"point_cloud/iteration_4/point_cloud.{suffix}" for suffix in ("ply", "spz", "splat")),
        *(f"point_cloud/iteration_4/destination.{suffix}" for suffix in ("npy", "spz.npy", "splat.npy")),
    }
    summary = read_json(out / "summary.json")
    before, after = summary["before"], summary["after"]
    assert (before["points"], after["points"]) == (200, 100)
    assert before["bytes"] == RunFolder(model).model(30).stat().st_size
    assert summary["saved"]["bytes"] == (out / summary["model"]).stat().st_size
    assert after["bytes"] == (out / summary["shipped"]).stat().st_size
    assert summary["seconds"] == pytest.approx(sum(summary["phase_seconds"].values()))
    assert min(summary["phase_seconds"].values()) >= 0
    assert len(load_gaussians(out / summary["exports"]["spz"]["path"])) == 100
    assert [record["step"] for record in records(out) if record["kind"] == "evaluation"] == [0, 2, 4]
    assert [record["count"] for record in records(out) if record["kind"] == "round"] == [100]
    assert [camera.name for camera in read_cameras_json(out / "cameras.json")][:3] == [
        "00.png",
        "08.png",
        "01.png",
    ]
    assert read_cfg_args(out / "cfg_args")["sh_degree"] == 1
    for text in (capsys.readouterr().out, (out / "train.log").read_text()):
        assert "2.0x smaller" in text and "round: round 1" in text
    assert call(render, "-m", out, "--skip_train") == call(metrics, "-m", out, "--skip_lpips") == 0
    results, after = read_json(out / "results.json")["ours_4"], summary["saved"]
    assert (results["PSNR"], results["SSIM"]) == pytest.approx((after["psnr"], after["ssim"]), abs=1e-9)


def test_export_offers_every_format():
    assert MERGE.options["export"].choices == FORMATS


def test_config_yaml_repeats_a_run(scene, model, out, tmp_path):
    assert merge(scene, model, out, "--seed", 5, "--overwrite") == 0
    assert call(train_merge, "--yaml", out / "config.yaml") == 2
    assert call(train_merge, "--yaml", out / "config.yaml", "-m", tmp_path / "again") == 0
    assert RunFolder(out).model(4).read_bytes() == RunFolder(tmp_path / "again").model(4).read_bytes()


def test_no_steps_still_reduces(scene, model, out):
    assert merge(scene, model, out, "--iterations", 0) == 0
    assert len(load_gaussians(out)) == 100


def test_training_from_seed_points(tmp_path, monkeypatch, capsys):
    from splatmerge.cli.demo.synthetic import write_demo_scene

    write_demo_scene(tmp_path / "yard", views=4, size=24, points=100)
    monkeypatch.chdir(tmp_path)
    assert call(train, "-s", "yard", "--iterations", 20, "--quiet") == 0
    (out,) = (tmp_path / "output").iterdir()
    summary = read_json(out / "summary.json")
    assert summary["after"]["psnr"] > summary["before"]["psnr"] and summary["views"] == "train"
    assert read_cfg_args(out / "cfg_args")["source_path"] == str(tmp_path.resolve() / "yard")
    assert tuple(capsys.readouterr()) == ("", "") and "PSNR" in (out / "train.log").read_text()


def test_training_goes_on_from_its_own_checkpoint_as_if_unbroken(scene, model, out, tmp_path):
    assert train_on(scene, model, tmp_path / "whole", "--iterations", 36) == 0
    assert train_on(scene, model, out, "--iterations", 33) == 0
    assert train_on(scene, out / "chkpnt33.pth", out, "--iterations", 33, "--overwrite") == 2
    assert train_on(scene, out / "chkpnt33.pth", out, "--iterations", 36) == 2
    assert train_on(scene, out / "chkpnt33.pth", out, "--iterations", 36, "--overwrite") == 0
    assert RunFolder(out).checkpoint_steps() == [33, 36] and read_json(out / "summary.json")["steps"] == 3
    assert RunFolder(out).model(36).read_bytes() == RunFolder(tmp_path / "whole").model(36).read_bytes()


def test_a_finished_run_is_replaced_only_when_asked_and_only_by_a_run_that_can_start(scene, model, out):
    assert merge(scene, model, out) == call(render, "-m", out) == 0
    (out / "notes.txt").write_text("mine")
    finished = contents(out)
    assert merge(scene, model, out) == 2
    assert merge(scene / "missing", model, out, "--overwrite") == 2
    assert call(train_merge, "-m", out, "--resume") == 0
    assert contents(out) == finished
    assert merge(scene, model, out, "--overwrite", "--iterations", 2) == 0
    assert [path.name for path in out.glob("*/*_4")] == [] and RunFolder(out).checkpoint_steps() == [2]
    assert (out / "notes.txt").read_text() == "mine"


def test_the_input_model_is_never_replaced(scene, model, out, tmp_path, capsys):
    shutil.copytree(model, out)
    (tmp_path / "link").symlink_to(out)
    original = contents(out)
    for source in (out, RunFolder(tmp_path / "link").model(30)):
        assert merge(scene, source, out, "--overwrite") == 2
        assert "The input model is in" in capsys.readouterr().err
    assert merge(scene, model, out) == 2  # nor is another model
    assert contents(out) == original


def test_another_programs_config_is_not_replaced(scene, model, out):
    out.mkdir()
    (out / "config.yaml").write_text("mine: true")
    assert merge(scene, model, out) == 2
    assert (out / "config.yaml").read_text() == "mine: true"


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (train, "-m OUT", "with -s"),
        (train_merge, "-m OUT -s SCENE", "--start_checkpoint"),
        (train_merge, "-m OUT -s SCENE --start_checkpoint nowhere", "no model at"),
        (train_merge, "-m OUT --resume", "no run to resume"),
        (train_merge, "--resume", "with -m"),
        (train, "-m OUT -s SCENE --resume --overwrite", "only one"),
        (train_merge, "-m OUT --keep 0.5 --target_points 3", "not both"),
    ],
)
def test_incomplete_commands_are_explained_before_anything_is_made(
    script, flags, message, scene, out, capsys
):
    assert call(script, *({"OUT": out, "SCENE": scene}.get(word, word) for word in flags.split())) == 2
    assert message in capsys.readouterr().err and not out.exists()


@pytest.mark.parametrize("truth", [(), ("white_background",), ("antialiasing", "ignore_principal_point")])
def test_unrecorded_settings_are_found_by_trying_and_kept_for_rendering(truth, model, out, tmp_path):
    scene = write_scene(
        tmp_path / "scene",
        small_model(antialiased="antialiasing" in truth),
        stated_shift=3 * ("ignore_principal_point" in truth),
        **({"background": WHITE} if "white_background" in truth else {}),
    )
    assert merge(scene, model, out, "--eval") == 0
    stored, summary = read_stored(out), read_json(out / "summary.json")
    assert (
        tuple(n for n in ("white_background", "antialiasing", "ignore_principal_point") if stored[n]) == truth
    )
    assert summary["before"]["psnr"] > 50
    assert call(render, "-m", out, "--skip_train") == call(metrics, "-m", out, "--skip_lpips") == 0
    assert read_json(out / "results.json")["ours_4"]["PSNR"] == pytest.approx(summary["after"]["psnr"])


def test_settling_never_looks_at_test_views(scene, model, out, tmp_path):
    mixed = shutil.copytree(scene, tmp_path / "mixed")
    other = write_scene(tmp_path / "other", small_model(), background=WHITE)
    for name in ("00.png", "08.png"):
        shutil.copy(other / "images" / name, mixed / "images")
    assert merge(mixed, model, out, "--eval") == 0
    assert not read_stored(out)["white_background"] and read_json(out / "summary.json")["before"]["psnr"] < 10


def test_a_recorded_antialiasing_mode_is_not_open_to_trial(scene, out, tmp_path):
    marked = write_model(tmp_path / "marked", small_model(antialiased=True))
    assert merge(scene, marked, out, "--allow_mismatch") == 0
    assert read_stored(out)["antialiasing"] and load_gaussians(out).antialiased


def test_a_given_setting_is_not_overruled(scene, model, out, capsys):
    assert merge(scene, model, out, "-w") == 2
    assert "the value given for white_background" in capsys.readouterr().err


def test_a_model_in_another_frame_stops_the_run_unless_allowed(scene, out, tmp_path, capsys):
    gaussians = small_model()
    moved = write_model(
        tmp_path / "moved", replace(gaussians, means=gaussians.means.roll(1, 1) + torch.tensor(0.3))
    )
    assert merge(scene, moved, out) == 2
    assert "its own frame" in capsys.readouterr().err and not contents(out)
    assert merge(scene, moved, out, "--allow_mismatch") == 0


def test_eval_warns_about_a_model_that_has_seen_the_test_views(scene, model, out, tmp_path, capsys):
    seen = write_model(tmp_path / "seen", small_model(), eval=False)
    for source, target, warns in (
        (model, tmp_path / "clean", False),
        (seen, out, True),
        (out, tmp_path / "child", True),
    ):
        assert merge(scene, source, target, "--eval", "--allow_mismatch") == 0
        assert ("has seen the test views" in capsys.readouterr().err) == warns


def test_a_merge_reads_the_photos_at_the_input_models_size(scene, out, tmp_path):
    small = write_model(tmp_path / "small", small_model(), resolution=2, images="gone", depths="depths")
    assert merge(scene, small, out) == 0
    assert read_cameras_json(out / "cameras.json")[0].width == 16
