"""A run that is stopped, in any way, goes on to the result of an unbroken one."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import train
import train_merge
from splatmerge.kernels.cpu.loss import CpuLoss
from splatmerge.runs.folder import RunFolder
from splatmerge.scene.camera_json import write_cameras_json
from splatmerge.scene.model_io import read_checkpoint, save_gaussians, write_checkpoint
from splatmerge.training.loop import Loop
from tests.small_scene import call, read_json, ring_camera, small_model, write_model, write_scene

ROOT = Path(__file__).resolve().parents[1]
ALWAYS = ("--checkpoint_minutes", "1e-9")
LAST = 12


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """A merge of two rounds with a densify phase, each step of which has its own background."""
    folder = tmp_path_factory.mktemp("inputs")
    scene, model = (
        write_scene(folder / "scene", small_model(), views=5),
        write_model(folder / "model", small_model()),
    )
    options = f"""--eval --quiet --iterations {LAST} --keep 0.5 --merge_interval 2 --densify_interval 1
        --test_iterations 3 9 --save_iterations 5 --checkpoint_iterations 7 --random_background"""
    return ["-s", str(scene), "--start_checkpoint", str(model), *options.split()]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert call(train_merge, *flags, "-m", out) == 0
    return out


def result(out):
    """Everything in a finished run that does not depend on the clock."""
    summary = read_json(out / "summary.json")
    files = sorted(
        path.relative_to(out) for path in out.rglob("*") if path.is_file() and path.name != ".lock"
    )
    models = [path.read_bytes() for path in sorted(out.glob("point_cloud/*/*"))]
    lines = (out / "metrics.jsonl").read_text().splitlines()
    # A sample is taken wherever the loop next pauses, which `interrupted` moves.
    records = [line for line in lines if '"kind": "sample"' not in line]
    return files, models, records, len(lines), summary["before"], summary["after"]


def interrupted(monkeypatch, at, script, *arguments, signals=(signal.SIGTERM,)):
    """The exit status of a run that gets `signals` as it reaches step `at`."""
    advance = Loop.advance

    def advance_then_signal(loop, until):
        progress = advance(loop, min(until, at))
        for number in signals if loop.step == at else ():
            signal.raise_signal(number)
        return progress

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "advance", advance_then_signal)
        return call(script, *arguments)


def test_a_merge_stopped_after_every_step_ends_as_an_unbroken_one(flags, unbroken, tmp_path, monkeypatch):
    in_round = []
    for step in range(1, LAST):
        arguments = flags if step == 1 else ["--resume"]
        assert interrupted(monkeypatch, step, train_merge, *arguments, "-m", tmp_path) == 143
        assert RunFolder(tmp_path).checkpoint_steps() == sorted({step, min(step, 7)})
        in_round.append(
            read_checkpoint(tmp_path / f"chkpnt{step}.pth")[2]["loop"]["plan"]["stage"]["round"] is not None
        )
    assert call(train_merge, "--resume", "-m", tmp_path) == 0
    assert result(tmp_path) == result(unbroken) and any(in_round)
    assert (unbroken / "metrics.jsonl").read_text().count('"kind": "round"') == 2


def test_ctrl_c_saves_a_training_run_amid_densification(flags, tmp_path, monkeypatch):
    options = "--iterations 42 --densify_from_iter 0 --densification_interval 4 --opacity_reset_interval 38"
    arguments = [*flags[:4], *options.split()]
    assert call(train, *arguments, "-m", tmp_path / "whole") == 0
    assert (
        interrupted(monkeypatch, 35, train, *arguments, "-m", tmp_path / "cut", signals=[signal.SIGINT])
        == 130
    )
    assert call(train, "--resume", "-m", tmp_path / "cut") == 0
    assert result(tmp_path / "cut") == result(tmp_path / "whole")
    assert result(tmp_path / "cut")[-1]["points"] > 200


@pytest.mark.parametrize("change", ["pose", "lens", "photo", "released"])
def test_changed_views_are_refused(flags, tmp_path, monkeypatch, capsys, change):
    scene, out = shutil.copytree(flags[1], tmp_path / "scene"), tmp_path / "my run"
    assert interrupted(monkeypatch, 1, train_merge, *flags, "-s", scene, "-m", out) == 143
    assert f"--resume -m '{out}'" in capsys.readouterr().err
    stated = read_json(scene / "transforms.json")
    if change == "released":  # whose checkpoints hold no cameras
        model, step, state = read_checkpoint(out / "chkpnt1.pth")
        write_checkpoint(
            out / "chkpnt1.pth", model, step, {k: state[k] for k in state.keys() - {"cameras", "photo_means"}}
        )
    if change == "photo":
        Image.open(scene / "images/02.png").point(lambda value: value + 9).save(scene / "images/02.png")
    elif change == "lens":
        stated["fl_x"] *= 1.01
    else:
        stated["frames"][2]["transform_matrix"][0][3] += 0.01
    (scene / "transforms.json").write_text(json.dumps(stated))
    assert call(train_merge, "--resume", "-m", out) == 2
    assert ("another picture" if change == "photo" else "has changed") in capsys.readouterr().err
    assert call(train_merge, "--resume", "-m", out, "-s", flags[1]) == 0


def test_placed_cameras_are_kept_where_another_device_would_place_others(flags, tmp_path, monkeypatch):
    arguments = [*flags[2:], "--teacher_views", 4, "--teacher_size", 32, "--iterations", 3]
    assert call(train_merge, *arguments, "-m", tmp_path / "whole") == 0
    assert interrupted(monkeypatch, 1, train_merge, *arguments, "-m", tmp_path / "cut") == 143
    monkeypatch.setattr("splatmerge.photo_free.teacher.derive", lambda *_: 7)
    assert call(train_merge, "--resume", "-m", tmp_path / "cut") == 0
    assert result(tmp_path / "cut")[-1] == pytest.approx(result(tmp_path / "whole")[-1], abs=1e-3)


def test_a_run_in_the_scans_own_folder_loses_none_of_its_files(tmp_path):
    save_gaussians(small_model(), tmp_path / "scan.ply")
    write_cameras_json(tmp_path / "cameras.json", [ring_camera(index, 6) for index in range(6)])
    (tmp_path / "cfg_args").write_text("Namespace(white_background=True)")
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    arguments = [
        "--start_checkpoint",
        tmp_path / "scan.ply",
        "-m",
        tmp_path,
        "--iterations",
        0,
        "--overwrite",
    ]
    for more in ([], ["--place_cameras", "--teacher_size", 32]):
        assert call(train_merge, *arguments, *more) == 0
        assert (tmp_path / "cameras.json").read_bytes() == files["cameras.json"]
        assert (tmp_path / "cfg_args.old").read_bytes() == files["cfg_args"]


def test_a_second_ctrl_c_stops_at_once(flags, tmp_path, monkeypatch):
    assert (
        interrupted(monkeypatch, 2, train_merge, *flags, "-m", tmp_path, signals=[signal.SIGINT] * 2) == 130
    )
    assert RunFolder(tmp_path).checkpoint_steps() == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.fixture
def stopped(flags, tmp_path, monkeypatch):
    """A run with checkpoints at steps 7 and 10."""
    assert interrupted(monkeypatch, 10, train_merge, *flags, "-m", tmp_path / "out") == 143
    return tmp_path / "out"


def test_resuming_takes_the_same_flags_again_and_moved_folders(stopped, flags, unbroken, tmp_path):
    out, scene = stopped.rename(tmp_path / "moved"), shutil.copytree(flags[1], tmp_path / "scene")
    assert call(train_merge, *flags, "--resume", "-m", out, "-s", scene) == 0
    assert result(out) == result(unbroken)


def test_nothing_that_would_change_the_result_is_resumed(stopped, flags, tmp_path, capsys):
    fewer = shutil.copytree(flags[1], tmp_path / "scene")
    (fewer / "images" / "02.png").unlink()
    for script, arguments, message in (
        (train_merge, flags, "Go on with --resume"),
        (train_merge, ["--resume", "--keep", 0.2], "--keep from 0.5 to 0.2"),
        (train_merge, ["--resume", "-s", fewer], "not those that this run began with"),
        (train, ["--resume"], "a run of merge"),
    ):
        assert call(script, *arguments, "-m", stopped) == 2
        assert message in capsys.readouterr().err
    config = stopped / "config.yaml"
    config.write_text(config.read_text().replace("seed: 0", "seed: 1"))
    assert call(train_merge, "--resume", "-m", stopped) == 2
    assert "--seed from 0 to 1" in capsys.readouterr().err and RunFolder(stopped).checkpoint_steps() == [
        7,
        10,
    ]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(stopped, unbroken, capsys):
    os.truncate(stopped / "chkpnt10.pth", 1000)
    assert call(train_merge, "--resume", "-m", stopped) == 0
    assert result(stopped) == result(unbroken) and "chkpnt10.pth" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["config.yaml", "cameras.json", "chkpnt9.pth", f"iteration_{LAST}", "summary.json"]
)
def test_a_disk_that_fills_at_any_stage_loses_nothing(name, flags, unbroken, tmp_path, monkeypatch, capsys):
    replace = Path.replace

    def replace_unless_full(partial, target):
        if name in target.parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_full)
        assert call(train_merge, *flags, *ALWAYS, "-m", tmp_path) == 2
    assert "No space left" in capsys.readouterr().err
    assert call(train_merge, *flags, "--resume", "-m", tmp_path) == 0
    assert result(tmp_path) == result(unbroken)


def test_lasting_non_finite_losses_stop_the_run_with_a_good_checkpoint(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        CpuLoss, "run", lambda self, image, target, back, weight, loss, *_: loss.fill_(torch.nan)
    )
    monkeypatch.setattr("splatmerge.training.loop.MAX_BAD_STEPS", 8)
    assert call(train, *flags[:4], "--iterations", 100, "-m", tmp_path) == 2
    (step,) = RunFolder(tmp_path).checkpoint_steps()
    assert f"chkpnt{step}.pth" in capsys.readouterr().err
    assert torch.equal(read_checkpoint(tmp_path / f"chkpnt{step}.pth")[0].means, small_model().means)
    assert '"skipped"' in (tmp_path / "metrics.jsonl").read_text()
    assert "not been finite" in (tmp_path / "train.log").read_text()


@pytest.fixture(scope="module")
def forked(flags, tmp_path_factory):
    """The folder, results and stderr of tests/interrupter.py."""
    if sys.platform != "linux":
        pytest.skip("forks a process that has imported torch")
    folder = tmp_path_factory.mktemp("forked")
    threads = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "NUMBA_THREADING_LAYER": "workqueue"}
    command = [sys.executable, "-m", "tests.interrupter", folder, *flags, *ALWAYS, "--device", "cpu"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | threads, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_twenty_kills_at_random_moments_all_resume_to_the_unbroken_result(forked):
    folder, results, _ = forked
    assert list(results["kills"].values()) == [0] * 20
    for name in results["kills"]:
        assert result(folder / name) == result(folder / "unbroken")
    assert any("Resuming from" in (folder / name / "train.log").read_text() for name in results["kills"])


def test_two_runs_cannot_share_a_folder_and_sigterm_saves(forked):
    folder, results, errors = forked
    assert results["rival"] == {"second": [2, 2, 2], "first": 143}
    assert errors.count("Another run is using") == 3
    step = RunFolder(folder / "shared").checkpoint_steps()[-1]
    assert f"Stopped and saved at step {step}." in (folder / "shared" / "train.log").read_text()


def test_a_write_that_fails_half_way_leaves_the_last_checkpoint(forked):
    folder, results, errors = forked
    last = folder / "full" / results["full_disk"]["last"]
    assert results["full_disk"]["status"] == 2 and "File too large" in errors
    assert len(read_checkpoint(last)[0]) > 0 and not list(last.parent.glob(".*.partial"))
