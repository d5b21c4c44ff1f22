"""A model gives the same files, values and messages in however many pieces it is read and written."""

import io
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splatmerge.cli.export import export
from splatmerge.options.export import EXPORT
from splatmerge.scene.model_io import (
    FORMATS,
    Pieces,
    compressed_ply,
    decode,
    encode,
    load_gaussians,
    open_model,
    pieces,
    save_gaussians,
    sog,
    spz_container,
    tables,
)
from splatmerge.scene.model_io import model as loaded
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.utils.errors import UserError
from tests.model_files import assert_identical, errors, in_range, ply_columns, write_ply
from tests.scenes import random_gaussians


def convert(*arguments):
    export(EXPORT.parse(list(map(str, arguments))))


@pytest.fixture
def cut_small(monkeypatch):
    def cut(rows=150):
        monkeypatch.setattr(pieces, "PIECE_ROWS", rows)
        monkeypatch.setattr(tables, "RUN_BYTES", 50 * rows)
        monkeypatch.setattr(tables, "SCRATCH_BYTES", 100)
        monkeypatch.setattr(compressed_ply, "CHUNKS_AT_ONCE", 1)
        monkeypatch.setattr("splatmerge.utils.threads.thread_count", lambda: 3)

    return cut


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=60), min_size=1, max_size=6), st.integers(1, 40)
)
def test_sorting_on_disk_is_stable_and_comes_in_bounded_parts(monkeypatch, groups, run):
    monkeypatch.setattr(tables, "RUN_BYTES", 16 * run)
    monkeypatch.setattr(tables, "MARKS_PER_RUN", 8)
    keys = np.concatenate(groups)
    rows = tables.records(key=keys, place=np.arange(len(keys)))
    parts = list(tables.sorted_by_key(np.split(rows, np.cumsum([*map(len, groups)])[:-1])))
    assert np.concatenate(parts)["place"].tolist() == np.argsort(keys, kind="stable").tolist()
    assert max(map(len, parts)) <= run + len(keys) / 8 + run / 8


@settings(max_examples=40)
@given(st.integers(0, 300), st.integers(0, 300), st.integers(1, 150), st.sampled_from([6, 7, 100]))
def test_a_table_in_a_file_is_sliced_as_an_array_is(monkeypatch, start, stop, step, stride):
    monkeypatch.setattr(tables, "READ_BYTES", tables.SEEK_BYTES)
    data = np.random.default_rng(0).bytes(5 + 250 * stride)
    table = tables.FileTable(io.BytesIO(data), 5, 250, np.dtype(("<u2", (3,))), stride)
    array = np.ndarray((250, 3), "<u2", data, 5, (stride, 2))
    assert np.array_equal(table[start:stop:step], array[start:stop:step])


@pytest.mark.parametrize("suffix", FORMATS)
def test_pieces_change_no_byte_and_no_value(tmp_path, cut_small, suffix):
    model = replace(in_range(random_gaussians(700, sh_degree=1)), antialiased=True)
    data = encode(model, suffix)
    whole = decode(data, suffix)
    cut_small()
    save_gaussians(model, path := tmp_path / f"a.{suffix}")
    assert path.read_bytes() == data
    with open_model(path) as file:
        assert [len(piece) for piece in file.pieces] == [150] * 4 + [100] and not len(file.gaussians)
        assert_identical(file.pieces.joined(), whole)
        assert_identical(file.pieces.take(slice(3, 690, 7)).in_torch(), whole.select(torch.arange(3, 690, 7)))
        assert np.array_equal(file.pieces.survey.bounds[1], whole.means.amax(0))


@pytest.mark.parametrize("version", [3, 4])
def test_spz_streams_of_several_blocks(cut_small, monkeypatch, version):
    model = in_range(random_gaussians(400, sh_degree=1))
    expected = decode(encode(model, "spz"), "spz")
    cut_small()
    monkeypatch.setattr(spz_container, "DEFLATE_BYTES", 1000)
    monkeypatch.setattr(spz_container, "READ_BYTES", 100)
    assert_identical(decode(encode(model, "spz", spz_version=version), "spz"), expected)


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_parts_of_a_chain_keep_their_ranges_of_rows(suffix):
    parts = [in_range(random_gaussians(count, sh_degree=degree)) for count, degree in ((256, 1), (40, 0))]
    parts[1] = parts[1].rebased((4.0, 0.0, 0.0))
    chain = Pieces.chain([(len(part), lambda part=part: part) for part in parts], parts[0])
    whole = decode(encode(chain, suffix), suffix)
    for part, rows in zip(parts, torch.arange(296).split(256), strict=True):
        assert torch.cdist(part.rebased(whole.origin).means, whole.means[rows]).amin(1).max() < 0.01


def test_a_chain_gives_its_parts_one_degree_and_origin_and_holds_few_of_them(cut_small):
    cut_small(2)
    model, alive = random_gaussians(10, sh_degree=1), weakref.WeakSet()

    def load():
        alive.add(part := model.with_sh_degree(0).rebased((4.0, 0.0, 0.0)))
        assert len(alive) < 10
        return part

    whole = Pieces.chain([(10, load)] * 20, model).joined()
    assert whole.origin == model.origin and whole.sh_degree == 1 and not whole.sh[:, 1:].any()
    torch.testing.assert_close(whole.means, model.means.repeat(20, 1))


