"""The one way in which a job scores a model."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from splatmerge.evaluation.agreement import Reference, layers_of
from splatmerge.evaluation.in_viewers import with_viewers
from splatmerge.evaluation.lpips import Lpips, lpips_for
from splatmerge.evaluation.quality import Quality, evaluate, rendered_bytes
from splatmerge.evaluation.surface import SurfaceChange, surface_change, surface_sample
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.options.settings import Settings
from splatmerge.pipeline.task import Drawing
from splatmerge.rendering.audience import Audience
from splatmerge.rendering.viewers import Viewer
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.primitives import PRIMITIVES
from splatmerge.scene.views import Split, unexposed


def quality(gaussians: Gaussians, split: Split, settings: Settings) -> Quality:
    """On the split's scored views, drawn as `settings` say."""
    background, rasterizer = settings.scene.background, settings.pipeline.rasterizer
    model, views = gaussians.rebased(split.origin), split.scored
    if isinstance(views, Reference):
        return views.agreement(layers_of(model, rasterizer), background)
    found = evaluate(model, views, background, rasterizer)
    if split.exposure_table is None:
        return found
    return replace(found, unexposed_psnr=evaluate(model, unexposed(views), background, rasterizer).psnr)


def shipped_quality(
    gaussians: Gaussians, split: Split, settings: Settings, audience: Audience | None, lpips: Lpips | None
) -> Quality:
    """With LPIPS, and as the `audience` sees it: in its one viewer, or with the PSNR in each of them."""
    model = gaussians.rebased(split.origin)
    scored = (audience.shown(model) if audience else model, split, settings)
    found = replace(quality(*scored), lpips=lpips_of(*scored, lpips))
    return in_each_viewer(found, model, audience, counted_views(split), settings.scene.background)


def in_each_viewer(
    found: Quality, model: Gaussians, audience: Audience | None, views: Views, background: Colour
) -> Quality:
    """`found` with the model's PSNR in each viewer, if the `audience` has several."""

    def renders(viewer: Viewer, suffix: str) -> Iterator[Tensor]:
        shown = viewer.shown(model, suffix)
        return (rendered_bytes(camera, shown, background, "native") for camera in views.cameras)

    return with_viewers(found, audience, renders, views, background)


def job_lpips(split: Split | None, settings: Settings, device: torch.device) -> Lpips | None:
    """LPIPS, if a job with these views measures it."""
    test_photos = split is not None and split.scored_name == "test"
    return lpips_for(settings.vgg, device, test_photos, settings.optimization.perceptual)


def lpips_of(gaussians: Gaussians, split: Split, settings: Settings, lpips: Lpips | None) -> float | None:
    """On the views that `quality` is taken on."""
    if lpips is None:
        return None
    background, rasterizer = settings.scene.background, settings.pipeline.rasterizer
    model, views = gaussians.rebased(split.origin), counted_views(split)
    renders = (rendered_bytes(camera, model, background, rasterizer) for camera in views.cameras)
    return lpips.mean(renders, views, background)


def counted_views(split: Split) -> Views:
    """Those that `quality` is taken on."""
    return split.scored.counted if isinstance(split.scored, Reference) else split.scored


def trial_psnr(gaussians: Gaussians, split: Split, settings: Settings, audience: Audience | None) -> float:
    """What `min_psnr` is held against: the lower of the PSNR and the subject's, as the run reports them.

    It is taken on a search's own views.
    """
    assert split.trials is not None
    found = quality(
        audience.shown(gaussians) if audience else gaussians, replace(split, test=split.trials), settings
    )
    return min(found.psnr, found.subject_psnr or 0)


def seen_share(split: Split) -> float | None:
    """The share of the surface that the training views saw, if they were placed by the model's shape."""
    return split.test.seen_share if isinstance(split.test, Reference) else None


def surface_before(model: Gaussians, split: Split, settings: Settings) -> Tensor | None:
    """What `surface_after` needs of the input, in a merge from surfels to surfels."""
    flat = model.primitive.flat and PRIMITIVES[settings.colours.primitive].flat
    return _surface(model, split, settings) if flat and settings.merges else None


def surface_after(
    before: Tensor | None, model: Gaussians, split: Split, settings: Settings
) -> SurfaceChange | None:
    """The change in depth and normals on the scored views."""
    return None if before is None else surface_change(before, _surface(model, split, settings))


def _surface(model: Gaussians, split: Split, settings: Settings) -> Tensor:
    model = model.with_primitive(PRIMITIVES[settings.colours.primitive])  # a file may hold thin Gaussians
    return surface_sample(
        model.rebased(split.origin), split.scored.cameras, settings.optimization.depth_ratio
    )


def figures_of(model: Gaussians, split: Split, settings: Settings, size: int | None = None) -> dict[str, Any]:
    """A model's count, its `quality` and any `size` in bytes, as the logs and the summary give them."""
    figures = {"points": len(model)} | asdict(quality(model, split, settings))
    return figures if size is None else figures | {"bytes": size}


def drawing(gaussians: Gaussians, settings: Settings) -> Drawing:
    """Draws the model as it is scored."""
    rasterizer = settings.pipeline.rasterizer
    return lambda cameras, background: [rendered_bytes(c, gaussians, background, rasterizer) for c in cameras]
