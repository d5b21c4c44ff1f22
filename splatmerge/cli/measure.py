"""The figures of one model that has been rendered and scored."""

import json
import time
import zlib
from pathlib import Path
from typing import Any

import torch

from splatmerge.cli.render import in_its_scene, method_folder
from splatmerge.evaluation.quality import target_bytes
from splatmerge.options.parser import Configuration
from splatmerge.pipeline.task import Task
from splatmerge.rendering import render
from splatmerge.runs.folder import INPUT, SUMMARY
from splatmerge.runs.receipts import digest
from splatmerge.scene.model_io import load_model
from splatmerge.utils.version import identity
from splatmerge.workers.orders import read_record

TIMING_SECONDS = 0.25  # at least: hundreds of frames on a GPU


def measure(config: Configuration, folder: Path) -> dict[str, Any]:
    """`config` is that of the render.py command whose images, with their scores, are in `folder`."""
    model = load_model(Path(config.values["model_path"]))
    task = in_its_scene(config, model)
    device = task.gaussians.device
    scores = json.loads((folder / "results.json").read_bytes())[method_folder(model, task.settings)]
    summary = _summary(model.folder, model.path)
    own = summary and model.folder and model.folder.samefile(folder)
    maker = summary if summary and own else identity()
    return {
        "points": len(task.gaussians),
        "psnr": scores["PSNR"],
        "ssim": scores["SSIM"],
        "lpips": scores["LPIPS"],
        "bytes": model.size,
        "fps": _render_rate(task),
        "seconds": summary["seconds"] if summary else None,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "input": _input_digest(folder, model.path, merged=bool(own and maker.get("command") == "merge")),
        "test_images": _test_images(task),
        "saw_test_views": task.provenance.saw_test_views,
        **{name: maker.get(name) for name in identity()},
    }


def _input_digest(folder: Path, scored: Path, merged: bool) -> str | None:
    """Of the model that was merged, if its run recorded that; without a merge, of the one scored."""
    if not merged:
        return digest([scored])
    return (folder / INPUT).read_text(encoding="ascii") if (folder / INPUT).is_file() else None


def _test_images(task: Task) -> str:
    """What the renders were compared with: their number, the first one's size, and a checksum."""
    views, checksum = task.split.test, 0
    for index in range(len(views.cameras)):
        pixels = target_bytes(views.image(index), task.settings.scene.background)
        checksum = zlib.crc32(pixels.cpu().numpy().tobytes(), checksum)
    return f"{len(views.cameras)} at {views.cameras[0].width}x{views.cameras[0].height}, {checksum:08x}"


def _summary(folder: Path | None, file: Path) -> dict[str, Any] | None:
    """The summary of the run that ended with the model or the export `file`, if it was one of ours."""
    if not (folder and (summary := read_record(folder / SUMMARY))):
        return None
    written = [summary.get("model"), *(export["path"] for export in summary.get("exports", {}).values())]
    return summary if any(folder / str(path) == file for path in written) else None


@torch.no_grad()
def _render_rate(task: Task) -> float:
    """Frames a second over whole passes through the test cameras, after one pass to warm up."""
    gaussians, cameras = task.gaussians, task.split.test.cameras
    background, rasterizer = task.settings.scene.background, task.settings.pipeline.rasterizer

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
