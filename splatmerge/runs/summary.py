"""summary.json, and the table that closes a run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch

from splatmerge.merging.strategies import STRATEGIES, strategy_of
from splatmerge.pipeline.scoring import seen_share
from splatmerge.pipeline.task import Outcome
from splatmerge.rendering.viewers import REFERENCE, VIEWERS
from splatmerge.scene import lineage
from splatmerge.scene.views import AGREEMENT
from splatmerge.utils.version import identity

SUMMARY_VERSION = 1

_MEANINGS = {
    "test": "Scored on the test views.",
    "train": "Scored on training views (--eval holds out test views).",
    AGREEMENT: "PSNR and SSIM are agreement with the input model, on views that were not trained on. "
    "Subject is the PSNR without sky and empty background. No photo was used.",
}

_SURFACE = (
    "At the median the surface moved by {depth_median:.2%} of its depth and turned by {normal_median:.1f}° "
    "(means {depth_mean:.2%} and {normal_mean:.1f}°); {uncovered:.2%} of it is gone."
)

_BY_THE_MASK = (
    "The learned mask merged {mask_merged:,} pairs, dropped {mask_dropped:,} lone Gaussians "
    "and kept {mask_kept:,} candidates."
)
_WITHOUT_IT = {
    lineage.NO_MASK_MERGED: "merged with learned weights",
    lineage.CLOSED_FORM: "merged in closed form",
    lineage.DROPPED: "dropped",
    lineage.ADDED: "added",
}

_ROWS = (
    ("Gaussians", "points", "{:,}"),
    ("Bytes", "bytes", "{:,}"),
    ("PSNR", "psnr", "{:.2f} dB"),
    ("Any viewer", "worst_viewer_psnr", "{:.2f} dB"),
    ("Subject", "subject_psnr", "{:.2f} dB"),
    ("In viewers", "unexposed_psnr", "{:.2f} dB"),
    ("Worst 5%", "low_psnr", "{:.2f} dB"),
    ("Worst view", "worst_psnr", "{:.2f} dB"),
    ("SSIM", "ssim", "{:.4f}"),
    ("LPIPS", "lpips", "{:.4f}"),
)


def summary_of(outcome: Outcome) -> dict[str, Any]:
    task, result = outcome.task, outcome.result
    settings, split, history = task.settings, task.split, task.history
    model = result.gaussians or task.gaussians
    on_gpu = model.device.type == "cuda"
    summary: dict[str, Any] = {
        "format_version": SUMMARY_VERSION,
        **identity(),
        "command": settings.command.name,
        "before": history.before,
        "after": result.figures,
        "primitive": model.primitive.name,
        "viewer": settings.pipeline.viewer,
        "antialiased": model.antialiased,
        "filter_variance": model.dilation,
        "views": split.scored_name,
        "view_count": len(outcome.scored.cameras),
        "input_saw_test_views": history.input_saw_test_views,
        "steps": result.step - history.first_step,
        "seconds": sum(history.phase_seconds.values()),
        "phase_seconds": history.phase_seconds,
        "peak_gpu_bytes": history.peak_gpu_bytes if on_gpu else None,
        "device": torch.cuda.get_device_name(model.device) if on_gpu else "cpu",
    }
    if (seen := seen_share(split)) is not None:
        summary["seen_share"] = seen
    if split.exposure_table is not None:
        summary["train_test_exp"] = True
    if settings.merges:
        ran = strategy_of(settings.merge, settings.optimization.iterations)
        summary["strategy"] = next(
            (n for n, s in STRATEGIES.items() if s is ran), settings.values["strategy"]
        )
    if account := outcome.account:
        summary["account"] = account
    if history.levels:
        summary["levels"] = history.levels
    return summary | result.files | outcome.details


def closing_table(summary: Mapping[str, Any]) -> str:
    before, after = summary["before"], summary["after"]
    lines = [f"{'':<10}{'before':>17}{'after':>17}{'change':>17}"]
    for label, key, form in _ROWS:
        if after.get(key) is None:
            continue
        cells = ("", form.format(after[key]), "")
        # The input differs from its own renders by rounding alone.
        if before.get(key) is not None and (summary["views"] != AGREEMENT or key in ("points", "bytes")):
            cells = (form.format(before[key]), cells[1], _change(key, before[key], after[key]))
        lines.append(f"{label:<10}" + "".join(f"{cell:>17}" for cell in cells).rstrip())
    if "account" in summary:
        lines.append(account_line(summary["account"]))
    viewer = summary.get("viewer", REFERENCE.name)
    if by_viewer := after.get("viewer_psnrs"):
        each = ", ".join(f"{VIEWERS[name].title} {psnr:.2f}" for name, psnr in by_viewer.items())
        lines.append(f"Any viewer is the lowest PSNR as we imitate them: {each}.")
    elif viewer in VIEWERS and viewer != REFERENCE.name:
        lines.append(f"After is scored as {VIEWERS[viewer].title} draws it, by our imitation.")
    if surface := summary.get("surface"):
        lines.append(_SURFACE.format(**surface))
    if "seen_share" in summary:
        lines.append(f"The training views saw {summary['seen_share']:.0%} of the surface that was scored.")
    if summary.get("shipped") != summary.get("model"):
        lines.append(f"After is {PurePath(summary['shipped']).name}, decoded.")
    lines.append(_MEANINGS[summary["views"]])
    if summary.get("train_test_exp"):
        halves = ", and only the right half of a test view is scored" * (summary["views"] == "test")
        lines.append(f"Each render has its photo's exposure{halves}. No viewer applies one: see In viewers.")
    if summary["peak_gpu_bytes"] is not None:
        lines.append(f"Peak GPU memory: {summary['peak_gpu_bytes'] / 1e9:.2f} GB.")
    if summary.get("antialiased") and viewer == REFERENCE.name:
        lines.append(
            f"The model needs a viewer with antialiasing on, at {summary['filter_variance']:g} px² "
            "(in PlayCanvas: antiAlias, antiAliasFilterSize). In others its small Gaussians look too thick."
        )
    if "levels" in summary:
        lines.append(_levels_table(summary["levels"]))
    return "\n".join([*lines, *_block_notes(summary)])


def account_line(account: Mapping[str, int]) -> str:
    """The summary's `account` in words."""
    others = ", ".join(f"{account[name]:,} {words}" for name, words in _WITHOUT_IT.items() if account[name])
    if not account[lineage.MASK_KEPT] + account[lineage.MASK_MERGED] + account[lineage.MASK_DROPPED]:
        return f"No decision was learned: {others or 'every Gaussian stays'}."
    return _BY_THE_MASK.format(**account) + f" Without it: {others}." * bool(others)


