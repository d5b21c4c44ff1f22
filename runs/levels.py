"""A merge's levels of detail, as its run folder and its closing table have them."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any


def levels_table(levels: Sequence[Mapping[str, Any]]) -> str:
    """One line for each entry of the summary's `levels`."""
    lines = [f"{'keep':>7}{'Gaussians':>13}{'Bytes':>15}{'PSNR':>10}{'SSIM':>8}  Model"]
    for level in levels:
        lines.append(
            "{keep:>7g}{points:>13,}{bytes:>15,}{psnr:>7.2f} dB{ssim:>8.4f}  {model}".format_map(level)
        )
        if level.get("shipped", level["model"]) != level["model"]:
            lines[-1] += f", as {PurePath(level['shipped']).name}"
    return "\n".join(lines)
