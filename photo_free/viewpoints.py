"""Finding out from small renders whether a model is an object or a place, and from where it was seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from splatmerge.scene.camera_placement import (
    Layout,
    around_object,
    inside_scene,
    look_at,
    looking_about,
    near_cameras,
    spread_directions,
    with_near_plane,
)
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.submodules.rasterizer import Settings, Splats, rasterize

LAYOUT_POINTS = 4096  # enough for medians and for a choice of targets
PROXY_SHARE = {"cpu": 1 / 16, "cuda": 1 / 4}  # of the Gaussians; fewer are faster, but blur front and back
MIN_PROXY_ROWS = 8000  # a probe of these takes a CPU a few milliseconds
ROWS_PER_PIXEL = 8  # in a smaller image the Gaussians would fall below the rasteriser's least alpha
LEAST_CHANCE = 0.25  # of an even sample's: tiny Gaussians must not be widened without bound
SHAPE_PROBES = {"cpu": 12, "cuda": 32}  # directions or places, for each question about the model's shape
SURROUNDINGS_BEYOND = 1.5  # core radii; a cube's corners lie within this
# Training can put most Gaussians in the background, which the core then takes in. So surroundings also
# begin at this many times the radius of the heart; a solid ball or a disc ends well before that.
BEYOND_HEART = 4.0
# Shares of all directions that they fill. The ends of a standing figure cover about 0.03, and the
# hedges and houses around a garden 0.17. Between the two thresholds a model gets views of both kinds.
ISOLATED, SURROUNDED = 0.07, 0.1
WIDE_VIEW = 90.0  # degrees
COVERED = 0.8  # of a view, for it to face a wall, which may have windows
ROOMY = 0.5  # core radii to the walls; the inside of an object is cluttered with large Gaussians
HOLLOW = 0.25  # of the places tried must be roomy, as some are in furniture
MIXED_OUTSIDE_SHARE = 0.4  # of the views where in doubt; shape does not tell a room from a hollow object
TRIALS = 6  # views tried for each that is kept: about half start behind a surface, and more face one
MAX_ANCHORS = 256  # as many as a capture has photos
LOOKING_ABOUT = 0.25  # of the views in a place; the most detailed ones alone would miss sky and background
FINEST_ANGLE = 1e-3  # radians: about a photo's pixel, so that moving further away gains no more detail


def layout_of(gaussians: Gaussians) -> Layout:
    rows = np.random.default_rng(0).choice(len(gaussians), min(len(gaussians), LAYOUT_POINTS), replace=False)
    sample = torch.from_numpy(rows).to(gaussians.device)
    extent = 3 * gaussians.log_scales[sample].amax(1).median().double().exp()  # of a lone Gaussian
    return Layout.of(gaussians.means[sample].cpu().double().numpy(), float(extent))


class Sight(NamedTuple):
    """Means over a view's pixels, to which empty pixels add nothing."""

    cover: float
    distance: float  # in core radii
    detail: float  # −log of the solid angles of the Gaussians that are seen


class Probe:
    """A sample of a model's Gaussians, widened to hide about as much as all of them do."""

    def __init__(self, gaussians: Gaussians, layout: Layout, rng: np.random.Generator) -> None:
        self._unit = layout.core
        scales, opacities = gaussians.log_scales.exp(), gaussians.opacity_logits.sigmoid()
        areas = (scales / layout.core * (scales.roll(1, 1) / layout.core)).norm(dim=1)
        ranges = ((gaussians.means - scales.new_tensor(layout.centre)) / layout.core).norm(dim=1)
        cover = opacities * areas / (1 + ranges.square())
        shares = (cover / cover.mean()).nan_to_num(0).clamp(min=LEAST_CHANCE)
        rows = max(MIN_PROXY_ROWS, PROXY_SHARE[gaussians.device.type] * len(cover))
        self._size = round(math.sqrt(rows / ROWS_PER_PIXEL))
        chances = (shares * (rows / len(cover))).clamp(max=1)
        kept = (scales.new_tensor(rng.random(len(cover))) < chances).nonzero()[:, 0]
        self._means, self._quats = gaussians.means[kept], gaussians.quats[kept]
        self._opacities, self._scales = opacities[kept], scales[kept] * chances[kept, None].rsqrt()
        self._areas = areas[kept]

    @torch.no_grad()
    def look(self, camera: Camera, beyond: float = 0.0) -> Sight:
        """What `camera` sees of the Gaussians that are over `beyond` core radii away."""
        distances = ((self._means - self._means.new_tensor(camera.centre)) / self._unit).norm(dim=1)
        angles = (self._areas / distances.square() + FINEST_ANGLE**2).clamp(max=1)
        colours = torch.stack((torch.ones_like(angles), distances, -angles.log()), dim=1)
        opacities = self._opacities * (distances > beyond)
        splats = Splats(self._means, opacities, self._scales, self._quats, colours=colours)
        small = with_near_plane(camera.resized(self._size, self._size), self._unit)
        return Sight(*rasterize(splats, small, Settings(antialiased=True)).image.mean((1, 2)).tolist())


