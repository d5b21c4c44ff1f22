"""A program written against release 0.1's functions still runs."""

from pathlib import Path

from training.input_check import settle
from training.input_model import as_configured, check_test_views, load_input
from training.launch import Job, Start, launch, setup_of
from training.teacher import teacher_views, with_position_rates, with_teacher_defaults
from training.views import load_photos, open_dataset

import scene.gaussians  # noqa: F401 (a checkout's short names)
from arguments.merge import MergeOptions
from arguments.optimization import OptimizationOptions
from arguments.train import MERGE
from tests.small_scene import read_json, small_model, write_model, write_scene
from training.merge_plan import start_merging


def test_a_job_of_ones_own_runs_with_photos_and_without(tmp_path):
    model = write_model(tmp_path / "model", small_model(), white_background=True)
    photos = write_scene(tmp_path / "scene", small_model(), views=4)

    def start(config, device):
        file, config = load_input(Path(config.values["start_checkpoint"]), config)
        gaussians = as_configured(file.gaussians, config)
        assert config.values["white_background"] and config.values["sh_degree"] == 1
        if config.values["source_path"]:
            split = load_photos(open_dataset(config, device))
            config = settle(gaussians, split.train, config, False)
        else:
            config = with_teacher_defaults(config, file.folder, device)
            split = teacher_views(gaussians, config)
            config = with_position_rates(config, gaussians, split.train)
        return Start(config, split, gaussians, file.size, 0, check_test_views(file, config))

    def loop(gaussians, split, config, step):
        options = config[MergeOptions], config[OptimizationOptions]
        return start_merging(gaussians, split.train, *options, setup_of(config))

    for name, flags in (("a", ["-s", photos]), ("b", ["--teacher_views", 2, "--teacher_size", 16])):
        flags = [
            *flags,
            "--start_checkpoint",
            model,
            "-m",
            tmp_path / name,
            "--iterations",
            2,
            "--device",
            "cpu",
        ]
        assert launch(Job(lambda config: None, start, None, loop), MERGE.parse(list(map(str, flags)))) == 0
        summary = read_json(tmp_path / name / "summary.json")
        assert summary["before"]["psnr"] > 50 and summary["after"]["points"] == 20
