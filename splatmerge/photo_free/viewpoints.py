"""From where a model without cameras is viewed: by its shape, and by its harmonics if they tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splatmerge.photo_free.recovery import CAMERAS, recover_cameras
from splatmerge.photo_free.survey import Survey
from splatmerge.scene.camera_placement import (
    Layout,
    around_object,
    from_known_positions,
    inside_scene,
    near_cameras,
)
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.subject import Subject, drawn_rows

LAYOUT_POINTS = 4096  # enough for medians and for a choice of targets
CANDIDATES = (128, 1200)  # within these, the root of the Gaussians' number
CHOICE = 2  # candidates for each view that is taken, at least
# What stands free is also looked at whole. As the share of open space around the eyes rises through this
# range, the views move to orbits. Above terrain it is about a half.
OPEN = (0.85, 0.92)
OUTSIDE_GUESSES = 0.25  # of the cameras that recovery starts from circle the model, in case it is an object
# For each coefficient. Real captures give 0.3 to 0.5, or 0.2 after SPZ's rounding; chance gives less than 0.
TELLING_NATS = 0.12
RECOVERED_SHARE = 0.9  # of the views lie near recovered cameras, and the rest cover what those miss
LOOKING_ABOUT = 0.1  # of those face anywhere, to keep sky and background
# Recovered cameras beyond this share of the model's radius circled it, and people will also look from where
# they did not. If all did, their views are fewer by CIRCLED_SHARE.
OUTSIDE, CIRCLED_SHARE = 0.7, 0.5


def layout_of(gaussians: Gaussians) -> Layout:
    """The model's centre and extent, estimated from a fixed sample of its Gaussians."""
    rows = np.random.default_rng(0).choice(len(gaussians), min(len(gaussians), LAYOUT_POINTS), replace=False)
    sample = gaussians.select(torch.from_numpy(rows).to(gaussians.device))
    points, drawn = sample.means.cpu().double().numpy(), drawn_rows(sample).cpu().numpy()
    distances = np.linalg.norm(points - np.median(points[drawn], axis=0), axis=1)
    kept = distances <= distances[drawn].max()  # strays that are never drawn add nothing to the extent
    extent = 3 * sample.log_scales.amax(1).cpu()[kept].median().double().exp()  # of a lone Gaussian
    return Layout.of(points[kept], float(extent))


@dataclass(frozen=True)
class Viewpoints:
    """Where a model should be viewed from. Any number of independent sets of cameras can be drawn."""

    layout: Layout  # of its subject
    survey: Survey
    candidates: int  # views that are tried for a set
    recovered: Sequence[Camera]  # from the harmonics; none unless they tell

    @property
    def description(self) -> str:
        return "placed by its shape" + " and where its harmonics say it was seen from" * bool(self.recovered)

    def cameras(
        self, least: int, most: int, size: int, rng: np.random.Generator, reach: float = 1.0
    ) -> list[Camera]:
        """As many cameras as cover the model, within bounds. `reach` is as in `near_cameras`."""
        layout, tried = self.layout, max(CHOICE * least, self.candidates)
        candidates = self.survey.candidates(tried, size, rng)
        cameras = self.survey.cover(candidates, least, min(most, tried // CHOICE))
        if self.recovered:
            given = self._near_recovered(len(cameras), size, rng, reach)
        else:
            share = np.interp(self.survey.openness(cameras).mean(), OPEN, (0, 1))
            given = around_object(layout, int(share * len(cameras)), size, rng)
        if not given:
            return _best_spread(cameras)
        rest = len(cameras) - len(given)
        return given + (self.survey.cover(candidates, rest, rest, given) if rest else [])

    def _near_recovered(self, total: int, size: int, rng: np.random.Generator, reach: float) -> list[Camera]:
        """Those of a `total` of views that follow the capture."""
        layout, anchors = self.layout, [camera.resized(size, size) for camera in self.recovered]
        outside = np.mean([math.dist(c.centre, layout.centre) > OUTSIDE * layout.body for c in anchors])
        count = int(total * RECOVERED_SHARE * (1 - CIRCLED_SHARE * max(0, 2 * outside - 1)))
        about = int(LOOKING_ABOUT * count)
        near = near_cameras(anchors, layout, count - about, rng, reach)
        return near + from_known_positions(anchors, layout, about, size, rng)


def _best_spread(ranked: Sequence[Camera]) -> list[Camera]:
    """Reordered so that work which affords only 2ⁿ cameras, taken `evenly`, gets the first so many."""
    count, samples = len(ranked), 2 ** np.arange(len(ranked).bit_length() + 1)
    order = dict.fromkeys(index * count // size for size in samples for index in range(size))
    return [ranked[rank] for rank in np.argsort(list(order))]


def survey_of(gaussians: Gaussians, layout: Layout, subject: Subject | None) -> Survey:
    """The survey of a model with this `layout`. It aims at the `subject`, and not at a sky or strays."""
    if subject is not None and layout.body > subject.radius:
        layout = layout_of(gaussians.select(subject.holds(gaussians)))
    return Survey(gaussians, layout, np.random.default_rng(0))


def find_viewpoints(
    gaussians: Gaussians, layout: Layout, subject: Subject | None, rng: np.random.Generator
) -> Viewpoints:
    """Find from where the model should be viewed. Nothing here depends on the device."""
    fork, outside = rng.spawn(1)[0], int(OUTSIDE_GUESSES * CAMERAS)
    guesses = around_object(layout, outside, 1, fork) + inside_scene(layout, CAMERAS - outside, 1, fork)
    found = recover_cameras(gaussians, layout, guesses, fork)
    survey = survey_of(gaussians, layout, subject)
    recovered = found.cameras if found.nats > TELLING_NATS else ()
    return Viewpoints(survey.layout, survey, _candidates_for(len(gaussians)), recovered)


def viewpoints_of_part(gaussians: Gaussians, part: Tensor, crowds: np.ndarray | None = None) -> Viewpoints:
    """From where to view some Gaussians (bool [N]), clear of all the others and not hidden by them.

    If the Gaussians are a sample, `crowds` [N] tells how many each stands for.
    """
    layout = layout_of(gaussians.select(part))
    survey = Survey(gaussians, layout, np.random.default_rng(0), part, crowds)
    return Viewpoints(layout, survey, _candidates_for(int(part.sum())), ())


def _candidates_for(count: int) -> int:
    return int(np.clip(math.isqrt(count), *CANDIDATES))
