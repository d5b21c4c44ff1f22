"""A sweep from its file to its tables."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from splatmerge.options.parser import Configuration
from splatmerge.options.sweep import SlurmOptions, SweepOptions
from splatmerge.sweeps import tables
from splatmerge.sweeps.job import RESULT, Job
from splatmerge.sweeps.plan import absolute, kept_defaults, plan_jobs
from splatmerge.sweeps.results import result_rows
from splatmerge.sweeps.survey import write_survey
from splatmerge.sweeps.sweep_file import find_sweep_file, read_grid
from splatmerge.utils.atomic import write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.signals import SIGNAL_STATUS, deferred_stop
from splatmerge.utils.version import identity
from splatmerge.workers.local import local_slots, run_locally
from splatmerge.workers.orders import LOG
from splatmerge.workers.slurm import make_executor, run_on_slurm

PLOTS = ("results.pdf", "results.png")
PLOT_FOLDER, SURVEY_FOLDER = "plots", "survey"


def sweep(config: Configuration) -> int:
    """Run what is not finished, then write the results. Returns the exit status."""
    path = find_sweep_file(config[SweepOptions].file)
    grid = read_grid(path)
    config = config.with_stored(grid.sweep_options, path)
    options = config[SweepOptions]
    output = absolute(options.output or f"output/{path.stem}")
    jobs = plan_jobs(grid, options, output)
    _refuse_changes(jobs)
    _refuse_other_inputs([job for job in jobs if not job.needs and "train" not in job.commands])
    to_do = [job for job in jobs if job.is_due()]
    if options.dry_run:
        for job in to_do:
            log.info("\n".join([f"# {job.name}", *job.shell_lines()]))
        log.info(f"# {len(to_do)} of {len(jobs)} runs are still to do.")
        return 0
    log.info(f"{len(to_do)} of {len(jobs)} runs are still to do, in {output}")
    if kept := kept_defaults(output):
        values = ", ".join(f"{name} {value}" for name, value in kept.items())
        log.info(f"The sweep keeps the defaults that it began with: {values}. A new folder takes today's.")
    if to_do and (signal_number := _run(to_do, config, output)):
        log.warning("Stopped. The same command goes on from here.")
        return SIGNAL_STATUS + signal_number
    _refuse_other_inputs(jobs)  # now also those whose input has just been trained anew
    write_results(jobs, grid.all_axes, output)
    _warn_of_unlike_results(jobs)
    if failed := [job for job in jobs if job.result() is None]:
        lines = [f"{len(failed)} of {len(jobs)} runs did not finish. The same command tries them again."]
        raise UserError("\n".join(lines + [f"{job.folder / LOG}: {job.last_words()}" for job in failed]))
    return 0


def _run(jobs: Sequence[Job], config: Configuration, output: Path) -> int | None:
    """Returns the number of the signal that stopped it, if one did."""
    options = config[SweepOptions]
    if options.slurm:
        run = partial(run_on_slurm, jobs, make_executor(output, config[SlurmOptions], options.device))
    else:
        run = partial(run_locally, jobs, local_slots(options))
    if not options.skip_lpips:
        from splatmerge.evaluation.lpips import load_lpips  # here, as it imports torch

        load_lpips(options.vgg_weights)  # the download, or its failure, comes once: the jobs may be offline
    for job in jobs:
        job.write_orders()
    with deferred_stop() as stop:
        run(stop)
    return stop.signal_number


def _refuse_changes(jobs: Sequence[Job]) -> None:
    """Runs in one table must compare, so options stay as they were, be they given or defaults."""
    for job in jobs:
        if changes := job.changes():
            listed = ", ".join(
                f"{name} ({'not set' if was is None else was}, now {'not set' if now is None else now})"
                for name, (was, now) in changes.items()
            )
            raise UserError(
                f"{job.folder} holds a run with other values of {listed}. Give the earlier values in the "
                "sweep file, remove that folder, or choose another output folder with -o."
            )
    # Not an error: the edit may only have added the next function to try.
    if edited := [job for job in jobs if job.edited_code()]:
        files = ", ".join(sorted({file for job in edited for file in job.edited_code()}))
        log.warning(
            f"{files} has been edited since {len(edited)} of the runs began, such as {edited[0].folder}. "
            "They are kept. If their function now does something else, remove their folders."
        )


def _refuse_other_inputs(jobs: Sequence[Job]) -> None:
    if stale := [job for job in jobs if job.has_other_input()]:
        raise UserError(
            f"{stale[0].model} is not the model that it was when {len(stale)} of the runs were made, such as "
            f"{stale[0].folder}. Restore it, remove their folders, or choose another output folder with -o."
        )


def _warn_of_unlike_results(jobs: Sequence[Job]) -> None:
    results = [(job, result) for job in jobs if (result := job.result())]
    if others := sum(not identity().items() <= r.items() for _, r in results):
        log.warning(
            f"{others} of the {len(results)} results are from another version, commit or edit of splatmerge; "
            f"runs.csv says which. Remove a run's {RESULT} to score it again, or its folder to run it again."
        )
    for job, result in (pair for pair in results if pair[0].is_baseline or pair[0].setting is None):
        seen = ["It was trained on the test views, so its scores are too high."]
        for text in job.rendering_warnings() + seen * bool(result.get("saw_test_views")):
            log.warning(f"For {job.name}: {text}")
    images: dict[str, set[str]] = {}
    for job, result in results:
        images.setdefault(job.scene, set()).update(filter(None, [result.get("test_images")]))
    if scenes := [scene for scene, kinds in images.items() if len(kinds) > 1]:
        log.warning(
            f"The rows of {', '.join(scenes)} were scored on different test images, and cannot be compared; "
            "see test_images in runs.csv. Give resolution, images and white_background under `common`."
        )


def write_results(jobs: Sequence[Job], axes: Sequence[str], output: Path) -> None:
    from splatmerge.sweeps import plot  # here, so that a dry run does not wait for matplotlib

    rows = result_rows(jobs)
    write_text(output / "runs.csv", tables.runs_csv(jobs, axes))
    write_text(output / "results.csv", tables.results_csv(rows, axes))
    write_text(output / "results.md", tables.markdown(rows))
    write_text(output / "results.tex", tables.latex(rows))
    if any(row.runs for row in rows):
        write_survey(jobs, output / SURVEY_FOLDER)
        plot.write_plots(rows, [output / name for name in PLOTS])
        plot.write_each_plot(rows, output / PLOT_FOLDER)
        log.info(f"\n{tables.plain_text(rows)}\n\nThe tables and the plots are in {output}")
