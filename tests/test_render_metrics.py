"""render.py and metrics.py."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import metrics
import render
from splatmerge.evaluation.quality import evaluate, rendered_bytes, to_bytes
from splatmerge.rendering import BLACK, WHITE
from splatmerge.scene.camera_json import write_cameras_json
from splatmerge.scene.datasets import load_dataset
from splatmerge.scene.model_io import load_gaussians
from tests.small_scene import call, read_json, ring_camera, small_model, write_model, write_scene

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"), small_model())


@pytest.fixture
def model(tmp_path, scene):
    return write_model(tmp_path / "model", small_model(150), source_path=str(scene))


def pixels(path):
    return np.asarray(Image.open(path))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_reference_folders_and_files(model, scene, capsys):
    assert call(render, "-m", model) == call(metrics, "-m", model) == 0
    method = model / "test" / "ours_30"
    assert names(method / "renders") == names(method / "gt") == ["00000.png", "00001.png"]
    assert len(names(model / "train" / "ours_30" / "renders")) == 8
    assert (pixels(method / "gt" / "00001.png") == pixels(scene / "images" / "08.png")).all()
    per_view, results = (
        read_json(model / "per_view.json")["ours_30"],
        read_json(model / "results.json")["ours_30"],
    )
    error = (pixels(method / "renders" / "00001.png") / 255 - pixels(method / "gt" / "00001.png") / 255) ** 2
    assert per_view["PSNR"]["00001.png"] == pytest.approx(-10 * np.log10(error.mean()), abs=1e-4)
    assert results["PSNR"] == pytest.approx(np.mean(list(per_view["PSNR"].values())))
    assert results["LPIPS"] is None and capsys.readouterr().err.count("LPIPS is null") == 1


@pytest.mark.parametrize("background", [BLACK, WHITE])
def test_evaluate_equals_metrics_py(tmp_path, background):
    scene = write_scene(tmp_path / "scene", small_model(), alpha=True)
    model = write_model(tmp_path / "model", small_model(150), white_background=background == WHITE)
    assert call(render, "-m", model, "-s", scene, "--skip_train") == call(metrics, "-m", model) == 0
    results = read_json(model / "results.json")["ours_30"]
    quality = evaluate(load_gaussians(model), load_dataset(scene, hold_out=True, device=CPU).test, background)
    assert (quality.psnr, quality.ssim) == pytest.approx((results["PSNR"], results["SSIM"]), abs=1e-9)


def test_bytes_are_clamped_and_rounded():
    values = torch.tensor([-1, 0.49 / 255, 0.51 / 255, 2, torch.nan]).expand(3, 1, 5)
    assert to_bytes(values)[0, :, 0].tolist() == [0, 0, 1, 255, 0]


def test_a_perfect_model_has_a_finite_score(model):
    assert call(render, "-m", model, "--skip_train") == 0
    shutil.copytree(model / "test/ours_30/gt", model / "test/ours_30/renders", dirs_exist_ok=True)
    assert call(metrics, "-m", model) == 0
    assert read_json(model / "results.json")["ours_30"]["PSNR"] == pytest.approx(100)


def test_cameras_file_needs_no_scene(tmp_path):
    gaussians = small_model(antialiased=True)
    model = write_model(tmp_path / "model", gaussians, source_path="D:\\gone", white_background=True)
    cameras = [ring_camera(1, 7, shift=3), ring_camera(2, 7).resized(20, 30)]
    write_cameras_json(tmp_path / "c.json", cameras)
    flags = ("-m", model, "--cameras", tmp_path / "c.json", "--output_dir", tmp_path / "out")
    for extra, expected in (((), gaussians), (("--no_antialiasing",), replace(gaussians, antialiased=False))):
        assert call(render, *flags, *extra) == 0
        for index, camera in enumerate(cameras):
            image = rendered_bytes(camera, expected, WHITE, "native").numpy().astype(int)
            assert abs(pixels(tmp_path / "out" / f"{index:05}.png") - image).max() <= 1


def test_a_dead_scene_path_is_explained(tmp_path, capsys):
    assert call(render, "-m", write_model(tmp_path, small_model(), source_path="D:\\gone")) == 2
    assert "Name it with -s" in capsys.readouterr().err


def test_no_test_views_is_explained_and_other_models_are_still_scored(model, scene, tmp_path, capsys):
    plain = write_model(tmp_path / "plain", small_model(), eval=False, source_path=str(scene))
    assert call(render, "-m", plain, "--skip_train") == 2
    assert call(render, "-m", plain) == call(render, "-m", model, "--skip_train") == 0
    capsys.readouterr()
    assert call(metrics, "-m", plain, model) == 2
    output = capsys.readouterr()
    assert "with --eval" in output.err and "nan" not in output.out.lower()
    assert (model / "results.json").exists() and not (plain / "results.json").exists()


def test_images_of_an_earlier_larger_split_are_removed(model):
    assert call(render, "-m", model, "--no_eval") == call(render, "-m", model) == 0
    assert len(names(model / "train" / "ours_30" / "gt")) == 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:60]),
        lambda path: Image.new("RGB", (5, 5)).save(path),
    ],
)
def test_damaged_renders_are_named(model, damage, capsys):
    assert call(render, "-m", model, "--skip_train") == 0
    damage(model / "test" / "ours_30" / "renders" / "00001.png")
    assert call(metrics, "-m", model) == 2
    assert "00001.png" in capsys.readouterr().err
