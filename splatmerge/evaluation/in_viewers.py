"""A model's figures as the viewers that it is made for draw it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean

from torch import Tensor

from splatmerge.evaluation.quality import Quality, is_blank, kept, psnr, target_bytes, to_floats
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.rendering.audience import Audience
from splatmerge.rendering.viewers import Viewer
from splatmerge.scene.cameras import Views, mask_of


def with_viewers(
    found: Quality,
    audience: Audience | None,
    renders: Callable[[Viewer, str], Iterable[Tensor]],
    views: Views,
    background: Colour,
) -> Quality:
    """`found` with the PSNR in each viewer of a mix.

    `renders(viewer, suffix)` gives uint8 [H,W,3] for each view.
    """
    if audience is None or not audience.is_mixed:
        return found
    viewers, scores = audience.viewers, []
    for index, images in enumerate(zip(*(renders(one, audience.suffix) for one in viewers), strict=True)):
        if not is_blank(mask := mask_of(views, index)):
            target = kept(to_floats(target_bytes(views.image(index), background)), mask)
            scores.append([float(psnr(kept(to_floats(image), mask), target)) for image in images])
    means = dict(zip((viewer.name for viewer in viewers), map(fmean, zip(*scores, strict=True)), strict=True))
    return replace(found, viewer_psnrs=means, worst_viewer_psnr=min(means.values()))
