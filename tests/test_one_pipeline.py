"""The same job gives the same bytes by each way in, whoever watches it."""

import re

import pytest
import torch
import yaml

import splatmerge
import train
import train_merge
from splatmerge import cli
from splatmerge.blocks import phases
from splatmerge.options import recipes
from splatmerge.options.recipes import Source, Work
from tests.small_scene import call, read_json, small_model, with_seeds, write_model, write_scene
from tests.sweeps import in_this_process

WATCHING = ("--save_iterations", 3, "--test_iterations", 4, "--checkpoint_iterations", 7, "--tensorboard")


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    """So that no test has to name the steps, which are among the things that must agree."""
    monkeypatch.setattr(recipes, "STEP_UNIT", 1)
    monkeypatch.setitem(recipes.WORK, ("cpu", Source.PHOTOS), Work(8, 12, 3, 1))
    for source in (Source.RENDERS, Source.PATCH):
        monkeypatch.setitem(recipes.WORK, ("cpu", source), Work(12, 12, 3, 1, (4, 32), (2, 32)))
    monkeypatch.setattr(phases, "SCORED_VIEWS", 2)
    monkeypatch.setattr("splatmerge.blocks.views.OVERVIEW_VIEWS", 4)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    scene = with_seeds(write_scene(folder / "scene", small_model()), small_model().means[:40])
    return scene, write_model(folder / "model", small_model())


def shipped(run):
    return (run / read_json(run / "summary.json")["shipped"]).read_bytes()


@pytest.mark.parametrize(
    ("photos", "suffix", "options"),
    [
        (True, "ply", {"target_points": 20}),
        (True, "sog", {"keep": 0.5}),
        (True, "spz", {"max_bytes": 1500}),
        (True, "spz", {"keep": 0.5, "blocks": 2}),
        (False, "compressed.ply", {"keep": 0.5}),
        (False, "sog", {"keep": 0.5, "blocks": 2, "pack_iterations": 2}),
    ],
    ids=str,
)
def test_every_way_in_ships_the_same_bytes(inputs, tmp_path, photos, suffix, options):
    scene, model = inputs
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    flags += ["-s", scene, "--eval"] * photos
    merging, files = (*flags, "--start_checkpoint", model, "--export", suffix), {}

    assert call(train_merge, *merging, "-m", tmp_path / "run") == 0
    assert call(train_merge, *merging, "-m", tmp_path / "watched", *WATCHING, "--tag_output") == 0
    files["watched"] = shipped(next(tmp_path.glob("watched_ITER_auto_*")))

    for name, more in (("shrunk", []), ("reported", ["--report"])):
        target = tmp_path / f"{name}.{suffix}"
        assert cli.run("shrink", list(map(str, [model, target, "--device", "cpu", *flags, *more]))) == 0
        files[name] = target.read_bytes()

    data = splatmerge.load_scene(scene, eval=True, device="cpu") if photos else None
    result = splatmerge.merge(
        splatmerge.load(model, device="cpu"), data, format=suffix, device="cpu", **options
    )
    splatmerge.save(result.model, tmp_path / f"library.{suffix}")
    files["library"] = (tmp_path / f"library.{suffix}").read_bytes()

    if photos:
        grid = {"scenes": [{"source_path": str(scene), "start_checkpoint": str(model)}]}
        (tmp_path / "grid.yaml").write_text(yaml.safe_dump(grid | {"merge": options | {"export": suffix}}))
        assert (
            in_this_process(tmp_path / "grid.yaml", tmp_path / "sweep", "--device", "cpu", "--skip_lpips")
            == 0
        )
        files["sweep"] = shipped(next((tmp_path / "sweep").glob("scene_ITER_auto_*")))

    assert [name for name, data in files.items() if data != shipped(tmp_path / "run")] == []
    assert result.after.psnr == pytest.approx(read_json(tmp_path / "run" / "summary.json")["after"]["psnr"])


def test_the_library_goes_on_from_a_checkpoint_with_its_optimiser_as_the_command_does(inputs, tmp_path):
    scene, checkpoint = inputs[0], tmp_path / "first" / "chkpnt4.pth"
    assert call(train, "-s", scene, "-m", tmp_path / "first", "--iterations", 4) == 0
    assert (
        call(train, "-s", scene, "-m", tmp_path / "on", "--start_checkpoint", checkpoint, "--iterations", 8)
        == 0
    )
    data, model = splatmerge.load_scene(scene, device="cpu"), splatmerge.load(checkpoint, device="cpu")
    expected = splatmerge.load(tmp_path / "on", device="cpu").means
    assert torch.equal(splatmerge.train(data, model, iterations=8).model.means, expected)
    from_ply = splatmerge.load(tmp_path / "first", device="cpu")
    assert not torch.equal(splatmerge.train(data, from_ply, iterations=8).model.means, expected)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_is_short_has_an_example_that_parses_and_help_all_has_the_rest(name, capsys):
    command = cli.COMMANDS[name][0]

    def flags(switch):
        with pytest.raises(SystemExit):
            command.parse([switch])
        text = capsys.readouterr().out
        assert command.example in text
        return set(re.findall(r"(?m)^  (?:-\w \S+, )?--(\w+)", text)) - {"help_all"}

    short, every = flags("--help"), flags("--help_all")
    assert len(short) <= 24 and short >= set(command.main.split())
    assert every - {"yaml"} == {one.flag[2:] for group in command.groups for one in command.flags_in(group)}
    assert command.parse(command.example.split()).given


@pytest.mark.parametrize(
    ("name", "flag"), [("merge", "--opacity_cull"), ("train", "--keep"), ("render", "--seed")]
)
def test_a_command_refuses_a_flag_that_would_do_nothing(name, flag, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(f"{flag[2:]}: 1")
    for arguments in ([flag, "1"], ["--yaml", str(tmp_path / "mine.yaml")]):
        assert cli.run(name, arguments) == 2 and flag[2:] in capsys.readouterr().err
