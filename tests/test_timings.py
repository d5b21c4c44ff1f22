"""scripts/timings.py runs and measures. No time of splatmerge's own is asserted."""

import json
import sys

import pytest

from scripts import timings
from scripts.benchmarks.cases import CASES
from scripts.benchmarks.processes import Cost, measured
from splatmerge import UserError
from splatmerge.cli import COMMANDS

OURS = {name: case.command[3:] for name, case in CASES.items() if case.command[2] == "splatmerge"}


@pytest.mark.parametrize("name", [name for name, words in OURS.items() if "--help" not in words])
def test_every_case_is_a_command(name):
    command, *flags = OURS[name]
    assert COMMANDS[command][0].parse(flags).given


def test_a_process_is_measured_and_ended_in_time():
    cost, text = measured([sys.executable, "-c", "print(len(b'x' * 900_000_000))"], 60)
    assert text == "900000000\n" and cost.megabytes > 900 and cost.processor > 0 and not cost.timed_out
    assert measured([sys.executable, "-c", "import time; time.sleep(60)"], 0.2)[0].timed_out
    with pytest.raises(UserError, match="ZeroDivisionError"):
        measured([sys.executable, "-c", "1 / 0"], 60)


@pytest.mark.parametrize(("power", "status"), [(1, 0), (2, 1)])
def test_work_that_grows_with_the_square_fails(power, status, monkeypatch):
    def row(_, inputs, __):
        return {"ours": Cost(1, 2 + (inputs.gaussians / 1e5) ** power, 1)}

    monkeypatch.setattr(timings, "_row", row)
    assert timings.main(["--only", "^compare$", "--sizes", "small", "tenth", "large"]) == status


def test_a_conversion_is_timed_beside_its_floor(tmp_path):
    assert timings.main(["--only", "write spz sh3", "--sizes", "small", "--json", f"{tmp_path}/t.json"]) == 0
    row = json.loads((tmp_path / "t.json").read_text())["write spz sh3"]["small"]
    assert 0 < row["floor"]["wall"] < row["ours"]["wall"]
