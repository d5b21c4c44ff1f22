"""Sweep files, run names, the choice of GPUs, and the tables."""

import csv
import io
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from scripts import sweep
from splatmerge.cli.sweep import write_results
from splatmerge.options.sweep import SlurmOptions, SweepOptions
from splatmerge.options.train import MERGE, TRAIN
from splatmerge.options.viewing import RENDER
from splatmerge.sweeps import plot, tables
from splatmerge.sweeps.job import RESULT, Job
from splatmerge.sweeps.plan import plan_jobs
from splatmerge.sweeps.results import METRICS, Row, result_rows, setting_label
from splatmerge.sweeps.sweep_file import PROTOCOLS, read_grid
from splatmerge.utils.errors import UserError
from splatmerge.utils.signals import StopRequest
from splatmerge.utils.user_code import absolute_name
from splatmerge.workers import local
from splatmerge.workers.orders import write_record
from splatmerge.workers.slurm import make_executor, sbatch_options
from tests.sweeps import ODD_NAME

COMMANDS = {"train": TRAIN, "train_merge": MERGE, "render": RENDER}


def write(folder, document):
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"scenes": ["a"]} | document, sort_keys=False))
    return folder / "sweep.yaml"


def jobs_of(folder, **document):
    return plan_jobs(read_grid(write(folder, document)), SweepOptions(), folder / "out")


def merges(jobs):
    return [job for job in jobs if job.setting is not None]


def parsed(job, script):
    return COMMANDS[script].parse(job.commands[script]).values


def test_names_follow_the_familiar_style(tmp_path):
    merge = {"iterations": 3000, "merge_interval": 100, "merge_points_num": [50000, 10]}
    names = [job.folder.name for job in merges(jobs_of(tmp_path, merge=merge))]
    assert names == ["a_ITER_3000_DI_0_OI_0_MI_100_MPN_50000", "a_ITER_3000_DI_0_OI_0_MI_100_MPN_10"]


def test_adding_values_keeps_the_names_of_earlier_runs(tmp_path):
    small = jobs_of(tmp_path, merge={"keep": 0.1, "decision_lr": [0.3]}, seeds=[0])
    large = jobs_of(tmp_path, merge={"decision_lr": [0.1, 0.3], "keep": [0.1, 0.5]}, seeds=[0, 1, 2])
    assert len(merges(large)) == 12
    assert {job.folder for job in small} < {job.folder for job in large}


def test_each_command_gets_its_options(tmp_path):
    scenes = [{"name": "-a", "source_path": "x/y", "images": "-4"}]
    merge = [{"strategy": "prune", "export": [["spz", "splat"]]}, {"target_points": [5, 7]}]
    jobs = jobs_of(
        tmp_path, scenes=scenes, common={"resolution": 2}, train={"iterations": 9}, merge=merge, seeds=[4]
    )
    training, values = parsed(jobs[0], "train"), [parsed(job, "train_merge") for job in merges(jobs)]
    assert (training["iterations"], training["seed"], training["eval"]) == (9, 0, True)
    assert [(v["strategy"], v["target_points"], v["export"]) for v in values] == [
        ("prune", None, ("spz", "splat")),
        ("learned", 5, ()),
        ("learned", 7, ()),
    ]
    for value in (*values, parsed(jobs[1], "render")):
        assert (value["images"], value["resolution"]) == ("-4", 2)
    assert {value["seed"] for value in values} == {4}
    assert {value["start_checkpoint"] for value in values} == {training["model_path"]}


