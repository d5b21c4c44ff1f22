"""What the report needs from a run while it goes, and writing it at the end."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from splatmerge.evaluation.quality import quality_of, target_bytes
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.pipeline.scoring import drawing
from splatmerge.pipeline.task import Drawing, Outcome, Task
from splatmerge.rendering import BLACK, WHITE
from splatmerge.runs.folder import BEFORE_VIEWS
from splatmerge.runs.report.method import method_section
from splatmerge.runs.report.page import Comparison, page
from splatmerge.runs.summary import summary_of
from splatmerge.scene.cameras import Views
from splatmerge.scene.model_io import load_gaussians
from splatmerge.scene.views import sample_views
from splatmerge.training.loop import Record
from splatmerge.utils.atomic import atomic_write, write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

DARK = 128  # of 255: a subject below this is shown over white
VIEWS = 3  # few enough to score after every round, and to send the page by mail


class Report:
    """Follows a few of a merge's scored views from its input to its result, and writes the `page`.

    The input's renders wait in the run's `folder`, as the input itself may be gone when the run is resumed.
    """

    def __init__(self, page: Path, folder: Path | None = None) -> None:
        self._page, self._folder, self._stored = page, folder, folder and folder / BEFORE_VIEWS
        self._before: list[Tensor] = []
        self._chosen: tuple[Views, Colour] | None = None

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
        task, summary = outcome.task, summary_of(outcome)
        views, background = self._views(task)
        after = [image.cpu().numpy() for image in self._renders(task, outcome.draw)]
        before = [image.cpu().numpy() for image in self._before] or self._read([a.shape for a in after])
        photos = (target_bytes(views.image(i), background).cpu().numpy() for i in range(len(after)))
        targets = before if task.split.teacher else photos
        names = (camera.name for camera in views.cameras)
        comparisons = list(map(Comparison, names, targets, before, after))
        pictures = [level(views.cameras[:1], background)[0].cpu().numpy() for level in self._levels(task)]
        method = method_section(outcome, records, views.cameras[0], background)
        try:
            write_text(self._page, page(task.settings, summary, records, comparisons, pictures, method))
        except UserError as error:
            log.warning(f"{error} The run is complete without its report.")
        else:
            log.info(f"Report: {self._page}")

    def _views(self, task: Task) -> tuple[Views, Colour]:
        """Photos; without any, the input's best renders, over a background that it stands out from."""
        if self._chosen is None:
            views, background = task.split.scored, task.settings.scene.background
            if task.split.shown is not None:
                views, pixels = task.split.shown, task.split.shown.image(0).float()
                is_dark = (pixels[..., :3].mean(2) * pixels[..., 3]).sum() < DARK * pixels[..., 3].sum()
                background = WHITE if is_dark else BLACK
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
            yield drawing(replace(model, antialiased=task.gaussians.antialiased), task.settings)

    def _read(self, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        """The stored renders; none if they are lost, or are not of these `shapes`."""
        try:
            with np.load(str(self._stored)) as stored:
                images = list(stored.values())
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            images = []
        if [image.shape for image in images] == shapes:
            return images
        log.warning(f"The report has no pictures: {self._stored} is missing or damaged.")
        return []
