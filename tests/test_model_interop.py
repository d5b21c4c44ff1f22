"""Files exchanged with PlayCanvas's splat-transform 3, whose plain PLY stands for what it read."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from splatmerge.scene.model_io import FORMATS, load_gaussians, save_gaussians
from tests.model_files import assert_within_rounding, errors, in_range
from tests.scenes import random_gaussians

pytestmark = pytest.mark.skipif(
    not shutil.which("splat-transform"),
    reason="needs splat-transform: npm install -g @playcanvas/splat-transform",
)

VARIANTS = [*((suffix, 3) for suffix in FORMATS), ("spz", 4)]
SAMPLES = [
    "biker.compressed.ply",
    "biker.spz",
    *(f"minimal-v{v}.spz" for v in (2, 3, 4)),
    *(f"three_points.{s}" for s in ("ply", "splat", "spz")),
]


def transform(source, target, *options):
    subprocess.run(
        ["splat-transform", "-g", "cpu", *options, source, target], check=True, capture_output=True
    )
    return load_gaussians(target)


@pytest.fixture(params=[0, 3], ids="degree {}".format)
def model(request):
    return replace(in_range(random_gaussians(700, sh_degree=request.param)), antialiased=request.param == 3)


@pytest.mark.parametrize(("suffix", "version"), VARIANTS)
def test_it_reads_what_we_write(tmp_path, model, suffix, version):
    save_gaussians(model, tmp_path / f"ours.{suffix}", spz_version=version)
    theirs = transform(tmp_path / f"ours.{suffix}", tmp_path / "theirs.ply")
    assert_within_rounding(theirs, model, suffix)
    assert theirs.antialiased == (model.antialiased and suffix != "splat")


@pytest.mark.parametrize(
    ("suffix", "version"), [v for v in VARIANTS if v[0] != "splat"]
)  # it writes no .splat
def test_we_read_what_it_writes(tmp_path, model, suffix, version):
    save_gaussians(model, tmp_path / "ours.ply")
    theirs = transform(tmp_path / "ours.ply", tmp_path / f"theirs.{suffix}", "--spz-version", str(version))
    assert_within_rounding(theirs, model, suffix, ours=False)
    assert theirs.antialiased == model.antialiased


def test_a_far_out_spz_keeps_its_positions(tmp_path):
    model = in_range(random_gaussians(50))
    model.means[0] = -30_000
    save_gaussians(model, tmp_path / "ours.spz", clip=True)
    assert errors(transform(tmp_path / "ours.spz", tmp_path / "theirs.ply"), model)["position"] <= 2**-9


@pytest.mark.parametrize("name", SAMPLES)
def test_we_both_read_a_real_file_alike(tmp_path, shared_data, name):
    ours = load_gaussians(shared_data / "splats" / name)
    theirs = transform(shared_data / "splats" / name, tmp_path / "theirs.ply")
    assert ours.antialiased == theirs.antialiased
    for field in ("means", "log_scales", "sh"):
        torch.testing.assert_close(getattr(ours, field), getattr(theirs, field))
    torch.testing.assert_close(ours.opacity_logits.sigmoid(), theirs.opacity_logits.sigmoid())
    a, b = (torch.nn.functional.normalize(model.quats, dim=1) for model in (ours, theirs))
    # In .splat it divides quaternion bytes by 127.5, where the format's own viewer divides by 128.
    assert torch.minimum((a - b).norm(dim=1), (a + b).norm(dim=1)).max() < (
        2 / 128 if name.endswith(".splat") else 1e-5
    )
