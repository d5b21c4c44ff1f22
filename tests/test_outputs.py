"""No command loses an input, leaves half an output, or passes off other work as the one asked for."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image

import splatmerge
from splatmerge.blocks import phases
from splatmerge.cli import run
from splatmerge.scene.camera_json import write_cameras_json
from splatmerge.scene.model_io import leaves, load_gaussians, save_gaussians
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.errors import UserError
from tests.small_scene import ring_camera, small_model, write_scene
from tests.test_blocks import failing_at

ROOT = Path(__file__).parents[1]
INSTANT = "--iterations 0 --device cpu"
QUICK = f"{INSTANT} --teacher_views 2 --teacher_size 16"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(phases, "CPU_THREADS", 1)
    monkeypatch.setattr("splatmerge.blocks.views.OVERVIEW_VIEWS", 4)
    write("in/a.ply")


def write(name, seed=0):
    """Models of any seed have the same size and date."""
    save_gaussians(small_model(60, seed), Path(name))
    os.utime(name, (0, 0))


def command(line):
    name, *words = line.split()
    return run(name, words)


def contents(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def refused(line, message, capsys):
    before = contents()
    return command(line) == 2 and message in capsys.readouterr().err and contents() == before


def visible(folder):
    return sorted(path.relative_to(folder).as_posix() for path in contents(folder) if path.name[0] != ".")


def paint(photo):
    with Image.open(photo) as image:
        image.rotate(180).save(photo)


@pytest.mark.parametrize("name", ["shrink", "export"])
@pytest.mark.parametrize(
    "paths",
    [
        "run run/point_cloud.ply",
        "web web/lod-meta.json",
        "CHUNK web/lod-meta.json",
        "web/copy-lod-meta.json web/lod-meta.json",
        "in/a.ply hard.ply",
        "in/a.ply soft.ply",
        "soft.ply in/a.ply",
        "in/a.ply linked/../in/a.ply",
    ],
)
def test_an_input_is_never_replaced_under_any_name(name, paths, capsys):
    write("run/point_cloud.ply")
    write("web/lod-meta.json")
    shutil.copy("web/lod-meta.json", "web/copy-lod-meta.json")
    os.link("in/a.ply", "hard.ply")
    Path("soft.ply").symlink_to("in/a.ply")
    Path("linked").symlink_to("in")
    paths = paths.replace("CHUNK", str(next(Path("web").glob("0_0_*/meta.json"))))
    assert refused(f"{name} {paths} --overwrite {QUICK * (name == 'shrink')}", "is the input", capsys)


def test_cameras_and_photos_are_inputs_too(capsys):
    write_cameras_json(Path("b.ply.html"), [ring_camera(index, 4) for index in range(4)])
    shrink = f"shrink in/a.ply b.ply --cameras b.ply.html --report --overwrite {QUICK}"
    assert refused(shrink, "is the input", capsys)
    scene = write_scene(Path("scene"), small_model(60), views=3)
    Path("out/train/ours_0").mkdir(parents=True)
    os.link(scene / "images/01.png", "out/train/ours_0/photo.png")
    merge = f"merge --start_checkpoint in/a.ply -s scene -m out --overwrite {INSTANT}"
    assert refused(merge, "is the input", capsys)
    (scene / "images/01.png").unlink()
    (scene / "images/01.png").symlink_to("../../out/train/ours_0/gt/00000.png")
    Path("out/train/ours_0/gt").mkdir()
    Path("out/train/ours_0/photo.png").rename("out/train/ours_0/gt/00000.png")
    assert refused("render -m in/a.ply -s scene --output_dir out --device cpu", "is the input", capsys)


def test_a_run_keeps_the_cameras_that_it_was_given():
    assert command(f"merge --start_checkpoint in/a.ply -m run {QUICK}") == 0
    given = Path("run/cameras.json").read_text() + "\n"
    Path("run/cameras.json").write_text(given)
    again = f"merge --start_checkpoint in/a.ply -m run --cameras run/cameras.json --overwrite {QUICK}"
    assert command(again) == 0 and Path("run/cameras.json").read_text() == given


def test_the_library_saves_over_the_file_that_it_loaded():
    write("web/lod-meta.json")
    for path in ("in/a.ply", "web/lod-meta.json"):
        model = splatmerge.load(path, device="cpu")
        model.means[:, 0] += 10
        with ThreadPoolExecutor(2) as pool:  # as the processes of a trainer do
            assert all(pool.map(splatmerge.save, [model] * 2, [path] * 2))
        assert splatmerge.load(path).means[:, 0].min() > 8
    assert len(list(Path("web").iterdir())) == 2 and list(contents("in")) == [Path("in/a.ply")]


def test_a_folder_run_skips_only_the_result_that_is_asked_for(capsys):
    shrink = f"shrink in out --format ply {QUICK}"
    assert command(f"{shrink} --min_psnr 15") == 0
    assert refused(f"{shrink} --min_psnr 45", "differs in min_psnr", capsys)
    assert command(f"{shrink} --overwrite") == 0
    for flag in ("iterations 500", "seed 1", "sphere 0 0 0 1"):
        assert refused(f"{shrink} --{flag}", f"differs in {flag.split()[0]}", capsys)
    write("in/a.ply", seed=1)
    assert refused(shrink, "differs in input", capsys)
    write("in/a.ply")
    write_cameras_json(Path("in/cameras.json"), [ring_camera(index, 4) for index in range(4)])
    assert refused(shrink, "differs in the camera file", capsys)
    Path("in/cameras.json").unlink()
    shutil.copytree("in", "moved", copy_function=shutil.copy)
    assert command(shrink.replace(" in ", " moved ")) == 0 and "skipped" in capsys.readouterr().out
    assert command(f"{shrink} --report") == 0 and visible("out") == ["a.ply", "a.ply.html"]
    write("out/a.ply")
    assert refused(shrink, "has been changed", capsys)


def test_earlier_work_is_not_reused_with_other_photos(capsys, monkeypatch):
    write_scene(Path("scene"), small_model(60), views=3)
    folder = f"shrink in out --format ply -s scene {INSTANT}"
    blocks = f"merge --start_checkpoint in/a.ply -m run -s scene --blocks 2 --resume {INSTANT}"
    failing_at(monkeypatch, "merge", 1)
    assert (command(folder), command(folder), command(blocks)) == (0, 0, 2)
    paint("scene/images/01.png")
    for line in (folder, blocks):
        assert refused(line, "differs in the scene's files", capsys)


def test_a_folder_run_takes_each_model_once():
    for name in (
        "in/web/lod-meta.json",
        "in/web/beside.spz",
        "in/run/point_cloud/iteration_3/point_cloud.ply",
    ):
        write(name)
    shutil.copytree(next(Path("in/web").glob("0_0_*")), "in/loose")
    Path("in/meta.json").write_text('{"author": "me"}')
    assert command(f"shrink in out --format ply {QUICK}") == 0
    assert visible("out") == ["a.ply", "loose.ply", "run.ply", "web.ply", "web/beside.ply"]


def test_a_folder_run_refuses_names_that_collide(capsys):
    for name in ("in/a.spz", "in/a.ply.splat"):
        write(name)
    assert refused(f"shrink in out {QUICK}", "would both be written", capsys)


def test_a_result_does_not_replace_another_model_of_the_folder(capsys):
    write("in/in/a.ply", seed=1)
    before = Path("in/a.ply").read_bytes()
    assert command(f"shrink in . --format ply --overwrite {QUICK}") == 2
    assert "is the input" in capsys.readouterr().err and Path("in/a.ply").read_bytes() == before


def test_a_restart_in_blocks_replaces_only_its_own_file(capsys, monkeypatch):
    failing_at(monkeypatch, "score", 1)
    write("b.ply", seed=1)
    shrink = f"shrink in/a.ply out.ply --blocks 2 {QUICK}"
    assert command(shrink) == 2
    assert refused(f"shrink b.ply out.ply {QUICK}", "out.ply exists", capsys)
    own = Path("out.ply").read_bytes()
    Path("out.ply").write_text("mine")
    for line in (shrink, f"shrink in/a.ply out.ply {QUICK}"):
        assert refused(line, "out.ply exists", capsys)
    Path("out.ply").write_bytes(own)
    assert command(shrink) == 0 and not list(Path().glob(".*"))


def test_a_restart_in_blocks_knows_its_input_by_content(capsys, monkeypatch):
    merged = failing_at(monkeypatch, "merge", 1)
    write("b.ply", seed=1)
    assert command(f"shrink in/a.ply out.ply --blocks 2 {QUICK}") == 2
    assert refused(f"shrink b.ply out.ply --blocks 2 {QUICK}", "differs in input", capsys)
    shutil.copy("in/a.ply", "b.ply")
    assert command(f"shrink b.ply out.ply --blocks 2 {QUICK}") == 0 and merged == [0, 1, 1]


def test_resume_does_not_pass_off_the_run_of_an_earlier_input(capsys):
    merge = f"merge --start_checkpoint in/a.ply -m run {QUICK}"
    assert command(f"{merge} --resume") == command(f"{merge} --resume") == 0
    write("in/a.ply", seed=1)
    assert refused(f"{merge} --resume", "has changed since", capsys)
    assert command(f"{merge} --overwrite") == command(f"{merge} --resume") == 0


def test_blocks_whose_removal_was_killed_are_no_obstacle():
    abandoned = Path(".out.ply.blocks", f".{'a' * 32}.partial")
    abandoned.mkdir(parents=True)
    os.utime(abandoned, (0, 0))
    assert command(f"shrink in/a.ply out.ply --blocks 2 {QUICK}") == 0 and not list(Path().glob(".*"))


def meanwhile(monkeypatch, action):
    """Call `action` on another thread, once, just before a streamed SOG's index is written."""
    write_text, results = leaves.write_text, []

    def late(*arguments):
        monkeypatch.setattr(leaves, "write_text", write_text)
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(action).result())
        write_text(*arguments)

    monkeypatch.setattr(leaves, "write_text", late)
    return results


