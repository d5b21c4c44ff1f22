"""Shipping from the shell and from Python: the figures are those of the file, decoded."""

import json
from dataclasses import replace

import pytest
import torch

import splatmerge
import train_merge
from splatmerge.cli import run
from splatmerge.scene.model_io import load_gaussians, save_gaussians
from tests.scenes import random_gaussians
from tests.small_scene import call, read_json, small_model, write_scene
from tests.test_resume import interrupted

QUICK = ["--iterations", 0, "--teacher_views", 3, "--teacher_size", 32]
BUDGET = 3000


def command(name, *arguments):
    return run(name, ["--device", "cpu", *map(str, arguments)])


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"), small_model(), views=9)


@pytest.fixture
def scan(tmp_path):
    save_gaussians(small_model(), tmp_path / "scan.ply")
    return tmp_path / "scan.ply"


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def compared(capsys, *arguments):
    capsys.readouterr()
    assert command("compare", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_shrink_fills_a_budget_and_reports_what_compare_finds(scan, scene, tmp_path, capsys):
    out, steps = tmp_path / "small.sog", ["--iterations", 4, "--pack_iterations", 4]
    assert command("shrink", scan, out, "-s", scene, "--eval", "--max_bytes", "3kB", "--report", *steps) == 0
    closing = capsys.readouterr().out
    assert names(tmp_path) == ["scan.ply", "small.sog", "small.sog.html"]
    assert 0.95 * BUDGET <= out.stat().st_size <= BUDGET
    before, after = compared(capsys, scan, out, "-s", scene)
    assert (before["bytes"], after["bytes"]) == (scan.stat().st_size, out.stat().st_size)
    for text in (closing, (tmp_path / "small.sog.html").read_text(encoding="utf-8")):
        assert f"{after['scores']['test views']['psnr']:.2f}" in text and f"{after['bytes']:,}" in text


def test_shrink_says_if_the_viewer_needs_antialiasing(tmp_path, capsys):
    save_gaussians(small_model(antialiased=True), tmp_path / "scan.ply")
    assert (
        command(
            "shrink",
            tmp_path / "scan.ply",
            tmp_path / "a.splat",
            "--keep",
            "10%",
            "--viewer",
            "reference",
            *QUICK,
        )
        == 0
    )
    assert len(load_gaussians(tmp_path / "a.splat")) == 20
    assert "needs a viewer with antialiasing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "flags", "message"),
    [
        ("a.sog", ["--max_bytes", "20"], "Raise --max_bytes"),
        ("a.sog", ["--max_bytes", "2 parsecs"], "such as 2MB"),
        ("a.sog", ["--max_bytes", "2MB", "--keep", "0.1"], "not both"),
        ("a.sog", ["--keep", "0.5", "0.1"], "one value"),
        ("a.obj", [], "End its name"),
        ("a.sog", ["--format", "spz"], "suffix"),
        ("scan.ply", ["--overwrite"], "is the input"),
        ("scan.ply/a.sog", [], "Cannot write"),
        ("a" * 300 + ".sog", [], "too long"),
    ],
)
def test_a_refused_shrink_writes_nothing(scan, tmp_path, capsys, target, flags, message):
    data = scan.read_bytes()
    assert command("shrink", scan, tmp_path / target, *flags, *QUICK) == 2
    assert message in capsys.readouterr().err
    assert names(tmp_path) == ["scan.ply"] and scan.read_bytes() == data


def test_a_folder_goes_on_past_a_bad_file_and_skips_what_is_done(tmp_path, capsys):
    source = tmp_path / "scans"
    for name in ("a.ply", "a.spz", "deep/b.compressed.ply"):
        save_gaussians(small_model(), source / name)
    (source / "bad.ply").write_bytes(b"ply\n")
    out, flags = source / "small", ["--format", "splat", "--target_points", 30, *QUICK]
    assert command("shrink", source, out, *flags) == 2
    results = ["a.ply.splat", "a.spz.splat", "deep/b.splat"]
    written = sorted([*results, ".a.ply.splat.receipt", ".a.spz.splat.receipt", "deep/.b.splat.receipt"])
    assert names(out) == written
    assert "failed:" in capsys.readouterr().out.partition("Bytes out")[2]

    (source / "bad.ply").unlink()
    (out / "a.spz.splat").unlink()
    assert command("shrink", source, out, *flags) == 0
    assert capsys.readouterr().out.count("skipped") == 2 and names(out) == written

    assert command("shrink", source, out, *flags, "--target_points", 20) == 2
    assert capsys.readouterr().err.count("differs in target_points") == 3


def test_a_merges_summary_is_of_the_first_export(scan, scene, tmp_path, capsys):
    flags = ["-s", scene, "--eval", "--start_checkpoint", scan, "-m", tmp_path / "out", "--iterations", 0]
    assert call(train_merge, *flags, "--keep", 1, "--export", "splat", "spz") == 0
    summary = read_json(tmp_path / "out/summary.json")
    _, shipped = compared(capsys, scan, tmp_path / "out" / summary["shipped"], "-s", scene, "--viewer", "any")
    assert summary["after"] == {"points": 200, "bytes": 200 * 32} | shipped["scores"]["test views"]
    assert summary["after"]["psnr"] < summary["exports"]["spz"]["psnr"] < summary["saved"]["psnr"]


def test_a_merge_to_a_budget_resumes_to_the_same_file(scan, scene, tmp_path, monkeypatch):
    flags = [
        "-s",
        scene,
        "--start_checkpoint",
        scan,
        "--max_bytes",
        BUDGET,
        "--iterations",
        4,
        "--pack_iterations",
        2,
    ]
    assert call(train_merge, *flags, "-m", tmp_path / "whole") == 0
    assert interrupted(monkeypatch, 1, train_merge, *flags, "-m", tmp_path / "cut") == 143
    assert call(train_merge, "--resume", "-m", tmp_path / "cut") == 0
    whole, cut = (tmp_path / name / "point_cloud/iteration_4/point_cloud.sog" for name in ("whole", "cut"))
    assert whole.read_bytes() == cut.read_bytes() and 0.95 * BUDGET <= whole.stat().st_size <= BUDGET


def test_room_beyond_the_finest_codes_goes_to_the_palette(tmp_path):
    model = random_gaussians(600, scale=0.03)
    budget = int(0.7 * splatmerge.save(model, tmp_path / "a.spz"))
    effort = {"iterations": 0, "teacher_views": 3, "teacher_size": 48, "device": "cpu"}
    packed = splatmerge.pack(model, max_bytes=budget, format="spz", **effort).model
    assert len(packed) == 600 and 0.95 * budget <= splatmerge.save(packed, tmp_path / "a.spz") <= budget


def test_a_packed_model_is_saved_as_its_own_file_until_it_is_changed(scene, tmp_path):
    data = splatmerge.load_scene(scene, device="cpu")
    result = splatmerge.pack(small_model(), data, max_bytes="3kB", iterations=0)
    assert 0.95 * BUDGET <= splatmerge.save(result.model, tmp_path / "a.sog") <= BUDGET
    assert splatmerge.evaluate(splatmerge.load(tmp_path / "a.sog"), data, viewer="any") == result.after
    splatmerge.save(replace(result.model, means=result.model.means + 1), tmp_path / "moved.sog")
    shift = load_gaussians(tmp_path / "moved.sog").means.mean(0) - result.model.means.mean(0)
    torch.testing.assert_close(shift, torch.ones(3), atol=1e-3, rtol=0)
    assert len(splatmerge.pack(small_model(), data, format="spz", pack_iterations=2).model) == 200
