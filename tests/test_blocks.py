"""Merging in blocks, through the library and the commands."""

import time
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import splatmerge
import train_merge
from splatmerge.blocks import blocked_scene, cutting, phases, reducing
from splatmerge.cli import run, worker
from splatmerge.rendering import render
from splatmerge.scene.camera_placement import look_at
from splatmerge.scene.gaussians import joined
from splatmerge.scene.model_io import load_model, save_gaussians
from splatmerge.utils import progress
from splatmerge.utils.errors import UserError
from splatmerge.workers import blocks as block_jobs
from tests.small_scene import call, read_json, small_model, write_model, write_scene
from tests.wide_scene import QUICK, row_of, with_sky

INSTANT = ("--iterations", 0, "--teacher_views", 2, "--teacher_size", 32)


@pytest.fixture(autouse=True)
def few_views(monkeypatch):
    monkeypatch.setattr(phases, "SCORED_VIEWS", 2)
    monkeypatch.setattr(phases, "CPU_THREADS", 1)
    monkeypatch.setattr("splatmerge.blocks.views.OVERVIEW_VIEWS", 6)


@pytest.fixture
def source(tmp_path):
    save_gaussians(row_of(3, spacing=2.0), tmp_path / "in.ply")
    return tmp_path / "in.ply"


def shrink(*arguments):
    return run("shrink", ["--device", "cpu", *map(str, arguments)])


def failing_at(monkeypatch, phase, failing):
    """Have a phase fail on one block, once. Returns the blocks that it is asked for."""
    real, asked = phases.PHASES[phase], []

    def flaky(site, block):
        asked.append(block)
        if block == failing and asked.count(block) == 1:
            raise UserError("No luck.")
        return real(site, block)

    monkeypatch.setitem(phases.PHASES, phase, flaky)
    return asked


def test_the_library_shares_by_worth_and_keeps_the_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = replace(with_sky(row_of(2)), origin=(5e5, 4e6, 0.0), antialiased=True)
    model.opacity_logits[:150] -= 4
    result = splatmerge.merge(model, keep=0.4, blocks=3, iterations=0, teacher_views=4, teacher_size=32)
    faint, solid, _ = (record["after"]["points"] for record in result.records)
    assert len(result.model) == 132 and solid > 2 * faint and "sky" in result.records[2]["name"]
    assert (result.model.origin, result.model.antialiased) == (model.origin, True)
    assert result.after.psnr == pytest.approx(splatmerge.evaluate(result.model, model).psnr, abs=0.01)
    assert not list(tmp_path.iterdir())


def test_blocks_start_by_themselves_unless_something_needs_the_whole(source, monkeypatch, capsys):
    monkeypatch.setattr(cutting, "whole_rows", lambda like, device: 400)
    monkeypatch.setattr(cutting, "INSTANT_ROWS", 300)
    for number, (flags, cut) in enumerate(
        (((), True), (("--report",), True), (("--blocks", 1), False), (("--merge_points_num", 9), False))
    ):
        assert shrink(source, source.with_name(f"{number}.ply"), *INSTANT, "--keep", 0.8, *flags) == 0
        said = capsys.readouterr()
        assert ("The worst of" in said.out) == cut
    assert "--merge_points_num needs it whole" in said.err
    assert source.with_name("0.ply").read_bytes() == source.with_name("1.ply").read_bytes()
    assert source.with_name("1.ply.html").read_text().count('class="after"') == 4
    for flags in (("--min_psnr", 30, "--blocks", 2), ("--workers", 2, "--blocks", 1)):
        assert shrink(source, source.with_name("no.ply"), *flags) == 2
        assert flags[0] in capsys.readouterr().err


