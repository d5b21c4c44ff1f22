"""The report's HTML, with its pictures inside. Every text that a user chose passes through `escape`."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path, PurePath
from string import Template
from typing import Any

import numpy as np

from splatmerge.options.option import as_typed
from splatmerge.options.settings import Settings
from splatmerge.rendering.viewers import REFERENCE, VIEWERS
from splatmerge.runs.report.charts import histogram, line_chart
from splatmerge.runs.report.headline import download_text, headline, size_text, worst_viewer
from splatmerge.runs.report.pictures import (
    ERROR_COLOURS,
    FULL_ERROR,
    Comparison,
    buttons,
    data_uri,
    error_maps,
    slider,
)

TEMPLATE = Path(__file__).with_name("page.html")
STUCK_SHIFT = 0.01  # a mean change of logit this small moves a probability by a quarter of a percent at most
UNDECIDED = 0.4, 0.6  # probabilities this near a coin toss
UNDECIDED_SHARE = 0.9  # of a round's pairs: with this many undecided, the choice among them is noise

_QUALITIES = (
    ("PSNR (dB)", "psnr", ".2f"),
    ("PSNR of the subject alone", "subject_psnr", ".2f"),
    ("PSNR without exposures, as in a viewer", "unexposed_psnr", ".2f"),
    ("SSIM", "ssim", ".4f"),
    ("LPIPS (lower is better)", "lpips", ".4f"),
    ("PSNR in the worst viewer", "worst_viewer_psnr", ".2f"),
    ("Worst twentieth's PSNR", "low_psnr", ".2f"),
    ("Worst view's PSNR", "worst_psnr", ".2f"),
)

Record = Mapping[str, Any]


def page(
    settings: Settings,
    summary: Record,
    records: Sequence[Record],
    comparisons: Sequence[Comparison],
    levels: Sequence[np.ndarray] = (),
    method: str = "",
    plan: str = "",
) -> str:
    """`summary` and `records` are those of summary.json and metrics.jsonl; `levels` has a render of each."""
    values = settings.values
    has_photos = bool(values["source_path"])
    target = "photo" if has_photos else "input model"
    rounds = [record for record in records if record["kind"] == "round"]
    return Template(TEMPLATE.read_text(encoding="utf-8")).substitute(
        title=escape(Path(values["model_path"]).name),
        scene=escape(Path(values["source_path"]).name or "none (no photos)"),
        run=escape(
            f"{summary.get('strategy', values['strategy'])}, {summary['steps']:,} steps, "
            f"{summary['seconds']:.1f} s on {summary['device']}"
        ),
        warnings="".join(f'<p class="warning">{escape(text)}</p>' for text in _warnings(summary, rounds)),
        headline=headline(summary),
        shown_as=escape(_shown_as(summary)),
        plan=plan and f"<h2>Where it was checked</h2>{plan}",
        figures=_figures(summary, has_photos),
        target=target,
        viewer_switch=_viewer_switch(summary),
        buttons=buttons(comparisons),
        views="".join(slider(view, has_photos) for view in comparisons),
        errors="".join(error_maps(view, has_photos) for view in comparisons),
        pictures_hidden="" if comparisons else "hidden",
        full_error=f"{FULL_ERROR:g}",
        error_colours=", ".join(f"rgb{colour}" for colour in ERROR_COLOURS),
        levels=_levels(summary.get("levels", ()), levels),
        curves=_curves(records, target),
        rounds=_rounds(rounds),
        method=method,
        options=_options(settings),
    )


def _shown_as(summary: Record) -> str:
    viewer = VIEWERS.get(summary["viewer"], REFERENCE)
    drawn = "our renderer draws it" if viewer is REFERENCE else f"{viewer.title} draws it, by our imitation"
    text = f"After is {PurePath(summary['shipped']).name} as {drawn}."
    each = summary["after"].get("viewer_psnrs") or {}
    listed = ", ".join(f"{VIEWERS[name].title} {psnr:.1f} dB" for name, psnr in each.items())
    return text + f" In web viewers, as we imitate them: {listed}." * bool(each)


def _viewer_switch(summary: Record) -> str:
    if (viewer := worst_viewer(summary)) is None:
        return ""
    box = '<input type="checkbox" id="worst-viewer">'
    return f'<label class="switch">{box} Show it as {viewer.title} does, the worst viewer</label>'


def _table(header: Iterable[str], rows: Iterable[Iterable[str]], name: str) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _number(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def _figures(summary: Record, has_photos: bool) -> str:
    before, after = summary["before"], summary["after"]
    rows = []
    for label, key in (("Gaussians", "points"), ("Bytes", "bytes")):
        change = f"{after[key] / before[key]:.1%} of the input" if before[key] else ""
        rows.append((label, f"{before[key]:,}", f"{after[key]:,}", change))
    for label, key, form in _QUALITIES:
        old, new = before.get(key) if has_photos else None, after.get(key)
        if new is None:
            continue
        change = "" if old is None else format(new - old, f"+{form}")
        rows.append((label, _number(old, form), _number(new, form), change))
    views = "test views" if summary["views"] == "test" else "training views"
    if summary.get("train_test_exp"):
        views += " with their learned exposures" + ", by their right halves" * (summary["views"] == "test")
    basis = views if has_photos else "renders: with no photos, the figures are agreement with the input"
    table = _table(("", "Before", "After", "Change"), rows, "figures")
    return f'{table}<p class="note">Scored on {summary["view_count"]} {basis}.</p>'


def _is_stuck(record: Record) -> bool:
    """Whether a round that had a choice to make learned nothing about it."""
    counts = record.get("decision_histogram")
    if not counts or not sum(counts) or not record["kept"]:
        return False
    low, high = (round(limit * len(counts)) for limit in UNDECIDED)
    shift = record["decision_shift"] or 0
    return shift < STUCK_SHIFT or sum(counts[low:high]) > UNDECIDED_SHARE * sum(counts)


def _warnings(summary: Record, rounds: Sequence[Record]) -> list[str]:
    warnings = []
    if stuck := sum(map(_is_stuck, rounds)):
        warnings.append(
            f"The decisions are stuck in {stuck} of {len(rounds)} rounds: they did not move, or stayed near "
            "one half. Give the rounds more steps, or raise --decision_lr."
        )
    if summary["views"] == "test" and summary.get("input_saw_test_views"):
        warnings.append("The input model has seen the test views, so these scores are too high.")
    return warnings


def _levels(levels: Sequence[Record], renders: Sequence[np.ndarray]) -> str:
    caption = "keep {keep:g}: {points:,} Gaussians, {psnr:.2f} dB, SSIM {ssim:.4f}"
    figures = "".join(
        f'<figure><img alt="level" src="{data_uri(pixels)}">'
        f"<figcaption>{caption.format_map(level)}, {size_text(level['bytes'])}, "
        f"{download_text(level['bytes'])} on a phone</figcaption></figure>"
        for level, pixels in zip(levels, renders, strict=False)
    )
    return figures and f'<h2>Levels</h2><div class="three" id="levels">{figures}</div>'


def _curves(records: Sequence[Record], target: str) -> str:
    def points(kind: str, key: str) -> list[tuple[float, float | None]]:
        return [(record["step"], record.get(key)) for record in records if record["kind"] == kind]

    # An input model agrees with itself perfectly, which would flatten the rest of the curve.
    first = 0 if target == "photo" else 1
    return "".join(
        (
            line_chart("Gaussians", points("sample", "points")),
            line_chart("Training loss", points("loss", "loss")),
            line_chart(f"PSNR against the {target} (dB)", points("sample", "psnr")[first:]),
            line_chart(f"SSIM against the {target}", points("sample", "ssim")[first:]),
        )
    )


def _rounds(rounds: Sequence[Record]) -> str:
    if not rounds:
        return '<p class="note">No rounds were recorded: there were none, or each block had its own.</p>'
    counts = {"Round": "round", "Step": "step", "Merged at once": "merged_at_once", "Candidates": "pairs"}
    counts |= {"Merged": "merged", "Kept": "kept", "Pruned": "pruned", "Gaussians": "count"}
    header, rows = (
        list(counts),
        [[_number(record.get(key), ",") for key in counts.values()] for record in rounds],
    )
    if not any("decision_histogram" in record for record in rounds):
        return _table(header, rows, "rounds") + '<p class="note">No decisions or weights were learned.</p>'
    header += ["Decisions<small>keep … merge</small>", "Moved", "Weights<small>0 … 1</small>", "Moved"]
    for row, record in zip(rows, rounds, strict=True):
        if "decision_histogram" not in record:
            row += [""] * 4
            continue
        moved = _number(record["decision_shift"], ".3f")
        row += [
            histogram(record["decision_histogram"]),
            f'<span class="stuck">{moved} stuck</span>' if _is_stuck(record) else moved,
            histogram(record["weight_histogram"]),
            _number(record["weight_shift"], ".3f"),
        ]
    note = (
        "Decisions: each pair's probability of merging when its round ended. Learning spreads them towards "
        "the ends. Weights: how each merged pair's weight was shared between its parents. Moved: the mean "
        "change over the round, in logits for decisions."
    )
    return f'{_table(header, rows, "rounds")}<p class="note">{note}</p>'


def _options(settings: Settings) -> str:
    rows = [
        (escape(option.flag), escape(as_typed(settings.values[name])))
        for name, option in settings.command.options.items()
        if settings.values.get(name, option.default) != option.default
        and name not in ("resume", "overwrite", "quiet")
    ]
    return _table(("Option", "Value"), rows, "options")
