"""Files exchanged with PlayCanvas's splat-transform 3, whose plain PLY stands for what it read."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import FORMATS, load_gaussians, load_model, save_gaussians, write_streamed
from tests.model_files import assert_within_rounding, errors, in_range
from tests.scenes import random_gaussians
from tests.web_files import write_sog_1
from tests.wide_scene import ball, with_backdrop

pytestmark = pytest.mark.skipif(
    not shutil.which("splat-transform"),
    reason="needs splat-transform: npm install -g @playcanvas/splat-transform",
)

VARIANTS = [*((suffix, 3) for suffix in FORMATS), ("spz", 4), ("sog", 2)]
SAMPLES = [
    "biker.compressed.ply",
    "biker.spz",
    *(f"minimal-v{v}.spz" for v in (2, 3, 4)),
    *(f"three_points.{s}" for s in ("ply", "splat", "spz")),
]


def transform(source, target, *options):
    command = ["splat-transform", "-g", "cpu", "--max-workers", "0", *options, source, target]
    subprocess.run(command, check=True, capture_output=True)
    return load_gaussians(target)


@pytest.fixture(params=[0, 3], ids="degree {}".format)
def model(request):
    return replace(in_range(random_gaussians(700, sh_degree=request.param)), antialiased=request.param == 3)


@pytest.mark.parametrize(("suffix", "version"), VARIANTS)
def test_it_reads_what_we_write(tmp_path, model, suffix, version):
    save_gaussians(
        model, tmp_path / f"ours.{suffix}", spz_axes="ply", spz_version=version, sog_version=version
    )
    theirs = transform(tmp_path / f"ours.{suffix}", tmp_path / "theirs.ply")
    assert_within_rounding(theirs, model, suffix)
    assert theirs.antialiased == (model.antialiased and suffix not in ("splat", "glb"))


@pytest.mark.parametrize(("suffix", "version"), [v for v in VARIANTS if v[0] not in ("splat", "sog")])
def test_we_read_what_it_writes(tmp_path, model, suffix, version):
    save_gaussians(model, tmp_path / "ours.ply")
    theirs = transform(tmp_path / "ours.ply", tmp_path / f"theirs.{suffix}", "--spz-version", str(version))
    assert_within_rounding(theirs, model, suffix, ours=False)
    assert theirs.antialiased == (model.antialiased and suffix != "glb")


@pytest.mark.parametrize(("name", "version"), [("a.sog", "2"), ("a.sog", "3"), ("meta.json", "3")])
def test_we_both_read_its_sog_alike(tmp_path, model, name, version):
    save_gaussians(replace(model, metadata=Metadata(("epsg 32633",))), tmp_path / "ours.ply")
    options = ["--sog-version", version, "--sh-palette-size", "300", "--sh-iterations", "1"]
    ours = transform(tmp_path / "ours.ply", tmp_path / name, *options)
    assert max(errors(ours, transform(tmp_path / name, tmp_path / "theirs.ply")).values()) < 1e-6
    assert ours.antialiased == model.antialiased
    assert ours.metadata.comments == (("epsg 32633",) if version == "3" else ())


@pytest.mark.parametrize("version", [2, 3])
def test_it_reads_our_levels(tmp_path, model, version):
    with write_streamed(path := tmp_path / "lod-meta.json", 2, sog_version=version) as writer:
        for rows in torch.arange(700).split(300):
            writer.add_leaf([model.select(rows), model.select(rows[::5]).with_sh_degree(0)])
    for level, count in enumerate((700, 140)):
        theirs = transform(path, tmp_path / f"{level}.ply", "--select-lod", str(level))
        ours = load_model(path, level=level).gaussians
        assert len(ours) == count and max(errors(ours, theirs).values()) < 1e-6
        assert theirs.antialiased == model.antialiased


def test_we_both_read_its_levels_alike(tmp_path, model):
    inputs = []
    for level, every in (("0", 1), ("1", 5), ("-1", 70)):  # the last is the environment
        part = replace(model, means=(model.means + int(level)) * 30).select(torch.arange(0, 700, every))
        save_gaussians(part, tmp_path / f"in{level}.ply")
        inputs += [tmp_path / f"in{level}.ply", f"--tag-lod={level}"]
    options = ["-g", "cpu", "--max-workers", "0", "--sh-iterations", "1", "--lod-chunk-min", "0"]
    subprocess.run(["splat-transform", *options, *inputs, path := tmp_path / "lod-meta.json"], check=True)
    for level, count in enumerate((700, 140)):
        theirs = transform(path, tmp_path / f"{level}.ply", "--select-lod", str(level))
        ours = load_model(path, level=level).gaussians
        assert len(ours) == count + 10 and ours.antialiased == model.antialiased
        assert max(errors(ours.select(torch.arange(count)), theirs).values()) < 1e-5


def test_we_both_read_sog_version_1_alike(tmp_path, model):
    path = write_sog_1(tmp_path, model.sh_degree)[0]
    assert max(errors(load_gaussians(path), transform(path, tmp_path / "theirs.ply")).values()) < 1e-6


def test_a_far_out_spz_keeps_its_positions(tmp_path):
    model = in_range(random_gaussians(50))
    model.means[0] = -30_000
    save_gaussians(model, tmp_path / "ours.spz", spz_axes="ply")
    assert errors(transform(tmp_path / "ours.spz", tmp_path / "theirs.ply"), model)["position"] <= 2**-9


def test_it_reads_the_rows_that_fill_a_chunk_as_transparent(tmp_path):
    save_gaussians(with_backdrop(ball(600), 1000), tmp_path / "ours.compressed.ply")
    theirs = transform(tmp_path / "ours.compressed.ply", tmp_path / "theirs.ply")
    drawn = theirs.select(theirs.opacity_logits > -10)
    assert len(theirs) == 512 + 600
    assert errors(drawn, load_gaussians(tmp_path / "ours.compressed.ply"))["position"] < 1e-3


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
