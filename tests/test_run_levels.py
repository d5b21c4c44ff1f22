"""What a run saves and reports for several levels of detail, and for a size that is chosen by quality."""

import json
import shutil

import pytest

import export
import train_merge
from splatmerge.options.merge import MergeOptions
from splatmerge.options.train import SHRINK
from splatmerge.scene.model_io import load_gaussians, load_model
from splatmerge.utils.errors import UserError
from tests.small_scene import call, read_json, small_model, write_model, write_scene


@pytest.fixture
def merge(tmp_path):
    scene = write_scene(tmp_path / "scene", small_model())
    model = write_model(tmp_path / "in", small_model().with_sh_degree(0))  # imperfect, as real ones are
    paths = ("-s", scene, "--start_checkpoint", model, "-m", tmp_path / "out", "--eval")
    return lambda *flags: call(train_merge, *paths, "--merge_rounds", 1, *flags)


def records(folder, kind):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


@pytest.mark.parametrize("stopped_at", [3, 4, 6])
def test_each_level_is_saved_scored_and_listed_once_even_after_a_resume(merge, tmp_path, capsys, stopped_at):
    out = tmp_path / "out"
    flags = ("--keep", 0.5, 0.25, 0.1, "--iterations", 4, "--export", "spz")
    assert merge(*flags, "--checkpoint_iterations", stopped_at) == 0
    summary = read_json(out / "summary.json")
    levels = summary["levels"]
    assert [(each["keep"], each["step"], each["points"]) for each in levels] == [
        (0.5, 4, 100),
        (0.25, 8, 50),
        (0.1, 12, 20),
    ]
    table = capsys.readouterr().out.rpartition("Scored on")[2]
    for level in levels:
        assert len(load_gaussians(out / level["model"])) == level["points"]
        assert len(load_gaussians(out / level["exports"]["spz"]["path"])) == level["points"]
        assert level["model"] in table
        shipped = out / level["shipped"]
        assert shipped.name == f"point_cloud_{level['points']}.spz"
        assert shipped.with_name("point_cloud.spz").read_bytes() == shipped.read_bytes()
    assert levels[-1].items() >= summary["after"].items()
    for name in ("summary.json", "chkpnt12.pth"):
        (out / name).unlink()
    shutil.rmtree(out / "point_cloud" / "iteration_8")
    assert call(train_merge, "--resume", "-m", out) == 0
    assert read_json(out / "summary.json")["levels"] == levels
    assert [record["step"] for record in records(out, "evaluation")] == [0, 4, 8, 12]


@pytest.mark.parametrize(("steps", "folders"), [(0, [0, 1, 2]), (1, [1, 2, 3])])
def test_levels_by_count_with_and_without_steps(merge, tmp_path, capsys, steps, folders):
    out = tmp_path / "out"
    assert merge("--target_points", 50, 100, 20, "--iterations", steps) == 0
    levels = read_json(out / "summary.json")["levels"]
    assert [(level["keep"], level["points"]) for level in levels] == [(0.5, 100), (0.25, 50), (0.1, 20)]
    assert [len(load_model(out, folder).gaussians) for folder in folders] == [100, 50, 20]
    for flags, level, count in (((), 2, 20), (("--level", 0), 0, 100), (("--iteration", folders[1]), 1, 50)):
        assert call(export, out, tmp_path / f"{count}.ply", *flags) == 0
        assert f"Taking level {level} " in capsys.readouterr().out
        assert len(load_gaussians(tmp_path / f"{count}.ply")) == count
    for flags in (("--level", 3), ("--level", 0, "--iteration", 1)):
        assert call(export, out, tmp_path / "a.ply", *flags) == 2
    (out / "summary.json").unlink()
    assert call(train_merge, "--resume", "-m", out) == 0
    assert read_json(out / "summary.json")["levels"] == levels


def test_one_count_stays_a_number_and_leaves_the_paths_after_it():
    def parsed(*words):
        values = SHRINK.parse(["--target_points", *words, "in.ply", "out.sog"]).values
        return values["target_points"], values["source"]

    assert (parsed("30"), parsed("30", "7")) == ((30, "in.ply"), ((30, 7), "in.ply"))
    assert MergeOptions(target_points=[4]).target_points == 4
    for bad in ([], [3, 0], "3 x", ""):
        with pytest.raises(UserError, match="--target_points must be"):
            MergeOptions(target_points=bad)


def test_trials_are_shown(merge, tmp_path, capsys):
    assert merge("--max_psnr_drop", 1, "--iterations", 4) == 0
    assert capsys.readouterr().out.count("trial: step") == len(records(tmp_path / "out", "trial")) > 0
