"""The jobs' figures as rows: means and spreads over seeds, for each scene and over the scenes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from splatmerge.options.option import as_typed
from splatmerge.options.run_name import SIZES
from splatmerge.sweeps.job import BASELINE, BASELINE_SIZE, Job

METRICS = ("points", "psnr", "ssim", "lpips", "bytes", "fps", "seconds")
ALONG_A_LINE = (*SIZES, BASELINE_SIZE)  # settings that differ only in these are one method at several sizes

Figures = dict[str, Any]


@dataclass(frozen=True)
class Row:
    scene: str | None  # None for the mean over all scenes
    setting: dict[str, Any] | None  # None for the input model
    runs: list[Figures]  # one for each seed that has finished

    def mean(self, metric: str) -> float | None:
        return _mean(self.runs, metric)

    def spread(self, metric: str) -> float | None:
        """The sample standard deviation; None for a single run."""
        if len(self.runs) < 2 or self.mean(metric) is None:
            return None
        return stdev(run[metric] for run in self.runs)


def _mean(runs: Sequence[Figures], metric: str) -> float | None:
    values = [run.get(metric) for run in runs]
    return None if not values or None in values else fmean(run[metric] for run in runs)


def setting_label(setting: dict[str, Any] | None, without: Iterable[str] = ()) -> str:
    if setting is None:
        return "input"
    names = [name for name in setting if name not in without and setting[name] not in (None, (), "")]
    words = (f"{name} " * (name not in ("strategy", BASELINE)) + as_typed(setting[name]) for name in names)
    return ", ".join(words) or "merged"


def result_rows(jobs: Sequence[Job]) -> list[Row]:
    """In the sweep file's order. A seed counts in the mean over scenes only if every scene has it."""
    scenes = list(dict.fromkeys(job.scene for job in jobs))
    settings = {repr(job.setting): job.setting for job in jobs}
    found: dict[tuple[str, str], dict[int, Figures]] = {(s, key): {} for s in scenes for key in settings}
    for job in jobs:
        if (figures := job.result()) is not None:
            found[job.scene, repr(job.setting)][job.seed] = figures
    rows = [Row(scene, settings[key], list(runs.values())) for (scene, key), runs in found.items()]
    for key, setting in settings.items() if len(scenes) > 1 else ():
        by_scene = [found[scene, key] for scene in scenes]
        seeds = [seed for seed in by_scene[0] if all(seed in runs for runs in by_scene)]
        means = [{m: _mean([runs[seed] for runs in by_scene], m) for m in METRICS} for seed in seeds]
        rows.append(Row(None, setting, means))
    return rows
