"""Masks and lists of test views, from a scene's files through the commands to their figures."""

import numpy as np
import pytest
import yaml
from PIL import Image

import metrics
import render
import train
import train_merge
from splatmerge.scene.camera_json import write_cameras_json
from tests.captures import edit_json, pixels, save
from tests.small_scene import (
    HEIGHT,
    WIDTH,
    call,
    read_json,
    ring_camera,
    small_model,
    write_model,
    write_scene,
)

KEEP = np.tile(np.arange(WIDTH) >= 20, (HEIGHT, 1))


@pytest.fixture
def scene(tmp_path):
    """Renders of a model, with noise over their masked part."""
    folder = write_scene(tmp_path / "scene", small_model())
    for index, path in enumerate(sorted((folder / "images").iterdir())):
        save(path, np.where(KEEP[..., None], Image.open(path), pixels(index, WIDTH, HEIGHT)))
    save(folder / "mask.png", KEEP)
    edit_json(folder / "transforms.json", lambda s: [f.update(mask_path="mask.png") for f in s["frames"]])
    (folder / "test.txt").write_text("03.png")
    return folder


def rendered_psnr(model, *flags):
    assert (
        call(render, "-m", model, "--skip_train", *flags) == call(metrics, "-m", model, "--skip_lpips") == 0
    )
    (scores,) = read_json(model / "per_view.json").values()
    return list(scores["PSNR"].values())


def test_a_perfect_model_scores_100_db_whatever_is_masked(tmp_path, scene):
    model, out = write_model(tmp_path / "model", small_model(), source_path=str(scene)), tmp_path / "out"
    assert rendered_psnr(model) == [pytest.approx(100)]
    assert rendered_psnr(model, "--masks", "none")[0] < 15
    flags = ("-s", scene, "--eval", "--start_checkpoint", model, "--keep", 0.8, "--iterations", 0)
    assert call(train_merge, *flags, "-m", out) == 0
    summary = read_json(out / "summary.json")
    assert summary["before"]["psnr"] == pytest.approx(100)
    assert rendered_psnr(out) == [pytest.approx(summary["after"]["psnr"], abs=1e-3)]


def test_a_run_from_before_these_options_resumes_and_renders_as_it_began(tmp_path, scene):
    out, start = tmp_path / "out", write_model(tmp_path / "model", small_model(150), step=1)
    flags = ("-s", scene, "--eval", "--start_checkpoint", start, "--iterations", 5)
    earlier = ("--masks", "background", "--ignore_split_files")
    assert call(train, *flags, *earlier, "--checkpoint_iterations", 3, "-m", out) == 0
    expected = read_json(out / "summary.json")["after"]
    config = yaml.safe_load((out / "config.yaml").read_text())
    del config["masks"], config["ignore_split_files"]
    (out / "config.yaml").write_text(yaml.safe_dump(config))
    for name in ("summary.json", "chkpnt5.pth"):
        (out / name).unlink(missing_ok=True)
    assert call(train, "-m", out, "--resume") == 0
    assert read_json(out / "summary.json")["after"] == expected
    assert len(rendered_psnr(out)) == 2
    assert not np.asarray(Image.open(next(out.glob("test/*/gt/00000.png"))))[~KEEP].any()


def test_a_model_of_the_references_is_scored_on_the_views_that_it_has_not_seen(tmp_path, scene):
    model = write_model(tmp_path / "model", small_model(), source_path=str(scene))
    for test in ([0, 8], [3]):
        order = [*test, *(index for index in range(10) if index not in test)]
        write_cameras_json(model / "cameras.json", [ring_camera(index, 10) for index in order])
        assert len(rendered_psnr(model)) == len(test)
