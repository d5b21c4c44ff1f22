"""The view that a page starts on, for a model whose up is −y."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from splatmerge.evaluation.renders import layer_of
from splatmerge.kernels.rasterizer.interface import SH_C0, Colour
from splatmerge.photo_free.scoring_views import appeal
from splatmerge.photo_free.survey import Survey
from splatmerge.photo_free.viewpoints import OPEN, layout_of, survey_of
from splatmerge.rendering import BLACK
from splatmerge.scene.camera_placement import Layout, look_at, with_near_plane
from splatmerge.scene.cameras import Camera, evenly
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.subject import subject_of
from splatmerge.scene.vertical import PLY_UP, find_vertical
from splatmerge.utils.geometry import fibonacci_sphere

CANDIDATES, FINALISTS = 192, 48  # views, and those of them that are drawn
GLANCE_SIDE = 64  # pixels
RAYS = 2000  # in all directions, of which about a hundred lie in a view
NEAREST = 0.2  # core radii: the depth that a glance's near plane suits
FULLNESS, APPEAL = 4, 0.25  # powers on a view's worth: holes matter much, and its finalists all appeal
COMPACT = 2.5  # an object's radius over that of its core, at most; a capture's background lies further
DEGREES = 50.0  # across the window's shorter side
INDOORS = 0.15  # where less of all directions than this is open, an orbit would pass through walls
TERRAIN = 0.15  # a model whose height is under this share of its breadth is shown from above
OBJECT_ELEVATION, TERRAIN_ELEVATION = 10.0, 35.0  # degrees
MARGIN = 1.15  # around an object
DARK, PALE = 0.35, (0.8, 0.8, 0.8)  # an object darker than the one stands before the other


class FirstView(NamedTuple):
    position: np.ndarray  # [3] in the user's frame
    target: np.ndarray  # [3] which the viewer orbits
    degrees: float
    orbits: bool  # or else dragging turns the camera where it stands
    background: Colour


def first_view(model: Gaussians, cameras: Sequence[Camera]) -> FirstView:
    """An object or a terrain is shown whole, and any other place from its most telling viewpoint.

    That is one of the capture's `cameras`, which are in the frame of the model's means, if there are any.
    """
    survey = survey_of(model, layout_of(model), subject_of(model))
    layout, up = survey.layout, np.array(PLY_UP)
    choices = evenly(cameras, CANDIDATES) or survey.candidates(CANDIDATES, 1, np.random.default_rng(0))
    openness = survey.openness(choices)
    usual, body = np.median(openness), layout.points[layout.distances <= layout.body]
    indoors, background = bool(usual < INDOORS), BLACK
    if usual > OPEN[0] or (indoors and not cameras and _is_shell(model, layout)):
        indoors = False
        position, target = _from_the_front(body, OBJECT_ELEVATION, MARGIN * layout.body)
        background = PALE if 0.5 + SH_C0 * float(model.sh[:, 0].median()) < DARK else BLACK
    elif not indoors and body[:, 1].std() < TERRAIN * body[:, ::2].std(0).max():
        position, target = _from_the_front(body, TERRAIN_ELEVATION, layout.core)
    else:
        inside = [camera for camera, share in zip(choices, openness, strict=True) if share < INDOORS]
        finalists = sorted(inside if indoors else choices, key=lambda camera: -appeal(camera, layout, up))
        best = max(finalists[:FINALISTS], key=lambda camera: _interest(camera, model, survey, indoors))
        position, target = best.centre, _target(best, layout)
    return FirstView(position + model.origin, target + model.origin, DEGREES, not indoors, background)


def _is_shell(model: Gaussians, layout: Layout) -> bool:
    """Whether a model that encloses its viewpoints is a hollow object, as it is compact and has no floor."""
    return layout.body < COMPACT * layout.core and not find_vertical(replace(model, metadata=Metadata())).sure


def _interest(camera: Camera, model: Gaussians, survey: Survey, indoors: bool) -> float:
    """How much there is to see: detail, no holes where the scan ends, and `indoors` a room and not a wall."""
    layout = survey.layout
    glance = look_at(camera.centre, _target(camera, layout), GLANCE_SIDE, DEGREES)
    layer = layer_of(with_near_plane(glance, layout.core * NEAREST), model).clamp(0, 1)
    detail = (layer[:3].diff(dim=1).abs()[..., 1:] + layer[:3].diff(dim=2).abs()[:, 1:]).sqrt().mean()
    worth = float(detail * layer[3].mean() ** FULLNESS)
    if not indoors:
        return worth * appeal(camera, layout, np.array(PLY_UP)) ** APPEAL
    ways = fibonacci_sphere(RAYS)
    depths = survey.depths(camera.centre[None], ways[glance.in_view(camera.centre + ways)])
    return worth * float(np.quantile(depths.clip(max=layout.body), 0.25))  # three quarters lie this far


def _from_the_front(points: np.ndarray, elevation: float, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """A position and a target [3] that frame a `radius`, from the broad side with more of the `points`."""
    target = (points.min(0) + points.max(0)) / 2
    across = points[:, ::2] - points[:, ::2].mean(0)
    narrow = np.linalg.eigh(across.T @ across)[1][:, 0]
    x, z = narrow * math.copysign(math.cos(math.radians(elevation)), np.mean((across @ narrow) ** 3))
    direction = np.array((x, -math.sin(math.radians(elevation)), z))
    return target + direction * radius / math.sin(math.radians(DEGREES / 2)), target


def _target(camera: Camera, layout: Layout) -> np.ndarray:
    """The point [3] on the camera's axis at the depth of what it looks at."""
    axis = camera.world_to_camera[2, :3] / np.linalg.norm(camera.world_to_camera[2, :3])
    depth = layout.depth(camera)
    if camera.in_view(layout.centre[None])[0]:
        depth = min(depth, math.dist(camera.centre, layout.centre))
    return camera.centre + depth * axis
