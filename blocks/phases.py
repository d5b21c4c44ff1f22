"""The jobs on one block. Each depends only on earlier phases, so blocks may go in any order and place.

Those IN_TURN also depend on the blocks before them.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np
import torch

from splatmerge.blocks.reducing import draft, heal, merge, pack_levels
from splatmerge.blocks.sharing import worth_curve
from splatmerge.blocks.site import INPUT, Site
from splatmerge.blocks.store import Record
from splatmerge.blocks.views import (
    from_afar,
    on_own_pixels,
    photographed,
    photos_of,
    placed,
    seeing,
    training_cameras,
)
from splatmerge.evaluation.quality import evaluate
from splatmerge.evaluation.renders import Renders
from splatmerge.gaussian_renderer import activate
from splatmerge.merging.score import COLUMNS
from splatmerge.photo_free.scoring_views import side_for
from splatmerge.scene.cameras import evenly
from splatmerge.scene.gaussians import joined
from splatmerge.scene.views import spread
from splatmerge.submodules.rasterizer import add_scores
from splatmerge.training.merge_stage import GREY
from splatmerge.utils.command import explain, hushed
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import progress_bar

SURVEY_VIEWS = 32  # for each patch, at most: a block's ranking is far steadier than any one score
SURVEY_PHOTOS = 64  # likewise, for a block
SCORED_VIEWS = 8  # for each patch, or photos for a block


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


def _score(site: Site, block: int) -> Record:
    """The figures of the input and of each level as it is shipped; only counts if no photo shows them."""
    original, counts, background = site.load(INPUT, block), site.counts(block), site.setup.background
    shipped = [f"shipped{level}" for level in range(len(counts))]
    rows = [{"points": len(site.load(kind, block))} for kind in (INPUT, *shipped)]
    if site.photos:
        views = on_own_pixels(
            photos_of(site.photos.scored, original, SCORED_VIEWS), *site.in_place(INPUT, block)
        )
        kinds = (INPUT, *shipped) if views.cameras else ()
        qualities = [evaluate(site.in_place(kind, block)[0], views, background) for kind in kinds]
    else:
        cameras = placed(site, block, original, SCORED_VIEWS, side_for(original), np.random.default_rng(0))
        sets = [
            Renders(original, from_afar(site, cameras, *level), site.device) for level in enumerate(counts)
        ]
        views = sets[0]
        qualities = [evaluate(original, spread(views, 1), background)]  # it differs by rounding alone
        qualities += [
            evaluate(site.load(k, block), own, background) for k, own in zip(shipped, sets, strict=True)
        ]
    for row, quality in zip(rows, qualities, strict=False):
        row |= asdict(quality)
    return {"before": rows[0], "levels": rows[1:], "views": len(views.cameras)}


PHASES: dict[str, Callable[[Site, int], Record]] = {
    "draft": draft,
    "survey": _survey,
    "merge": merge,
    "heal": heal,
    "pack": pack_levels,
    "score": _score,
}
IN_TURN = ("heal",)


def run_here(site: Site, phase: str, blocks: Sequence[int] | None = None) -> None:
    """Take the unfinished blocks one after another. A job's record is written last, and marks it as done."""
    blocks = site.blocks if blocks is None else blocks
    due = site.unfinished(phase, blocks)
    with progress_bar(phase, len(blocks), unit="block", initial=len(blocks) - len(due)) as bar:
        for block in due:
            start = time.perf_counter()
            try:
                with hushed(), torch.no_grad():
                    record = PHASES[phase](site, block)
            except Exception as error:
                failure = f"The {phase} of {site.name(block)} failed."
                if (cause := explain(error)) is not None:
                    raise UserError(f"{failure} {cause}") from error
                error.add_note(failure)
                raise
            if site.device.type == "cuda":
                record["peak_gpu_bytes"] = torch.cuda.max_memory_allocated(site.device)
                record["device"] = torch.cuda.get_device_name(site.device)
            site.store.note(f"{phase}/{block}", record | {"seconds": time.perf_counter() - start})
            bar.update()
