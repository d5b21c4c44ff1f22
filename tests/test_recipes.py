"""The recipe of a run that reduces: its loss and schedule, rough scores, and the warm-up."""

from dataclasses import replace

import pytest
import torch

import splatmerge
import train_merge
from splatmerge.merging.schedule import plan_rounds
from splatmerge.merging.score import BATCH_VIEWS, SCORE_FLOOR, score
from splatmerge.options import recipes
from splatmerge.options.merge import MergeOptions
from splatmerge.options.recipes import Source, schedule
from splatmerge.options.stored import read_stored
from splatmerge.options.train import MERGE, TRAIN
from splatmerge.pipeline import warm_up
from splatmerge.pipeline.resolving import resolve
from splatmerge.rendering import BLACK
from splatmerge.scene.model_io import load_gaussians
from tests.scenes import look_at, random_gaussians, ring_cameras
from tests.small_scene import call, read_json, small_model, write_model, write_scene

LOSS = {"lambda_dssim": 0.4, "rms_share": 0.5}


def planned(pixels_each, **given):
    values = schedule("cuda", Source.PHOTOS, given, pixels_each)
    return values["iterations"], values["merge_share"], values["merge_rounds"]


def test_more_pixels_for_each_gaussian_get_more_steps_and_longer_rounds():
    assert planned(20) == planned(200) == (5000, 0.2, 3)
    assert planned(566) == (10_000, 0.5, 5)
    assert planned(10**6) == planned(566, max_bytes=10**6) == (30_000, 0.5, 5)
    assert planned(20, max_bytes=10**6) == (15_000, 0.5, 5)
    assert planned(566, effort=0.5) == planned(566, iterations=5000) == planned(200)
    assert planned(566, merge_rounds=2) == (10_000, 0.5, 2)
    assert planned(566, iterations=600) == (600, 0.5, 1)


@pytest.mark.parametrize("source", Source)
def test_a_device_changes_only_how_much_work_is_done(source):
    work = {"iterations": 3000, "pack_iterations": 10, "teacher_views": 9, "teacher_size": 99}
    given = work if source is not Source.PHOTOS else {name: work[name] for name in list(work)[:2]}
    on_cpu, on_gpu = (resolve(MERGE, given, None, source, kind).values for kind in ("cpu", "cuda"))
    assert on_cpu == on_gpu


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("source", [Source.PHOTOS, Source.RENDERS])
@pytest.mark.parametrize(
    "given",
    [
        {"save_iterations": (2500,)},
        {"checkpoint_iterations": (7,)},
        {"tag_output": True},
        {"tensorboard": True},
        {"merge_interval": 100},
        {"keep": (0.5, 0.1)},
        {"strategy": "prune"},
        {"export": ("ply",)},
        {"export": ("sog",), "viewer": "reference"},  # alone, it would also choose any viewer
        {"lambda_dssim": 0.1},
    ],
    ids=str,
)
def test_a_flag_changes_only_what_it_names(given, source, kind):
    plain, flagged = (resolve(MERGE, own, None, source, kind).values for own in ({}, given))
    assert flagged == plain | given and plain.items() >= LOSS.items()


def test_each_primitive_has_one_loss_for_every_run_that_reduces():
    for primitive, loss in (("gaussian", LOSS), ("surfel", {"lambda_dssim": 0.2, "rms_share": 0})):
        given = {"primitive": primitive, "target_points": 9, "device": "cpu"}
        runs = [resolve(MERGE, given, None, source) for source in Source] + [resolve(TRAIN, given, None)]
        assert all(settings.values.items() >= loss.items() for settings in runs)


def test_a_run_stores_the_steps_that_it_was_fitted_and_repeats_them(monkeypatch, tmp_path):
    monkeypatch.setitem(recipes.WORK, ("cpu", Source.PHOTOS), recipes.Work(100, 200, 1, 1))
    scene, out = write_scene(tmp_path / "scene", small_model()), tmp_path / "out"
    flags = ("-s", scene, "--start_checkpoint", write_model(tmp_path / "in", small_model()), "-m", out)
    assert call(train_merge, *flags, "--target_points", 3, "--effort", 0.1) == 0
    assert read_json(out / "summary.json")["steps"] == read_stored(out)["iterations"] == 20
    assert [path.name for path in (out / "point_cloud").iterdir()] == ["iteration_20"]
    assert call(train_merge, "--yaml", out / "config.yaml", "-m", tmp_path / "again") == 0
    assert torch.equal(load_gaussians(tmp_path / "again").means, load_gaussians(out).means)


