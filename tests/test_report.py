"""report.html, the TensorBoard log and --tag_output, from real merges."""

import base64
import io
import json
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import train_merge
from splatmerge.runs.folder import BEFORE_VIEWS, REPORT
from splatmerge.runs.report.charts import ticks
from splatmerge.runs.report.headline import download_text, size_text
from splatmerge.runs.report.pictures import ERROR_COLOURS, error_map
from splatmerge.scene.model_io import load_model
from tests.browser import browser_page
from tests.small_scene import call, read_json, small_model, write_model, write_scene
from tests.sweeps import ODD_NAME

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses the scene's name")


@pytest.fixture(scope="module")
def merge(tmp_path_factory):
    """Merges a small model into a folder, and returns the exit status."""
    root = tmp_path_factory.mktemp("report")
    scene = write_scene(root / ODD_NAME, small_model())
    model = write_model(root / "model", small_model())

    def run(output, *flags, photos=True):
        source = ["-s", scene, "--eval"] if photos else ["--teacher_views", 8, "--teacher_size", 24]
        settings = ["--keep", 0.3, "--iterations", 40, "--merge_rounds", 2]
        return call(train_merge, *source, "-m", output, "--start_checkpoint", model, *settings, *flags)

    return run


@pytest.fixture(scope="module")
def finished(merge, tmp_path_factory):
    output = tmp_path_factory.mktemp("run") / ODD_NAME
    assert merge(output, "--checkpoint_iterations", 15) == 0
    return output


def html_of(output):
    return (output / REPORT).read_text(encoding="utf-8")


def pictures(output, kind):
    found = re.findall(f'class="{kind}"[^>]*base64,([^"]*)', html_of(output))
    return [np.array(Image.open(io.BytesIO(base64.b64decode(data))), float) for data in found]


def records(output, kind):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


def stop_before_the_summary(merge, output, monkeypatch, *flags):
    """Leaves a run that can go on only from step 15."""
    with monkeypatch.context() as patch:
        patch.setattr("splatmerge.runs.keeper.FolderKeeper.finished", lambda *_: None)
        assert merge(output, "--checkpoint_iterations", 15, *flags) == 0
    max(output.glob("chkpnt*.pth"), key=lambda path: int(path.stem[6:])).unlink()


def test_the_page_works_in_a_browser(finished):
    with browser_page() as (page, problems):
        page.goto((finished / REPORT).as_uri())
        assert [page.title(), page.inner_text("h1"), page.inner_text("#scene")] == [ODD_NAME] * 3
        assert ODD_NAME in page.inner_text("#options")
        assert f"{read_json(finished / 'summary.json')['after']['psnr']:.2f}" in page.inner_text("#figures")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth == 32)")
        assert page.locator("#rounds svg").count() == 4 and page.locator(".warning").count() == 0

        page.click("#chooser button >> nth=1")
        pair = page.locator(".pair:visible")
        for key, kind, other in (("End", "before", "after"), ("Home", "after", "before")):
            pair.locator(".divider").press(key)
            shown = np.array(Image.open(io.BytesIO(pair.screenshot())).convert("RGB").resize((32, 24)))
            errors = [abs(shown - pictures(finished, name)[1]).mean() for name in (kind, other)]
            assert errors[0] < errors[1]
        assert problems == []


