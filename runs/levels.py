"""A merge's levels of detail, as its run folder and its closing table have them."""

from collections.abc import Mapping, Sequence
from typing import Any


def levels_table(levels: Sequence[Mapping[str, Any]]) -> str:
    """One line for each entry of the summary's `levels`."""
    lines = [f"{'keep':>7}{'Gaussians':>13}{'Bytes':>15}{'PSNR':>10}{'SSIM':>8}  Model"]
    lines += [
        "{keep:>7g}{points:>13,}{bytes:>15,}{psnr:>7.2f} dB{ssim:>8.4f}  ".format_map(level)
        + level.get("shipped", level["model"])
        for level in levels
    ]
    return "\n".join(lines)