@pytest.mark.parametrize("path", sorted(PROTOCOLS.glob("*.yaml")), ids=lambda path: path.stem)
def test_protocols_are_found_by_name(path, tmp_path, capsys):
    assert sweep.main([path.stem, "--data", "/scenes", "-o", str(tmp_path), "--dry_run"]) == 0
    trainings = [line for line in capsys.readouterr().out.splitlines() if "splatmerge train " in line]
    scenes = {"blender": 8, "deep_blending": 2, "mip_nerf_360": 9, "tanks_and_temples": 2, "standard_13": 13}
    assert len(trainings) == scenes[path.stem]
    assert all("-s /scenes/" in line and "--eval" in line for line in trainings)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"scenes": []}, "at least one"),
        ({"scenes": ["a", "x/A"]}, "would share"),
        ({"scenes": [{"name": "../up"}]}, "no slash"),
        ({"scenes": [".."]}, "cannot name a folder"),
        ({"scenes": ["a\nb"]}, "one line"),
        ({"scenes": [7]}, "quotes"),
        ({"scenes": [{"images": "x"}]}, "needs a name"),
        ({"scenes": ["a" * 250]}, "too long"),
        ({"scenes": ["a" * 300]}, "too long"),
        ({"scenes": [{"name": "a", "start_checkpoint": "m" * 300}], "baselines": {"b": "."}}, "too long"),
        ({"models": "m" * 300}, "too long"),
        ({"baselines": {"b" * 300: "."}}, "too long"),
        ({"baselines": {"b": "m" * 300}}, "too long"),
        ({"baselines": {"../up": "."}}, "no slash"),
        ({"baselines": {"b": "absent/{scene}.ply"}}, "absent/a.ply, for the baseline b"),
        ({"baselines": {"b": {"c": "."}}}, "not one of `scenes`"),
        ({"baselines": {"b": "."}, "scenes": ["a", "c"]}, "a model for each scene"),
        ({"baselines": ["x.ply"]}, "name: value"),
        ({"merge": {"loss": "absent.py:f"}}, "starts from the sweep file's folder"),
        ({"mrege": {}}, "Did you mean merge?"),
        ({"merge": {"kep": 0.1}}, "Did you mean keep?"),
        ({"merge": {"keep": [0.1, 2]}}, "at most 1"),
        ({"merge": {"keep": []}}, "at least one"),
        ({"merge": {"keep": 0.1, "target_points": 5}}, "--target_points"),
        ({"merge": {"seed": [0, 1]}}, "under `seeds`"),
        ({"merge": "fast"}, "name: value"),
        ({"train": {"model_path": "x"}}, "The sweep sets it"),
        ({"train": {"exposure_lr_init": -1}}, "at least 0"),
        ({"seeds": [-1]}, "at least 0"),
        ({"minutes": "long"}, "whole number"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(document, words, tmp_path, capsys):
    assert sweep.main([str(write(tmp_path, document)), "-o", str(tmp_path / "out")]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_in_another_encoding_is_refused_by_name(encoding, tmp_path):
    file, text = tmp_path / "sweep.yaml", "seeds: [0]\nscenes: [café]\n"
    file.write_text(text, encoding=encoding)
    with pytest.raises(UserError, match=f"not UTF-8 text: see line {2 if encoding == 'cp1252' else 1}"):
        read_grid(file)
    file.write_text(text, encoding="utf-8-sig")
    assert read_grid(file).scenes[0].name == "café"


def test_long_names_on_the_command_line_get_a_message(tmp_path, capsys):
    assert sweep.main(["s" * 300]) == 2 and "no sweep file" in capsys.readouterr().err
    assert sweep.main([str(write(tmp_path, {})), "-o", str(tmp_path / ("o" * 300))]) == 2
    assert "too long" in capsys.readouterr().err


def test_code_is_found_from_the_sweep_file_and_makes_a_safe_name(tmp_path):
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "my ideas.py").write_text("raise SystemExit('planning runs no code')")
    name = "../my ideas.py:f"
    merge = {"strategy": [name], "merge_score": name}
    training, job = jobs_of(tmp_path / "sweeps", common={"loss": name}, merge=merge)
    assert job.folder.parent.name == "out" and job.folder.name.endswith("_STRATEGY_..-my-ideas.py-f")
    assert job.setting == {"strategy": name}
    values = parsed(job, "train_merge")
    given = [parsed(training, "train")["loss"], *(values[key] for key in ("loss", *merge))]
    assert set(map(absolute_name, given)) == {f"{tmp_path / 'my ideas.py'}:f"}


def test_baselines_take_the_photos_of_an_input_that_is_still_to_train(tmp_path):
    for name in ("a_1.ply", "a_2.ply", "c_1.ply", "c_2.ply"):
        (tmp_path / name).touch()
    sizes = [str(tmp_path / f"{{scene}}_{size}.ply") for size in (1, 2)]
    baselines = {"Mini": sizes, "Part": {"c": str(tmp_path / "c_1.ply")}}
    common = {"antialiasing": True, "images": "images_2"}
    jobs = jobs_of(tmp_path, scenes=["a", "c"], common=common, train={"resolution": 4}, baselines=baselines)
    theirs = [job for job in jobs if job.is_baseline]
    assert [job.name for job in theirs] == [f"Mini_{n} on {s}" for s in "ac" for n in "12"] + ["Part on c"]
    for job in theirs:
        given = RENDER.parse(job.commands["render"]).chosen
        assert (given["resolution"], given["images"]) == (4, "images_2") and "antialiasing" not in given
        assert {"masks", "ignore_split_files"} <= given.keys(), "or the baseline's own folder would decide"
    labels = [setting_label(row.setting) for row in result_rows(jobs) if row.scene == "c"]
    assert labels == ["input", "Mini, size 1", "Mini, size 2", "Part", "merged"]


def test_gpus_are_counted_among_the_visible_ones(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setenv(local.VISIBLE, "7,2,5")
    assert [slot[local.VISIBLE] for slot in local.local_slots(SweepOptions())] == ["7", "2", "5"]
    assert local.local_slots(SweepOptions(gpus=(2, 2))) == [{local.VISIBLE: "5"}]
    assert local.local_slots(SweepOptions(device="cpu")) == [{}]
    with pytest.raises(UserError, match="finds 3 GPUs"):
        local.local_slots(SweepOptions(gpus=(3,)))


def test_each_gpu_has_one_run_at_a_time_and_merges_wait_for_their_input(tmp_path, monkeypatch):
    jobs, started, at_once = jobs_of(tmp_path, merge={"keep": [0.1, 0.2, 0.3, 0.4]}), [], []

    def start_worker(folder, slot):
        busy = [gpu for process, gpu in started if process.poll() is None]
        assert slot["gpu"] not in busy
        at_once.append(len(busy) + 1)
        started.append(
            (subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(0.2)"]), slot["gpu"])
        )
        return started[-1][0]

    monkeypatch.setattr(local, "start_worker", start_worker)
    local.run_locally(jobs, [{"gpu": "0"}, {"gpu": "1"}], StopRequest())
    assert (at_once[:2], max(at_once), len(at_once)) == ([1, 1], 2, 5)


def test_slurm_jobs_ask_for_one_gpu_unless_told_otherwise():
    assert sbatch_options(SlurmOptions(), "auto") == {"requeue": True, "gres": "gpu:1"}
    assert sbatch_options(SlurmOptions(), "cpu") == {"requeue": True}
    chosen = sbatch_options(SlurmOptions(sbatch=("gpus-per-node=h100:1", "exclusive")), "auto")
    assert chosen == {"requeue": True, "gpus_per_node": "h100:1", "exclusive": True}
    for text in ("mem=1G\necho", "time=5", "=1"):
        with pytest.raises(UserError):
            sbatch_options(SlurmOptions(sbatch=(text,)), "auto")


def finished_job(folder, scene, seed, psnr):
    job = Job(folder / f"{len(list(folder.iterdir()))}", {}, {}, scene, {"keep": 0.1}, seed)
    job.folder.mkdir()
    if psnr is not None:
        write_record(job.folder / RESULT, dict.fromkeys(METRICS, 5) | {"psnr": psnr, "lpips": None})
    return job


def test_means_and_spreads_leave_out_what_has_not_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "write_each_plot", lambda *_: None)  # they take seconds
    scores = {"a": (20, 22, 27), r"$\b": (30, 34, None)}
    jobs = [finished_job(tmp_path, s, seed, psnr) for s in scores for seed, psnr in enumerate(scores[s])]
    rows = result_rows(jobs)
    assert [(len(row.runs), row.mean("psnr")) for row in rows] == [(3, 23), (2, 32), (2, 26.5)]
    assert [row.spread("psnr") ** 2 for row in rows] == pytest.approx([13, 8, 4.5])
    assert rows[0].mean("lpips") is None
    write_results(jobs, ["keep"], tmp_path)
    assert "23.00 ± 3.61" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert r"23.00 $\pm$ 3.61" in (tmp_path / "results.tex").read_text()
    assert len((tmp_path / "runs.csv").read_text().splitlines()) == 7


class Cells(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, _attributes):
        self.texts.append("")

    def handle_data(self, text):
        self.texts[-1] += text.strip("\n")


@given(
    st.just(ODD_NAME) | st.text("ab <>&\"'=+-@|\\`*_[]()!#$%~^{},;é", min_size=1).map(str.strip).filter(bool)
)
def test_a_name_stays_text_in_every_table(name):
    markdown_it = pytest.importorskip("markdown_it")
    rows = [Row(name, None, [])]
    cell = list(csv.reader(io.StringIO(tables.results_csv(rows, []))))[1][0]
    assert cell == (f"'{name}" if name[0] in "=+-@" else name)
    html = (
        markdown_it.MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(tables.markdown(rows))
    )
    assert Cells(html).texts[-10:-8] == [name, "input"]
    cell = tables.latex(rows).splitlines()[4].partition(" & input")[0].rstrip()
    plain = {escaped: character for character, escaped in tables.LATEX.items()}
    escapes = re.compile("|".join(map(re.escape, plain)))
    assert escapes.sub(lambda found: plain[found[0]], cell) == name
    assert not set(escapes.sub("", cell)) & set('\\{}$&#^_~%<>|"')


def test_a_size_is_for_training_or_for_merging_but_not_for_both(tmp_path):
    training, *merges = jobs_of(tmp_path, train={"target_points": 99})
    assert "--target_points" in " ".join(training.commands["train"])
    assert merges and not any("--target_points" in " ".join(job.commands["train_merge"]) for job in merges)
    with pytest.raises(UserError, match="target_points"):
        jobs_of(tmp_path, common={"target_points": 99})


@pytest.mark.parametrize("text", ["gpu\necho escaped", "gpu\r", "gpu\x0c"])
def test_only_one_line_of_text_reaches_a_slurm_script(text, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert make_executor(tmp_path / "a b", SlurmOptions(partition="gpu"), "cpu")
    cases = (tmp_path, SlurmOptions(partition=text)), (tmp_path / text, SlurmOptions())
    for folder, options in (*cases, (tmp_path, SlurmOptions(sbatch=(f"account={text}",)))):
        with pytest.raises(UserError, match=r"one line of plain text|NAME=VALUE"):
            make_executor(folder, options, "cpu")
