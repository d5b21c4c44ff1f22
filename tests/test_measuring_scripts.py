"""The scripts behind the published figures run, on a tiny scene. Their times are never asserted."""

import io
import json
from contextlib import redirect_stdout

import pytest
import torch

from scripts import benchmark, results
from scripts.exercise_kernels import POINTS, exercise
from splatmerge.cli import COMMANDS
from splatmerge.cli.demo.synthetic import write_demo_scene


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    write_demo_scene(folder / "tiny", views=3, size=24, points=150)
    flags = ["--output", str(folder / "out"), "--iterations", "2", "--device", "cpu"]
    with redirect_stdout(io.StringIO()) as table:
        assert results.main([str(folder / "tiny"), "--only", "^$", *flags]) == 0
    (folder / "table.md").write_text(table.getvalue())
    return folder


def test_results_give_each_run_its_summarys_figures(measured):
    flags = ["--iterations", "2", "--allow_mismatch", "--device", "cpu"]
    line = results.measure(measured / "tiny", "merge --keep 0.2", measured / "out", flags)
    for text, run in (((measured / "table.md").read_text(), "train"), (line, "merge_keep_0.2")):
        after = json.loads((measured / "out/tiny" / run / "summary.json").read_text())["after"]
        assert f"| {after['points']} | {after['bytes']:,} | {after['psnr']:.2f} |" in text
    assert after["points"] == 30


@pytest.mark.parametrize("row", results.ROWS)
def test_every_row_of_the_results_is_a_command(row):
    name, *flags = row.split()
    assert len(COMMANDS[name][0].parse(flags).given) == row.count("--")


def test_the_benchmark_reports_each_stage(measured):
    arguments = [
        "-s",
        measured / "tiny",
        "-m",
        measured / "out/tiny/train",
        "--json",
        measured / "times.json",
    ]
    assert (
        benchmark.main(
            [*map(str, arguments), "--stages", "steps", "kdtree", "--sizes", "24", "--device", "cpu"]
        )
        == 0
    )
    _, steps, tree = json.loads((measured / "times.json").read_text()).values()
    assert set(steps["splatmerge"]) == {
        "render_ms",
        "score_ms",
        "step_ms",
        "user_l1_step_ms",
        "autograd_step_ms",
    }
    assert len(tree) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_sanitizers_subject_runs_on_cuda():
    assert exercise(torch.device("cuda")) == [round(0.7 * POINTS)] * 8
