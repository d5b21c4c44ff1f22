"""Damage is planted where a careless score would miss it, and the figures must show it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import splatmerge
import train_merge
from splatmerge import cli
from splatmerge.blocks import blocked_scene, cutting, phases
from splatmerge.evaluation.agreement import Reference, layers_of
from splatmerge.options.run import PhotoFreeOptions
from splatmerge.photo_free import teacher
from splatmerge.rendering import BLACK
from splatmerge.scene.camera_json import read_cameras_json, training_cameras, write_cameras_json
from splatmerge.scene.camera_placement import spread_directions
from splatmerge.scene.exposures import write_exposures
from splatmerge.scene.gaussians import SH_C0, joined
from splatmerge.scene.model_io import save_gaussians
from splatmerge.scene.subject import subject_rows
from tests import small_scene
from tests.scenes import look_at, ring_cameras
from tests.small_scene import call, read_json, ring_camera, small_model, write_model, write_scene
from tests.test_photo_free import blobs
from tests.wide_scene import row_of

FEW = {"teacher_views": 4, "teacher_size": 32, "device": "cpu"}
INSTANT = ("--iterations", 0, "--teacher_views", 4, "--teacher_size", 32)
AWAY = look_at((3, 0, 0), target=(9, 0, 0))


def command(name, *arguments):
    assert cli.run(name, [*map(str, arguments), "--device", "cpu"]) == 0


def compared(capsys, *arguments):
    """The scores of each model, in a list by column."""
    capsys.readouterr()
    command("compare", *arguments, "--json")
    return [list(row["scores"].values()) for row in json.loads(capsys.readouterr().out)]


def saved(folder, **models):
    for name, model in models.items():
        save_gaussians(model, folder / f"{name}.ply")
    return [folder / f"{name}.ply" for name in models]


def ball():
    return blobs(spread_directions(300, np.random.default_rng(0)), 0.12)


def sky(count, radius, dome=False):
    directions = spread_directions(count, np.random.default_rng(1))
    model = blobs(radius * (abs(directions) if dome else directions), 2.5 * radius / count**0.5)
    model.sh[:] = torch.tensor([-0.3, 0.1, 0.5]) / SH_C0
    return model


def strays(count, logit):
    rng = np.random.default_rng(2)
    model = blobs(spread_directions(count, rng) * 10 ** rng.uniform(2, 4, (count, 1)), 0.1)
    model.opacity_logits[:] = logit
    return model


SURROUNDINGS = {
    "sky": lambda: sky(100, 1000),
    "near sky": lambda: sky(100, 8),
    "sky of most rows": lambda: sky(900, 200, dome=True),
    "faint strays": lambda: strays(40, -6.2),
    "opaque strays": lambda: strays(20, 3),
}


@pytest.mark.parametrize("kind", SURROUNDINGS)
def test_surroundings_do_not_hide_the_loss_of_the_subject(kind, tmp_path, capsys):
    rest = SURROUNDINGS[kind]()
    whole = joined((ball(), rest))
    assert subject_rows(whole).tolist() == [True] * 300 + [False] * len(rest)
    files = saved(tmp_path, whole=whole, rest=rest)
    (lost,) = compared(capsys, *files, "--views", 3, "--size", 24)
    assert all(score["psnr"] < 20 and score["subject_psnr"] < 13 for score in lost)
    reported = splatmerge.evaluate(rest, whole, **FEW)
    assert reported.psnr < 20 and reported.subject_psnr < 13


def test_a_second_object_belongs_to_the_subject_and_its_loss_is_not_averaged_away():
    other = replace(ball(), means=ball().means + torch.tensor([0, 50.0, 0]))
    both = joined((ball(), other))
    assert subject_rows(joined((both, sky(100, 5000)))).tolist() == [True] * 600 + [False] * 100
    cameras = [look_at((3, y, 0), target=(0, y, 0)) for y in (0, 0, 0, 50)]
    found = Reference.of(both, cameras).agreement(layers_of(ball()), BLACK)
    assert found.psnr > 40 and found.subject_psnr < 15


def test_a_background_of_the_subjects_colour_does_not_hide_its_loss():
    black = ball()
    black.sh[:] = -0.5 / SH_C0
    found = splatmerge.evaluate(black.select(torch.arange(1)), black, **FEW)
    assert found.psnr == 100 and found.subject_psnr < 6


def test_views_that_show_nothing_do_not_count(tmp_path, capsys):
    files = saved(tmp_path, whole=small_model(), part=small_model().select(torch.arange(100)))
    for name, cameras in (("two", ring_cameras(2)), ("three", [*ring_cameras(2), AWAY]), ("none", [AWAY])):
        write_cameras_json(tmp_path / name, cameras)
    two, three = (compared(capsys, *files, "--cameras", tmp_path / name) for name in ("two", "three"))
    assert two == three and two[0][0]["psnr"] < 30
    assert cli.run("compare", [*map(str, files), "--cameras", str(tmp_path / "none")]) == 2
    assert "No view shows anything" in capsys.readouterr().err
    found = splatmerge.merge(small_model(), min_psnr=30, cameras=tmp_path / "three", iterations=0, **FEW)
    assert len(found.model) > 100 and found.after.subject_psnr > 28


def test_a_search_never_looks_at_the_reported_views(monkeypatch):
    seen, real = [], Reference.agreement

    def watched(views, *arguments):
        seen.append({camera.centre.round(6).tobytes() for camera in views.cameras})
        return real(views, *arguments)

    monkeypatch.setattr(Reference, "agreement", watched)
    found = splatmerge.merge(ball(), min_psnr=22, format="spz", iterations=0, pack_iterations=0, **FEW)
    *trials, reported = seen
    assert len(trials) > 3 and not reported & set().union(*trials)
    assert found.after == splatmerge.evaluate(found.model, ball(), viewer="any", **FEW)


@pytest.mark.parametrize("held", [10_000, 200])
def test_blocks_report_the_whole_model(held, monkeypatch):
    monkeypatch.setattr(phases, "SCORED_VIEWS", 1)
    monkeypatch.setattr(phases, "CPU_THREADS", 1)
    monkeypatch.setattr(blocked_scene, "HELD_ROWS", held)
    model = row_of(3, spacing=2.0)
    cameras = teacher.scoring_cameras(model, None, PhotoFreeOptions())
    if held < len(model):  # views are then placed by districts
        monkeypatch.setattr("splatmerge.blocks.figures.scene_cameras", lambda *_: cameras)
    result = splatmerge.merge(model, blocks=3, keep=0.3, iterations=0, **FEW)
    whole, slack = splatmerge.evaluate(result.model, model, **FEW), 0.01 if held > len(model) else 0.3
    assert result.after.psnr == pytest.approx(whole.psnr, abs=slack)
    assert result.after.subject_psnr == pytest.approx(whole.subject_psnr, abs=slack)


def test_a_wide_scene_is_not_scored_from_afar(monkeypatch):
    monkeypatch.setattr(phases, "SCORED_VIEWS", 1)
    monkeypatch.setattr(phases, "CPU_THREADS", 1)
    monkeypatch.setattr(cutting, "PATCH_ROWS", 200)
    model, own = row_of(2, spacing=300.0), {"keep": 0.1, "iterations": 0, **FEW}
    result = splatmerge.merge(model, blocks=2, **own)
    assert result.after.psnr == pytest.approx(splatmerge.merge(row_of(1), **own).after.psnr, abs=3)


def threads(**marks):
    """Far thinner than a pixel, so that the screen filter matters."""
    model = small_model()
    model.log_scales[:, 1:] -= 3
    return replace(model, **marks)


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize(("name", "antialiased"), [("in.ply", False), ("in.spz", False), ("in.ply", True)])
def test_a_change_of_filter_counts_as_a_loss(name, antialiased, blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(phases, "SCORED_VIEWS", 1)
    monkeypatch.setattr(phases, "CPU_THREADS", 1)
    own = {"keep": 1, "iterations": 0, **FEW}
    splatmerge.save(splatmerge.merge(threads(antialiased=antialiased), **own).model, tmp_path / name)
    model = splatmerge.load(tmp_path / name, device="cpu")
    result = splatmerge.merge(model, antialiasing=not antialiased, blocks=blocks, **own)
    assert result.model.antialiased != antialiased and result.before.psnr > 45 > 30 > result.after.psnr
    assert result.after.psnr == pytest.approx(splatmerge.evaluate(result.model, model, **FEW).psnr, abs=0.01)


def test_an_unmarked_ply_is_taken_as_the_user_says(tmp_path, capsys):
    unmarked, marked = saved(tmp_path, unmarked=threads(), marked=threads(antialiased=True))
    command("shrink", unmarked, tmp_path / "plain.sog", "--keep", 1, *INSTANT)
    assert "records no antialiasing, so none is assumed" in capsys.readouterr().out
    command("shrink", unmarked, tmp_path / "told.ply", "--keep", 1, "--antialiasing", *INSTANT)
    command("export", unmarked, tmp_path / "exported.ply", "--antialiasing")
    assert (tmp_path / "exported.ply").read_bytes() == marked.read_bytes()
    results = (tmp_path / "told.ply", tmp_path / "plain.sog")
    told, plain = compared(capsys, marked, *results, "--views", 2, "--size", 32)
    assert told[0]["psnr"] > 45 > 30 > plain[0]["psnr"]
    scene = write_scene(tmp_path / "scene", threads(antialiased=True))
    found, told, plain = compared(capsys, unmarked, *results, "-s", scene)
    assert min(found[0]["psnr"], told[0]["psnr"]) > 45 > 30 > plain[0]["psnr"]


@pytest.mark.parametrize("flags", [("-r", 4), ("-i", "images_4")])
@pytest.mark.parametrize("antialiased", [False, True])
def test_reduced_photos_do_not_decide_the_filter(antialiased, flags, tmp_path, monkeypatch):
    for name in ("WIDTH", "HEIGHT", "FOCAL"):
        monkeypatch.setattr(small_scene, name, 3 * getattr(small_scene, name))
    scene = write_scene(tmp_path / "scene", small_model(antialiased=antialiased), views=4)
    (scene / "images_4").mkdir()
    for photo in (scene / "images").iterdir():
        Image.open(photo).reduce(4).save(scene / "images_4" / photo.name)
    (model,) = saved(tmp_path, model=small_model())
    command("shrink", model, tmp_path / "out.ply", "-s", scene, *flags, "--iterations", 0)
    assert splatmerge.load(tmp_path / "out.ply").antialiased == antialiased


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        ([f"{n:02}" for n in (0, 8, 1, 2, 3, 4, 5, 6, 7, 9)], 2),
        ([f"{n:02}" for n in range(5)], 1),
        ([f"r_{n}" for n in (*range(12), *range(4))], 12),
    ],
)
def test_the_references_test_poses_are_told_by_their_order(names, held_out, tmp_path):
    write_cameras_json(tmp_path / "cameras.json", [replace(AWAY, name=name) for name in names])
    for holds_out in (True, False):
        (tmp_path / "cfg_args").write_text(f"Namespace(eval={holds_out})")
        found = training_cameras(tmp_path / "cameras.json")
        assert [camera.name for camera in found] == names[held_out * holds_out :]


def test_test_poses_are_neither_teacher_nor_baking_views(tmp_path, capsys, monkeypatch):
    scene, (model,) = write_scene(tmp_path / "scene", small_model()), saved(tmp_path, model=small_model())
    run, copied = tmp_path / "run", tmp_path / "copied.json"
    assert call(train_merge, "-s", scene, "--eval", "--start_checkpoint", model, "-m", run, *INSTANT[:2]) == 0
    shutil.copy(run / "cameras.json", copied)
    command("shrink", run, tmp_path / "a.ply", *INSTANT)
    command("shrink", model, tmp_path / "b.ply", "--cameras", copied, *INSTANT)
    assert capsys.readouterr().out.count("near the 8 cameras") == 2 and len(read_cameras_json(copied)) == 10
    given = []
    monkeypatch.setattr(
        "splatmerge.cli.export_baking.bake_and_compare",
        lambda m, cameras, *_: (given.extend(cameras) or m, None),
    )
    command("export", run, tmp_path / "c.ply", "--primitive", "surfel")
    assert [camera.name[-6:] for camera in given] == [f"{n:02}.png" for n in range(10) if n % 8]


def test_a_run_that_began_with_test_poses_resumes_with_them(tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", small_model())
    write_cameras_json(model / "cameras.json", ring_cameras(5))
    flags = ("--start_checkpoint", model, "-m", tmp_path / "out", *INSTANT[2:], "--iterations", 4)
    with monkeypatch.context() as patch:
        patch.setattr(teacher, "training_cameras", read_cameras_json)
        assert call(train_merge, *flags, "--checkpoint_iterations", 2) == 0
    whole = read_json(tmp_path / "out/summary.json")["after"]
    for name in ("summary.json", "chkpnt4.pth"):
        (tmp_path / "out" / name).unlink()
    assert call(train_merge, "--resume", "-m", tmp_path / "out") == 0
    assert read_json(tmp_path / "out/summary.json")["after"] == pytest.approx(whole, abs=0.01)


def test_the_files_own_score_stands_beside_the_one_with_exposures(tmp_path, capsys):
    scene, dark = write_scene(tmp_path / "scene", small_model()), small_model()
    dark.sh /= 2
    dark.sh[:, 0] -= 0.25 / SH_C0
    model, out = write_model(tmp_path / "model", dark, eval=False, train_test_exp=True), tmp_path / "out"
    write_exposures(model, {ring_camera(n, 10).name[:2]: 2 * torch.eye(3, 4) for n in range(10)})
    assert (
        call(train_merge, "-s", scene, "--start_checkpoint", model, "-m", out, "--keep", 1, *INSTANT[:2]) == 0
    )
    after, own = (
        read_json(out / "summary.json")["after"],
        splatmerge.evaluate(dark, splatmerge.load_scene(scene)),
    )
    assert after["psnr"] > 40 > 30 > after["unexposed_psnr"] == pytest.approx(own.psnr, abs=0.01)
    assert f"{own.psnr:.2f} dB" in capsys.readouterr().out
    assert f"{own.psnr:.2f}" in (out / "report.html").read_text(encoding="utf-8")
