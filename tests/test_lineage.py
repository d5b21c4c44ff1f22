"""Following each input row through rearranging, merging and the writers' own orders."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splatmerge.merging.round import replace_all_pairs
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io import FORMATS, Pieces, decode, encode
from splatmerge.scene.model_io import pieces as pieces_module
from splatmerge.scene.model_io.row_order import written_rows
from splatmerge.scene.rows import Rows
from splatmerge.training.densify import split_lengthwise
from tests.small_scene import small_model

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def followed(count, device="cpu"):
    return Rows.fresh(small_model(count).to(device), 0, Lineage.start(count, torch.device(device)))


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=25)
@given(seed=st.integers(0, 999), moves=st.lists(st.sampled_from(["merge", "pick"]), min_size=1, max_size=5))
def test_a_lineage_carries_values_as_the_rows_themselves_do(device, seed, moves):
    random, rows, stages = torch.Generator().manual_seed(seed), followed(40, device), []
    means, labels = rows.gaussians.means.clone(), rows.gaussians.opacity_logits.view(torch.int32).clone()
    for move in moves:
        order, alone = torch.randperm(len(rows), generator=random).to(device), followed(len(rows), device)
        parents = order[: len(rows) // 3 * 2].view(-1, 2).clone()
        parents[:1, 1] = parents[:1, 0]
        logits = torch.randn(len(parents), generator=random).to(device)
        for own in (rows, alone):
            if move == "pick":
                own.rearrange(order[2:])
            else:
                merged = own.gaussians.select(parents[:, 0])
                merged.means.lerp_(own.gaussians.means[parents[:, 1]], logits.sigmoid()[:, None])
                replace_all_pairs(own, parents, merged, logits)
        stages.append(alone.lineage)
    composed = stages[0]
    for stage in stages[1:]:
        composed = composed.then(stage)
    for lineage in (rows.lineage, composed):
        torch.testing.assert_close(lineage.carry(means), rows.gaussians.means)
        assert lineage.carry(labels).equal(rows.gaussians.opacity_logits.view(torch.int32))
        held = lineage.inputs_held()
        assert lineage.account["merged_in_closed_form"] >= int((held - 1).sum()) and held.min() >= 1


def test_copies_and_halves_take_after_their_parents_and_other_new_rows_after_none():
    rows = followed(4)
    rows.rearrange(torch.tensor([3, 1, 4, 1, 0]), Rows.fresh(small_model(1)))
    assert rows.lineage.destination.tolist() == [4, 1, -1, 0]
    assert rows.lineage.carry(torch.tensor([10, 11, 12, 13])).tolist() == [13, 11, 0, 11, 10]
    split_lengthwise(rows, torch.tensor([0]), 0)
    assert sorted(rows.lineage.carry(torch.tensor([0.5, 1, 2, 3]).half()).tolist()) == [0, 0.5, 1, 1, 3, 3]
    assert (rows.lineage.account["added"], rows.lineage.account["dropped"]) == (3, 1)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("in_parts", [False, True])
def test_written_rows_are_those_of_the_file(suffix, in_parts, monkeypatch):
    monkeypatch.setattr(pieces_module, "PIECE_ROWS", 128)
    model = small_model(600).with_sh_degree(0)
    model.means[7], model.opacity_logits[7] = 500, -12  # a stray, which some formats leave out
    model.means[20] = model.means[21]  # only their order tells these apart
    model.sh[20], model.sh[21] = 1, -1
    parts = [model.select(torch.arange(start, start + 300)) for start in (0, 300)]
    given = (
        Pieces.chain([(300, lambda part=part: replace(part)) for part in parts], model) if in_parts else model
    )
    read, rows = decode(encode(given, suffix), suffix), written_rows(given, suffix)
    assert len(rows.unique()) == len(read) >= 599
    torch.testing.assert_close(read.means, model.means[rows], atol=0.005, rtol=0)
    torch.testing.assert_close(read.sh.clamp(-1.5, 1.5), model.sh[rows].clamp(-1.5, 1.5), atol=0.1, rtol=0)
