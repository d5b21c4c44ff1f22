"""splatmerge shrink: a model file in, a smaller one out."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from splatmerge.cli.shrink_folder import note_model, pairs_in, sizes_of, table
from splatmerge.options.merge import MergeOptions
from splatmerge.options.parser import Configuration
from splatmerge.options.pipeline import ANY_VIEWER
from splatmerge.options.publishing import PlacingOptions, PublishingOptions
from splatmerge.options.shipping import TidyOptions
from splatmerge.options.train import MERGE, ShrinkOptions
from splatmerge.pipeline.audiences import default_viewer
from splatmerge.pipeline.job import Job
from splatmerge.pipeline.models import as_path
from splatmerge.pipeline.resolving import check_early
from splatmerge.pipeline.run import run
from splatmerge.pipeline.scenes import Scene
from splatmerge.publishing.targets import kind_of, target_of
from splatmerge.rendering.viewers import REFERENCE, VIEWERS
from splatmerge.runs.folder import BLOCKS
from splatmerge.runs.journal import Journal
from splatmerge.runs.outputs import FileOutput
from splatmerge.runs.receipts import Receipt
from splatmerge.runs.report.report import Report
from splatmerge.runs.summary import closing_table, summary_of
from splatmerge.scene.model_io.formats import find_format
from splatmerge.scene.model_io.leaves import claim_model
from splatmerge.scene.model_io.streamed import INDEX
from splatmerge.scene.primitives import GAUSSIAN
from splatmerge.training.loop import Record
from splatmerge.utils.atomic import claim
from splatmerge.utils.command import USER_ERROR_STATUS, explain
from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import require_no_input
from splatmerge.utils.log import log
from splatmerge.utils.progress import WholeJob, whole_job
from splatmerge.workers.blocks import Workers

WRITTEN = "written"  # among the blocks: the receipt of a file that has yet to be scored


def shrink(config: Configuration) -> int:
    with whole_job() as progress:
        status = _shrink(config, progress)
    log.info(progress.closing_line())
    return status


def _shrink(config: Configuration, progress: WholeJob) -> int:
    options, tidy, photos = config[ShrinkOptions], config[TidyOptions], bool(config.values["source_path"])
    source, target = as_path(options.source), as_path(options.target)
    given = {name: value for name, value in config.chosen.items() if name in MERGE.options}
    kind = kind_of(target)
    streams = kind is not None and kind.streams
    if config[MergeOptions].level_count > 1 and not streams:
        raise UserError(
            "shrink writes one file for a model, so give --keep or --target_points one value. "
            f"For levels of detail, write {target.parent / INDEX}."
        )
    if options.destination and streams:
        raise UserError("--destination names the rows of one file, and streamed levels have many files.")
    check_early(MERGE, given, photos)
    if photos and (tidy.box or tidy.sphere):
        raise UserError(
            "The photos show what --box and --sphere cut away, and training would smear the rest over it. "
            "Leave out -s; --cameras FILE keeps the capture's views."
        )
    job = Job(MERGE, given, source, Scene() if photos else None, hints=config.hints, tidy=tidy)
    job = replace(job, placing=config[PlacingOptions])
    if source.is_dir() and kind is None:
        return _shrink_folder(source, target, job, config, progress)
    if "format" in config.given and options.format != target_of(target, config[PublishingOptions]).suffix:
        raise UserError(
            f"{target} is not a name for --format {options.format}. For one file, the suffix is enough."
        )
    job = _job_for(source, target, job, config)
    _shrink_file(job, target, config, Receipt(job, work_folder(target) / WRITTEN))
    return 0


def _shrink_folder(source: Path, target: Path, job: Job, config: Configuration, progress: WholeJob) -> int:
    pairs, rows = pairs_in(source, target, config.values["format"]), []
    for number, (file, out) in enumerate(pairs, 1):
        log.info(f"[{number}/{len(pairs)}] {file}")
        progress.next_input(len(pairs) / number - 1)
        row: Record = {"name": str(out.relative_to(target))}
        try:
            row |= _shrink_unless_done(file, out, job, config)
        except (UserError, OSError, RuntimeError) as error:
            if (message := explain(error)) is None:
                raise
            log.error(message)
            row["problem"] = message
        rows.append(row)
    log.info(table(rows))
    return USER_ERROR_STATUS if any("problem" in row for row in rows) else 0


def _job_for(source: Path, path: Path, job: Job, config: Configuration) -> Job:
    note_model(source)
    target = target_of(path, config[PublishingOptions])
    given = {**job.given, **find_format(target.suffix).required_options, **target.required_options}
    if target.viewer and default_viewer(given, GAUSSIAN) == ANY_VIEWER:
        given.setdefault("viewer", target.viewer)
    if target.viewer and given.get("viewer") not in (None, target.viewer, ANY_VIEWER, REFERENCE.name):
        raise UserError(f"{path} is drawn by {VIEWERS[target.viewer].title}. Leave out --viewer.")
    if budget := given.get("max_bytes"):
        given["max_bytes"] = target.room(budget)
    output = FileOutput(target, _beside(path, config[ShrinkOptions]).get("destination"))
    return replace(job, given=given | {"model_path": str(path)}, model=source, output=output)


def _shrink_unless_done(source: Path, target: Path, job: Job, config: Configuration) -> Record:
    """One model of a folder. Returns its summary, or the sizes of a result that this very job has made."""
    job = _job_for(source, target, job, config)
    options, receipt = config[ShrinkOptions], Receipt(job, target.with_name(f".{target.name}.receipt"))
    if target.is_file() and not options.overwrite:
        require_no_input(target)
        if objection := receipt.objection(target):
            raise UserError(f"{target} {objection}. Remove it, or add --overwrite.")
        if not work_folder(target).exists() and all(map(Path.exists, _beside(target, options).values())):
            return sizes_of(source, target, job.hints)
    receipt.begin()
    return _shrink_file(job, target, config, receipt)


def _shrink_file(job: Job, target: Path, config: Configuration, receipt: Receipt) -> Record:
    """Make `target`, and return the summary. Unasked, it replaces only what this very job has written."""
    options = config[ShrinkOptions]
    beside = _beside(target, options)
    may_replace = options.overwrite or receipt.objection(target) is None

    def host(_: Job) -> Workers:
        return Workers(config, work_folder(target), True, receipt.begin())

    with claim_model(target, may_replace, receipt.write), ExitStack() as claims:
        for path in beside.values():
            claims.enter_context(claim(path, options.overwrite))
        job = replace(job, host=host)
        summary = summary_of(run(job, [Journal(Report(beside["report"]))] if options.report else []))
    if job.scene is None and job.tidy != TidyOptions():
        log.info("The agreement is with the input as tidied.")
    log.info(f"{closing_table(summary)}\nSaved {target}")
    if "levels" in summary:
        far = "" if job.scene else ", and each level is scored from the distance that it is made for"
        log.info(f"After has the finest level's Gaussians and quality with the bytes of all{far}.")
    return summary


def work_folder(target: Path) -> Path:
    """Where the blocks of a shrink wait. While it is there, the command has not finished."""
    return target.with_name(f".{target.name}.{BLOCKS}")


def _beside(target: Path, options: ShrinkOptions) -> dict[str, Path]:
    """The other files that are asked for, by option."""
    endings = {"report": "html", "destination": "destination.npy"}
    return {name: Path(f"{target}.{ending}") for name, ending in endings.items() if getattr(options, name)}
