"""Skies, strays and parts far apart: the subject keeps its precision, or the format is refused."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from splatmerge import cli
from splatmerge.evaluation.renders import Renders
from splatmerge.packing.pack import pack
from splatmerge.scene.gaussians import joined
from splatmerge.scene.model_io import (
    Pieces,
    compressed_ply,
    decode,
    encode,
    load_gaussians,
    open_model,
    pieces,
    save_gaussians,
)
from splatmerge.scene.tidy import floaters
from splatmerge.utils.errors import UserError
from tests.model_files import assert_identical, job_for
from tests.scenes import ring_cameras
from tests.wide_scene import ball, with_backdrop

BOUNDED = ["compressed.ply", "sog", "spz"]
SUBJECT = ball(1000)


def moved(model, x):
    return replace(model, means=model.means + torch.tensor([x, 0.0, 0.0]))


def strays(distance, opacity, count=12):
    model = ball(count, seed=5)
    means = distance * model.means * torch.linspace(0.2, 1, count)[:, None]
    return replace(
        SUBJECT.select(torch.arange(count)), means=means, opacity_logits=torch.full((count,), opacity).logit()
    )


def shift(found, subject=SUBJECT):
    """The furthest that a Gaussian of the subject has moved, over its size."""
    gaps = KDTree(found.rebased(subject.origin).means).query(subject.means)[0]
    return float((gaps / subject.log_scales.amax(1).exp().numpy()).max())


def stored_count(data):
    return int(re.search(rb"element vertex (\d+)", data)[1])


@pytest.mark.parametrize("suffix", BOUNDED)
@pytest.mark.parametrize(("radius", "count"), [(100, 253), (1000, 300), (3000, 2500)])
def test_a_sky_leaves_the_subject_its_precision(suffix, radius, count):
    found = decode(encode(with_backdrop(SUBJECT, radius, count), suffix), suffix)
    assert len(found) == len(SUBJECT) + count and shift(found) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_chunks_never_join_parts_that_lie_far_apart(seed, monkeypatch, tmp_path):
    random = np.random.default_rng(seed)
    parts = [moved(ball(int(random.integers(300, 900)), seed=n), 500.0 * n**2) for n in range(3)]
    model = with_backdrop(joined([*parts, strays(1e12, 0.9)]), 1e5, int(random.integers(1, 600)))
    data = encode(model, "compressed.ply")
    found = decode(data, "compressed.ply")
    assert len(found) == len(model) and max(shift(found, part) for part in parts) < 0.1
    monkeypatch.setattr(pieces, "PIECE_ROWS", 150)
    monkeypatch.setattr("splatmerge.scene.model_io.tables.RUN_BYTES", 10_000)
    save_gaussians(model, path := tmp_path / "a.compressed.ply")
    assert path.read_bytes() == data
    with open_model(path) as file:
        assert_identical(
            file.pieces.take(slice(3, None, 7)).in_torch(), found.select(torch.arange(3, len(found), 7))
        )
    chain = Pieces.chain([(len(part), lambda part=part: part) for part in parts], parts[0])
    ends = np.cumsum([len(part) for part in parts])[:-1].tolist()
    blocks = decode(encode(chain, "compressed.ply"), "compressed.ply")
    for part, rows in zip(parts, torch.arange(len(blocks)).tensor_split(ends), strict=True):
        assert shift(blocks.select(rows), part) < 0.1


@pytest.mark.parametrize("name", ["garden_25k", "splats/biker.spz"])
def test_an_ordinary_model_gets_no_fillers(shared_data, name):
    model = load_gaussians(shared_data / name).with_sh_degree(0)
    assert stored_count(encode(model, "compressed.ply")) == len(model)


def test_the_order_of_a_compressed_ply_is_known_beforehand():
    model = with_backdrop(SUBJECT, 1000)
    found = decode(encode(model, "compressed.ply"), "compressed.ply")
    expected = model.select(torch.from_numpy(compressed_ply.file_order(model)))
    torch.testing.assert_close(found.sh, expected.sh, atol=0.02, rtol=0)


@pytest.mark.parametrize("suffix", BOUNDED)
def test_far_gaussians_that_are_never_drawn_are_left_out(suffix):
    near = strays(1, 0.002)
    found = decode(encode(joined((strays(1e9, 0.002), SUBJECT, near)), suffix), suffix)
    assert len(found) == len(SUBJECT) + len(near) and shift(found) < 0.05


@pytest.mark.parametrize("opacity", [0.002, 0.02, 0.9])
def test_far_strays_are_floaters_however_faint(opacity):
    model = joined((ball(3000), strays(1.05, 0.002), strays(1e4, opacity)))
    assert np.flatnonzero(floaters(model)).tolist() == [*range(3012, 3024)]


@pytest.mark.parametrize(("suffix", "x", "radius"), [("spz", 0, 1e6), ("sog", 1000, 5000)])
def test_a_format_that_cannot_keep_the_subject_names_one_that_can(suffix, x, radius, caplog):
    subject = moved(SUBJECT, x)
    model = joined((subject, strays(radius, 0.9)))
    with pytest.raises(UserError, match=r"--drop_floaters.*Save it as \.compressed\.ply"):
        encode(model, suffix)
    assert shift(decode(encode(model, "compressed.ply"), "compressed.ply"), subject) < 0.05
    assert 0.2 < shift(decode(encode(model, suffix, clip=True), suffix), subject) < 3
    assert "going on to round" in caplog.text


def test_a_streamed_sog_gives_a_sky_its_own_leaf(tmp_path):
    subject = moved(SUBJECT, 1000)
    save_gaussians(with_backdrop(subject, 5000), tmp_path / "lod-meta.json")
    found = load_gaussians(tmp_path)
    assert len(found) == 1300 and shift(found, subject) < 0.05


def test_shrinking_a_model_on_a_map_to_sog_is_refused(tmp_path, caplog):
    save_gaussians(replace(ball(100), origin=(4e6, 5e5, 4.8e6)), source := tmp_path / "far.ply")
    flags = ["--iterations", "0", "--teacher_views", "2", "--teacher_size", "32"]
    for name in ("a.sog", "web/lod-meta.json"):
        caplog.clear()
        assert cli.run("shrink", [str(source), str(tmp_path / name), *flags]) == 2
        assert "as .glb" in caplog.text and not (tmp_path / name).exists()


@pytest.mark.parametrize("suffix", BOUNDED)
def test_packing_keeps_the_subject_and_fills_the_budget(suffix):
    model = joined((with_backdrop(ball(600), 2100, 400), strays(1e9, 0.002)))
    job = job_for(Renders(model, ring_cameras(), torch.device("cpu")), suffix)
    found = decode(pack(model, job, steps=2).data, suffix)
    assert len(found) == 1000 and shift(found, ball(600)) < 0.5
    budget = 15_000 if suffix == "compressed.ply" else 9000
    assert 0.95 * budget <= len(pack(model, job, budget).data) <= budget
