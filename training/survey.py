"""Finding out from small renders whether a model is an object or a place, and from where it was seen.

Training leaves the finest Gaussians on the side that the photos showed, and large ones behind them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from scene.camera_placement import (
    Layout,
    around_object,
    inside_scene,
    looking_about,
    near_cameras,
    with_near_plane,
)
from scene.cameras import Camera
from scene.gaussians import Gaussians
from submodules.rasterizer import Settings, Splats, rasterize

LAYOUT_POINTS = 4096  # enough for medians and for a choice of targets
PROBE_SIZE = 32  # pixels; only a probe's mean is used
PROXY_ROWS = {"cpu": 8000, "cuda": 500_000}  # a probe then takes a few milliseconds, or under one
LEAST_CHANCE = 0.25  # of an even sample's: tiny Gaussians must not be widened without bound
SIDE_PROBES = {"cpu": 16, "cuda": 64}  # from each side; 16 give the mean log area to about 0.2
# The log of how much smaller in area the Gaussians seen from inside are than those seen from outside.
# Scans of objects lie near -0.7 and scans of places above 1. In between, both sides get views.
OBJECT_BELOW, PLACE_ABOVE = -0.2, 0.4
TRIALS = 6  # views tried for each that is kept: about half start behind a surface, and more face one
MAX_ANCHORS = 256  # as many as a capture has photos
LOOKING_ABOUT = 0.4  # of the views in a place; the most detailed ones alone would miss sky and background
FINEST_ANGLE = 1e-3  # radians: about a photo's pixel, so that moving further away gains no more detail
FINEST_AREA = 1e-12  # of the core's, to keep logarithms finite


def layout_of(gaussians: Gaussians) -> Layout:
    rows = np.random.default_rng(0).choice(len(gaussians), min(len(gaussians), LAYOUT_POINTS), replace=False)
    sample = torch.from_numpy(rows).to(gaussians.device)
    extent = 3 * gaussians.log_scales[sample].amax(1).median().double().exp()  # of a lone Gaussian
    return Layout.of(gaussians.means[sample].cpu().double().numpy(), float(extent))


class Sight(NamedTuple):
    """Means over a view's pixels, to which empty pixels add nothing."""

    cover: float
    fineness: float  # −log of the areas of the Gaussians that are seen
    detail: float  # −log of their solid angles


class Probe:
    """A sample of a model's Gaussians, widened to hide about as much as all of them do."""

    def __init__(self, gaussians: Gaussians, layout: Layout, rng: np.random.Generator) -> None:
        self._unit = layout.core
        scales, opacities = gaussians.log_scales.exp(), gaussians.opacity_logits.sigmoid()
        areas = (scales / layout.core * (scales.roll(1, 1) / layout.core)).norm(dim=1)
        ranges = ((gaussians.means - scales.new_tensor(layout.centre)) / layout.core).norm(dim=1)
        cover = opacities * areas / (1 + ranges.square())
        shares = (cover / cover.mean()).nan_to_num(0).clamp(min=LEAST_CHANCE)
        chances = (shares * (PROXY_ROWS[gaussians.device.type] / len(cover))).clamp(max=1)
        kept = (scales.new_tensor(rng.random(len(cover))) < chances).nonzero()[:, 0]
        self._means, self._quats = gaussians.means[kept], gaussians.quats[kept]
        self._opacities, self._scales = opacities[kept], scales[kept] * chances[kept, None].rsqrt()
        self._areas = areas[kept].clamp(FINEST_AREA, 1)

    @torch.no_grad()
    def look(self, camera: Camera) -> Sight:
        distances = ((self._means - self._means.new_tensor(camera.centre)) / self._unit).norm(dim=1)
        angles = (self._areas / distances.square() + FINEST_ANGLE**2).clamp(max=1)
        colours = torch.stack((torch.ones_like(angles), -self._areas.log(), -angles.log()), dim=1)
        splats = Splats(self._means, self._opacities, self._scales, self._quats, colours=colours)
        small = with_near_plane(camera.resized(PROBE_SIZE, PROBE_SIZE), self._unit)
        return Sight(*rasterize(splats, small, Settings(antialiased=True)).image.mean((1, 2)).tolist())

    def fineness(self, cameras: Sequence[Camera]) -> float:
        """The mean over all covered pixels; 0 if there are none."""
        cover, fineness, _ = np.sum([self.look(camera) for camera in cameras], axis=0)
        return float(fineness / cover) if cover > 0 else 0.0


@dataclass(frozen=True)
class Survey:
    """From where a model should be looked at."""

    layout: Layout
    size: int
    anchors: Sequence[Camera]  # stand-ins for the capture's cameras; none for an object
    outside_share: float

    @property
    def description(self) -> str:
        known = {0: "inside the scene", 1: "around the object"}
        return known.get(self.outside_share, "inside the model and around it")  # type: ignore[call-overload]

    def cameras(self, count: int, rng: np.random.Generator) -> list[Camera]:
        """`count` new rigid cameras."""
        cameras = around_object(self.layout, int(self.outside_share * count), self.size, rng)
        if inside := count - len(cameras):
            about = int(LOOKING_ABOUT * inside)
            cameras += near_cameras(self.anchors, self.layout, inside - about, rng)
            cameras += looking_about(self.anchors, self.layout, about, self.size, rng)
        return cameras


def survey(gaussians: Gaussians, layout: Layout, views: int, size: int, rng: np.random.Generator) -> Survey:
    """Look the model over, for about `views` square views of `size` pixels."""
    probe, probes = Probe(gaussians, layout, rng), SIDE_PROBES[gaussians.device.type]
    lead = probe.fineness(inside_scene(layout, probes, size, rng))
    lead -= probe.fineness(around_object(layout, probes, size, rng))
    if lead < OBJECT_BELOW:
        return Survey(layout, size, (), 1)
    count = min(views, MAX_ANCHORS)
    tried = inside_scene(layout, TRIALS * count, size, rng)
    anchors = sorted(tried, key=lambda camera: -probe.look(camera).detail)[:count]
    return Survey(layout, size, anchors, 0 if lead > PLACE_ABOVE else 0.5)
