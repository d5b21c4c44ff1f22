"""One estimate and one bar for a whole command."""

import io
import re
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import splatmerge
from splatmerge.cli import run
from splatmerge.pipeline.preparing import prepare
from splatmerge.scene.model_io import save_gaussians
from splatmerge.utils import progress
from splatmerge.utils.forecast import Forecast, Phase
from tests.small_scene import small_model
from tests.wide_scene import row_of

QUICK = {"teacher_views": 4, "teacher_size": 24, "device": "cpu"}
SPEEDS = st.floats(1e-3, 1e3)


@given(SPEEDS, SPEEDS, st.integers(2, 30))
def test_once_both_speeds_are_measured_the_estimate_is_exact_on_any_machine(drawing, other, steps):
    phases = [
        Phase("merge", 90, [9.0] * steps + [3.0] * steps),
        Phase("pack", 80, [2.0] * 4),
        Phase("score", 0, [7.0]),
    ]
    end = sum(other * phase.other + drawing * sum(phase.drawing) for phase in phases)
    forecast, now = Forecast("read", 0), 0.0
    forecast.expect(phases)
    assert forecast.seconds_left(now) is None
    for phase in phases[:2]:
        forecast.begin(phase.name, now)
        now += other * phase.other
        for done, work in enumerate(phase.drawing, 1):
            forecast.count(done, now := now + drawing * work)
            if done > 1:
                assert forecast.seconds_left(now) == pytest.approx(end - now, rel=1e-4)
    assert sum(forecast.spent(now).values()) == pytest.approx(now)


def test_overdue_work_raises_the_estimate_of_the_like_work_after_it():
    forecast = Forecast("read", 0)
    forecast.measured(1, 1)
    forecast.expect([Phase("plan", 10), Phase("pack", 10)])
    forecast.begin("plan", 0)
    assert forecast.seconds_left(4) == 16 and 40 < forecast.seconds_left(40) < 50


def test_a_delay_in_a_little_work_is_carried_over_only_so_far():
    forecast = Forecast("read", 0)
    forecast.measured(1, 1)
    forecast.expect([Phase("merge", 1), Phase("pack", 100)])
    forecast.begin("merge", 0)
    assert forecast.seconds_left(20) < 190


def test_work_between_steps_is_expected_while_the_steps_are_quick():
    forecast = Forecast("read", 0)
    forecast.measured(1, 1)
    forecast.expect([Phase("pack", 0, [1.0] * 10, amid=90)])
    assert forecast.seconds_left(0) == 100
    forecast.begin("pack", 0)
    for done in (1, 2):
        forecast.count(done, done)
    assert forecast.seconds_left(2) == 80


def test_the_work_before_a_blocks_steps_counts_towards_it(monkeypatch):
    now = 0.0
    monkeypatch.setattr(progress, "perf_counter", lambda: now)
    with progress.whole_job() as job:
        job.expect([Phase("merge", 0, [1.0] * 3)])
        job.begin("merge")
        with progress.progress_bar("merge", 3, unit="block"):
            steps = progress.progress_bar("merge", 10, unit="step")
            for step in range(1, 6):
                now = 10 + step  # a block takes 20 s
                steps.update()
            assert job.status().seconds_left == pytest.approx(45)


def test_a_slow_start_is_forgotten():
    forecast = Forecast("read", 0)
    forecast.expect([Phase("merge", 0, [1.0] * 100)])
    forecast.begin("merge", 0)
    for done in range(1, 21):
        forecast.count(done, done + 30 * (done > 2))
    assert forecast.seconds_left(50) == pytest.approx(80)


@pytest.mark.parametrize(
    ("options", "phases"),
    [
        (
            {"max_bytes": 3000, "pack_iterations": 4},
            "read place check plan render merge save pack score done",
        ),
        ({"keep": (0.5, 0.2)}, "read place check render merge save score merge save score done"),
        ({"keep": 0.5, "blocks": 2}, "read cut place survey plan merge save score done"),
    ],
)
def test_the_library_is_told_of_every_phase_and_of_the_whole(options, phases):
    seen = []
    splatmerge.merge(row_of(2, rows=200), iterations=10, progress=seen.append, **QUICK, **options)
    names = [status.phase for status in seen if status.phase != "measure"]  # a part of planning and packing
    assert " ".join(n for n, last in zip(names, [None, *names], strict=False) if n != last) == phases
    fractions = [status.fraction for status in seen]
    assert fractions == sorted(fractions) and (fractions[0], fractions[-1], seen[-1].seconds_left) == (
        0,
        1,
        0,
    )
    assert all(0 <= status.done <= status.total > 0 for status in seen)
    assert all(s.seconds_left > 0 and 0 < s.fraction < 1 for s in seen if s.phase == "merge")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shrink(folder, *flags):
    save_gaussians(small_model(), folder / "in.ply")
    quick = "--keep 0.5 --iterations 10 --teacher_views 4 --teacher_size 24 --device cpu"
    return run("shrink", [str(folder / "in.ply"), str(folder / "out.ply"), *quick.split(), *flags])


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_a_command_has_one_bar_and_closes_with_all_its_time(tmp_path, monkeypatch, capsys, stream):
    def slowly(*arguments):
        time.sleep(0.5)
        return prepare(*arguments)

    monkeypatch.setattr("splatmerge.pipeline.run.prepare", slowly)
    monkeypatch.setattr(sys, "stderr", stream())
    for name in ("TERMINAL_SECONDS", "FILE_SECONDS"):
        monkeypatch.setattr(progress, name, 0.02)
    start = time.perf_counter()
    assert shrink(tmp_path) == 0
    seconds, shown = time.perf_counter() - start, sys.stderr.getvalue()
    assert "estimating: read" in shown and "step/s" not in shown and ("\r" in shown) == (stream is Terminal)
    whole, *parts = map(float, re.findall(r"\d+\.\d", capsys.readouterr().out.splitlines()[-1]))
    assert abs(whole - seconds) < 0.3 and abs(whole - sum(parts)) < 0.6 and parts[1] >= 0.5


def test_a_quiet_command_shows_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "FILE_SECONDS", 0.001)
    assert shrink(tmp_path, "--quiet") == 0 and capsys.readouterr() == ("", "")
