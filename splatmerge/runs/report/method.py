"""The report's account of the method: what decided the merges, how that was learned, and where they are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from html import escape
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatmerge.pipeline.scoring import drawing
from splatmerge.pipeline.task import Drawing, Outcome
from splatmerge.runs.report.charts import line_chart, lines_chart
from splatmerge.runs.report.pictures import SMALL_QUALITY, data_uri
from splatmerge.runs.summary import account_line
from splatmerge.scene.gaussians import SH_C0, Gaussians

Record = Mapping[str, Any]
Picturing = Callable[[Drawing], np.ndarray]  # a model in the view that the report opens on

MOST_LINES = 64  # in a chart: more would be a solid block
MERGED_COLOUR, KEPT_COLOUR = "#e0662b", "#2f7fd1"
HELD_COLOURS = ((50, 30, 130), (40, 130, 170), (80, 195, 110), (250, 230, 50))  # from one input to many
FULL_SHARE = 0.99  # of the Gaussians lie within the scale, so that a few huge ones do not flatten it


def method_section(outcome: Outcome, records: Sequence[Record], pictured: Picturing) -> str:
    """HTML, which is empty if the run has none of these things. `records` are as in metrics.jsonl."""
    account = outcome.account
    text = f'<p id="account">{escape(account_line(account))}</p>' if account else ""
    moments = [record for record in records if record["kind"] == "pairs"]
    parts = text + _holdings(outcome, pictured) + "".join(map(_round_charts, _by_round(moments)))
    return parts and f"<h2>The method</h2>{parts}"


def coloured_by(model: Gaussians, counts: Tensor, most: int) -> Gaussians:
    """The model's shapes in HELD_COLOURS, by the logarithms of `counts` [N] from 1 to `most`."""
    places, stops = counts.clamp(min=1).log().cpu().numpy(), np.linspace(0, np.log(most), len(HELD_COLOURS))
    colours = np.stack([np.interp(places, stops, channel) for channel in zip(*HELD_COLOURS, strict=True)], 1)
    sh = (torch.from_numpy(colours).to(model.means) / 255 - 0.5) / SH_C0
    return replace(model, sh=sh[:, None], field=None, features=None)


def _holdings(outcome: Outcome, pictured: Picturing) -> str:
    model, lineage = outcome.result.gaussians, outcome.result.lineage
    if model is None or lineage is None or len(model) != len(lineage.leads):  # reading drops broken rows
        return ""
    counts = lineage.inputs_held()
    most = max(2, int(np.quantile(counts.cpu().numpy(), FULL_SHARE)))
    image = pictured(drawing(coloured_by(model, counts, most), outcome.task.settings))
    scale = ", ".join(f"rgb{colour}" for colour in HELD_COLOURS)
    return (
        f'<figure id="holdings" style="max-width: {60 * image.shape[1] / image.shape[0]:.0f}vh">'
        f'<img alt="inputs in each Gaussian" src="{data_uri(image, quality=SMALL_QUALITY)}">'
        '<figcaption class="note">Inputs that each Gaussian holds, on a logarithmic scale: 1 '
        f'<span class="scale" style="background: linear-gradient(to right, {scale})"></span> '
        f"{most:,} or more.</figcaption></figure>"
    )


def _by_round(moments: Sequence[Record]) -> list[list[Record]]:
    """A round's last record says which pairs merged. Its number alone would not do: levels repeat those."""
    ends = np.cumsum([0, *("merged" in moment for moment in moments)])
    groups = groupby(zip(ends, moments, strict=False), lambda numbered: numbered[0])
    return [[moment for _, moment in group] for _, group in groups]


def _round_charts(moments: Sequence[Record]) -> str:
    steps, merged = [moment["step"] for moment in moments], moments[-1]["merged"]
    shown = range(0, len(merged), max(1, -(-len(merged) // MOST_LINES)))

    def chart(title: str, key: str) -> str:
        lines = [[(moment["step"], moment[key][pair]) for moment in moments] for pair in shown]
        return lines_chart(title, lines, [MERGED_COLOUR if merged[pair] else KEPT_COLOUR for pair in shown])

    charts = (
        chart("Probability of merging", "probabilities"),
        chart("Weight of the lesser parent", "weights"),
        line_chart("Temperature", [(moment["step"], moment["temperature"]) for moment in moments]),
    )
    return (
        f'<p class="note">Round {moments[0]["round"]}, steps {steps[0]:,} to {steps[-1]:,}: '
        f'{len(shown)} pairs that were then <b style="color: {MERGED_COLOUR}">merged</b> or '
        f'<b style="color: {KEPT_COLOUR}">kept</b>.</p><div class="three pairs">{"".join(charts)}</div>'
    )
