"""The figures of a whole scene, from those of its blocks."""

import numpy as np

from splatmerge.blocks.layers import renders
from splatmerge.blocks.site import INPUT, Site
from splatmerge.blocks.store import Record
from splatmerge.evaluation.quality import Quality, quality_of


def overall(site: Site, level: int | None) -> Quality:
    """Of a shipped `level`, or of the input: on the scored photos, or else on the views of all blocks."""
    if site.photos:
        views, kind = site.photos.scored, INPUT if level is None else f"shipped{level}"
        return quality_of(renders(site, kind, views.cameras), views, site.setup.background)
    scores = [site.result("score", block) for block in site.blocks]
    own = [score["before"] if level is None else _at(score["levels"], level) for score in scores]
    weights = [score["views"] for score in scores]
    psnr, ssim, l1 = (
        float(np.average([q[key] for q in own], weights=weights)) for key in ("psnr", "ssim", "l1")
    )
    return Quality(psnr, ssim, l1, min(quality["worst_psnr"] for quality in own))


def by_block(site: Site, level: int) -> Record:
    """The summary's `blocks`, and its `worst_block`: the one that agrees least, or with photos loses most."""
    scores = [site.result("score", block) for block in site.blocks]
    rows: list[Record] = [
        {"name": site.name(block), "before": score["before"], "after": _at(score["levels"], level)}
        for block, score in enumerate(scores)
    ]
    scored = [block for block, row in enumerate(rows) if "psnr" in row["after"]]

    def merit(block: int) -> float:
        return rows[block]["after"]["psnr"] - (rows[block]["before"]["psnr"] if site.photos else 0)

    return {"blocks": rows, "worst_block": min(scored, key=merit, default=None)}


def shipped_count(site: Site, level: int) -> int:
    return sum(_at(site.result("score", block)["levels"], level)["points"] for block in site.blocks)


def _at(values: list, level: int) -> Record:
    """A streamed sky has one level for all."""
    return values[min(level, len(values) - 1)]
