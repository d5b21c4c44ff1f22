"""The jobs that change a block: drafting, merging, healing and packing."""

import math
from dataclasses import replace
from typing import Any

from splatmerge.arguments.settings import Settings
from splatmerge.blocks.cutting import PATCH_ROWS
from splatmerge.blocks.site import DRAFT, HALO, INPUT, Site
from splatmerge.blocks.store import Record
from splatmerge.blocks.views import from_afar, photographed, taught, training_cameras
from splatmerge.evaluation.renders import Renders
from splatmerge.packing.pack import pack
from splatmerge.photo_free.teacher import position_rates
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.training.merge_plan import start_merging

DRAFT_ROWS = 2_000_000  # of all drafts together
DRAFT_VIEWS = 16  # for each patch
HEALING_STEPS, HEALING_RATES = 0.16, 0.3  # as shares of the merge's
RATES = (
    *("position_lr_init", "position_lr_final", "position_lr_by_size"),
    *("feature_lr", "opacity_lr", "scaling_lr", "rotation_lr"),
)


def draft(site: Site, block: int) -> Record:
    """A rough stand-in for the block, for when it is far from the one that is worked on."""
    model = site.load(INPUT, block)
    views = Renders(model.copy(), training_cameras(site, block, model, DRAFT_VIEWS), site.device)
    count = max(1, len(model) * DRAFT_ROWS // sum(site.plan.sizes))
    site.store.put(f"{DRAFT}/{block}", _merged(site, model, views, count, iterations=0, strategy="instant"))
    return {}


def merge(site: Site, block: int) -> Record:
    """Make each level from the one before."""
    original, degree = site.load(INPUT, block), site.shares["sh_degree"]
    model, steps = original.with_sh_degree(degree).copy(), site.settings.optimization.iterations
    photos = photographed(site, block, model) if site.learns_from_photos(0) else None
    cameras = training_cameras(site, block, original) if site.streamed or not photos else []
    for level, count in enumerate(site.counts(block)):
        if photos and site.learns_from_photos(level):
            model = _merged(site, model, photos, count)
        else:
            halo = site.load(HALO, block).with_sh_degree(degree)
            views = taught(original, halo, from_afar(site, cameras, level, count), site.image_store)
            own: dict[str, Any] = {"random_background": True} | position_rates(model, views)
            own = {name: value for name, value in own.items() if name not in site.given}
            model = _merged(
                site, model, views, count, iterations=steps * math.ceil(len(original) / PATCH_ROWS), **own
            )
        site.store.put(f"merged{level}/{block}", model)
    return {}


def heal(site: Site, block: int) -> Record:
    """Tune the block on its photos again, among the others as they now stand.

    Blocks that were merged side by side have each made up for the same errors in the pixels that they share.
    """
    values = site.settings.values
    changes = {name: HEALING_RATES * values[name] for name in RATES}
    changes["iterations"] = math.ceil(HEALING_STEPS * values["iterations"])
    for level in filter(site.learns_from_photos, range(len(site.counts(block)))):
        model = site.load(f"merged{level}", block)
        kinds = [f"{'healed' if other < block else 'merged'}{level}" for other in site.blocks]
        if photos := photographed(site, block, model, kinds):
            model = _merged(site, model, photos, len(model), **changes)
        site.store.put(f"healed{level}/{block}", model)
    return {}


def pack_levels(site: Site, block: int) -> Record:
    """Make each level a .sog, as precise as its distance needs."""
    settings, budgets = site.settings, site.shares["bytes"]
    cameras = training_cameras(site, block, site.load(INPUT, block))
    for level, count in enumerate(site.counts(block)):
        model = site.load(site.finished(level), block)
        packed = pack(
            *(
                model,
                Renders(model, from_afar(site, cameras, level, count), site.image_store),
                "sog",
                site.setup,
            ),
            replace(settings.optimization, random_background=True),
            budgets and budgets[block][level],
            site.effort.pack_iterations,
            **settings.shipping.versions,
        )
        site.store.write(f"packed{level}/{block}", packed.data)
    return {}


def _merged(site: Site, model: Gaussians, views: Views, count: int, **changes: Any) -> Gaussians:
    """Takes over `model`. The `changes` are to the site's options."""
    values = {**site.settings.values, **changes, "keep": None, "target_points": min(count, len(model))}
    settings = Settings.of(
        site.settings.command, values | ({} if values["iterations"] else {"merge_rounds": 1})
    )
    loop = start_merging(model, views, settings.merge, settings.optimization, site.setup)
    while not loop.done:
        loop.advance(loop.total_steps)
    return loop.gaussians
