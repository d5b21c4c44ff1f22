"""The standard protocol on tiny scenes in the datasets' layout, and its tables for a paper."""

import csv
import re
import shutil
from statistics import fmean

import pytest
import yaml
from PIL import Image

from scripts import standard_13
from splatmerge.cli import sweep as driver
from splatmerge.cli import worker
from splatmerge.cli.demo.synthetic import write_demo_scene
from splatmerge.sweeps import plot
from splatmerge.sweeps.job import RESULT, Job
from splatmerge.sweeps.survey import write_survey
from splatmerge.workers.orders import write_record

LAYOUT = {
    "360_v2": "bicycle garden stump room counter kitchen bonsai",
    "360_extra_scenes": "flowers treehill",
    "tandt_db/tandt": "truck train",
    "tandt_db/db": "drjohnson playroom",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    write_demo_scene(root / "one", 3, (64, 48), points=60)
    for factor in (2, 4):
        (root / f"one/images_{factor}").mkdir()
        for photo in (root / "one/images").iterdir():
            Image.open(photo).reduce(factor).save(root / f"one/images_{factor}" / photo.name)
    for folder, scenes in LAYOUT.items():
        for scene in scenes.split():
            shutil.copytree(root / "one", root / "data" / folder / scene)
    return root / "data"


def lines(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_script_runs_each_kind_of_scene_at_its_size(data, tmp_path, monkeypatch):
    sizes = {"garden": "16x12", "room": "32x24", "playroom": "64x48"}
    short = yaml.safe_load((standard_13.PROTOCOLS / "standard_13.yaml").read_text())
    short |= {"train": {"iterations": 1}, "merge": {"keep": 0.5, "iterations": 0, "allow_mismatch": True}}
    short["scenes"] = [scene for scene in short["scenes"] if scene["source_path"].split("/")[1] in sizes]
    monkeypatch.setattr(standard_13, "read_yaml", lambda _: short)
    monkeypatch.setattr(driver, "run_locally", lambda jobs, *_: [worker.work(job.folder) for job in jobs])
    monkeypatch.setattr("splatmerge.cli.measure._render_rate", lambda _: 1.0)  # these three take seconds
    monkeypatch.setattr(plot, "write_plots", lambda *_: None)
    monkeypatch.setattr("splatmerge.runs.report.report.Report.write", lambda *_: None)
    assert standard_13.main([str(data), "-o", str(tmp_path), "--device", "cpu", "--skip_lpips"]) == 0
    runs = {run["scene"]: run for run in lines(tmp_path / "runs.csv") if run["setting"] != "input"}
    assert {scene: run["test_images"].split()[2].strip(",") for scene, run in runs.items()} == sizes
    files = {path.stem: path for path in tmp_path.glob("survey/merged/*/*.csv")}
    assert files.keys() == runs.keys() and files["playroom"].parent.name == "DeepBlending"
    (line,) = lines(files["garden"])
    assert (line["Submethod"], line["Size [Bytes]"]) == ("Baseline", runs["garden"]["bytes"])
    assert float(line["PSNR"]) == pytest.approx(float(runs["garden"]["psnr"]), abs=1e-4)


@pytest.mark.parametrize("survey", [False, True])
def test_all_13_are_found_with_their_photos(data, tmp_path, capsys, survey):
    assert standard_13.main([str(data), "-o", str(tmp_path), "--dry_run", *["--survey"] * survey]) == 0
    found = re.findall(r"splatmerge train -s \S+/(\w+) .* -i (\w+)", capsys.readouterr().out)
    usual = {"images_4": "bicycle flowers garden stump treehill", "images_2": "room counter kitchen bonsai"}
    usual["images"] = "truck train drjohnson playroom"
    assert found == [
        (s, "images" if survey else photos) for photos, own in usual.items() for s in own.split()
    ]


def test_missing_scenes_are_named_before_any_work(data, tmp_path, capsys):
    assert standard_13.main([str(data / "360_v2"), "-o", str(tmp_path / "out")]) == 2
    error = capsys.readouterr().err
    assert "no flowers/sparse" in error and "no truck/sparse" in error and "garden" not in error
    assert not (tmp_path / "out").exists()


def finished(folder, scene, setting, seed=0, psnr=20.0, size=1000):
    job = Job(folder / f"{len(list(folder.iterdir()))}", {}, {}, scene, setting, seed)
    job.folder.mkdir()
    if psnr:
        figures = {"psnr": psnr, "ssim": 0.5, "lpips": 0.25, "bytes": size, "points": size // 10}
        write_record(job.folder / RESULT, figures)
    return job


def test_survey_files_and_the_paper_table(tmp_path):
    scenes, odd = {"truck": 24.0, "train": 20.0, "garden": 27.0}, "../a_b.py:cost"
    jobs = [finished(tmp_path, scene, None) for scene in scenes]
    jobs.append(finished(tmp_path, "garden", {"baseline": "Theirs", "size": None}))
    for scene, psnr in scenes.items():
        for keep, size in ((0.1, 2_000_000), (0.3, 3_000_000), (0.05, 1_000_000)):
            setting = {"strategy": odd, "keep": keep}
            jobs += [finished(tmp_path, scene, setting, seed, psnr + seed, size + seed) for seed in (0, 2)]
        jobs.append(finished(tmp_path, scene, {"strategy": odd, "keep": 0.2}, psnr=25 * (scene == "truck")))
    write_survey(jobs, tmp_path / "survey")

    (method,) = (path for path in (tmp_path / "survey").iterdir() if path.is_dir())
    assert (method / "TanksAndTemples/truck.csv").read_text() == (
        "Submethod,PSNR,SSIM,LPIPS,Size [Bytes],#Gaussians\n"
        ",25.0000,0.500000,0.250000,2000001,200000\n"
        "-highrate,25.0000,0.500000,0.250000,3000001,300000\n"
        "-lowrate,25.0000,0.500000,0.250000,1000001,100000\n"
    )
    assert [line["Submethod"] for line in lines(method / "MipNeRF360/garden.csv")] == [
        "",
        "-highrate",
        "-lowrate",
    ]
    table = (tmp_path / "survey/table.tex").read_text()
    assert "{TanksAndTemples}" in table and "{MipNeRF360 (1 of 9 scenes)}" in table
    rows = {line.split(" & ")[0]: line.split(" & ")[1:] for line in table.splitlines() if " & " in line}
    mean = fmean((scenes["truck"], scenes["train"])) + 1
    assert rows[r"../a\_b.py:cost, keep 0.3"][:4] == [
        rf"{mean:.2f} $\pm$ 1.41",
        "0.5000",
        "0.2500",
        r"3.00 $\pm$ 0.00",
    ]
    assert rows[r"../a\_b.py:cost, keep 0.2"][0] == rows["Theirs"][0] == "n/a"

    write_survey([job for job in jobs if job.scene == "garden"], tmp_path / "survey")
    assert [path.name for path in method.rglob("*.csv")] == ["garden.csv"]
