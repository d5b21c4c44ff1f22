"""Working on a model that is held whole: its steps, and each level packed, written and scored."""

from collections.abc import Sequence
from dataclasses import asdict

from splatmerge.pipeline.audiences import audience_of
from splatmerge.pipeline.job import Output
from splatmerge.pipeline.scoring import counted_views, drawing, figures_of, shipped_quality, surface_after
from splatmerge.pipeline.screen_filter import as_fitted
from splatmerge.pipeline.shipping import ship
from splatmerge.pipeline.task import Drawing, Level, Observer, Outcome, Task, level_iteration
from splatmerge.rendering.audience import Audience
from splatmerge.rendering.viewers import Viewer
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import load_model
from splatmerge.training.colour_model import bake_and_compare
from splatmerge.training.loop import Loop, Progress, Record
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import begin_phase, progress_bar


def complete(task: Task, output: Output, observers: Sequence[Observer]) -> Outcome:
    """Take a started task to its end."""
    loop, levels, records = task.loop, [], []
    for observer in observers:
        observer.started(task)
    if loop:
        name = task.settings.command.name
        begin_phase(name)
        with progress_bar(name, loop.total_steps, unit="step", initial=loop.step) as bar:
            while not loop.done:
                progress = _advance(task, loop, observers)
                bar.total = loop.total_steps
                bar.update(progress.step - bar.n, progress.loss, progress.count)
                records += progress.records
                if any(record["kind"] == "level" for record in progress.records):
                    levels.append(_deliver(task, loop.gaussians.copy(), loop.step, output))
                    begin_phase(name)
                for observer in observers:
                    observer.stepped(task, progress)
    last = _deliver(task, loop.gaussians if loop else task.gaussians, loop.step if loop else 0, output)
    task.note_costs()
    assert last.gaussians is not None
    surface = surface_after(task.history.surface, last.gaussians, task.split, task.settings)
    details = {"surface": asdict(surface)} if surface else {}
    audience = _audience(task, last.packed[0] if last.packed else None)
    outcome = Outcome(
        task,
        [*levels, last],
        last,
        drawing(audience.shown(last.gaussians) if audience else last.gaussians, task.settings),
        counted_views(task.split),
        records,
        details,
        _in_viewers(last.gaussians, audience, task) if audience else {},
    )
    for observer in observers:
        observer.finished(outcome)
    return outcome


def _advance(task: Task, loop: Loop, observers: Sequence[Observer]) -> Progress:
    first = loop.step
    until = min(filter(None, [loop.total_steps, *(one.next_stop(first) for one in observers)]), default=0)
    try:
        with task.stopwatch.phase("optimisation"):
            return loop.advance(until)
    except UserError as error:
        if loop.step > first:  # or else it stopped between steps, perhaps half-way through a change of rows
            for observer in observers:
                observer.failed(task, error)
        raise


def _deliver(task: Task, model: Gaussians, step: int, output: Output) -> Level:
    """Save a level and pack it in each format. The first file that can be made is the one to ship."""
    iteration, suffixes = level_iteration(step, len(task.history.levels)), task.settings.merge_run.export
    begin_phase("save")
    model = as_fitted(model, task.settings)
    level = Level(step, {}, gaussians=model)
    level.descends(task.lineage)
    with task.stopwatch.phase("saving"):
        path = output.save(task, model, iteration)
        if path and level.lineage:
            output.save_destination(task, path, level.lineage)
    with task.stopwatch.paused():
        if path:
            file = load_model(path)
            level.gaussians = file.gaussians.rebased(task.split.origin).to(model.device)
            level.figures = _figures(task, level.gaussians, file.size)
            name = output.name(file.path)
            level.files = {"model": name, "saved": level.figures, "exports": {}, "shipped": name}
        elif not suffixes:
            level.figures = _figures(task, model, 0)
    if model.field is not None and suffixes:
        model = _baked(task, model, level)
    for suffix in dict.fromkeys(suffixes):
        try:
            _export(task, model, suffix, iteration, output, level)
        except UserError as error:
            if path is None:
                raise
            task.history.export_problems.append(f"{path.stem}.{suffix}: {error}")  # the saved model remains
    if task.settings.merge.level_count > 1:
        task.note_level(level)
    return level


def _in_viewers(model: Gaussians, audience: Audience, task: Task) -> dict[str, Drawing]:
    def shown_by(viewer: Viewer) -> Drawing:
        return lambda *view: drawing(viewer.shown(model, audience.suffix), task.settings)(*view)

    return {viewer.name: shown_by(viewer) for viewer in audience.viewers}


def _audience(task: Task, suffix: str | None) -> Audience | None:
    """Of an export, or else of the saved model, which is for viewers only if nothing is exported."""
    return audience_of(task.settings, suffix) if suffix or not task.settings.merge_run.export else None


def _figures(task: Task, model: Gaussians, size: int, suffix: str | None = None) -> Record:
    begin_phase("score")
    found = shipped_quality(model, task.split, task.settings, _audience(task, suffix), task.lpips)
    return {"points": len(model)} | asdict(found) | {"bytes": size}


def _export(task: Task, model: Gaussians, suffix: str, iteration: int, output: Output, level: Level) -> None:
    begin_phase("pack")
    with task.stopwatch.phase("packing"):
        shipped = ship(model, suffix, task.split, task.settings, task.placement)
    paths = output.paths(task, iteration, suffix, len(shipped.gaussians))
    lineage = own.then(shipped.lineage) if (own := task.lineage) else None
    with task.stopwatch.phase("saving"):
        sizes = [output.write(path, shipped.data) for path in paths]
        if paths and lineage:
            output.save_destination(task, paths[0], lineage)
    with task.stopwatch.paused():
        figures = _figures(task, shipped.gaussians, max(sizes, default=len(shipped.data)), suffix)
    name = output.name(paths[-1]) if paths else None
    if level.packed is None:
        level.gaussians, level.figures, level.packed = shipped.gaussians, figures, (suffix, shipped.data)
        level.files["shipped"] = name
        level.descends(lineage)
    if "exports" in level.files:
        level.files["exports"][suffix] = {"path": name} | figures
        log.info(f"Exported {paths[-1]} ({figures['bytes']:,} bytes, {figures['psnr']:.2f} dB).")


def _baked(task: Task, model: Gaussians, level: Level) -> Gaussians:
    """With harmonics in place of its colour field, which no shipped format holds."""
    begin_phase("bake")
    with task.stopwatch.phase("baking"):
        baked, agreement = bake_and_compare(model, task.split.train.cameras, task.settings.scene.sh_degree)
    level.files["baked"] = figures_of(baked, task.split, task.settings) | {"agreement": agreement}
    if level.figures:
        change = level.files["baked"]["psnr"] - level.figures["psnr"]
        log.info(f"Baking changes the PSNR by {change:+.2f} dB.")
    return baked
