"""--viewer: runs that train for viewers, and figures and pictures as those draw a file."""

import json
import zipfile
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import splatmerge
import train_merge
from splatmerge.evaluation.quality import psnr, to_bytes
from splatmerge.options.pipeline import VIEWER_NAMES
from splatmerge.options.train import MERGE
from splatmerge.pipeline.resolving import resolve
from splatmerge.rendering import render
from splatmerge.rendering.audience import ZOOMED_SHARE, Audience
from splatmerge.rendering.viewers import VIEWERS
from splatmerge.scene.primitives import SURFEL
from splatmerge.utils.errors import UserError
from tests.small_scene import call, read_json, ring_camera, small_model, write_model, write_scene
from tests.test_resume import interrupted
from tests.test_shrink import command, compared

RING = [ring_camera(index, 6) for index in range(6)]
RENDERS = {"teacher_views": 3, "teacher_size": 32}


def thin_model(count=200):
    """Many of its Gaussians are under a pixel wide, where filters differ most."""
    model = small_model(count)
    return replace(model, log_scales=model.log_scales - torch.tensor([0, 1.0, 2.0]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"), thin_model(), views=9)


@pytest.fixture(scope="module")
def scene(folder):
    return splatmerge.load_scene(folder, eval=True, device="cpu")


def test_the_option_names_the_table():
    assert tuple(VIEWERS) == VIEWER_NAMES


@pytest.mark.parametrize(
    ("given", "viewer"),
    [
        ({"keep": (0.5,)}, "reference"),
        ({"export": ("ply",)}, "reference"),
        ({"export": ("ply", "spz")}, "any"),
        ({"max_bytes": 5000}, "any"),
        ({"max_bytes": 5000, "antialiasing": False}, "reference"),
        ({"export": ("sog",), "primitive": "surfel"}, "reference"),
        ({"viewer": "spark"}, "spark"),
    ],
)
def test_defaults(given, viewer):
    assert resolve(MERGE, given, small_model(), kind="cpu").pipeline.viewer == viewer


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"viewer": "spark", "export": ("sog",), "sog_version": 3}, r"Spark does not open \.sog 3"),
        ({"viewer": "cesium", "max_bytes": 5000}, r"It opens \.spz 3"),
        ({"viewer": "any", "rasterizer": "inria"}, "native"),
        ({"viewer": "any", "method": "add", "fit_field": True}, "Add --export"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(UserError, match=message):
        resolve(MERGE, given, small_model(), kind="cpu")


def test_the_mix_follows_the_seed_and_holds_the_viewers_that_open_the_file():
    model, audience = small_model(antialiased=True), Audience("any", "sog", 2)
    looks = [audience.look(model, seed) for seed in range(1000)]
    assert looks[:20] == [audience.look(model, seed) for seed in range(20)]
    counts = Counter(looks)
    plain = [counts[VIEWERS[name].look_for("sog", True)] for name in VIEWER_NAMES[:4]]
    assert counts[None] == pytest.approx(200, abs=50)  # as the reference draws it
    assert min(plain) > 100 and sum(plain) == pytest.approx(800 * (1 - ZOOMED_SHARE), abs=50)
    assert VIEWERS["cesium"].look not in counts
    assert [one.name for one in Audience("any", "sog", 3).viewers] == ["playcanvas", "supersplat"]
    assert "spark" not in [one.name for one in Audience("any", "sog", 2, streamed=True).viewers]
    assert audience.look(model.with_primitive(SURFEL), 0) is None


def test_the_estimate_is_far_closer_than_the_mark_alone(kernel_device):
    model, audience = thin_model().to(kernel_device), Audience("any", "sog")
    audience.prepare(estimate := replace(model), RING)
    assert estimate.antialiased and not model.antialiased

    def agreement(one, name):
        return psnr(render(RING[1], VIEWERS[name].shown(one, "sog")).image, render(RING[1], model).image)

    for name in VIEWER_NAMES[:4]:
        assert agreement(estimate, name) > agreement(audience.marked(model), name) + 3, name
    scales = estimate.log_scales
    audience.prepare(estimate, RING)
    assert estimate.log_scales is scales


def test_a_shipped_file_is_better_in_the_worst_viewer_and_scored_in_each(scene):
    options = {"keep": 0.8, "format": "sog", "iterations": 30, "pack_iterations": 8}
    ours, plain = (
        splatmerge.merge(thin_model(), scene, viewer=name, **options) for name in (None, "reference")
    )
    assert ours.model.antialiased and not plain.model.antialiased and plain.after.viewer_psnrs is None
    assert ours.before == plain.before
    each = {name: splatmerge.evaluate(ours.model, scene, viewer=name).psnr for name in VIEWER_NAMES[:4]}
    assert ours.after.viewer_psnrs == pytest.approx(each)
    assert ours.after.worst_viewer_psnr == pytest.approx(min(each.values()))
    assert min(each.values()) > splatmerge.evaluate(plain.model, scene, viewer="any").worst_viewer_psnr + 1


def test_a_named_viewer_draws_the_steps_and_the_figures(scene):
    def packed(viewer):
        return splatmerge.pack(thin_model(), scene, format="spz", viewer=viewer, pack_iterations=8)

    result = packed("babylon")
    assert result.after.psnr == pytest.approx(splatmerge.evaluate(result.model, scene, viewer="babylon").psnr)
    assert result.after.psnr != pytest.approx(splatmerge.evaluate(result.model, scene).psnr, abs=0.05)
    assert not torch.equal(result.model.log_scales, packed("spark").model.log_scales)


def test_a_run_with_no_steps_keeps_the_form():
    result = splatmerge.merge(thin_model(), keep=0.5, format="sog", iterations=0, **RENDERS)
    assert not result.model.antialiased and result.after.viewer_psnrs["spark"] < result.after.psnr


@pytest.mark.parametrize(("viewer", "marked"), [("any", False), ("supersplat", False), ("spark", True)])
def test_without_photos_a_plain_model_stays_plain_for_a_viewer_that_draws_it_so(viewer, marked):
    options = {"keep": 0.8, "viewer": viewer, "iterations": 2, **RENDERS}
    assert splatmerge.merge(thin_model(), **options).model.antialiased == marked


def test_min_psnr_holds_in_a_named_viewer():
    options = {"format": "compressed.ply", "iterations": 0, "min_psnr": 30, **RENDERS}
    assert splatmerge.merge(thin_model(), **options).after.psnr > 30
    with pytest.raises(UserError, match="--viewer that you named"):
        splatmerge.merge(thin_model(), viewer="spark", **options)


@pytest.mark.parametrize("photos", [False, True])
def test_blocks_are_converted_marked_and_scored(scene, photos):
    options = {"keep": 0.9, "format": "sog", "blocks": 2, "iterations": 4} | ({} if photos else RENDERS)
    data = scene if photos else None
    ours, plain = (
        splatmerge.merge(thin_model(), data, viewer=name, **options) for name in (None, "reference")
    )
    assert ours.model.antialiased == photos and ours.before == plain.before
    if photos:
        assert ours.model.log_scales.amin(1).mean() > plain.model.log_scales.amin(1).mean() + 0.5
        assert ours.after.viewer_psnrs == pytest.approx(
            splatmerge.evaluate(ours.model, scene, viewer="any").viewer_psnrs, abs=0.02
        )
    else:
        assert list(ours.after.viewer_psnrs) == list(VIEWER_NAMES[:4])


def test_a_resumed_run_keeps_its_teacher_and_its_mix(tmp_path, monkeypatch, capsys):
    source = write_model(tmp_path / "in", thin_model())
    flags = ["--start_checkpoint", source, "--keep", 0.5, "--export", "sog", "--iterations", 12]
    flags += ["--pack_iterations", 2, "--teacher_views", 3, "--teacher_size", 32]
    assert call(train_merge, *flags, "-m", tmp_path / "whole") == 0
    closing = capsys.readouterr().out
    interrupted(monkeypatch, 5, train_merge, *flags, "-m", tmp_path / "parts")
    assert call(train_merge, "-m", tmp_path / "parts", "--resume") == 0
    whole, parts = (read_json(tmp_path / name / "summary.json") for name in ("whole", "parts"))
    assert whole["after"] == parts["after"] and (whole["viewer"], whole["antialiased"]) == ("any", False)
    assert f"Spark {whole['after']['viewer_psnrs']['spark']:.2f}" in closing


def test_render_metrics_and_compare_ask_for_a_viewer(folder, scene, tmp_path, capsys):
    splatmerge.save(thin_model(), file := tmp_path / "a.sog")
    model = splatmerge.load(file, device="cpu")
    drawing = ["-m", file, "-s", folder, "--eval", "--skip_train", "--viewer"]
    assert command("render", *drawing, "spark") == 0 and command("render", *drawing, "any") == 2
    assert command("metrics", "-m", tmp_path, "--skip_lpips") == 0
    spark = splatmerge.evaluate(model, scene, viewer="spark").psnr
    assert json.loads((tmp_path / "results.json").read_text())["ours_0_spark"]["PSNR"] == pytest.approx(spark)
    picture = np.array(Image.open(tmp_path / "test/ours_0_spark/renders/00000.png"))
    assert np.array_equal(picture, to_bytes(splatmerge.render(model, ring_camera(0, 9), viewer="spark")))
    (row,) = compared(capsys, file, file, "--viewer", "any", "--views", 2, "--size", 32)
    for score in row["scores"].values():  # the first is drawn as it was trained
        assert score["worst_viewer_psnr"] < 40 < score["psnr"]
    _, row = compared(capsys, file, file, "-s", folder, "--viewer", "spark", "--no_lpips")
    assert row["scores"]["test views"]["psnr"] == pytest.approx(spark)


@pytest.mark.parametrize("packed", [False, True])
def test_coarse_colours_survive_a_premultiplied_image(scene, tmp_path, packed):
    """As Babylon.js reads sh0: its codes are multiplied by the opacity, rounded, and divided again."""
    model = thin_model()
    model.opacity_logits.clamp_(min=-1)
    if packed:
        model = splatmerge.pack(model, scene, max_bytes=3500, pack_iterations=0).model
    else:
        model.sh[:, 0] = model.sh[:, 0].sign()
    splatmerge.save(model, tmp_path / "a.sog")
    with zipfile.ZipFile(tmp_path / "a.sog") as bundle:
        codebook = np.array(json.loads(bundle.read("meta.json"))["sh0"]["codebook"])
        pixels = np.array(Image.open(bundle.open("sh0.webp")).convert("RGBA")).reshape(-1, 4)[: len(model)]
    codes, alpha = pixels[:, :3], pixels[:, 3:] / 255
    codes, alpha = codes[solid := alpha[:, 0] > 0.4], alpha[solid]  # fainter ones can fall three codes
    shifted = (np.floor(codes * alpha) / alpha).round().clip(max=255).astype(int)
    gains, step = codebook[shifted] - codebook[codes], np.diff(np.unique(codebook[codes])).min()
    assert (shifted != codes).any() and gains.min() == 0
    assert gains.mean() <= step / 20 * packed  # a few make up for what the fainter ones lose