def test_the_divider_follows_a_mouse_a_finger_and_the_keys_on_a_phone(finished):
    with browser_page() as (page, problems):
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto((finished / REPORT).as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        pair, touch = page.locator(".pair:visible"), page.context.new_cdp_session(page)
        pair.scroll_into_view_if_needed()
        box = pair.bounding_box()

        def at(percent, rise=0):
            return {"x": box["x"] + box["width"] * percent / 100, "y": box["y"] + box["height"] / 2 - rise}

        def swipe(*points):
            for kind, point in zip(("touchStart", *["touchMove"] * len(points)), points, strict=False):
                touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
            touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        def cut():
            return int(pair.locator(".divider").get_attribute("aria-valuenow"))

        page.mouse.move(**at(50))
        page.mouse.down()
        page.mouse.move(**at(20))
        assert cut() == 20
        page.mouse.up()
        page.mouse.move(**at(90))
        page.keyboard.press("ArrowRight")
        assert cut() == 25
        touch.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
        swipe(at(40), at(60), at(80))
        assert cut() == 80
        swipe(at(10), at(10, 40), at(10, 80))  # this scrolls the page
        assert cut() == 80 and problems == []


def test_the_page_opens_with_what_a_client_asks(finished):
    summary, html = read_json(finished / "summary.json"), html_of(finished)
    size, worst = summary["after"]["bytes"], summary["after"]["worst_psnr"]
    opening = html[: html.index("<h2>Figures")]
    assert f"<dd>{size / 1000:.1f} kB" in opening and "Download on a phone" in opening
    assert f"Worst view: {worst:.1f} dB against the photo" in opening and 'id="plan"' not in html
    assert (size_text(999), size_text(2_040_000), size_text(203_400)) == ("999 bytes", "2.0 MB", "203 kB")
    assert [download_text(n) for n in (9, 2_000_000, 750_000_000)] == ["under 0.1 s", "1.6 s", "10.0 min"]


def test_before_is_the_input_and_the_curves_follow_the_rounds(finished):
    # The photos are the input's own renders.
    before, after, photos = (np.array(pictures(finished, kind)[:2]) for kind in ("before", "after", "target"))
    assert (
        abs(before - photos).mean() < abs(after - photos).mean() and not pictures(finished, "error")[0].any()
    )
    counts = [record["count"] for record in records(finished, "round")]
    assert [record["points"] for record in records(finished, "sample")] == [200, *counts, 60]
    assert not (finished / BEFORE_VIEWS).exists()


def test_stuck_decisions_are_pointed_out(merge, tmp_path):
    assert merge(tmp_path, "--decision_lr", 0) == 0
    assert "stuck in 2 of 2 rounds" in html_of(tmp_path)


@pytest.mark.parametrize("flags", [("--strategy", "prune"), ("--strategy", "legacy"), ("--iterations", 0)])
def test_runs_that_learn_no_decisions_have_a_report(merge, tmp_path, flags):
    assert merge(tmp_path, *flags) == 0
    assert "No decisions or weights were learned" in html_of(tmp_path) and pictures(tmp_path, "after")


@pytest.mark.parametrize(
    "flags",
    [("--keep", 0.5, 0.2), ("--method", "add", "--max_hashmap", 6, "--fit_field", "--fit_iterations", 2)],
)
def test_the_report_is_of_the_final_model_with_all_its_files(merge, tmp_path, flags):
    assert merge(tmp_path, "--iterations", 4, *flags) == 0
    model = load_model(tmp_path)
    assert f"<td>{len(model.gaussians)}</td>" in html_of(tmp_path)
    assert f"<td>{model.size:,}</td>" in html_of(tmp_path)


def test_figures_without_photos_are_called_agreement(merge, tmp_path):
    assert merge(tmp_path, "--iterations", 4, photos=False) == 0
    assert "agreement with the input" in html_of(tmp_path) and "the photo" not in html_of(tmp_path)


def test_a_resumed_run_has_the_same_pictures_and_logs_each_step_once(merge, finished, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    stop_before_the_summary(merge, tmp_path, monkeypatch, "--tensorboard")
    assert call(train_merge, "--resume", "-m", tmp_path) == 0
    for kind in ("before", "after", "error"):
        assert np.array_equal(pictures(tmp_path, kind), pictures(finished, kind))
    board = events.EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0, "scalars": 0}).Reload()
    logged = [(event.step, event.value) for event in board.Scalars("sample/psnr")]
    assert logged == [(r["step"], pytest.approx(r["psnr"])) for r in records(finished, "sample")]
    histograms = [event.histogram_value.bucket for event in board.Histograms("round/decision_histogram")]
    assert histograms == [record["decision_histogram"] for record in records(finished, "round")]


def test_damaged_renders_cost_only_the_inputs_pictures(merge, tmp_path, monkeypatch, capsys):
    stop_before_the_summary(merge, tmp_path, monkeypatch)
    (tmp_path / BEFORE_VIEWS).write_bytes((tmp_path / BEFORE_VIEWS).read_bytes()[:500])
    assert call(train_merge, "--resume", "-m", tmp_path) == 0
    assert "photos in place of the input" in capsys.readouterr().err
    assert (
        not pictures(tmp_path, "before")
        and pictures(tmp_path, "photo")
        and 'id="rounds"' in html_of(tmp_path)
    )


def test_a_report_that_fails_does_not_lose_the_run(merge, tmp_path, monkeypatch):
    monkeypatch.setattr("splatmerge.runs.report.report.page", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        merge(tmp_path, "--iterations", 2)
    assert read_json(tmp_path / "summary.json")["after"]["points"] == 60


def test_tensorboard_must_be_installed_before_the_run_starts(merge, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert merge(tmp_path / "out", "--tensorboard") == 2
    assert "pip install tensorboard" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_tagged_run_is_found_again_by_either_name(merge, tmp_path, capsys):
    flags = "--tag_output", "--iterations", 2, "--merge_interval", 1, "--strategy", "prune"
    assert merge(tmp_path / "x", *flags) == 0
    (folder,) = tmp_path.iterdir()
    assert folder.name == "x_ITER_2_DI_0_OI_0_MI_1_MPN_auto_KEEP_0.3_STRATEGY_prune"
    assert merge(tmp_path / "x", *flags, "--resume") == call(train_merge, "--resume", "-m", folder) == 0
    assert capsys.readouterr().out.count("finished already") == 2


@given(st.floats(-1e9, 1e9).map(lambda x: round(x, 9)), st.floats(0, 1e9).map(lambda x: round(x, 9)))
def test_ticks_enclose_their_range(low, span):
    marks, slack = ticks(low, low + span), 1e-12 * (abs(low) + span)
    assert 2 <= len(marks) <= 8 and marks == sorted(set(marks))
    assert marks[0] <= low + slack and marks[-1] >= low + span - slack


def test_the_error_map_spans_its_scale_for_either_sign():
    image = np.array([[[100] * 3, [151] * 3, [49] * 3, [255] * 3]], np.uint8)
    expected = [ERROR_COLOURS[0], *[ERROR_COLOURS[-1]] * 3]
    assert np.array_equal(error_map(image, np.full_like(image, 100))[0], expected)
