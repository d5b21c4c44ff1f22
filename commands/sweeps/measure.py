"""The figures of one model that has been rendered and scored."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.commands.input_model import as_configured, stored_options, with_model_settings
from splatmerge.commands.render import STORED
from splatmerge.commands.sweeps.job import read_record
from splatmerge.gaussian_renderer import render
from splatmerge.runs.folder import SUMMARY
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import load_model, to_dataset_frame
from splatmerge.scene.views import open_dataset
from splatmerge.utils.device import choose_device

TIMING_SECONDS = 0.25  # at least: hundreds of frames on a GPU


def measure(config: Configuration, folder: Path) -> dict[str, Any]:
    """`config` is that of the render.py command whose images, with their scores, are in `folder`."""
    device = choose_device(config[PipelineOptions].device)
    model = load_model(Path(config[ModelOptions].model_path))
    stored = stored_options(model)
    config = with_model_settings(config, model, {name: stored[name] for name in STORED if name in stored})
    gaussians = to_dataset_frame(model, Path(config[ModelOptions].source_path)).gaussians
    cameras = open_dataset(config, device).test.cameras
    scores = json.loads((folder / "results.json").read_bytes())[f"ours_{model.iteration or 0}"]
    summary = _summary(model.folder, model.path)
    return {
        "points": len(gaussians),
        "psnr": scores["PSNR"],
        "ssim": scores["SSIM"],
        "lpips": scores["LPIPS"],
        "bytes": model.size,
        "fps": _render_rate(as_configured(gaussians, config).to(device), cameras, config),
        "seconds": summary["seconds"] if summary else None,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
    }


def _summary(folder: Path | None, file: Path) -> dict[str, Any] | None:
    """The summary of the run that ended with the model `file`, if it was one of ours."""
    summary = folder and read_record(folder / SUMMARY)
    return summary if folder and summary and folder / str(summary.get("model")) == file else None


@torch.no_grad()
def _render_rate(gaussians: Gaussians, cameras: Sequence[Camera], config: Configuration) -> float:
    """Frames a second over whole passes through `cameras`, after one pass to warm up."""
    background, rasterizer = config[ModelOptions].background, config[PipelineOptions].rasterizer

    def one_pass() -> float:
        start = time.perf_counter()
        for camera in cameras:
            render(camera, gaussians, background, rasterizer=rasterizer)
        if gaussians.device.type == "cuda":
            torch.cuda.synchronize(gaussians.device)
        return time.perf_counter() - start

    one_pass()
    frames, seconds = 0, 0.0
    while seconds < TIMING_SECONDS:
        frames, seconds = frames + len(cameras), seconds + one_pass()
    return frames / seconds
