"""Files of format version 1 keep opening. Never regenerate tests/data/v1: migrate what it holds instead.

The expected figures are those of the release that wrote the files.
"""

import shutil
from pathlib import Path

import pytest

import train
import train_merge
from gaussian_renderer import render
from scene.model_io import load_gaussians
from tests.small_scene import call, read_json, ring_camera, small_model, write_scene

STORED = Path(__file__).parent / "data" / "v1"


@pytest.mark.parametrize(
    ("script", "name", "points", "psnr"),
    [(train_merge, "merge", 20, 23.52), (train, "field_train", 40, 22.51)],
    ids=["a merge stopped inside a round", "a colour field's training"],
)
def test_a_stopped_run_goes_on(tmp_path, script, name, points, psnr):
    scene = write_scene(tmp_path / "scene", small_model(40), views=5)
    out = shutil.copytree(STORED / name, tmp_path / name)
    assert call(script, "--resume", "-m", out, "-s", scene, "--quiet") == 0
    after = read_json(out / "summary.json")["after"]
    assert after["points"] == points and after["psnr"] == pytest.approx(psnr, abs=0.2)


def test_a_field_model_renders_as_it_did():
    image = render(ring_camera(1, 5), load_gaussians(STORED / "field_model")).image
    assert image.mean((1, 2)).tolist() == pytest.approx([0.1015, 0.1106, 0.0908], abs=2e-4)
