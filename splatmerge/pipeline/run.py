"""The pipeline: load, resolve, choose views, work, pack, score."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from splatmerge.options.functions import warn_of_unused
from splatmerge.options.train import MERGE
from splatmerge.pipeline.audiences import warn_of_versions
from splatmerge.pipeline.in_blocks import merge_in_blocks, wants_blocks
from splatmerge.pipeline.job import Job
from splatmerge.pipeline.models import Input
from splatmerge.pipeline.preparing import prepare, prepare_resumed
from splatmerge.pipeline.resolving import check_early
from splatmerge.pipeline.scoring import job_lpips
from splatmerge.pipeline.starting import look_at_input, start
from splatmerge.pipeline.task import Observer, Outcome, Task
from splatmerge.pipeline.warm_up import warming_up
from splatmerge.pipeline.whole import complete
from splatmerge.pipeline.workload import time_drawing
from splatmerge.scene.model_io import open_model
from splatmerge.utils.device import choose_device
from splatmerge.utils.progress import begin_phase


@torch.no_grad()
def run(job: Job, observers: Sequence[Observer] = ()) -> Outcome:
    """Carry out a job. Every command, library call and sweep that trains or merges comes through here."""
    given = {**(job.scene.options if job.scene else {}), **job.given}
    job = replace(job, given={name: value for name, value in given.items() if value is not None})
    check_early(job.command, job.given, photos=job.scene is not None)
    warn_of_unused({**job.command.default_values, **job.given})
    if job.resumes:
        task = prepare_resumed(job, job.resumes)
        _add_lpips(task)
    else:
        with ExitStack() as stack:
            source = stack.enter_context(_opened(job))
            if source and job.command is MERGE and not job.only_packs and wants_blocks(job, source):
                return merge_in_blocks(job, source, observers)
            stack.enter_context(warming_up(choose_device(job.given.get("device", "auto"))))
            task = prepare(job, source)
            warn_of_versions(task.settings)
            _add_lpips(task)
            begin_phase("check")
            look_at_input(job, task, source, observers)
            time_drawing(task)
        del source
    start(job, task)
    return complete(task, job.output, observers)


def _add_lpips(task: Task) -> None:
    with task.stopwatch.paused():  # a run's seconds do not depend on whether it is measured
        task.lpips = job_lpips(task.split, task.settings, task.gaussians.device)


@contextmanager
def _opened(job: Job) -> Iterator[Input | None]:
    """The job's model. A file's rows are read only as they are needed."""
    if isinstance(job.model, Path):
        with open_model(job.model, need_colours=not job.given.get("fit_field"), hints=job.hints) as file:
            yield Input.of_file(file)
    else:
        yield None if job.model is None else Input.of_model(job.model)