def test_a_second_writer_is_refused(capsys, monkeypatch):
    write("b.ply", seed=1)
    rival = meanwhile(monkeypatch, lambda: command("export b.ply web/lod-meta.json --overwrite"))
    assert command("export in/a.ply web/lod-meta.json") == 0
    assert rival == [2] and "Another run is using" in capsys.readouterr().err
    means = [load_gaussians(Path(name)).means.sort(0).values for name in ("web", "in/a.ply")]
    torch.testing.assert_close(*means, atol=1e-3, rtol=0)


def test_a_file_that_appears_during_the_work_is_kept(monkeypatch):
    meanwhile(monkeypatch, lambda: Path("web/lod-meta.json").write_text("mine"))
    assert command("export in/a.ply web/lod-meta.json") == 2
    assert contents("web") == {Path("web/lod-meta.json"): b"mine"}


def test_a_folder_that_is_only_named_like_a_chunk_is_kept():
    write("web/2024_05_202405121530/scan.ply")
    assert command("export in/a.ply web/lod-meta.json") == 0
    assert Path("web/2024_05_202405121530/scan.ply").exists()


@pytest.mark.parametrize("failing", ["write_png", "replace"])
def test_half_of_a_render_is_never_scored(monkeypatch, failing):
    write_scene(Path("scene"), small_model(60), views=17)
    render = "render -m in/a.ply -s scene --eval --skip_train --device cpu"
    assert command(render) == 0
    before, replace = contents("in/test"), Path.replace
    write("in/a.ply", seed=1)

    def stop_at_the_last(partial, target):
        staged = target.parents[1].name.startswith(".")
        if target.match("renders/00002.png") and staged == (failing == "write_png"):
            raise KeyboardInterrupt
        return replace(partial, target)

    monkeypatch.setattr(Path, "replace", stop_at_the_last)
    assert command(render) == 130
    assert contents("in/test") == before or command("metrics -m in --skip_lpips --device cpu") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
def test_no_sequence_of_commands_and_kills_loses_an_input_or_leaves_half_an_output(tmp_path):
    threads = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "NUMBA_THREADING_LAYER": "workqueue"}
    line = [
        sys.executable,
        "-m",
        "tests.sequences",
        tmp_path,
        "0",
        os.environ.get("SPLATMERGE_SEQUENCES", "3"),
    ]
    done = subprocess.run(line, cwd=ROOT, env=os.environ | threads, capture_output=True, text=True)
    assert done.returncode == 0 and "Error: Cannot" not in done.stderr, done.stderr[-4000:]
    assert json.loads(done.stdout.splitlines()[-1]).keys() == {"0", "2", "-9"}


def test_a_disk_that_fails_once_during_a_long_write_leaves_the_old_file(monkeypatch):
    failed, before = threading.Event(), contents()

    def fsync(_):
        if not failed.is_set():
            failed.set()
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UserError, match="Input/output error"), atomic_write(Path("in/a.ply")) as file:
        file.write(b"new")
        assert failed.wait(10)
    assert contents() == before
