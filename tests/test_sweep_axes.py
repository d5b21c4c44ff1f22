"""Parameters as axes of a sweep, and runs that train from scratch."""

import shutil
from pathlib import Path

import pytest

from splatmerge.options.functions import check_functions
from splatmerge.options.sweep import SweepOptions
from splatmerge.sweeps.plan import plan_jobs
from splatmerge.sweeps.sweep_file import read_grid
from splatmerge.utils.errors import UserError
from tests.small_scene import small_model, with_seeds, write_scene
from tests.sweeps import in_this_process, table
from tests.test_sweep_plan import jobs_of, merges, parsed, write

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_a_listed_parameter_is_an_axis_and_the_others_come_along(tmp_path):
    merge = {"params": {"weight": ["1e-3", -2], "word": "7"}}
    source, *jobs = jobs_of(tmp_path, common={"params": {"weight": 5, "on": True}}, merge=merge)
    assert parsed(source, "train")["params"] == {"on": True, "weight": 5}
    assert [parsed(job, "train_merge")["params"] for job in jobs] == [
        {"on": True, "weight": weight, "word": "7"} for weight in (0.001, -2)
    ]
    assert [job.setting for job in jobs] == [{"params.weight": 0.001}, {"params.weight": -2}]
    assert jobs[0].folder.name.endswith("_PARAMS.WEIGHT_0.001")


def test_the_example_has_three_weights_by_two_seeds(tmp_path):
    jobs = merges(plan_jobs(read_grid(EXAMPLES / "sweep.yaml"), SweepOptions(), tmp_path))
    assert len({(job.setting["params.weight"], job.seed) for job in jobs}) == len(jobs) == 6
    for job in jobs:
        check_functions(parsed(job, "train_merge"))


def test_sizes_are_axes_of_trainings_from_scratch(tmp_path):
    blocks = [{"target_points": [100, 200]}, {"max_bytes": ["1MB"]}]
    jobs = jobs_of(tmp_path, from_scratch=blocks, seeds=[3])
    assert jobs == merges(jobs) and not any(job.needs for job in jobs)
    sizes = [(parsed(job, "train")["target_points"], parsed(job, "train")["max_bytes"]) for job in jobs]
    assert sizes == [(100, None), (200, None), (None, 10**6)]
    assert jobs[0].folder.name == "a_FROM_SCRATCH_TARGET_POINTS_100_SEED_3"
    assert len(jobs_of(tmp_path, from_scratch=blocks, merge={"keep": 0.1})) == 5
    with pytest.raises(UserError, match="list them under `from_scratch`"):
        jobs_of(tmp_path, train={"target_points": [100, 200]})


def test_trainings_from_scratch_are_scored_as_shipped_and_run_once(tmp_path, capsys):
    with_seeds(write_scene(tmp_path / "a", small_model()), small_model(40).means)
    shutil.copy(EXAMPLES / "ideas.py", tmp_path)
    runs = {"iterations": 6, "target_points": [30, 50], "export": "splat", "densify": "ideas.py:relocate"}
    file = write(tmp_path, {"data": str(tmp_path), "device": "cpu", "skip_lpips": True, "from_scratch": runs})
    assert in_this_process(file, tmp_path / "out") == 0
    assert [(row["setting"], float(row["bytes"])) for row in table(tmp_path / "out")] == [
        (f"from scratch, target_points {count}", 32 * count) for count in (30, 50)
    ]
    assert in_this_process(file, tmp_path / "out", "--dry_run") == 0
    assert "0 of 2 runs are still to do" in "".join(capsys.readouterr())