def test_a_failed_block_is_named_and_the_run_goes_on_to_the_same_file(source, monkeypatch, capsys):
    flags, out = ("--blocks", 3, "--keep", 0.3, *QUICK), source.with_name("out.spz")
    assert shrink(source, source.with_name("unbroken.spz"), *flags) == 0
    merged, scored = failing_at(monkeypatch, "merge", 1), failing_at(monkeypatch, "score", 2)
    assert shrink(source, out, *flags) == 2
    assert "The merge of block 1 (around" in capsys.readouterr().err and not out.exists()
    assert shrink(source, out, *flags, "--seed", 1) == 2
    assert "differs in seed" in capsys.readouterr().err
    assert [shrink(source, out, *flags) for _ in range(3)] == [2, 0, 2]  # the last, as the file exists
    assert (merged, scored) == ([0, 1, 1, 2], [0, 1, 2, 2])
    assert out.read_bytes() == source.with_name("unbroken.spz").read_bytes()
    assert sorted(path.name for path in source.parent.iterdir()) == ["in.ply", "out.spz", "unbroken.spz"]


def test_workers_in_any_order_make_the_same_file(source, monkeypatch):
    def backwards(jobs, slots, stop):
        assert len(jobs) == len(slots) == 2
        for job in reversed(jobs):
            assert worker.work(job.folder) == 0

    monkeypatch.setattr(block_jobs, "run_locally", backwards)
    for workers in (1, 2):
        assert (
            shrink(source, source.with_name(f"{workers}.ply"), "--blocks", 3, *QUICK, "--workers", workers)
            == 0
        )
    assert source.with_name("1.ply").read_bytes() == source.with_name("2.ply").read_bytes()


