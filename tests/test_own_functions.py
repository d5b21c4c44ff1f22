"""The user's pair cost, rule for densifying and regulariser, their parameters, and the examples of them."""

from pathlib import Path

import pytest
import torch
import yaml

import splatmerge
import train_merge
from examples import ideas
from splatmerge import Rows, UserError
from splatmerge.merging.pairs import most_similar_pairs
from splatmerge.options.params import Params
from splatmerge.options.train import MERGE
from tests.small_scene import call, ring_camera, small_model, with_seeds, write_scene

IDEAS = Path(ideas.__file__)
NOTING = """
from pathlib import Path

def cost(gaussians, scores, a, b, similarity, power, *, word="none"):
    Path(__file__).with_name("seen").write_text(repr((power, word)))
    return scores[a].minimum(scores[b]) ** power

def other(gaussians, step, weight=1):
    return 0
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    with_seeds(write_scene(folder / "data", small_model()), small_model(60).means)
    splatmerge.save(small_model(), folder / "in.ply")
    return folder


@pytest.fixture(scope="module")
def data(home):
    return splatmerge.load_scene(home / "data", eval=True, device="cpu")


def merged(data, **options):
    return splatmerge.merge(small_model(), data, **{"keep": 0.8, "iterations": 4, "device": "cpu"} | options)


def test_a_cost_matches_and_ranks_the_pairs_and_never_sees_a_lone_gaussian():
    model, scores = small_model(), torch.linspace(1, 2, 200)
    given = (model, torch.zeros(200, 3), scores, 0.3, 4, 0.5)

    def cost(scores, a, b, similarity):
        assert (a != b).all()
        return (model.means[a] - model.means[b]).norm(dim=1)

    own, usual = most_similar_pairs(*given, cost), most_similar_pairs(*given)
    own_costs, usual_costs = (cost(scores, *p.rows[~p.alone].T, None) for p in (own, usual))
    assert (own_costs.diff() >= 0).all() and own_costs.mean() < usual_costs.mean()
    assert own.alone.any() and len(own.rows.unique()) == 200


@pytest.mark.parametrize("strategy", ["learned", "closed_form", "instant", "a place"])
def test_a_cost_decides_what_merges(data, strategy, monkeypatch):
    def left_only(gaussians, scores, a, b, similarity):
        return torch.where(
            gaussians.means[a, 0].maximum(gaussians.means[b, 0]) < 0, 1 - similarity, torch.inf
        )

    if strategy == "a place":
        monkeypatch.setattr("splatmerge.training.merge_stage.PLACE_SHARE", -1)
        data, options = None, {"strategy": "closed_form", "teacher_views": 2, "teacher_size": 32}
    else:
        options = {"strategy": strategy, "merge_points_num": 25}
    destination = merged(data, keep=0.9, pair_cost=left_only, **options).destination
    shared = destination.bincount()[destination] > 1
    assert shared.sum() > 20 and (small_model().means[shared, 0] < 0).all()


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda g, s, a, b, similarity: s, "a number for each pair"),
        (lambda g, s, a, b, similarity: -s[a], "negative or NaN"),
        (lambda g, s, a, b, similarity: s[a] * torch.nan, "negative or NaN"),
        (lambda g, s: s, r"cannot be called as pair_cost\(gaussians, scores, a, b, similarity\)"),
    ],
)
def test_a_wrong_cost_is_refused(data, cost, message):
    with pytest.raises(UserError, match=message):
        merged(data, pair_cost=cost)


def test_params_reach_only_the_functions_that_declare_them(data):
    seen = set()

    def score(gaussians, views, low=0, high=0):
        seen.add(("score", low, high))
        return gaussians.opacity_logits

    def loss(image, target, *, high):
        seen.add(("loss", high))
        return (image - target).abs().mean()

    result = merged(data, score=score, loss=loss, pair_cost=ideas.nearest_first, params={"high": 2.5})
    assert seen == {("score", 0, 2.5), ("loss", 2.5)}
    assert result.settings.values["params"] == {"high": 2.5} and len(result.model) == 160
    with pytest.raises(UserError, match=r"takes the parameter hihg\. They take high, low"):
        merged(data, score=score, params={"hihg": 1})
    with pytest.raises(UserError, match=r"missing a required.*'high'"):
        merged(data, loss=loss)
    with pytest.raises(UserError, match=r"functools\.partial"):
        merged(data, score=score, params={"high": [1]})


@pytest.mark.parametrize("value", [1, -1e-5, 2.0, True, None, "a b", "7", "true", "", "a=b", "[1]"])
def test_a_parameter_comes_back_from_its_flag(value):
    (found,) = MERGE.parse(["--param", *Params(x=value).words()]).values["params"].values()
    assert (found, type(found)) == (value, type(value))


def test_a_run_stores_its_params_and_a_flag_overrides_one_of_them(home, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(NOTING)
    code, first = ("--pair_cost", f"{tmp_path}/mine.py:cost"), tmp_path / "first"
    flags = ("-s", home / "data", "--start_checkpoint", home / "in.ply", "--iterations", 2, "--keep", 0.8)
    params = ("--param", "power=.5", "--param", "word=x", "--param", "weight=1e-3")
    assert call(train_merge, *flags, "-m", first, *code, *params) == 0
    stored = yaml.safe_load((first / "config.yaml").read_text())["params"]
    assert stored == {"power": 0.5, "weight": 0.001, "word": "x"}
    again = ("--yaml", first / "config.yaml", "-m", tmp_path / "second", "--param", "power=2")
    assert call(train_merge, *again) == 2 and "names code for pair_cost" in capsys.readouterr().err
    assert call(train_merge, *again, *code) == 0
    assert (tmp_path / "seen").read_text() == "(2, 'x')"
    assert call(train_merge, "--resume", "-m", first, *code, "--param", "power=2") == 2
    assert "cannot change --params" in capsys.readouterr().err


def test_relocation_fills_its_room_and_leaves_the_picture_as_it_was():
    model = small_model(60)
    model.opacity_logits[:10], model.log_scales = -9, model.log_scales + 1
    rows, camera = Rows.fresh(model.copy()), ring_camera(0, 1)
    ideas.relocate(rows, splatmerge.DensifyRequest(1, 70, None, 1.0, torch.Generator().manual_seed(0), None))
    assert len(rows) == 130 and rows.gaussians.opacity_logits.min() > -9
    copied = model.select((rows.gaussians.means[:, None] == model.means).all(2).int().argmax(1))
    before, after, naive = (splatmerge.render(one, camera) for one in (model, rows.gaussians, copied))
    assert (after - before).abs().mean() < 0.25 * (naive - before).abs().mean()


def test_a_rule_densifies_in_training_in_growth_and_between_rounds(data):
    asked = []

    def rule(rows, request, growth):
        assert rows.stats.any() and request.views.cameras
        asked.append((request.step, request.room))
        ideas.relocate(rows, request, growth)

    own = {"densify": rule, "params": {"growth": 0.5}, "densification_interval": 2, "device": "cpu"}
    assert len(splatmerge.train(data, iterations=6, densify_from_iter=0, **own).model) == 135
    assert asked == [(2, None), (4, None)]
    grown = splatmerge.train(data, target_points=90, iterations=9, densify_until_iter=5, **own)
    assert len(grown.model) == 90 and [step for step, room in asked[2:] if room] == [2, 4]
    result = merged(data, iterations=12, merge_rounds=2, densify_interval=2, **own)
    (record,) = (record for record in result.records if record["kind"] == "densify")
    assert record["added"] == asked[-1][1] > 0 and len(result.model) == 160


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda rows, request: rows.rearrange(torch.arange(len(rows)).repeat(2)), "where request.room was"),
        (lambda rows, request: rows.rearrange(torch.arange(0)), "left no Gaussian"),
        (lambda rows, request: rows.gaussians, "by rows.rearrange"),
    ],
)
def test_a_wrong_rule_is_refused(data, rule, message):
    with pytest.raises(UserError, match=message):
        merged(data, iterations=12, merge_rounds=2, densify_interval=2, densify=rule)


def test_a_trace_follows_a_round_and_changes_nothing(data):
    plain, traced = (merged(data, iterations=30, trace_pairs=count) for count in (0, 12))
    assert plain.model.means.equal(traced.model.means)
    first, *_, last = moments = [record for record in traced.records if record["kind"] == "pairs"]
    (closing,) = (record for record in traced.records if record["kind"] == "round")
    assert [moment["step"] for moment in moments] == [*range(closing["step"] + 1)]
    assert (first["temperature"], last["temperature"]) == (2, 0.5)
    assert len(last["weights"]) == 12 and first["weights"] != last["weights"]
    chosen, kept = (
        [p for p, m in zip(last["probabilities"], last["merged"], strict=True) if m == side]
        for side in (True, False)
    )
    assert min(chosen) > max(kept)
