"""Results as CSV, Markdown and LaTeX. A scene's name stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from splatmerge.options.option import as_typed
from splatmerge.sweeps.job import Job
from splatmerge.sweeps.results import METRICS, Figures, Row, setting_label

ALL_SCENES = "(mean)"
MAKER = ("version", "commit", "source")  # which splatmerge made a result
FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet would run such a cell

# Heading, metric, the unit's size and the format.
COLUMNS = (
    ("Gaussians", "points", 1, ",.0f"),
    ("PSNR", "psnr", 1, ".2f"),
    ("SSIM", "ssim", 1, ".4f"),
    ("LPIPS", "lpips", 1, ".4f"),
    ("MB", "bytes", 1e6, ".2f"),
    ("FPS", "fps", 1, ",.0f"),
    ("Seconds", "seconds", 1, ".1f"),
)
LATEX_PLUS_MINUS = r"$\pm$"
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",  # the default encoding has no straight quote in its other fonts
    # Braces keep these from being read as a dash, a quote or an argument of the line break before.
    **{character: f"{{{character}}}" for character in "[*-`'"},
}


def _csv(rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def _setting_cells(setting: dict[str, Any] | None, axes: Sequence[str]) -> list[Any]:
    values = [(setting or {}).get(axis) for axis in axes]
    return [setting_label(setting), *(as_typed(v) if isinstance(v, tuple) else v for v in values)]


def runs_csv(jobs: Sequence[Job], axes: Sequence[str]) -> str:
    """One line for each run. An unfinished one has no figures."""
    keys = (*METRICS, "device", "test_images", *MAKER)
    lines: list[Sequence[Any]] = [("scene", "setting", *axes, "seed", *keys, "folder")]
    for job in jobs:
        figures, seed = job.result() or {}, None if job.setting is None or job.is_baseline else job.seed
        lines.append(
            (job.scene, *_setting_cells(job.setting, axes), seed, *map(figures.get, keys), job.folder)
        )
    return _csv(lines)


def _distinct(runs: Sequence[Figures], key: str) -> list[str]:
    return sorted({run[key] for run in runs if run.get(key)})


def results_csv(rows: Sequence[Row], axes: Sequence[str]) -> str:
    names = [name for metric in METRICS for name in (metric, f"{metric}_std")]
    lines: list[Sequence[Any]] = [("scene", "setting", *axes, "runs", *names, *MAKER)]
    for row in rows:
        figures = [value for metric in METRICS for value in (row.mean(metric), row.spread(metric))]
        makers = [" ".join(_distinct(row.runs, key)) for key in MAKER]
        lines.append(
            (row.scene or ALL_SCENES, *_setting_cells(row.setting, axes), len(row.runs), *figures, *makers)
        )
    return _csv(lines)


def _cells(rows: Sequence[Row], escape: Callable[[str], str], plus_minus: str) -> list[list[str]]:
    """The heading and the rows."""
    lines = [["Scene", "Setting", "Runs", *(heading for heading, *_ in COLUMNS)]]
    for row in rows:
        lines.append(
            [escape(row.scene or ALL_SCENES), escape(setting_label(row.setting)), str(len(row.runs))]
        )
        lines[-1] += [figure_cell(row, column, plus_minus) for column in COLUMNS]
    return lines


def figure_cell(row: Row, column: tuple[str, str, float, str], plus_minus: str) -> str:
    """The mean for one of COLUMNS, with its spread if it has one."""
    _, metric, unit, form = column
    mean, spread = row.mean(metric), row.spread(metric)
    cell = "n/a" if mean is None else format(mean / unit, form)
    return f"{cell} {plus_minus} {spread / unit:{form}}" if spread else cell


def latex_text(text: str) -> str:
    return text.translate(str.maketrans(LATEX))


def _aligned(lines: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [[(c.ljust if i < 2 else c.rjust)(widths[i]) for i, c in enumerate(line)] for line in lines]


def plain_text(rows: Sequence[Row]) -> str:
    return "\n".join("  ".join(line) for line in _aligned(_cells(rows, str, "±")))


def markdown(rows: Sequence[Row]) -> str:
    heading, *body = _aligned(_cells(rows, lambda text: re.sub(r"([\\`*_\[\]<>&|~$])", r"\\\1", text), "±"))
    rule = ["-" * len(cell) if i < 2 else "-" * (len(cell) - 1) + ":" for i, cell in enumerate(heading)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (heading, rule, *body))


def latex(rows: Sequence[Row]) -> str:
    """A tabular for the booktabs package."""
    heading, *body = _aligned(_cells(rows, latex_text, LATEX_PLUS_MINUS))
    lines = [rf"\begin{{tabular}}{{ll{'r' * (len(heading) - 2)}}}", r"\toprule", " & ".join(heading) + r" \\"]
    for index, cells in enumerate(body):
        if index == 0 or rows[index].scene != rows[index - 1].scene:
            lines.append(r"\midrule")
        lines.append(" & ".join(cells) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
