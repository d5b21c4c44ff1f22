"""The jobs on one block. Each depends only on earlier phases, so blocks may go in any order and place."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import numpy as np
import torch

from splatmerge.arguments.merge import MergeOptions
from splatmerge.blocks.cutting import PATCH_ROWS
from splatmerge.blocks.sharing import worth_curve
from splatmerge.blocks.site import DRAFT, HALO, INPUT, Site
from splatmerge.blocks.store import Record
from splatmerge.blocks.views import on_own_pixels, photographed, photos_of, placed, seeing, taught
from splatmerge.evaluation.quality import evaluate
from splatmerge.evaluation.renders import Renders
from splatmerge.gaussian_renderer import activate
from splatmerge.merging.score import COLUMNS
from splatmerge.packing.pack import pack
from splatmerge.photo_free.scoring_views import side_for
from splatmerge.photo_free.teacher import position_rates
from splatmerge.scene.cameras import Camera, Views, evenly
from splatmerge.scene.gaussians import Gaussians, joined
from splatmerge.submodules.rasterizer import add_scores
from splatmerge.training.merge_plan import start_merging
from splatmerge.training.merge_stage import GREY
from splatmerge.utils.seeding import derive

DRAFT_ROWS = 2_000_000  # of all drafts together
DRAFT_VIEWS = 16  # for each patch
SURVEY_VIEWS = 32  # for each patch, at most: a block's ranking is far steadier than any one score
SURVEY_PHOTOS = 64
SCORED_VIEWS = 8  # for each patch
LEVEL_DISTANCE = 3  # the engine shows each level from this much further than the one before
PIXELS_EACH = 4  # that a level's views keep for a Gaussian, as a viewer short of room shows it from nearer


def run_phase(site: Site, phase: str, block: int) -> None:
    """Do one job. Its record is written last, and marks it as done."""
    start = time.perf_counter()
    with torch.no_grad():
        record = PHASES[phase](site, block)
    if site.device.type == "cuda":
        record["peak_gpu_bytes"] = torch.cuda.max_memory_allocated(site.device)
        record["device"] = torch.cuda.get_device_name(site.device)
    site.store.note(f"{phase}/{block}", record | {"seconds": time.perf_counter() - start})


def training_cameras(site: Site, block: int, original: Gaussians, most: int | None = None) -> list[Camera]:
    count, size = site.effort.teacher_views, site.effort.teacher_size
    rng = np.random.default_rng(derive(site.setup.seed, "block views", block))
    return placed(site, block, original, min(count, most or count), size, rng)


def _draft(site: Site, block: int) -> Record:
    """A rough stand-in for the block, for when it is far from the one that is worked on."""
    model = site.load(INPUT, block)
    views = Renders(model.copy(), training_cameras(site, block, model, DRAFT_VIEWS), site.device)
    options = MergeOptions(
        target_points=max(1, min(len(model), len(model) * DRAFT_ROWS // sum(site.plan.sizes)))
    )
    site.store.put(f"{DRAFT}/{block}", _merged(site, model, views, options, 0))
    return {}


def _survey(site: Site, block: int) -> Record:
    """What each of the block's Gaussians is worth, in units that all blocks share.

    With a capture's cameras that is its squared error in all their views. Without, a block is taken to
    get pixels in proportion to its Gaussians, as training has given it Gaussians by its pixels.
    """
    scene = model = site.load(INPUT, block)
    if views := photographed(site, block, model):
        scene, cameras = joined((model, views.surroundings)), evenly(views.cameras, SURVEY_PHOTOS)
    else:
        cameras = training_cameras(site, block, model, SURVEY_VIEWS)
    sums, splats = torch.zeros(len(scene), 2, device=site.device), activate(scene)
    for camera in cameras:
        add_scores(sums, splats, camera, scene.settings(site.setup.background if views else GREY))
    weight = len(seeing(site.known, model)) if site.known else len(model)
    pixels = sum(camera.width * camera.height for camera in cameras)
    return {"curve": worth_curve(sums[: len(model), COLUMNS["removal"]].nan_to_num(0, 0) * (weight / pixels))}


def _merge(site: Site, block: int) -> Record:
    """Make each level from the one before."""
    shares, settings = site.store.record("shares"), site.settings
    assert shares is not None
    original, degree, steps = site.load(INPUT, block), shares["sh_degree"], settings.optimization.iterations
    model, counts = original.with_sh_degree(degree).copy(), []
    photos = photographed(site, block, model) if steps else None
    cameras = training_cameras(site, block, original) if site.streamed or not photos else []
    store = torch.device("cpu") if settings.scene.data_device == "cpu" else site.device
    for level, count in enumerate(shares["counts"][block]):
        seen = _from_afar(site, cameras, level, count)
        if photos and not (site.streamed and level):
            views: Views = photos
        else:
            views = taught(original, site.load(HALO, block).with_sh_degree(degree), seen, store)
        options = replace(settings.merge, keep=None, target_points=min(count, len(model)))
        patches = 1 if views is photos else math.ceil(len(original) / PATCH_ROWS)
        model = _merged(site, model, views, options, patches * steps, views is photos)
        site.store.put(f"level{level}/{block}", model)
        counts.append(len(model))
        if site.streamed:
            packed = pack(
                *(model, Renders(model, seen, store), "sog", site.setup),
                replace(settings.optimization, random_background=True),
                shares["bytes"] and shares["bytes"][block][level],
                site.effort.pack_iterations,
                **settings.shipping.versions,
            )
            site.store.write(f"level{level}/{block}.sog", packed.data)
            counts[-1] = packed.count
    return {"counts": counts}


def _merged(
    site: Site, model: Gaussians, views: Views, options: MergeOptions, steps: int, photos: bool = False
) -> Gaussians:
    """Takes over `model`."""
    optimization = replace(site.settings.optimization, iterations=steps)
    if not photos:
        rates: dict = {
            name: rate for name, rate in position_rates(model, views).items() if name not in site.given
        }
        options = replace(
            options, position_lr_by_size=rates.pop("position_lr_by_size", options.position_lr_by_size)
        )
        optimization = replace(
            optimization, **rates, random_background=optimization.random_background or bool(site.photos)
        )
    options = options if steps else replace(options, merge_rounds=1)
    loop = start_merging(model, views, options, optimization, site.setup)
    while not loop.done:
        loop.advance(loop.total_steps)
    return loop.gaussians


def _from_afar(site: Site, cameras: Sequence[Camera], level: int, count: int) -> list[Camera]:
    """The views of a streamed level: as small as its distance makes the block."""
    least = math.isqrt(PIXELS_EACH * count)
    shrink = LEVEL_DISTANCE**level if site.streamed else 1
    return [c.within(max(max(c.width, c.height) // shrink, least, 32)) for c in cameras]


def _score(site: Site, block: int) -> Record:
    """The quality of the input and of each level as it is shipped; None where no photo shows the block."""
    original, counts = site.load(INPUT, block), site.result("merge", block)["counts"]
    kinds, background = [f"shipped{level}" for level in range(len(counts))], site.setup.background
    if site.photos:
        scene = site.in_place(INPUT, block)[0]
        views = on_own_pixels(photos_of(site.photos.scored, original, SCORED_VIEWS), scene, len(original))
        if not views.cameras:
            return {"before": None, "levels": [None] * len(kinds)}
        before = evaluate(scene, views, background)
        levels = [evaluate(site.in_place(kind, block)[0], views, background) for kind in kinds]
    else:
        cameras = placed(
            site, block, original, SCORED_VIEWS, side_for(original), np.random.default_rng(block)
        )
        sets = [
            Renders(original, _from_afar(site, cameras, *level), site.device) for level in enumerate(counts)
        ]
        before, views = evaluate(original, sets[0], background), sets[0]
        levels = [evaluate(site.load(k, block), v, background) for k, v in zip(kinds, sets, strict=True)]
    return {"before": asdict(before), "levels": list(map(asdict, levels)), "views": len(views.cameras)}


PHASES: dict[str, Callable[[Site, int], Record]] = {
    "draft": _draft,
    "survey": _survey,
    "merge": _merge,
    "score": _score,
}
