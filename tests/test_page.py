"""A model as one web page."""

import base64
import gzip
import hashlib
import io
import json
import re
import sys
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import splatmerge
from splatmerge.publishing import stock_viewer
from splatmerge.scene.model_io import load_gaussians, save_gaussians
from tests.browser import browser_page
from tests.small_scene import small_model
from tests.test_placing import QUICK, command, yard
from tests.wide_scene import ball

SCRIPT = b"export const createViewer = () => '</script>';"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A tiny package that stands for the pinned one, with an empty cache and no npm."""
    path = tmp_path / "viewer.tgz"
    texts = [SCRIPT, b"canvas {}", b"Copyright <someone>", b"More notices"]
    with tarfile.open(path, "w:gz") as archive:
        for name, data in zip(
            (stock_viewer.SCRIPT, stock_viewer.STYLE, *stock_viewer.LICENCES), texts, strict=True
        ):
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    digest = base64.b64encode(hashlib.sha512(path.read_bytes()).digest()).decode()
    monkeypatch.setattr(stock_viewer, "INTEGRITY", f"sha512-{digest}")
    monkeypatch.setattr(stock_viewer, "cache_root", lambda: tmp_path / "cache")
    monkeypatch.setenv("PATH", str(tmp_path))
    return path


@pytest.fixture
def scan(tmp_path):
    save_gaussians(small_model(), tmp_path / "scan.ply")
    return tmp_path / "scan.ply"


def fake_npm(folder, code):
    (folder / "npm").write_text(f"#!{sys.executable}\nimport shutil, sys\n{code}\n")
    (folder / "npm").chmod(0o755)


def part(page, name):
    return re.search(f'id="{name}">([^<]*)<', page.read_text(encoding="utf-8"))[1]


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_budget_is_for_the_whole_page(blocks, package, scan, tmp_path, capsys):
    page, flags = tmp_path / "<b>$title.html", ["--viewer_package", package, "--blocks", blocks, *QUICK]
    assert command("shrink", scan, page, "--max_bytes", 8000, *flags) == 0
    size, text = page.stat().st_size, page.read_text(encoding="utf-8")
    said = capsys.readouterr().out
    assert (
        0.95 * 8000 <= size <= 8000 and f"{size:,}" in said and "SuperSplat" in said and "Spark" not in said
    )
    assert "<title>&lt;b&gt;$title</title>" in text and "Copyright &lt;someone&gt;\n\nMore notices" in text
    assert gzip.decompress(base64.b64decode(part(page, "program"))) == SCRIPT
    assert splatmerge.evaluate(splatmerge.load(page), small_model(), teacher_views=1).psnr > 25


def test_npm_is_asked_once(package, scan, tmp_path):
    asked = f"assert sys.argv[1:3] == ['pack', {stock_viewer.PACKAGE!r}]"
    fake_npm(tmp_path, f"{asked}; shutil.copy({str(package)!r}, sys.argv[-1])")
    assert command("export", scan, tmp_path / "a.html") == 0
    (tmp_path / "npm").unlink()
    assert command("export", scan, tmp_path / "b.html") == 0
    next((tmp_path / "cache").rglob("*.tgz")).write_bytes(b"damaged")
    assert command("export", scan, tmp_path / "c.html") == 2


@pytest.mark.parametrize(
    ("npm", "flags", "message"),
    [
        (None, [], "Install npm"),
        ("sys.exit('no network')", [], "no network"),
        ("open(sys.argv[-1] + '/a.tgz', 'w').close()", [], "checksum differs"),
        (None, ["--viewer_package", "scan.ply"], "checksum differs"),
        (None, ["--viewer_package", "viewer.tgz", "--viewer", "spark"], "drawn by SuperSplat"),
        (None, ["--viewer_package", "gone.tgz"], "not a file"),
        (None, ["--viewer_package", "viewer.tgz", "--max_bytes", 4000], "whole page"),
    ],
)
def test_what_is_lacking_is_said_before_any_work(
    npm, flags, message, package, scan, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("splatmerge.cli.shrink.run", None)
    monkeypatch.chdir(tmp_path)
    if npm:
        fake_npm(tmp_path, npm)
    assert command("shrink", scan, "a.html", *flags) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "a.html").exists()


def test_a_place_is_stood_up_brought_near_and_seen_from_above(package, tmp_path):
    page, model = tmp_path / "a.html", replace(yard(), origin=(5e5, 4e6, 0.0))
    splatmerge.save(model, page, viewer_package=package)
    means, start = load_gaussians(page).means, json.loads(part(page, "start"))
    assert means.abs().max() < 4 and -0.65 < means[:, 1].min() < -0.55 and means[:, 1].max() < 0.05
    assert start["position"][1] > start["target"][1] and abs(start["target"][1]) < 1  # the viewer's y is up


def test_a_packed_model_goes_into_a_page_as_it_is(package, tmp_path):
    packed = splatmerge.pack(yard(300), iterations=0, teacher_views=3, teacher_size=32).model
    splatmerge.save(packed, tmp_path / "a.sog")
    splatmerge.save(packed, tmp_path / "a.html", viewer_package=package)
    assert base64.b64decode(part(tmp_path / "a.html", "model")) == (tmp_path / "a.sog").read_bytes()
    (tmp_path / "a.html").write_bytes((tmp_path / "a.html").read_bytes()[:-3000])
    with pytest.raises(splatmerge.UserError, match="damaged"):
        splatmerge.load(tmp_path / "a.html")


def test_the_page_draws_offline_and_follows_a_mouse_and_a_finger(tmp_path, monkeypatch):
    with browser_page() as (first, _):
        monkeypatch.setattr(stock_viewer.shutil, "which", lambda _: None)  # a test downloads nothing
        model = ball(1500, spread=0)
        model.sh[:, 0] = 1.7 * (model.means * torch.tensor([1, -1, 0])).sign() - torch.tensor([0, 0, 2])
        try:
            splatmerge.save(model, tmp_path / "a.html")  # its top is green, and one side red
        except splatmerge.UserError:
            pytest.skip("needs the page's viewer in the cache: write any page first")
        size = {"width": 400, "height": 400}
        page = first.context.browser.new_context(offline=True, has_touch=True, viewport=size).new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda asked: asked.url.startswith("http") and problems.append(asked.url))
        page.goto((tmp_path / "a.html").as_uri())
        page.wait_for_function("window.viewer?.state.loaded", timeout=120_000)

        def picture():
            """Of the middle, once the camera has come to rest."""
            shots = [None, page.screenshot(clip=(clip := {"x": 100, "y": 100, "width": 200, "height": 200}))]
            while shots[-1] != shots[-2] and len(shots) < 30:
                page.wait_for_timeout(400)
                shots.append(page.screenshot(clip=clip))
            return np.asarray(Image.open(io.BytesIO(shots[-1])).convert("RGB")) / 255

        start = picture()
        assert start[:50, :, 1].mean() > 0.8 > 0.2 > start[-50:, :, 1].mean()
        page.mouse.move(120, 200), page.mouse.down(), page.mouse.move(280, 200, steps=4), page.mouse.up()
        dragged, fingers = picture(), page.context.new_cdp_session(page)
        for kind, *xs in [("Start", 120), ("Move", 170), ("Move", 220), ("Move", 280), ("End",)]:
            points = [{"x": x, "y": 200} for x in xs]
            fingers.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        assert np.abs(dragged - start)[..., 0].mean() > 0.1 < np.abs(picture() - dragged)[..., 0].mean()
        assert problems == []
