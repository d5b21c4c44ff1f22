"""Where each input Gaussian ends, the attributes that go with it, and the account of what decided that."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import splatmerge
import train_merge
from splatmerge import UserError
from splatmerge.blocks import phases
from splatmerge.cli import run
from splatmerge.merging.strategies import STRATEGIES
from splatmerge.runs.report.method import HELD_COLOURS, coloured_by
from splatmerge.scene.gaussians import SH_C0
from splatmerge.scene.model_io import load_gaussians
from tests.small_scene import call, read_json, small_model, write_scene

CLUSTERS, EACH = 27, 8
INSTANT = ("--device", "cpu", "--iterations", 0, "--teacher_views", 2, "--teacher_size", 32)


def cluster_of(model):
    """The planted label of each Gaussian, read from its place on a 3×3×3 grid."""
    return ((model.means / 0.8).round() + 1).long() @ torch.tensor([9, 3, 1])


def planted():
    model = small_model(CLUSTERS * EACH)
    grid = torch.cartesian_prod(*[torch.tensor([-0.8, 0, 0.8])] * 3).repeat(EACH, 1)
    model = splatmerge.from_tensors(**model.tensors() | {"means": grid + 0.08 * model.means})
    model.attributes.update(label=cluster_of(model), row=torch.arange(len(model)), place=model.means.clone())
    return model


def assert_arrived(destination, result, source=None):
    """Every input that is left lies in a Gaussian of its own cluster, and every Gaussian holds one."""
    destination, labels = torch.as_tensor(destination).long(), cluster_of(source or planted())
    kept = destination >= 0
    assert destination.shape == labels.shape and destination[kept].unique().tolist() == [*range(len(result))]
    assert cluster_of(result)[destination[kept]].equal(labels[kept])


def assert_carried(result, model):
    assert_arrived(result.destination, result.model)
    own = result.model.attributes
    assert own["label"].equal(cluster_of(result.model))
    assert result.destination[own["row"]].tolist() == [*range(len(result.model))]
    assert cluster_of(replace(result.model, means=own["place"])).equal(own["label"])
    assert result.account["dropped"] + result.account["mask_dropped"] <= (result.destination < 0).sum()
    assert len(model.attributes["row"]) == len(model)


@pytest.fixture(autouse=True)
def few_views(monkeypatch):
    monkeypatch.setattr(phases, "SCORED_VIEWS", 1)
    monkeypatch.setattr(phases, "CPU_THREADS", 1)
    monkeypatch.setattr("splatmerge.blocks.views.OVERVIEW_VIEWS", 2)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("destination")
    write_scene(folder / "data", planted(), views=4)
    splatmerge.save(replace(planted(), attributes={}), folder / "in.ply")
    return folder


@pytest.fixture(scope="module")
def data(home):
    return splatmerge.load_scene(home / "data")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_planted_labels_come_through_every_strategy(data, strategy):
    model = planted()
    pairs_all = strategy in (
        "closed_form",
        "legacy",
    )  # these would pair the clusters' odd ones with each other
    rounds = {"merge_rounds": 1, "merge_neighbours": EACH - 1} if pairs_all else {"merge_rounds": 2}
    result = splatmerge.merge(model, data, keep=0.7, strategy=strategy, iterations=8, **rounds)
    assert_carried(result, model)
    account, rounds = result.account, [record for record in result.records if record["kind"] == "round"]
    assert account["mask_merged"] == sum(record["merged"] for record in rounds)
    assert account["mask_kept"] == sum(record["kept"] for record in rounds)
    assert account["merged_in_closed_form"] == sum(record["merged_at_once"] for record in rounds)
    assert account["dropped"] + account["mask_dropped"] == sum(record["pruned"] for record in rounds)
    assert bool(account["mask_kept"]) == (strategy == "learned")


@pytest.mark.parametrize("strategy", ["learned", "closed_form", "instant", "legacy"])
def test_floats_go_by_the_merge_weights(data, strategy):
    still = {"position_lr_init": 0, "position_lr_final": 0, "position_lr_by_size": 0, "merge_weight_lr": 0.5}
    result = splatmerge.merge(planted(), data, keep=0.5, strategy=strategy, iterations=8, **still)
    torch.testing.assert_close(result.model.attributes["place"], result.model.means, atol=1e-5, rtol=0)


def test_merges_that_had_no_choice_are_not_the_masks(data):
    account = splatmerge.merge(planted(), data, keep=0.8, iterations=4, no_decision_mask=True).account
    assert {name: count for name, count in account.items() if count} == {"merged_without_mask": 43}


@pytest.mark.parametrize(
    "options",
    [
        {"format": "sog", "keep": 0.7},
        {"format": "spz", "max_bytes": 2200},
        {"format": "splat", "max_bytes": 5000},
        {"format": "compressed.ply", "keep": 0.7},
        {"keep": 0.7, "blocks": 2},
        {"format": "sog", "keep": 0.7, "blocks": 2},
        {"max_psnr_drop": 60, "allow_mismatch": True},
    ],
    ids=str,
)
def test_planted_labels_come_through_packing_blocks_and_a_search(data, options):
    model = planted()
    if "max_psnr_drop" in options:  # so that the photos are not its own renders, and some trials fail
        model.sh[:, 0] += 0.1
        options = options | {"max_psnr_drop": 4, "strategy": "prune"}
    result = splatmerge.merge(model, data, iterations=4, pack_iterations=2, **options)
    assert len(result.model) < len(model)
    assert "max_psnr_drop" not in options or not all(r["accepted"] for r in result.records if "accepted" in r)
    assert_carried(result, model)


def test_each_level_has_its_own(data):
    result = splatmerge.merge(planted(), data, keep=[0.8, 0.6], iterations=4)
    for destination, level in zip(result.destinations, result.levels, strict=True):
        assert_arrived(destination, level)
        assert level.attributes["label"].equal(cluster_of(level))


def test_training_hands_attributes_down_to_new_gaussians(data):
    often = {"densify_from_iter": 0, "densification_interval": 2, "densify_grad_threshold": 1e-3}
    model = splatmerge.train(data, planted(), iterations=3, **often).model
    assert len(model) > CLUSTERS * EACH and model.attributes["label"].equal(cluster_of(model))


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_run_folder_has_them_for_its_model_and_its_exports(home, tmp_path, blocks):
    flags = ("-s", home / "data", "--start_checkpoint", home / "in.ply", "-m", tmp_path, "--keep", 0.7)
    assert call(train_merge, *flags, "--iterations", 4, "--blocks", blocks, "--export", "sog", "splat") == 0
    folder = tmp_path / "point_cloud" / "iteration_4"
    for name, suffix in (("npy", "ply"), ("sog.npy", "sog"), ("splat.npy", "splat")):
        assert_arrived(
            np.load(folder / f"destination.{name}"), load_gaussians(folder / f"point_cloud.{suffix}")
        )
    account = read_json(tmp_path / "summary.json")["account"]
    assert account["mask_merged"] > 0 and account["mask_kept"] > 0 and account["dropped"] >= 0


def test_a_resumed_run_has_the_same_destination_account_and_report(home, tmp_path):
    flags = ("-s", home / "data", "--start_checkpoint", home / "in.ply", "-m", tmp_path, "--keep", 0.7)
    steps = ("--iterations", 16, "--merge_rounds", 2, "--checkpoint_iterations", 5, "--trace_pairs", 6)

    def outputs():
        records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
        return (
            np.load(tmp_path / "point_cloud" / "iteration_16" / "destination.npy").tolist(),
            read_json(tmp_path / "summary.json")["account"],
            [record for record in records if record["kind"] == "pairs"],
            re.search("<h2>The method.*", (tmp_path / "report.html").read_text())[0],
        )

    assert call(train_merge, *flags, *steps) == 0
    unbroken = outputs()
    for name in ("summary.json", "chkpnt16.pth", "point_cloud/iteration_16/destination.npy"):
        (tmp_path / name).unlink()
    assert call(train_merge, "--resume", "-m", tmp_path) == 0
    assert outputs() == unbroken
    section = unbroken[-1]
    assert section.count("<polyline") == 2 * (6 + 6 + 1) and 'id="holdings"' in section
    assert f"merged {unbroken[1]['mask_merged']} pairs" in section


@pytest.mark.parametrize("blocks", [1, 2])
def test_shrink_follows_rows_through_tidying(home, tmp_path, blocks):
    flags = ("--keep", 0.7, "--box", -2, -2, -2, 0.4, 2, 2, "--blocks", blocks, "--destination", *INSTANT)
    assert run("shrink", [*map(str, (home / "in.ply", tmp_path / "a.spz", *flags))]) == 0
    destination = np.load(tmp_path / "a.spz.destination.npy")
    assert_arrived(destination, load_gaussians(tmp_path / "a.spz"))
    assert np.array_equal(destination < 0, planted().means[:, 0] > 0.4)


def test_attributes_follow_tidying_and_go_through_a_ply(tmp_path, caplog):
    model = splatmerge.tidy(planted(), box=(-2, -2, -2, 0.4, 2, 2))
    assert len(model) == 144 and model.attributes["label"].equal(cluster_of(model))
    splatmerge.save(model, tmp_path / "a.ply")
    read = splatmerge.load(tmp_path / "a.ply", device="cpu").attributes
    assert [*read] == ["label", "row", "place_0", "place_1", "place_2"]
    assert read["label"].long().equal(cluster_of(model)) and read["place_2"].equal(model.means[:, 2])
    splatmerge.save(model, tmp_path / "a.spz")
    assert "lacks label, row, place" in caplog.text
    for name, values, message in (
        ("a", torch.ones(3), "a row for each"),
        ("scale", model.means, "cannot name"),
    ):
        with pytest.raises(UserError, match=message):
            splatmerge.save(replace(model, attributes={name: values}), tmp_path / "b.ply")


def test_the_report_colours_by_the_logarithm_of_the_count():
    sh = coloured_by(small_model(5), torch.tensor([0, 1, 2, 8, 99]), 8).sh[:, 0]
    assert (255 * (0.5 + SH_C0 * sh)).round().tolist() == [list(HELD_COLOURS[i]) for i in (0, 0, 1, 3, 3)]
