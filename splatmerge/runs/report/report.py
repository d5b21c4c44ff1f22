"""What the report needs from a run while it goes, and writing it at the end."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from splatmerge.evaluation.quality import quality_of
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.pipeline.audiences import audience_of
from splatmerge.pipeline.scoring import drawing
from splatmerge.pipeline.task import Drawing, Outcome, Task
from splatmerge.runs.folder import BEFORE_VIEWS
from splatmerge.runs.report.headline import worst_viewer
from splatmerge.runs.report.method import method_section
from splatmerge.runs.report.page import page
from splatmerge.runs.report.tour import VIEWS, Tour, backdrop
from splatmerge.runs.summary import summary_of
from splatmerge.scene.model_io import format_of, load_gaussians
from splatmerge.scene.views import Selection, sample_views
from splatmerge.training.loop import Record
from splatmerge.utils.atomic import atomic_write, write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import begin_phase


class Report:
    """Follows a few of a merge's scored views from its input to its result, and writes the `page`.

    The input's renders wait in the run's `folder`, as the input itself may be gone when the run is resumed.
    """

    def __init__(self, page: Path, folder: Path | None = None) -> None:
        self._page, self._folder, self._stored = page, folder, folder and folder / BEFORE_VIEWS
        self._before: list[Tensor] = []
        self._chosen: tuple[Selection, Colour] | None = None

    def see_input(self, task: Task, draw: Drawing) -> None:
        self._before = self._renders(task, draw)

    def begin(self, task: Task) -> Record:
        """Store the input's renders, and return their `sample`."""
        if self._stored:
            with atomic_write(self._stored) as file:
                np.savez(file, *(image.cpu().numpy() for image in self._before))
        history = task.history
        return self.sample(task, history.first_step, history.before["points"], lambda *_: self._before)

    def sample(self, task: Task, step: int, count: int, draw: Drawing) -> Record:
        """A record for metrics.jsonl: a model's count, and its quality on the report's views."""
        scores = quality_of(self._renders(task, draw), *self._views(task))
        return {"kind": "sample", "step": step, "points": count, "psnr": scores.psnr, "ssim": scores.ssim}

    def write(self, outcome: Outcome, records: Sequence[Record]) -> None:
        """Write the page. `records` are as in metrics.jsonl."""
        begin_phase("report")
        task, summary = outcome.task, summary_of(outcome)
        tour = Tour(outcome, {} if task.split.teacher else self._input_renders(task), worst_viewer(summary))
        levels = [tour.pictured(level) for level in self._levels(task)]
        method = method_section(outcome, records, tour.pictured)
        html = page(task.settings, summary, records, tour.comparisons(), levels, method, tour.plan())
        try:
            write_text(self._page, html)
        except UserError as error:
            log.warning(f"{error} The run is complete without its report.")
        else:
            log.info(f"Report: {self._page}")

    def _views(self, task: Task) -> tuple[Selection, Colour]:
        """Photos; without any, the input's best renders, over a background that it stands out from."""
        if self._chosen is None:
            views, background = task.split.scored, task.settings.scene.background
            if task.split.shown is not None:
                views, background = task.split.shown, backdrop(task.split.shown)
            self._chosen = sample_views(views, VIEWS), background
        return self._chosen

    def _renders(self, task: Task, draw: Drawing) -> list[Tensor]:
        views, background = self._views(task)
        return draw(views.cameras, background)

    def _levels(self, task: Task) -> Iterator[Drawing]:
        """Each level of a whole model as it is shipped, up to the first that has been removed."""
        for level in task.history.levels if task.loop else ():
            path = self._folder and self._folder / (level.get("shipped") or level["model"])
            if not (path and path.is_file()):
                return
            model = load_gaussians(path).rebased(task.split.origin).to(task.gaussians.device)
            marked = model.antialiased or task.gaussians.antialiased  # not every format has the mark
            model, audience = replace(model, antialiased=marked), audience_of(task.settings, format_of(path))
            yield drawing(audience.shown(model) if audience else model, task.settings)

    def _input_renders(self, task: Task) -> dict[int, np.ndarray | None]:
        """Those of the report's photos, by their index among the scored views; None if they are lost."""
        views, _ = self._views(task)
        images = [image.cpu().numpy() for image in self._before] or self._read()
        shapes = [(*views.image(index).shape[:2], 3) for index in range(len(views.cameras))]
        if [image.shape for image in images] == shapes:
            return dict(zip(views.indices, images, strict=True))
        log.warning(f"The report shows photos in place of the input: {self._stored} is missing or damaged.")
        return dict.fromkeys(views.indices)

    def _read(self) -> list[np.ndarray]:
        try:
            with np.load(str(self._stored)) as stored:
                return list(stored.values())
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return []
