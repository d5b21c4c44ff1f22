"""Streamed SOG: what is written, what is read, and that nothing half-made looks whole."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import splatmerge
from splatmerge.cli import run
from splatmerge.pipeline.models import Model, Provenance
from splatmerge.scene.model_io import (
    decode,
    encode,
    load_gaussians,
    load_model,
    open_model,
    save_gaussians,
    write_streamed,
)
from splatmerge.scene.model_io import leaves as leaf_files
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.model_io.pieces import concatenated
from splatmerge.scene.model_io.streamed_writer import loose_size
from splatmerge.utils.errors import UserError
from tests.model_files import assert_identical, errors
from tests.scenes import random_gaussians


def part(count, x, degree=1):
    model = random_gaussians(count, sh_degree=degree)
    return replace(model, means=model.means + torch.tensor([x, 0, 0]))


LEAVES = [[part(30, 10), part(9, 10, 0)], [part(20, -10), None], [part(25, 0), part(7, 0)]]
SKY = part(5, 99, 0)


def write(path, leaves=LEAVES):
    with write_streamed(path, 2) as writer:
        for first, second in leaves:
            writer.add_leaf([encode(first, "sog"), second])
        writer.set_environment(SKY)
    return writer


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("streamed") / "lod-meta.json"
    return path, write(path)


@pytest.fixture
def path(written, tmp_path):
    return shutil.copytree(written[0].parent, tmp_path / "scene") / "lod-meta.json"


def test_each_level_comes_back_leaf_by_leaf_with_the_environment_last(written):
    path, writer = written
    assert writer.counts == [75, 16] and writer.size == sum(map(len, contents(path.parent).values()))
    first = contents(next(path.parent.glob("0_0_*")))
    assert loose_size(encode(LEAVES[0][0], "sog")) == sum(map(len, first.values()))
    for level in (0, -1):
        parts = [
            decode(encode(model, "sog"), "sog") for model in [*(leaf[level] for leaf in LEAVES), SKY] if model
        ]
        model = load_model(path.parent, level=level)
        assert_identical(model.gaussians, concatenated(parts, LEAVES[0][0]))
        assert (model.level, model.level_counts, model.format_name) == (level % 2, (75, 16), "Streamed SOG")
    with pytest.raises(UserError, match="levels 0 to 1, and no level 2"):
        load_model(path, level=2)


def test_all_chunks_get_the_highest_degree_and_keep_their_values(tmp_path):
    parts = [part(6, 0, degree) for degree in (1, 3, 0)]
    with write_streamed(path := tmp_path / "lod-meta.json", 3) as writer:
        writer.add_leaf(parts)
    for model, name in zip(parts, json.loads(path.read_text())["filenames"], strict=True):
        expected = decode(encode(model, "sog"), "sog").with_sh_degree(3)
        assert_identical(load_gaussians(tmp_path / name), expected)


def test_the_commands_and_the_library_take_it(written, tmp_path, capsys):
    folder = str(written[0].parent)
    assert run("info", [folder, "--json", "--level", "-1"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["count"], facts["level"], facts["level_counts"]) == (21, 1, [75, 16])
    assert run("export", [folder, plain := str(tmp_path / "a.ply")]) == 0
    assert "Taking level 0" in capsys.readouterr().out
    assert run("compare", [plain, folder, "--views", "1", "--size", "16", "--json", "--device", "cpu"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["points"] == len(splatmerge.load(plain)) == 80
    assert len(splatmerge.load(folder, level=1)) == 21
    data = encode(SKY, "sog")
    for model in (SKY, Model.of(decode(data, "sog"), Provenance(packed=("sog", data)))):
        size = splatmerge.save(model, tmp_path / "new" / "lod-meta.json")
        assert size == sum(map(len, contents(tmp_path / "new").values())) > loose_size(data)


def test_boxes_hold_their_gaussians_and_the_tree_follows_space(written):
    def leaves(node):
        children = node.get("children", ())
        for end, choose in (("min", np.min), ("max", np.max)) if children else ():
            assert node["bound"][end] == choose([child["bound"][end] for child in children], axis=0).tolist()
        return [leaf for child in children for leaf in leaves(child)] or [node]

    found = leaves(json.loads(written[0].read_text())["tree"])
    assert [leaf["lods"]["0"]["count"] for leaf in found] == [20, 25, 30]
    for leaf, index in zip(found, (1, 2, 0), strict=True):
        model = concatenated([level for level in LEAVES[index] if level], SKY)
        room = leaf["bound"]["max"] - model.means.numpy(), model.means.numpy() - leaf["bound"]["min"]
        for gaps in room:
            assert (gaps > 0.9 * model.log_scales.exp().amin(1, keepdim=True).numpy()).all()
            assert gaps.min(axis=0).max() < 1.1 * model.log_scales.exp().max()


def test_a_failed_write_leaves_the_old_model_and_a_new_one_nothing_of_it(path, tmp_path, monkeypatch):
    before, model = contents(path.parent), load_gaussians(path)
    with pytest.raises(UserError, match="NaN"), write_streamed(path, 1) as writer:
        writer.add_leaf([part(8, 0)])
        writer.add_leaf([part(8, torch.nan)])
    assert contents(path.parent) == before
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # at the last moment
        patch.setattr(leaf_files, "write_text", lambda *_: 1 / 0)
        write(path, [[part(12, 3), None]])
    assert_identical(load_gaussians(path), model)
    (path.parent / "notes").mkdir()
    write(path, LEAVES[:1])
    write(tmp_path / "fresh" / "lod-meta.json", LEAVES[:1])
    assert contents(path.parent) == contents(tmp_path / "fresh") and (path.parent / "notes").exists()


def test_a_plain_model_is_cut_into_leaves_and_keeps_its_marks_and_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(leaf_files, "LEAF_ROWS", 40)
    model = replace(part(100, 0), antialiased=True, filter_variance=0.2, origin=(5e4, 0.0, 0.0))
    saved = save_gaussians(model, path := tmp_path / "lod-meta.json", clip=True)
    index, found = json.loads(path.read_text()), load_gaussians(path)
    assert (saved.gaussians, len(index["filenames"]), index["model"]) == (100, 3, "antialiased")
    assert found.dilation == 0.2 and errors(found.rebased(model.origin), model)["rest"] < 0.02
    assert (
        np.abs(np.sort(user_positions(found), axis=0) - np.sort(user_positions(model), axis=0)).max() < 1e-4
    )


def test_leaves_that_share_a_chunk_get_their_own_runs(path):
    index, whole = json.loads(path.read_text()), load_gaussians(path)
    bound = index["tree"]["bound"]
    runs = [{"file": 0, "offset": offset, "count": count} for offset, count in ((20, 10), (0, 4), (4, 6))]
    tree = {"bound": bound, "children": [{"bound": bound, "lods": {"0": run}} for run in runs]}
    path.write_text(json.dumps({"lodLevels": 1, "filenames": index["filenames"], "tree": tree}))
    assert_identical(load_gaussians(path), whole.select(torch.tensor([*range(10), *range(20, 30)])))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2"),
        ('"counts":[75', '"counts":[76', "counts are not"),
        ('"offset":0,"count":30', '"offset":1,"count":30', "fewer Gaussians"),
        ('"file":2,', '"file":0,', "claim the same"),
        ('"file":2,', '"file":-1,', "file number is -1"),
        ('"tree"', '"trie"', "does not hold together"),
        ('"0_1_', '"../scene/0_1_', "outside its folder"),
        ('"0_1_', '"gone', "lacks its chunk"),
        ('"lodLevels"', '"model":"cubes","lodLevels"', "kind 'cubes'"),
    ],
)
def test_a_faulty_index_is_named(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=f"lod-meta.json .*{message}"):
        load_model(path, level=0)


def test_whole_numbers_may_have_a_point(path):
    expected = load_gaussians(path)
    for file in path.parent.rglob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text(), parse_int=float)))
    assert_identical(load_gaussians(path), expected)


def test_chunks_and_the_environment_may_be_bundles(path):
    expected = load_gaussians(path)
    for folder in [*path.parent.glob("0_[01]_*"), *path.parent.glob("env_*")]:
        shutil.move(shutil.make_archive(folder, "zip", folder), f"{folder}.sog")
        shutil.rmtree(folder)
        path.write_text(path.read_text().replace(f"{folder.name}/meta.json", f"{folder.name}.sog"))
    assert_identical(load_gaussians(path), expected)


@pytest.mark.parametrize("lost", ["0_*/meta.json", "0_1_*/quats.webp"])
def test_a_partial_copy_gives_its_finest_whole_level(path, lost, caplog, capsys):
    expected = load_model(path, level=1).gaussians
    for file in path.parent.glob(lost):
        file.unlink()
    assert_identical(load_gaussians(path), expected)
    assert "Taking level 1" in caplog.text
    assert run("info", [str(path)]) == 0 and "75 (chunks are missing)" in capsys.readouterr().out
    with pytest.raises(UserError, match="take a level that is whole: 1"):
        load_model(path, level=0)
    shutil.rmtree(next(path.parent.glob("env_*")))
    assert len(load_gaussians(path)) == 16 and "lacks its environment" in caplog.text
    shutil.rmtree(next(path.parent.glob("1_*")))
    with pytest.raises(UserError, match="lacks its"):
        load_gaussians(path)


def test_a_faulty_chunk_is_named(path):
    image = next(path.parent.glob("0_2_*/quats.webp"))
    meta = image.with_name("meta.json")
    whole = meta.read_text()
    meta.write_text(whole.replace('"count":25', '"count":150000000', 1))
    with pytest.raises(UserError, match="claim to unpack"), open_model(path):
        pass
    meta.write_text(whole)
    image.write_bytes(image.read_bytes()[:30])
    with pytest.raises(UserError, match=f"{image.parent.name}.meta.json is truncated"):
        load_gaussians(path)
    assert len(load_model(path, level=1).gaussians) == 21
