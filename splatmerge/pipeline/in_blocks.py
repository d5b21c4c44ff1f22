"""A scene that is too large or too wide to merge whole: when it goes in blocks, and its files and figures."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from splatmerge.blocks import cutting
from splatmerge.blocks.blocked_scene import INPUT, BlockedScene
from splatmerge.blocks.figures import by_block, shipped_count
from splatmerge.blocks.layers import Showing, renders
from splatmerge.blocks.lineages import scene_events
from splatmerge.blocks.phases import PHASES
from splatmerge.blocks.planning import OVERHEADS
from splatmerge.blocks.sights import SCENE
from splatmerge.options.blocks import WorkerOptions
from splatmerge.options.train import MERGE
from splatmerge.pipeline.block_merge import KEPT_SAMPLE, BlockMerge
from splatmerge.pipeline.job import Job, Output
from splatmerge.pipeline.models import Input
from splatmerge.pipeline.scoring import job_lpips
from splatmerge.pipeline.task import Drawing, History, Level, Observer, Outcome, Task, level_iteration
from splatmerge.publishing.targets import Target
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io import open_model
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.row_order import written_rows
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import begin_phase

WHOLE_OPTIONS = ("min_psnr", "max_psnr_drop", "fit_field", "merge_points_num", "depths")  # need one loop


def wants_blocks(job: Job, source: Input) -> bool:
    """Whether a merge goes in blocks: because it is told to, or the scene is too large or too wide."""
    given, pieces, obstacle = job.given, source.pieces, _obstacle(job, source)
    if job.output.streamed or given.get("blocks", 0) > 1:
        if obstacle:
            raise UserError(
                f"{'Streamed levels are' if job.output.streamed else 'With --blocks a scene is'} made block "
                f"by block, which does not go with {obstacle}."
            )
        return True
    device = choose_device(given.get("device", "auto"))
    large = pieces.rows > cutting.whole_rows(pieces.like.in_torch(), device)
    wide = not (large or job.scene) and cutting.is_wide(pieces.sample(KEPT_SAMPLE).in_torch(), pieces.rows)
    if (large or wide) and "blocks" not in given:
        if not obstacle:
            return True
        log.warning(f"This scene is best merged in blocks, but {obstacle} needs it whole.")
    for name, default in vars(WorkerOptions()).items():
        if given.get(name, default) != default:
            raise UserError(
                f"--{name} shares out blocks, and this scene is merged whole. Leave it out, or give --blocks."
            )
    return False


def _obstacle(job: Job, source: Input) -> str | None:
    """What in the job needs the whole model, if anything does."""
    given, like, file = job.given, source.pieces.like, source.provenance.file
    for name in WHOLE_OPTIONS:
        if given.get(name, (default := MERGE.options[name].default)) != default:
            return f"--{name}"
    if given.get("merge_interval") and not given.keys() & {"keep", "target_points", "max_bytes"}:
        return "--merge_interval with no count to reach"
    if like.field or (file and file.colourless) or given.get("method", "sh") != "sh":
        return "a colour field"
    if given.get("primitive", like.primitive.name) != like.primitive.name:
        return "a change of --primitive"
    if job.scene and given.get("train_test_exp", source.provenance.settings.get("train_test_exp")):
        return "exposure compensation (--no_train_test_exp goes without it)"
    return None


def merge_in_blocks(job: Job, source: Input, observers: Sequence[Observer]) -> Outcome:
    """Cut, merge, write and score. Observers see no steps, and the input's figures only at the end."""
    merge, file = BlockMerge(job, source, job.host(job)), source.provenance.file
    request = {name: value for name, value in merge.settings.values.items() if name not in merge.unsettled}
    request["placing"] = merge.placement.matrix.round(9).tolist()  # as another machine would find it
    with merge.host.store(request | vars(job.tidy), file.path if file else None) as store:
        merge.prepare(store)
        history = History(input_saw_test_views=source.provenance.saw_test_views)
        task = Task(merge.settings, merge.sample, merge.split(merge.sample), source.provenance, history)
        task.unsettled, task.stopwatch, task.placement = merge.unsettled, merge.stopwatch, merge.placement
        with task.stopwatch.paused():
            task.lpips = job_lpips(merge.blocked.photos, merge.settings, merge.blocked.device)
        for observer in observers:
            observer.loaded(task, _drawing(merge.blocked, INPUT))
        for observer in observers:
            observer.started(task)
        if merge.settings.merge.trace_pairs:
            log.warning("--trace_pairs has no effect on a merge in blocks, where each has its own rounds.")
        merge.merge()
        begin_phase("save")
        if job.output.streamed:
            levels, streamed = _stream(merge, job.output.streamed)
        else:
            levels, streamed = [_deliver(merge, task, level, job.output) for level in merge.levels], None
        outcome = _scored(merge, task, levels, streamed)
        for observer in observers:
            observer.finished(outcome)
    return outcome


def _drawing(blocked: BlockedScene, kind: str, show: Showing | None = None) -> Drawing:
    return lambda cameras, background: list(renders(blocked, kind, cameras, background, show))


def _in_viewers(blocked: BlockedScene, kind: str) -> dict[str, Drawing]:
    if (audience := blocked.setup.audience) is None:
        return {}
    return {
        v.name: _drawing(blocked, kind, partial(v.shown, suffix=audience.suffix)) for v in audience.viewers
    }