def test_a_byte_budget_takes_three_times_the_steps_of_its_count(monkeypatch):
    monkeypatch.setitem(recipes.WORK, ("cpu", Source.PHOTOS), recipes.Work(10, 1000, 1, 1))
    model = small_model()
    result = splatmerge.merge(model, photo_views(model), max_bytes=32 * len(model) // 2, format="splat")
    assert result.settings.optimization.iterations == 30


def photo_views(model):
    cameras = ring_cameras(4, 16, 16)
    return splatmerge.scene_from_tensors(cameras, [splatmerge.render(model, c).clamp(0, 1) for c in cameras])


def test_the_loss_reaches_the_steps():
    model = small_model()
    data = photo_views(model)

    def merged(**options):
        return splatmerge.merge(model, data, keep=0.7, effort=0.01, device="cpu", **options).model.means

    default = merged()
    assert torch.equal(default, merged(**LOSS))
    assert not torch.equal(default, merged(lambda_dssim=0.2, rms_share=0))


@pytest.mark.parametrize("share", [0.0, 0.25, 1.0])
def test_the_rounds_take_their_share(share):
    slots = plan_rounds(MergeOptions(merge_share=share, merge_rounds=3), 1000, 500, 50)
    assert (slots[-1].end, slots[-1].count) == (1000 * share, 50)


def scored_views(model, cameras):
    """The rough scores, and the names of the views that they took."""
    names = []
    return score(model, cameras, BLACK, masks=lambda camera: names.append(camera.name), rough=True), names


def test_rough_scores_of_an_object_take_few_views_from_all_round():
    model, cameras = random_gaussians(200), ring_cameras(80, 24, 20)
    rough, names = scored_views(model, cameras)
    assert len({*names}) == len(names) == 2 * BATCH_VIEWS
    taken = torch.tensor(sorted(int(name[-3:]) for name in names))
    assert taken.diff().max() <= 5
    assert torch.stack((rough, score(model, cameras, BLACK))).corrcoef()[0, 1] > 0.99


def test_rough_scores_of_a_street_take_every_view():
    house = random_gaussians(80 * 4, scale=0.2)
    places = 20.0 * torch.arange(80).repeat_interleave(4)
    street = replace(house, means=house.means + places[:, None] * torch.tensor([1, 0, 0]))
    cameras = [look_at((20 * i, -3, 0), 24, 20, target=(20 * i, 0, 0), name=str(i)) for i in range(80)]
    rough, names = scored_views(street, cameras)
    assert sorted(map(int, names)) == [*range(80)]
    assert (rough.view(80, 4).amax(1) > 2 * SCORE_FLOOR).all()


@pytest.mark.parametrize(
    ("options", "photos", "rough"),
    [
        ({}, True, True),
        ({"iterations": 4}, True, False),
        ({"strategy": "prune"}, True, False),
        ({"no_decision_mask": True}, True, False),
        ({"teacher_views": 4, "teacher_size": 16}, False, False),
    ],
    ids=str,
)
def test_only_learned_decisions_on_photos_start_from_rough_scores(monkeypatch, options, photos, rough):
    asked, model = [], small_model()
    monkeypatch.setattr("splatmerge.merging.strategies.score", lambda *a: asked.append(a[-1]) or score(*a))
    data = photo_views(model) if photos else None
    splatmerge.merge(
        model, data, **{"keep": 0.7, "iterations": 10, "merge_rounds": 1, "device": "cpu"} | options
    )
    assert asked == [rough]


def test_the_rehearsal_merges_and_leaves_torchs_generator_alone(kernel_device, monkeypatch):
    monkeypatch.setattr(warm_up, "ROWS", 100)
    state = torch.get_rng_state()
    assert len(warm_up.rehearse(kernel_device)) == 70
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("given", "count", "times"),
    [
        ({}, 2_000_000, 1),
        ({"keep": (0.4, 0.1)}, 2_000_000, 2),
        ({"target_points": 800_000}, 2_000_000, 2),
        ({"max_bytes": 6_800_000}, 2_000_000, 2),
        ({"max_bytes": 6_800_000}, 100_000, 1),
        ({}, 100_000_000, 3),
    ],
)
def test_a_larger_result_gets_more_renders_and_steps(given, count, times):
    least, values = schedule("cuda", Source.RENDERS, {}), schedule("cuda", Source.RENDERS, given, count=count)
    for name in ("iterations", "pack_iterations", "teacher_views"):
        assert values[name] == times * least[name]
    assert (values["teacher_size"] > least["teacher_size"]) == (times > 1)