def test_a_far_model_keeps_one_origin_through_an_export(tmp_path, cut_small):
    model = random_gaussians(500, sh_degree=0)
    positions = model.means.double().numpy()[model.means[:, 0].argsort()] + (4e6, 1e6, -3e6)
    write_ply(tmp_path / "a.ply", ply_columns(model) | dict(zip("xyz", positions.T, strict=True)), "f8")
    cut_small()
    for name in ("b.ply", "b.glb"):
        convert(tmp_path / "a.ply", tmp_path / name, "--axes", "y,z,x")
        assert np.abs(user_positions(load_gaussians(tmp_path / name)) - positions[:, [1, 2, 0]]).max() < 1e-6


def test_rows_are_counted_over_all_pieces_and_reported_once(tmp_path, cut_small, caplog):
    model = in_range(random_gaussians(600, sh_degree=1))
    model.means[:160] = torch.nan  # a whole piece, and more
    model.sh[300:450:10, 1] = 9  # too much for their own piece, but not for the model
    model.sh[599, 1] = 1.1
    save_gaussians(model, tmp_path / "a.ply")
    cut_small()
    caplog.set_level("INFO", "splatmerge")
    paths = tmp_path / "a.ply", tmp_path / "b.spz"
    convert(*paths, "--clip", "--sphere", 0, 0, 0, 99)
    for message in (
        "Dropped 160 of 600",
        "keeps 440 of 440",
        "16 of 440 Gaussians have colours",
        "Wrote 440",
    ):
        assert caplog.text.count(message) == 1, message
    with pytest.raises(UserError, match="No Gaussian lies within"):
        convert(*paths, "--overwrite", "--sphere", 99, 0, 0, 1)
    with pytest.raises(UserError, match="160 Gaussians have NaN"):
        encode(model, "splat")


def test_a_sog_that_is_fitted_to_a_sample_serves_the_other_rows_too(cut_small, monkeypatch):
    monkeypatch.setattr(sog, "MIN_PALETTE", 1)
    monkeypatch.setattr("splatmerge.scene.model_io.sog_palette.GROUP_ENTRIES", 40)
    monkeypatch.setattr(sog, "FITTED_ROWS", 300)
    model = random_gaussians(900, sh_degree=1)
    model.sh[:, 1:] = model.sh[:20, 1:].repeat(45, 1, 1) + 0.01 * model.sh[:, 1:]
    model.log_scales[1], model.sh[2, 0] = 3, 40  # the sample has every third row
    cut_small()
    found = errors(decode(encode(model, "sog"), "sog"), model)
    assert found["rest"] < 0.05 * model.sh[:, 1:].abs().max() and found["colour"] < 0.05 > found["log_scale"]


def test_a_cropped_sog_is_fitted_to_as_many_rows_as_a_whole_one(monkeypatch):
    monkeypatch.setattr(sog, "FITTED_ROWS", 200)
    model = random_gaussians(900, sh_degree=1)
    cropped = Pieces.of(model).map(
        lambda piece: piece.select(piece.means[:, 0] > model.means[:, 0].quantile(0.8).item())
    )
    assert encode(cropped, "sog") == encode(cropped.joined(), "sog")


@pytest.mark.parametrize("suffix", ["ply", "compressed.ply", "splat", "spz", "glb"])
def test_memory_does_not_grow_with_the_model(tmp_path, cut_small, monkeypatch, suffix):
    """NumPy's memory, which is where rows are decoded, rounded and sorted."""
    model = in_range(random_gaussians(2048, sh_degree=1))
    cut_small(2048)
    monkeypatch.setattr("splatmerge.utils.threads.thread_count", lambda: 1)
    monkeypatch.setattr(tables, "RUN_BYTES", 1 << 17)
    monkeypatch.setattr(tables, "READ_BYTES", 1 << 15)
    monkeypatch.setattr(tables, "MARKS_PER_RUN", 64)
    monkeypatch.setattr(spz_container, "DEFLATE_BYTES", 1 << 14)
    peaks = []
    for copies in (4, 16):
        source, target = (tmp_path / f"{name}{copies}.{suffix}" for name in "ab")
        save_gaussians(Pieces.chain([(2048, lambda: model)] * copies, model), source)
        tracemalloc.start()
        convert(source, target)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 12 * 2048 * 16  # half of the smallest format's rows


@pytest.mark.parametrize(("suffix", "limit"), [("sog", "160,000,000"), ("glb", "17,895,697")])
def test_a_model_that_a_format_cannot_hold_is_refused_without_a_pass(tmp_path, suffix, limit):
    row, asked = random_gaussians(1), []

    def read(rows):
        asked.append(len(range(rows.start, rows.stop, rows.step)))
        return row.select(torch.zeros(asked[-1], dtype=torch.long))

    with pytest.raises(UserError, match=f"holds at most {limit} .* has 250,000,000"):
        save_gaussians(Pieces(Pieces.of(row).like, 250_000_000, read), tmp_path / f"a.{suffix}")
    assert sum(asked) <= 4096 and not list(tmp_path.iterdir())


def test_only_a_whole_model_has_the_lower_limit(tmp_path, monkeypatch):
    save_gaussians(random_gaussians(20), tmp_path / "a.ply")
    monkeypatch.setattr(loaded, "MAX_HELD", 19)
    convert(tmp_path / "a.ply", tmp_path / "b.ply")
    with pytest.raises(UserError, match="20 Gaussians, above the limit of 19"):
        load_gaussians(tmp_path / "b.ply")
