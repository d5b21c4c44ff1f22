"""Timing, memory and test views for the benchmarks."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.profiler import ProfilerActivity, profile

from splatmerge.scene.cameras import Camera, Views
from splatmerge.scene.views import sample_views

REPEATS = 3  # after one run that warms up


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The wall-clock time of one run, to the end of the device's work."""
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


def milliseconds(work: Callable[[], object], device: torch.device, items: int = 1) -> float:
    """The median time for each of the `items` that `work` does."""
    work()
    return 1000 * statistics.median(seconds(work, device) for _ in range(REPEATS)) / items


def peak_gigabytes(work: Callable[[], object], device: torch.device) -> float | None:
    """The most GPU memory that `work` holds beyond what is held already."""
    if device.type != "cuda":
        work()
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return (torch.cuda.max_memory_allocated(device) - before) / 1e9


def kernel_milliseconds(work: Callable[[], object], items: int) -> dict[str, float]:
    """GPU time by kernel, for each of the `items` that `work` does; negligible kernels are left out."""
    work()  # a first run may overflow the tile lists, and so launch its steps twice
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        work()
        torch.cuda.synchronize()
    times = {event.key[:40]: event.self_device_time_total / 1000 / items for event in trace.key_averages()}
    return {name: value for name, value in times.items() if value > 0.002 * sum(times.values())}


@dataclass(frozen=True)
class HeldViews:
    """Views whose images are all in memory."""

    cameras: Sequence[Camera]
    images: Sequence[Tensor]

    def image(self, index: int) -> Tensor:
        return self.images[index]


def resized_views(views: Views, count: int, width: int, height: int) -> HeldViews:
    """Some of `views` at another size, with centred principal points, which every peer supports."""
    chosen = sample_views(views, count)
    images = []
    for index in range(len(chosen.cameras)):
        pixels = chosen.image(index)[..., :3].permute(2, 0, 1)[None].float()
        images.append(
            interpolate(pixels, (height, width), mode="bilinear")[0].permute(1, 2, 0).byte().contiguous()
        )
    return HeldViews([camera.resized(width, height).centred() for camera in chosen.cameras], images)
