"""The jobs on one block. Each depends only on earlier phases, so blocks may go in any order and place.

Those IN_TURN also depend on the blocks before them.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import torch

from splatmerge.blocks.blocked_scene import INPUT, BlockedScene
from splatmerge.blocks.cutting import PATCH_ROWS
from splatmerge.blocks.planning import worth_curve
from splatmerge.blocks.reducing import draft, merge, pack_levels, tune_with_neighbours
from splatmerge.blocks.sights import pixel_mask, sights_of
from splatmerge.blocks.store import Record
from splatmerge.blocks.views import (
    cameras_for_level,
    on_own_pixels,
    photo_views,
    photos_of,
    scored_cameras,
    seeing,
    training_cameras,
)
from splatmerge.evaluation.quality import evaluate
from splatmerge.evaluation.renders import Renders
from splatmerge.kernels.rasterizer import add_scores
from splatmerge.merging.score import COLUMNS
from splatmerge.merging.unseen import EVENING, evened, unseen_scores
from splatmerge.photo_free.viewpoints import layout_of
from splatmerge.rendering import activate
from splatmerge.scene.cameras import evenly, pixel_count
from splatmerge.scene.gaussians import joined
from splatmerge.scene.views import sample_views
from splatmerge.training.merge_stage import GREY
from splatmerge.utils.command import explain, warnings_only
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import progress_bar

CPU_THREADS = 4  # for a block on a CPU, on any machine: sums are rounded by the number of threads
SURVEY_VIEWS = 32  # for each patch, at most: a block's ranking is far steadier than any one score
SURVEY_PHOTOS = 64  # likewise, for a block
SCORED_VIEWS = 8  # for each patch, or photos for a block


def _survey(blocked: BlockedScene, block: int) -> Record:
    """What each of the block's Gaussians is worth, in units that all blocks share.

    That is its squared error in all the views of the capture's cameras.
    """
    if blocked.places_views:
        return _weigh(blocked, block)
    scene = model = blocked.load(INPUT, block)
    if views := photo_views(blocked, block, model):
        scene, cameras = joined((model, views.surroundings)), evenly(views.cameras, SURVEY_PHOTOS)
    else:
        cameras = training_cameras(blocked, block, model, SURVEY_VIEWS)
    sums, splats = torch.zeros(len(scene), 2, device=blocked.device), activate(scene)
    for camera in cameras:
        add_scores(sums, splats, camera, scene.settings(blocked.setup.background if views else GREY))
    weight = len(seeing(blocked.known, layout_of(model)))
    pixels = sum(camera.width * camera.height for camera in cameras)
    return {"curve": worth_curve(sums[: len(model), COLUMNS["removal"]].nan_to_num(0, 0) * (weight / pixels))}


def _weigh(blocked: BlockedScene, block: int) -> Record:
    """Like `_survey`, from placed views, and evened out as a merge whole does with those."""
    model = blocked.load(INPUT, block)
    sights = sights_of(blocked.store, "train", block).thinned(
        SURVEY_VIEWS * math.ceil(len(model) / PATCH_ROWS)
    )
    seen, splats = model.means.new_zeros(len(model)), activate(model)
    tiles = torch.from_numpy(sights.clear).to(blocked.device)
    for camera, weight, clear in zip(sights.cameras, sights.weights.tolist(), tiles, strict=True):
        sums = seen.new_zeros(len(model), 2)
        add_scores(sums, splats, camera, model.settings(GREY), pixel_mask(clear, camera))
        seen += sums[:, COLUMNS["sensitivity"]].nan_to_num(0, 0) * (weight / pixel_count([camera]))
    usual = seen.sqrt().mean().square()
    worths = evened(model.means, (seen / seen.mean()).nan_to_num(0), unseen_scores(model, sights.cameras))
    return {"curve": worth_curve(worths * usual ** (1 - EVENING))}


def _score(blocked: BlockedScene, block: int) -> Record:
    """The figures of the input and of each level as it is shipped; only counts if no photo shows them."""
    original = blocked.drawn(INPUT, blocked.load(INPUT, block))
    counts, background = blocked.counts(block), blocked.setup.background
    shipped = [f"shipped{level}" for level in range(len(counts))]
    rows = [{"points": len(blocked.load(kind, block))} for kind in (INPUT, *shipped)]
    if blocked.photos:
        views = on_own_pixels(
            photos_of(blocked.photos.scored, original, SCORED_VIEWS), *blocked.in_place(INPUT, block)
        )
        kinds = (INPUT, *shipped) if views.cameras else ()
        qualities = [
            evaluate(blocked.drawn(kind, blocked.in_place(kind, block)[0]), views, background)
            for kind in kinds
        ]
    else:
        cameras = scored_cameras(blocked, block, original, SCORED_VIEWS)
        sets = [
            Renders(original, cameras_for_level(blocked, cameras, *level), blocked.device)
            for level in enumerate(counts)
        ]
        views = sets[0]
        qualities = [evaluate(original, sample_views(views, 1), background)]  # it differs by rounding alone
        qualities += [
            evaluate(blocked.drawn(k, blocked.load(k, block)), own, background)
            for k, own in zip(shipped, sets, strict=True)
        ]
    for row, quality in zip(rows, qualities, strict=False):
        row |= asdict(quality)
    return {"before": rows[0], "levels": rows[1:]}


PHASES: dict[str, Callable[[BlockedScene, int], Record]] = {
    "draft": draft,
    "survey": _survey,
    "merge": merge,
    "heal": tune_with_neighbours,
    "pack": pack_levels,
    "score": _score,
}
IN_TURN = ("heal",)


def run_here(blocked: BlockedScene, phase: str, blocks: Sequence[int] | None = None) -> None:
    """Take the unfinished blocks one after another. A job's record is written last, and marks it as done."""
    blocks = blocked.blocks if blocks is None else blocks
    due = blocked.unfinished(phase, blocks)
    with progress_bar(phase, len(blocks), unit="block", initial=len(blocks) - len(due)) as bar:
        for block in due:
            start = time.perf_counter()
            try:
                with warnings_only(), torch.no_grad(), _same_threads(blocked.device):
                    record = PHASES[phase](blocked, block)
            except Exception as error:
                failure = f"The {phase} of {blocked.name(block)} failed."
                if (cause := explain(error)) is not None:
                    raise UserError(f"{failure} {cause}") from error
                error.add_note(failure)
                raise
            if blocked.device.type == "cuda":
                record["peak_gpu_bytes"] = torch.cuda.max_memory_allocated(blocked.device)
                record["device"] = torch.cuda.get_device_name(blocked.device)
            blocked.store.note(f"{phase}/{block}", record | {"seconds": time.perf_counter() - start})
            bar.update()


@contextmanager
def _same_threads(device: torch.device) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(CPU_THREADS if device.type == "cpu" else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