@dataclass(frozen=True)
class Viewpoints:
    """From where a model should be looked at."""

    layout: Layout
    size: int
    anchors: Sequence[Camera]  # stand-ins for the capture's cameras; none for an object
    outside_share: float

    @property
    def description(self) -> str:
        if not self.anchors:
            return "around the object"
        return "inside the model and around it" if self.outside_share else "inside the scene"

    def cameras(self, count: int, rng: np.random.Generator) -> list[Camera]:
        """`count` new rigid cameras."""
        cameras = around_object(self.layout, int(self.outside_share * count), self.size, rng)
        if inside := count - len(cameras):
            about = int(LOOKING_ABOUT * inside)
            cameras += near_cameras(self.anchors, self.layout, inside - about, rng)
            cameras += looking_about(self.anchors, self.layout, about, self.size, rng)
        return cameras


def find_viewpoints(
    gaussians: Gaussians, layout: Layout, views: int, size: int, rng: np.random.Generator
) -> Viewpoints:
    """Look the model over, for about `views` square views of `size` pixels."""
    probe = Probe(gaussians, layout, rng)
    directions = spread_directions(SHAPE_PROBES[gaussians.device.type], rng)
    surroundings = _surrounded_share(probe, layout, directions)
    if surroundings < ISOLATED and _roomy_share(probe, layout, directions, rng) < HOLLOW:
        return Viewpoints(layout, size, (), 1)
    # Training leaves the finest Gaussians on the side that the photos showed, and large ones behind them.
    count = min(views, MAX_ANCHORS)
    tried = inside_scene(layout, TRIALS * count, size, rng)
    anchors = sorted(tried, key=lambda camera: -probe.look(camera).detail)[:count]
    return Viewpoints(layout, size, anchors, 0 if surroundings > SURROUNDED else MIXED_OUTSIDE_SHARE)


def _wide_view(layout: Layout, place: np.ndarray, direction: np.ndarray) -> Camera:
    return look_at(place, place + layout.core * direction, 1, WIDE_VIEW)  # a probe sets the size


def _surrounded_share(probe: Probe, layout: Layout, directions: np.ndarray) -> float:
    """The share of all directions in which a far background lies, as seen from the centre."""
    beyond = min(SURROUNDINGS_BEYOND, BEYOND_HEART * layout.heart / layout.core) or SURROUNDINGS_BEYOND
    views = (_wide_view(layout, layout.centre, direction) for direction in directions)
    return float(np.mean([probe.look(view, beyond).cover for view in views]))


def _roomy_share(probe: Probe, layout: Layout, directions: np.ndarray, rng: np.random.Generator) -> float:
    """The share of places near the centre that have distant walls on opposite sides."""
    places = layout.centre + rng.permutation(directions) * layout.core * rng.uniform(
        0, ROOMY, (len(directions), 1)
    )
    roomy = []
    for place, direction in zip(places, directions, strict=True):
        sights = [probe.look(_wide_view(layout, place, sign * direction)) for sign in (1, -1)]
        roomy.append(all(sight.cover > COVERED and sight.distance > ROOMY * sight.cover for sight in sights))
    return float(np.mean(roomy))
