"""Quality against size: a panel for each scene, and a line for each setting over its sizes."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from splatmerge.sweeps.job import BASELINE
from splatmerge.sweeps.results import ALONG_A_LINE, Row, setting_label
from splatmerge.sweeps.tables import ALL_SCENES
from splatmerge.utils.atomic import atomic_write

QUALITIES = {"psnr": "PSNR (dB)", "ssim": "SSIM", "lpips": "LPIPS"}
AMOUNTS = {"points": "Gaussians", "bytes": "Bytes"}
PANELS_ACROSS = 3
PANEL_INCHES = 4.0, 3.0
MARKERS = "osD^vPX"  # with the ten colours, 70 lines can be told apart
STYLE = {"text.parse_math": False, "pdf.fonttype": 42}  # names are not formulas; publishers refuse Type 3


def write_each_plot(rows: Sequence[Row], folder: Path) -> None:
    for quality, amount in itertools.product(QUALITIES, AMOUNTS):
        write_plots(rows, [folder / f"{quality}_{amount}.pdf"], quality, amount)


def write_plots(
    rows: Sequence[Row], paths: Sequence[Path], quality: str = "psnr", amount: str = "points"
) -> None:
    """Each of `paths` gets the same figure, in the format of its suffix; none if no row has the figures."""
    rows = [row for row in rows if row.mean(quality) is not None]
    if not rows:
        return
    scenes = list(dict.fromkeys(row.scene for row in rows))
    lines = list(dict.fromkeys(_line_of(row) for row in rows if row.setting is not None))
    across, down = min(len(scenes), PANELS_ACROSS), -(-len(scenes) // PANELS_ACROSS)
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((PANEL_INCHES[0] * across, PANEL_INCHES[1] * down + 0.5), layout="constrained")
        legend: dict[str, Artist] = {}
        for index, scene in enumerate(scenes):
            axes = figure.add_subplot(down, across, index + 1, title=scene or ALL_SCENES)
            _draw_panel(axes, [row for row in rows if row.scene == scene], lines, quality, amount)
            handles, labels = axes.get_legend_handles_labels()
            legend.update(zip(labels, handles, strict=True))
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=across + 1, frameon=False)
        for path in paths:
            with atomic_write(path) as file:
                figure.savefig(file, format=path.suffix[1:], dpi=150)


def _line_of(row: Row) -> str:
    return setting_label(row.setting, ALONG_A_LINE)


def _draw_panel(axes: Axes, rows: Sequence[Row], lines: Sequence[str], quality: str, amount: str) -> None:
    def point(row: Row) -> tuple[float, float, float]:
        return row.mean(amount) or 0, row.mean(quality) or 0, row.spread(quality) or 0

    for size, score, _ in (point(row) for row in rows if row.setting is None):
        axes.axhline(score, color="grey", linestyle=":", linewidth=1)
        axes.plot(size, score, "k*", markersize=10, label="input")
    for index, label in enumerate(lines):
        if on_line := [row for row in rows if row.setting is not None and _line_of(row) == label]:
            sizes, scores, spreads = zip(*sorted(map(point, on_line)), strict=True)
            dashes = "--" if BASELINE in (on_line[0].setting or ()) else "-"
            style = f"{MARKERS[index % len(MARKERS)]}{dashes}C{index % 10}"
            axes.errorbar(sizes, scores, spreads, fmt=style, markersize=4, label=label)
    axes.set(xscale="log", xlabel=AMOUNTS[amount], ylabel=QUALITIES[quality])
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
