"""The figures of a scene in blocks: of the whole, and of each block."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from splatmerge.blocks.blocked_scene import INPUT, BlockedScene
from splatmerge.blocks.layers import renders, whole_layers
from splatmerge.blocks.sights import scene_cameras
from splatmerge.blocks.store import Record
from splatmerge.blocks.views import cameras_for_level
from splatmerge.evaluation.agreement import Reference
from splatmerge.evaluation.in_viewers import with_viewers
from splatmerge.evaluation.lpips import Lpips
from splatmerge.evaluation.quality import Quality, quality_of
from splatmerge.photo_free.teacher import scoring_cameras
from splatmerge.rendering.viewers import Viewer
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.subject import subject_of
from splatmerge.scene.views import sample_views


def _completed(
    found: Quality, blocked: BlockedScene, kind: str, views: Views, lpips: Lpips | None
) -> Quality:
    """`found` with LPIPS, and for a result, with its PSNR in each viewer."""
    background, audience = blocked.setup.background, None if kind == INPUT else blocked.setup.audience

    def in_viewer(viewer: Viewer, suffix: str) -> Iterator[Tensor]:
        return renders(blocked, kind, views.cameras, background, partial(viewer.shown, suffix=suffix))

    distance = (
        lpips.mean(renders(blocked, kind, views.cameras, background), views, background) if lpips else None
    )
    return with_viewers(replace(found, lpips=distance), audience, in_viewer, views, background)


def _on_views(blocked: BlockedScene, kind: str, views: Views, lpips: Lpips | None) -> Quality:
    background = blocked.setup.background
    found = quality_of(renders(blocked, kind, views.cameras, background), views, background)
    return _completed(found, blocked, kind, views, lpips)


def on_photos(blocked: BlockedScene, kinds: Sequence[str], lpips: Lpips | None) -> list[Quality]:
    """Of the whole input, and then of the whole of each of the `kinds`, on the scored photos."""
    assert blocked.photos is not None
    return [_on_views(blocked, kind, blocked.photos.scored, lpips) for kind in (INPUT, *kinds)]


def agreements(
    blocked: BlockedScene, kinds: Sequence[str], model: Gaussians, lpips: Lpips | None
) -> tuple[list[Quality], Views]:
    """Like `on_photos`, against the input; and the views, which no step or choice has used.

    `model` is the input, or as large a sample of it as can be held. The `kinds` are its levels in order.
    """
    subject, background, found = subject_of(model), blocked.setup.background, []
    if blocked.places_views:
        cameras = scene_cameras(blocked.store, "test")
    else:
        cameras = scoring_cameras(model, subject, blocked.settings.photo_free)
    del model
    finest = views = Reference(partial(whole_layers, blocked, INPUT), subject, cameras)
    for level, kind in enumerate(kinds):
        if blocked.streamed and level:
            smaller = cameras_for_level(blocked, cameras, level, shipped_count(blocked, level))
            views = Reference(partial(whole_layers, blocked, INPUT), subject, smaller)
        agreement = views.agreement(partial(whole_layers, blocked, kind), background)
        found.append(_completed(agreement, blocked, kind, views.counted, lpips))
    one = sample_views(finest.counted, 1)  # the input differs from its own renders by rounding alone
    before = _on_views(blocked, INPUT, one, lpips)
    return [before, *found], finest.counted


def by_block(blocked: BlockedScene, level: int) -> Record:
    """The summary's `blocks`, and its `worst_block`: the one that agrees least, or with photos loses most."""
    scores = [blocked.result("score", block) for block in blocked.blocks]
    rows: list[Record] = [
        {"name": blocked.name(block), "before": score["before"], "after": _at(score["levels"], level)}
        for block, score in enumerate(scores)
    ]
    scored = [block for block, row in enumerate(rows) if "psnr" in row["after"]]

    def merit(block: int) -> float:
        return rows[block]["after"]["psnr"] - (rows[block]["before"]["psnr"] if blocked.photos else 0)

    return {"blocks": rows, "worst_block": min(scored, key=merit, default=None)}


def shipped_count(blocked: BlockedScene, level: int) -> int:
    return sum(_at(blocked.result("score", block)["levels"], level)["points"] for block in blocked.blocks)


def _at(values: list, level: int) -> Record:
    """A streamed sky has one level for all."""
    return values[min(level, len(values) - 1)]
