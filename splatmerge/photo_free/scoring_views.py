"""The test cameras of a run without photos. They depend only on the input and its cameras, not the seed."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from splatmerge.photo_free.viewpoints import CHOICE, Viewpoints
from splatmerge.scene.camera_placement import Layout, near_cameras, upright
from splatmerge.scene.cameras import Camera, evenly
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.vertical import PLY_UP, find_vertical

COUNT = 16
PLACED_COUNT = 48  # placed views differ more, and a place with many parts needs one for each
CLOSE_COUNT = 4  # of them step towards their subject, as a visitor will
CLOSE_ADVANCE = 0.35  # of the depth
SIDES = (32, 400)  # pixels; within these, four to a Gaussian, so that a small model is not judged enlarged
# A model that is not antialiased looks right only near its photos' size, and small views hide a loss.
KNOWN_SIDE, PLACED_SIDE = 1024, 640
RECOVERED_REACH = 2.0  # times as far as training views stray: the real cameras were about that far off
SHOWN = 3  # the first views are for people to look at


def side_for(gaussians: Gaussians, most: int = SIDES[1]) -> int:
    """The side in pixels of the test images: larger for more Gaussians, up to `most`."""
    return min(max(SIDES[0], 2 * math.isqrt(len(gaussians))), most)


def near_known(known: Sequence[Camera], layout: Layout, rng: np.random.Generator) -> list[Camera]:
    """Test cameras, of which half are `known` ones, which no run trains on unmoved, and half near them."""
    exact = evenly(known, COUNT // 2)
    exact = [*evenly(exact, SHOWN), *(camera for camera in exact if camera not in evenly(exact, SHOWN))]
    return _with_close_ones(exact + near_cameras(known, layout, COUNT - len(exact), rng), layout)


def from_viewpoints(
    found: Viewpoints, gaussians: Gaussians, size: int, rng: np.random.Generator
) -> list[Camera]:
    """Upright test cameras for a model with no known ones."""
    found = replace(found, candidates=CHOICE * PLACED_COUNT)  # from more, only the widest would be taken
    layout, cameras = found.layout, found.cameras(PLACED_COUNT, PLACED_COUNT, size, rng, RECOVERED_REACH)
    guess = find_vertical(gaussians)
    vertical = guess.up if guess.sure else np.array(PLY_UP)
    cameras.sort(key=lambda camera: -appeal(camera, layout, vertical))
    return [upright(camera, vertical) for camera in cameras]


def _with_close_ones(cameras: list[Camera], layout: Layout) -> list[Camera]:
    def advanced(camera: Camera) -> Camera:
        pose = camera.world_to_camera.copy()
        pose[2, 3] -= CLOSE_ADVANCE * min(layout.depth(camera), math.dist(camera.centre, layout.centre))
        return replace(camera, world_to_camera=pose)

    return cameras[:-CLOSE_COUNT] + [advanced(camera) for camera in cameras[-CLOSE_COUNT:]]


def appeal(camera: Camera, layout: Layout, up: np.ndarray) -> float:
    """How well a view shows the model to a person: best if level and holding much of its middle."""
    subject = camera.in_view(layout.points)[layout.distances <= layout.core].mean()
    return float(subject * (1 - (camera.world_to_camera[2, :3] @ up) ** 2))
