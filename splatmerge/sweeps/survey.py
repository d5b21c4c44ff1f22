"""Results by benchmark: as the 3DGS compression survey collects them, and as a paper's LaTeX table.

The survey (w-m/3dgs-compression-survey) reads DATASET/SCENE.csv from a method's repository, and averages
the scenes line by line.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from splatmerge.sweeps.job import Job
from splatmerge.sweeps.results import ALONG_A_LINE, Row, result_rows, setting_label
from splatmerge.sweeps.tables import COLUMNS, LATEX_PLUS_MINUS, figure_cell, latex_text
from splatmerge.utils.atomic import replacing_files, write_text

DATASETS = {
    "TanksAndTemples": ("train", "truck"),
    "MipNeRF360": (
        "bicycle",
        "flowers",
        "garden",
        "stump",
        "treehill",
        "room",
        "counter",
        "kitchen",
        "bonsai",
    ),
    "DeepBlending": ("drjohnson", "playroom"),
    "SyntheticNeRF": ("chair", "drums", "ficus", "hotdog", "lego", "materials", "mic", "ship"),
}
OTHER = "Other"  # the dataset of every other scene
HEADING = "Submethod,PSNR,SSIM,LPIPS,Size [Bytes],#Gaussians"
METRICS = {"psnr": ".4f", "ssim": ".6f", "lpips": ".6f", "bytes": ".0f", "points": ".0f"}  # and their formats
TABLE = "table.tex"


def write_survey(jobs: Sequence[Job], folder: Path) -> None:
    """Write TABLE, and METHOD/DATASET/SCENE.csv. A method is the merges that differ only in size."""
    methods: dict[str, list[Job]] = {}
    for job in (job for job in jobs if job.setting is not None and not job.is_baseline):
        methods.setdefault(setting_label(job.setting, ALONG_A_LINE), []).append(job)
    with replacing_files(folder, ["*/*/*.csv"]) as new:
        write_text(new / TABLE, paper_table(jobs))
        for method, own in methods.items():
            for path, text in _scene_files(own):
                write_text(new / re.sub(r"[^\w.+-]+", "_", method).strip(".") / path, text)


def _by_dataset(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    known = {scene: name for name, scenes in DATASETS.items() for scene in scenes}
    found = {name: [j for j in jobs if known.get(j.scene, OTHER) == name] for name in (*DATASETS, OTHER)}
    return {name: own for name, own in found.items() if own}


def _means(jobs: Sequence[Job]) -> dict[str, Row]:
    """Each setting's row over all the scenes of `jobs`, by the setting's repr."""
    return {repr(row.setting): row for row in result_rows(jobs)}  # the means come last


def _scene_files(jobs: Sequence[Job]) -> Iterator[tuple[Path, str]]:
    """One method's files. Their lines must match, so a size waits until all a dataset's scenes have it."""
    datasets = {name: (own, _means(own)) for name, own in _by_dataset(jobs).items()}
    names = _submethods(_means(jobs))
    for dataset, (own, means) in datasets.items():
        lines: dict[str, list[str]] = {}
        for row in result_rows(own):
            if row.scene is not None and means[key := repr(row.setting)].runs:
                cells = ("" if (m := row.mean(name)) is None else format(m, f) for name, f in METRICS.items())
                lines.setdefault(row.scene, [HEADING]).append(",".join((names.get(key, ""), *cells)))
        yield from ((Path(dataset, f"{scene}.csv"), "\n".join([*text, ""])) for scene, text in lines.items())


def _submethods(means: Mapping[str, Row]) -> dict[str, str]:
    """The survey tabulates two named sizes of a method at most, and only plots the others."""
    sizes = {key: size for key, row in means.items() if (size := row.mean("bytes")) is not None}
    order = sorted(sizes, key=sizes.__getitem__)
    return {order[0]: "-lowrate", order[-1]: "-highrate"} if order[1:] else dict.fromkeys(order, "Baseline")


def paper_table(jobs: Sequence[Job]) -> str:
    """A booktabs tabular with a line for each setting, and each dataset's means side by side."""
    columns = [column for metric in METRICS for column in COLUMNS if column[1] == metric]
    datasets, width = _by_dataset(jobs), len(columns)
    titles = (rf"\multicolumn{{{width}}}{{c}}{{{_title(name, own)}}}" for name, own in datasets.items())
    rules = (rf"\cmidrule(lr){{{2 + i * width}-{1 + (i + 1) * width}}}" for i in range(len(datasets)))
    lines = [
        rf"\begin{{tabular}}{{l{'r' * width * len(datasets)}}}",
        r"\toprule",
        " & ".join(["", *titles]) + r" \\",
        " ".join(rules),
        " & ".join(["Method", *[column[0] for column in columns] * len(datasets)]) + r" \\",
        r"\midrule",
    ]
    means = [_means(own) for own in datasets.values()]
    for key, setting in {repr(job.setting): job.setting for job in jobs}.items():
        rows = (own.get(key, Row(None, setting, [])) for own in means)  # a baseline may lack a dataset
        cells = (figure_cell(row, column, LATEX_PLUS_MINUS) for row in rows for column in columns)
        lines.append(" & ".join([latex_text(setting_label(setting)), *cells]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _title(dataset: str, jobs: Sequence[Job]) -> str:
    """A mean over some of a benchmark's scenes must not pass for the benchmark's."""
    count, whole = len({job.scene for job in jobs}), len(DATASETS.get(dataset, ()))
    return f"{dataset} ({count} of {whole} scenes)" if count < whole else dataset
