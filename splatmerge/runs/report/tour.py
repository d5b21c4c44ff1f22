"""The views that a report shows of a result, and for a bare model the plan that says where they are."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch

from splatmerge.evaluation.quality import kept, psnr, target_bytes, to_floats
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.pipeline.task import Drawing, Outcome
from splatmerge.rendering import BLACK, WHITE
from splatmerge.rendering.viewers import Viewer
from splatmerge.runs.report.choosing import quarter_turns, telling_views
from splatmerge.runs.report.pictures import Comparison
from splatmerge.runs.report.site_plan import overhead, plan_figure
from splatmerge.scene.cameras import Views, mask_of
from splatmerge.scene.subject import subject_rows
from splatmerge.scene.vertical import find_vertical

VIEWS = 3  # few enough to score after every round, and to send the page by mail
AT_ONCE = 16  # renders that are held together
SAMPLE_ROWS = 32_768  # so many centres find a ceiling, which has few Gaussians
DARK = 128  # of 255: a subject below this is shown over white
PAPER: Colour = (0.92, 0.92, 0.92)  # behind the plan
WORST = "Worst view"


def backdrop(views: Views) -> Colour:
    """Black or white: whichever the model in these RGBA renders stands out from."""
    pixels = views.image(0).float()
    is_dark = (pixels[..., :3].mean(2) * pixels[..., 3]).sum() < DARK * pixels[..., 3].sum()
    return WHITE if is_dark else BLACK


def view_psnrs(draw: Drawing, views: Views, background: Colour) -> np.ndarray:
    """The PSNR [V] of each view, as it is scored; NaN where a mask leaves no pixel."""
    found = []
    for start in range(0, len(views.cameras), AT_ONCE):
        for index, image in enumerate(draw(views.cameras[start : start + AT_ONCE], background), start):
            target, mask = target_bytes(views.image(index), background), mask_of(views, index)
            found.append(psnr(kept(to_floats(image), mask), kept(to_floats(target), mask)))
    return torch.stack(found).cpu().numpy()


class Tour:
    """A few of a result's scored views, and its worst one."""

    def __init__(
        self, outcome: Outcome, photo_renders: Mapping[int, np.ndarray | None], worst_viewer: Viewer | None
    ) -> None:
        """With photos, it shows the scored views in `photo_renders`, which has the input's renders."""
        self._other = outcome.in_viewers[worst_viewer.name] if worst_viewer else None
        task, self._views = outcome.task, outcome.scored
        self._outcome, self._before, self._bare = outcome, photo_renders, bool(task.split.teacher)
        self._model = outcome.result.gaussians or task.gaussians
        self._background = task.settings.scene.background
        self._psnrs = view_psnrs(outcome.draw, self._views, self._background)
        self._chosen = list(photo_renders)
        if self._bare:
            known = () if task.settings.photo_free.place_cameras else self._views.cameras
            self._up, self._background = find_vertical(self._model, known).up, backdrop(self._views)
            self._chosen = telling_views(self._views, self._points, self._up, VIEWS)
        self._worst = int(np.nanargmin(self._psnrs))

    @cached_property
    def _points(self) -> np.ndarray:
        means = self._model.means[subject_rows(self._model)].detach()
        rows = np.random.default_rng(0).choice(len(means), min(len(means), SAMPLE_ROWS), replace=False)
        return means.cpu().double().numpy()[rows]

    def pictured(self, draw: Drawing, index: int | None = None) -> np.ndarray:
        """A model's picture [H,W,3] of a scored view, by default the tour's first, the right way up."""
        index = self._chosen[0] if index is None else index
        return self._upright(draw([self._views.cameras[index]], self._background)[0], index)

    def _upright(self, image: torch.Tensor, index: int) -> np.ndarray:
        turns = quarter_turns(self._views.cameras[index], self._up) if self._bare else 0
        return np.rot90(image.cpu().numpy(), turns)

    def comparisons(self) -> list[Comparison]:
        titles = [f"View {number}" for number, _ in enumerate(self._chosen, 1)]
        return list(map(self._comparison, [*titles, WORST], [*self._chosen, self._worst]))

    def _comparison(self, title: str, index: int) -> Comparison:
        target = self._upright(target_bytes(self._views.image(index), self._background), index)
        against = "the original" if self._bare else f"the photo {self._views.cameras[index].name}"
        score = self._psnrs[index]
        note = f"{against} is all masked" if np.isnan(score) else f"{score:.1f} dB against {against}"
        after = self.pictured(self._outcome.draw, index)
        other = self.pictured(self._other, index) if self._other else None
        return Comparison(title, note, target, self._before.get(index), after, other)

    def plan(self) -> str:
        """HTML; empty with photos, whose viewpoints the user knows."""
        if not self._bare:
            return ""
        task, scored = self._outcome.task, self._views.cameras
        placed = task.loop or "seen_share" in self._outcome.details  # else each block drew its own
        trained = task.split.train.cameras if placed else ()
        view = overhead(self._points, scored, trained, self._up)
        (picture,) = self._outcome.draw([view.camera], PAPER)
        labels = {index: str(number) for number, index in enumerate(self._chosen, 1)} | {self._worst: "W"}
        return plan_figure(view, picture.cpu().numpy(), trained, scored, self._psnrs, labels, not task.loop)