def _levels_table(levels: Sequence[Mapping[str, Any]]) -> str:
    """One line for each entry of the summary's `levels`."""
    lines = [f"{'keep':>7}{'Gaussians':>13}{'Bytes':>15}{'PSNR':>10}{'SSIM':>8}  Model"]
    for level in levels:
        lines.append(
            "{keep:>7g}{points:>13,}{bytes:>15,}{psnr:>7.2f} dB{ssim:>8.4f}  {model}".format_map(level)
        )
        if level.get("shipped", level["model"]) != level["model"]:
            lines[-1] += f", as {PurePath(level['shipped']).name}"
    return "\n".join(lines)


def _block_notes(summary: Mapping[str, Any]) -> Iterator[str]:
    blocks = summary.get("blocks", ())
    if summary.get("worst_block") is not None:
        name, before, after = (blocks[summary["worst_block"]][key] for key in ("name", "before", "after"))
        change = f", from {before['psnr']:.2f} dB on its pixels" * (summary["views"] != AGREEMENT)
        yield f"The worst of {len(blocks)} is {name}: {after['psnr']:.2f} dB{change or ' when drawn alone'}."
    if unseen := [str(number) for number, block in enumerate(blocks) if "psnr" not in block["after"]]:
        yield f"No scored photo shows these blocks: {', '.join(unseen)}."


def _change(key: str, before: float, after: float) -> str:
    if key.endswith("psnr"):
        return f"{after - before:+.2f} dB"
    if key in ("ssim", "lpips"):
        return f"{after - before:+.4f}"
    if not before or not after:
        return ""
    return f"{before / after:.1f}x smaller" if after <= before else f"{after / before:.1f}x larger"