def _deliver(merge: BlockMerge, task: Task, number: int, output: Output) -> Level:
    """Write a level's files, and read back the one to ship: the first format's, or else the plain model."""
    level, pieces = Level((number + 1) * task.settings.optimization.iterations, {}), merge.level(number)
    iteration, shipped, placed = level_iteration(level.step, number), None, merge.placement.of_pieces(pieces)
    merged = level.lineage = merge.lineage(number) if output.keeps_destinations else None
    level.events = scene_events(merge.blocked, merge.blocked.finished(number))
    with task.stopwatch.phase("saving"):
        if model := output.save(task, pieces, iteration):
            level.files = {"model": output.name(model), "exports": {}}
            if merged:
                output.save_destination(task, model, merged)
    for suffix in dict.fromkeys(task.settings.merge_run.export):
        paths = output.paths(task, iteration, suffix, pieces.rows)
        if not paths:
            packed = merge.packed(number, suffix)
            level.gaussians, level.packed = packed.gaussians, (suffix, packed.data)
            level.descends(merged.then(packed.lineage) if merged else None)
            break
        packing = _write(merge, number, suffix, paths, output)
        if lineage := merged and (
            merged.then(packing) if packing else merged.moved(written_rows(placed, suffix))
        ):
            output.save_destination(task, paths[0], lineage)
        if not shipped:
            shipped, level.lineage = paths[-1], lineage
            if packing and level.events is not None:
                level.events = Counter(level.events) + packing.events
        if model:
            size = paths[-1].stat().st_size
            level.files["exports"][suffix] = {"path": output.name(paths[-1]), "bytes": size}
    with task.stopwatch.phase("saving"):
        if path := shipped or model:
            level.figures["bytes"], level.files["shipped"] = path.stat().st_size, output.name(path)
            with open_model(path) as file:
                pieces = file.pieces.map(lambda piece: merge.placement.undone(piece, merge.sample.origin))
                merge.read_back(number, pieces, in_order=not (shipped and merge.packs_whole))
        else:
            level.gaussians = level.gaussians or pieces.joined()
            level.figures["bytes"] = len(level.packed[1]) if level.packed else 0
            in_order = not (level.packed and merge.packs_whole)
            merge.read_back(number, Pieces.of(level.gaussians), in_order)
    return level


def _write(
    merge: BlockMerge, number: int, suffix: str, paths: Sequence[Path], output: Output
) -> Lineage | None:
    """Returns the lineage of the file's rows from the level's, if they were packed and not just converted."""
    packed = merge.packed(number, suffix) if merge.packs_whole else None
    with merge.stopwatch.phase("saving"):
        if packed is None:
            placed = merge.placement.of_pieces(merge.level(number))
            output.convert(paths[0], placed, merge.settings.shipping.versions)
        else:
            output.write(paths[0], packed.data)
        for path in paths[1:]:
            with paths[0].open("rb") as first, atomic_write(path) as file:
                shutil.copyfileobj(first, file)
    return packed.lineage if packed else None


def _stream(merge: BlockMerge, target: Target) -> tuple[list[Level], Level]:
    """Write a leaf for each block. Returns the levels, and the name and size of them all together."""
    steps = merge.settings.optimization.iterations
    levels = [Level((n + 1) * steps, {"bytes": 0}, {"model": f"level {n}"}) for n in merge.levels]
    with merge.stopwatch.phase("saving"), target.leaves(len(levels)) as out:
        for block in merge.blocked.blocks:
            chunks = merge.chunks(block)
            if block == merge.blocked.plan.cut.sky:
                out.set_environment(chunks[0])
            else:
                out.add_leaf(chunks)
            for level, chunk in zip(levels, chunks, strict=False):
                level.figures["bytes"] += OVERHEADS[target.suffix].size(chunk)
    return levels, Level(levels[-1].step, {"bytes": out.size}, {"shipped": target.path.name})


def _scored(merge: BlockMerge, task: Task, levels: list[Level], streamed: Level | None) -> Outcome:
    """Score every level. The result is the last, or of those that stream the finest with the bytes of all."""
    (before, *qualities), scored = merge.score(task.lpips)
    blocked, history = merge.blocked, task.history
    history.before = {"points": sum(blocked.plan.sizes), "bytes": task.provenance.size} | asdict(before)
    for number, level in enumerate(levels):
        level.figures |= {"points": shipped_count(blocked, number), **asdict(qualities[number])}
        if len(levels) > 1:
            task.note_level(level)
    task.note_costs()
    result, number = levels[-1], len(levels) - 1
    if streamed is not None:
        result = replace(streamed, figures=levels[0].figures | streamed.figures)
        number, result.events = 0, scene_events(blocked, blocked.finished(0))
    details = by_block(blocked, number)
    if placed := blocked.store.record(SCENE):
        details["seen_share"] = placed["seen_share"]
    notes = [blocked.store.record(f"{phase}/{block}") or {} for phase in PHASES for block in blocked.blocks]
    if on_gpu := [note for note in notes if "device" in note]:
        details["device"] = on_gpu[-1]["device"]
        details["peak_gpu_bytes"] = max(note["peak_gpu_bytes"] for note in on_gpu)
    records = [{"kind": "block"} | row for row in details["blocks"]]
    kind = f"shipped{number}"
    return Outcome(
        task, levels, result, _drawing(blocked, kind), scored, records, details, _in_viewers(blocked, kind)
    )
