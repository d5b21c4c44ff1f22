"""The few figures that open a report, in words that need no knowledge of splats."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from splatmerge.rendering.viewers import VIEWERS, Viewer
from splatmerge.scene.views import AGREEMENT

Record = Mapping[str, Any]

PHONE_MBITS, WEAK_MBITS = 10.0, 1.6  # a second: everyday 4G, and the slow 4G that web audits test with
TARGETS = {AGREEMENT: "the original", "test": "photos that were held out", "train": "the training photos"}
BYTE_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def worst_viewer(summary: Record) -> Viewer | None:
    """The one with the lowest PSNR, if the file is meant for several."""
    psnrs = summary["after"].get("viewer_psnrs")
    return VIEWERS[min(psnrs, key=psnrs.get)] if psnrs else None


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}"


def size_text(size: int) -> str:
    return next(
        (f"{_rounded(size / one)} {unit}" for unit, one in BYTE_UNITS if size >= one), f"{size} bytes"
    )


def download_text(size: int, mbits: float = PHONE_MBITS) -> str:
    seconds = 8 * size / (mbits * 1e6)
    if seconds < 0.1:
        return "under 0.1 s"
    return f"{_rounded(seconds)} s" if seconds < 120 else f"{_rounded(seconds / 60)} min"


def _ratio(before: int, after: int, less: str, more: str) -> str:
    return f"{_rounded(before / after)} times {less}" if after <= before else more


def _costs(summary: Record) -> Iterator[tuple[str, str, str]]:
    before, after = summary["before"], summary["after"]
    old, new = before["bytes"], after["bytes"]
    yield "Size", size_text(new), f"{_ratio(old, new, 'smaller', 'Larger')} than {size_text(old)}"
    first = summary.get("levels", [after])[-1]["bytes"]  # of levels that stream, a viewer fetches this first
    yield (
        "Coarsest level on a phone" if first != new else "Download on a phone",
        download_text(first),
        f"Was {download_text(old)}, at {PHONE_MBITS:g} Mbit/s. "
        f"On a weak signal ({WEAK_MBITS:g}): {download_text(first, WEAK_MBITS)}",
    )
    yield "Gaussians", f"{after['points']:,}", f"Was {before['points']:,}"


def _qualities(summary: Record) -> Iterator[tuple[str, str, str]]:
    before, after, has_photos = summary["before"], summary["after"], summary["views"] != AGREEMENT
    target = TARGETS[summary["views"]]
    for title, key, basis in (
        ("Likeness", "psnr", f"To {target}, in {summary['view_count']} views"),
        ("Worst twentieth", "low_psnr", "Of those views"),
        ("Worst view", "worst_psnr", ""),
    ):
        if after.get(key) is not None:
            notes = [basis, f"Was {before[key]:.1f} dB" if has_photos and before.get(key) else ""]
            yield title, f"{after[key]:.1f} dB", ". ".join(filter(None, notes))
    if viewer := worst_viewer(summary):
        yield "In the worst viewer", f"{after['viewer_psnrs'][viewer.name]:.1f} dB", viewer.title
    if "seen_share" in summary:
        yield "Surface seen", f"{summary['seen_share']:.0%}", "By the training views"


def headline(summary: Record) -> str:
    """HTML: a title, a figure and a note for each."""
    return "".join(
        f"<div><dt>{escape(title)}</dt><dd>{escape(value)}<small>{escape(note)}</small></dd></div>"
        for title, value, note in (*_costs(summary), *_qualities(summary))
    )
