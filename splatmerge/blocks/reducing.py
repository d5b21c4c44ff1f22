"""The jobs that change a block: drafting, merging, tuning among its neighbours, and packing."""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from splatmerge.blocks.blocked_scene import DRAFT, HALO, INPUT, BlockedScene
from splatmerge.blocks.cutting import PATCH_ROWS
from splatmerge.blocks.lineages import block_lineage, put_lineage
from splatmerge.blocks.sights import sights_of
from splatmerge.blocks.store import Record
from splatmerge.blocks.views import cameras_for_level, photo_views, rendered_views, training_cameras
from splatmerge.evaluation.renders import Renders
from splatmerge.packing.budget import PackJob
from splatmerge.packing.pack import pack
from splatmerge.photo_free.teacher import position_rates
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.rows import lineage_of
from splatmerge.training.loop import finish
from splatmerge.training.merge_plan import start_merging
from splatmerge.utils.log import muted

DRAFT_ROWS = 2_000_000  # of all drafts together
DRAFT_VIEWS = 16  # for each patch
TUNING_STEPS, TUNING_RATES = 0.16, 0.3  # as shares of the merge's
RATES = (
    *("position_lr_init", "position_lr_final", "position_lr_by_size"),
    *("feature_lr", "opacity_lr", "scaling_lr", "rotation_lr"),
)


def draft(blocked: BlockedScene, block: int) -> Record:
    """A rough stand-in for the block, for when it is far from the one that is worked on."""
    model = blocked.load(INPUT, block)
    views = Renders(model.copy(), training_cameras(blocked, block, model, DRAFT_VIEWS), blocked.device)
    count = max(1, len(model) * DRAFT_ROWS // sum(blocked.plan.sizes))
    model, _ = _merged(blocked, model, views, count, iterations=0, merge_rounds=1, strategy="instant")
    blocked.store.put(f"{DRAFT}/{block}", model)
    return {}


def merge(blocked: BlockedScene, block: int) -> Record:
    """Make each level from the one before."""
    original, degree = blocked.load(INPUT, block), blocked.shares["sh_degree"]
    model, steps = original.with_sh_degree(degree).copy(), blocked.settings.optimization.iterations
    photos = photo_views(blocked, block, model) if blocked.learns_from_photos(0) else None
    cameras = training_cameras(blocked, block, original) if blocked.streamed or not photos else []
    lineage = Lineage.start(len(model), model.device)
    for level, count in enumerate(blocked.counts(block)):
        if photos and blocked.learns_from_photos(level):
            model, latest = _merged(blocked, model, photos, count)
        else:
            halo = blocked.load(HALO, block).with_sh_degree(degree)
            views = rendered_views(
                blocked.drawn(INPUT, original),
                halo,
                cameras_for_level(blocked, cameras, level, count),
                blocked.image_store,
                sights_of(blocked.store, "train", block) if blocked.places_views else None,
            )
            own: dict[str, Any] = {"random_background": True} | position_rates(model, views)
            own = {name: value for name, value in own.items() if name not in blocked.settings.given}
            patches = math.ceil(len(original) / PATCH_ROWS)
            own["perceptual_iterations"] = patches * blocked.settings.optimization.perceptual_steps or None
            model, latest = _merged(blocked, model, views, count, iterations=patches * steps, **own)
        put_lineage(blocked, f"merged{level}", block, lineage := lineage.then(latest))
        blocked.store.put(f"merged{level}/{block}", model)
    return {}


def tune_with_neighbours(blocked: BlockedScene, block: int) -> Record:
    """Tune the block on its photos again, among the others as they now stand.

    Blocks that were merged side by side have each made up for the same errors in the pixels that they share.
    """
    values = blocked.settings.values
    changes = {name: TUNING_RATES * values[name] for name in RATES}
    changes["iterations"] = math.ceil(TUNING_STEPS * values["iterations"])
    for level in filter(blocked.learns_from_photos, range(len(blocked.counts(block)))):
        model, lineage = (
            blocked.load(f"merged{level}", block),
            block_lineage(blocked, f"merged{level}", block),
        )
        kinds = [f"{'healed' if other < block else 'merged'}{level}" for other in blocked.blocks]
        if photos := photo_views(blocked, block, model, kinds):
            model, sorting = _merged(blocked, model, photos, len(model), **changes)
            lineage = lineage.then(sorting) if lineage else None
        if lineage:
            put_lineage(blocked, f"healed{level}", block, lineage)
        blocked.store.put(f"healed{level}/{block}", model)
    return {}


def pack_levels(blocked: BlockedScene, block: int) -> Record:
    """Make each level a packed file, as precise as its distance needs."""
    settings, budgets = blocked.settings, blocked.shares["bytes"]
    options = replace(settings.optimization, random_background=True)
    cameras = training_cameras(blocked, block, blocked.load(INPUT, block))
    encoding = settings.shipping.versions | ({"chunk_degree": blocked.shares["sh_degree"]} if budgets else {})
    sky = block == blocked.plan.cut.sky  # better to shrink its largest Gaussians than to fail after the merge
    encoding |= {"clip": sky}
    spare = 0  # bytes that the coarser levels have left for the finest
    for level, count in reversed([*enumerate(blocked.counts(block))]):
        model = blocked.load(blocked.finished(level), block)
        views = Renders(model, cameras_for_level(blocked, cameras, level, count), blocked.image_store)
        model, moved = blocked.placement.with_views(model, views)
        # All chunks must have one mark, so none is converted on its own.
        setup = blocked.setup if model.antialiased else replace(blocked.setup, audience=None)
        job = PackJob(moved, blocked.suffix, setup, options, encoding)
        budget = budgets and budgets[block][level] + spare * (level == 0)
        with muted() if (block or level) and not sky else nullcontext():  # one chunk warns for all
            packed = pack(model, job, budget, blocked.patch["pack_iterations"])
        spare += budget - len(packed.data) if budget else 0
        blocked.store.write(f"packed{level}/{block}", packed.data)
    return {}


def _merged(
    blocked: BlockedScene, model: Gaussians, views: Views, count: int, **changes: Any
) -> tuple[Gaussians, Lineage]:
    """Takes over `model`. The `changes` are to the scene's options."""
    changes |= {"keep": None, "target_points": min(count, len(model))}
    settings = blocked.settings.changed(**changes)
    loop = start_merging(model, views, settings.merge, settings.optimization, blocked.setup)
    finish(loop, "merge")
    return loop.gaussians, lineage_of(loop.plan.stage.rows)