def test_the_estimate_heeds_blocks_that_workers_have_begun_but_not_their_start_up(
    source, monkeypatch, caplog
):
    counts = SimpleQueue()

    def start(jobs, slots, stop):
        time.sleep(0.05)
        assert counts.empty()
        for job in jobs:
            assert worker.work(job.folder) == 0
        raise UserError("Seen enough.")

    def survey(blocked, block):
        progress.watched_job().reach(0.25)
        while counts.get(timeout=10) != block + 0.25:  # the first worker has finished its block
            pass
        return {}

    monkeypatch.setattr(block_jobs, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(block_jobs, "watched_job", lambda: SimpleNamespace(reach=counts.put))
    monkeypatch.setattr(block_jobs, "run_locally", start)
    monkeypatch.setitem(phases.PHASES, "survey", survey)
    assert shrink(source, source.with_name("out.ply"), "--blocks", 2, *QUICK, "--workers", 2) == 2
    assert "Seen enough." in caplog.text


@pytest.mark.parametrize("held", [10_000, 120])
def test_a_run_with_photos_resumes_and_reports_its_shipped_file(tmp_path, monkeypatch, held):
    monkeypatch.setattr(
        blocked_scene, "HELD_ROWS", held
    )  # below the scene's size: drafts, and scoring in layers
    monkeypatch.setattr(reducing, "DRAFT_ROWS", 100)
    scene, start = write_scene(tmp_path / "scene", small_model()), write_model(tmp_path / "in", small_model())
    out, merged = tmp_path / "out", failing_at(monkeypatch, "merge", 1)
    flags = ("-s", scene, "--start_checkpoint", start, "--eval", "--keep", 0.5, "--export", "spz")
    flags += ("--blocks", 2, "--iterations", 6, "--merge_rounds", 1)
    assert call(train_merge, "-m", out, *flags) == 2
    assert not (out / "summary.json").exists()
    assert call(train_merge, "-m", out, *flags) == 2 and merged == [0, 1]
    assert call(train_merge, "-m", out, "--resume") == 0
    summary = read_json(out / "summary.json")
    assert merged == [0, 1, 1] and not (out / "blocks").exists()
    data, shipped = splatmerge.load_scene(scene, eval=True), splatmerge.load(out / summary["shipped"])
    assert summary["shipped"].endswith(".spz") and summary["after"]["points"] == len(shipped) == 100
    exact = splatmerge.evaluate(shipped, data, device="cpu").psnr
    assert summary["after"]["psnr"] == pytest.approx(exact, abs=1e-3) and summary["before"]["psnr"] > 38
    losses = [block["before"]["psnr"] - block["after"]["psnr"] for block in summary["blocks"]]
    assert summary["worst_block"] == losses.index(max(losses))


def test_blocks_that_were_tuned_with_their_neighbours_are_the_better_and_the_shipped_ones(
    tmp_path, monkeypatch
):
    kinds, score = {}, phases.PHASES["score"]

    def watched(blocked, block):
        kinds.update({kind: blocked.in_place(kind, 0)[0] for kind in ("merged0", "healed0")})
        kinds[block] = [len(blocked.load(kind, block)) for kind in ("merged0", "healed0")]
        return score(blocked, block)

    monkeypatch.setitem(phases.PHASES, "score", watched)
    data = splatmerge.load_scene(write_scene(tmp_path / "scene", small_model()), device="cpu")
    result = splatmerge.merge(small_model(), data, keep=0.6, blocks=4, iterations=60)
    assert torch.equal(result.model.means, kinds["healed0"].means) and len(result.model) == 120
    assert all(merged == healed for merged, healed in map(kinds.get, range(4)))
    merged, healed = (splatmerge.evaluate(kinds[kind], data).psnr for kind in ("merged0", "healed0"))
    assert result.after.psnr == pytest.approx(healed, abs=1e-3) and healed > merged + 0.05


@pytest.mark.parametrize("name", ["out.sog", "out.compressed.ply", "lod-meta.json"])
def test_a_budget_is_kept(tmp_path, name):
    save_gaussians(row_of(2, rows=600).with_sh_degree(0), tmp_path / "in.ply")
    budget = 20_000 if name.endswith("json") else 8000
    assert (
        shrink(tmp_path / "in.ply", tmp_path / "out" / name, "--blocks", 2, "--max_bytes", budget, *INSTANT)
        == 0
    )
    size = sum(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert (0.95 if name.endswith("json") else 0.9) * budget < size <= budget


def test_streamed_levels_have_default_sizes_and_a_sky(tmp_path):
    save_gaussians(with_sky(row_of(2, rows=235)), tmp_path / "in.ply")
    index = tmp_path / "web" / "lod-meta.json"
    assert shrink(tmp_path / "in.ply", index, "--blocks", 3, *INSTANT) == 0
    meta = read_json(index)
    assert len(load_model(index).gaussians) == 250 and len(meta["tree"]["children"]) == 2
    assert meta["lodLevels"] == 3 and meta["counts"][1] <= 50 and meta["counts"][2] <= 10
    assert load_model(index.parent / meta["environment"]).gaussians.means.norm(dim=1).min() > 50
    assert not [path for path in index.parent.iterdir() if path.name.startswith(".")]


def test_neighbours_at_different_levels_leave_no_gap(tmp_path):
    sheet, line = small_model(576).with_sh_degree(0), torch.linspace(-1, 1, 24)
    sheet.means = torch.cartesian_prod(1.2 * line, line, torch.zeros(1))
    sheet.log_scales[:], sheet.opacity_logits[:] = torch.tensor([0.07, 0.07, 0.01]).log(), 3
    sheet.quats[:] = torch.tensor([1.0, 0, 0, 0])
    save_gaussians(sheet, tmp_path / "in.ply")
    flags = ("--blocks", 2, "--keep", 0.6, 0.3, *INSTANT)
    assert shrink(tmp_path / "in.ply", tmp_path / "lod-meta.json", *flags) == 0
    camera = look_at(np.array([0, 0, -3.0]), np.zeros(3), 32, 25)
    for names in (("0_0_*", "1_1_*"), ("1_0_*", "0_1_*")):
        leaves = [load_model(next(tmp_path.glob(name)) / "meta.json").gaussians for name in names]
        assert (
            render(camera, leaves[0]).alpha.min() < 0.01 and render(camera, joined(leaves)).alpha.min() > 0.7
        )
