"""Which of a bare model's scored views a person would pick to show it."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from splatmerge.scene.cameras import Camera, Views, composite

GLANCE = 48  # pixels across: at this size furniture and windows count as detail, and grain does not
GREY = (0.5, 0.5, 0.5)
BEST_PITCH = np.radians(-10)  # people look slightly down
PITCH_WIDTHS = np.radians(
    (40, 20)
)  # below and above that: terrain is seen from above, and nothing from below
ROLL_WIDTH = np.radians(15)
FILLED = 0.9  # of a view; where most are as full, the emptier ones see a place from outside
SLIVER = 0.02  # of the model; a view that frames less is no worse for that, as in a large place all do


def attitude(camera: Camera, up: np.ndarray) -> tuple[float, float]:
    """The camera's pitch above the horizon, and the clockwise lean of `up` [3] in its image, in radians."""
    x, y, z = camera.world_to_camera[:3, :3] @ up
    return float(np.arctan2(z, np.hypot(x, y))), float(np.arctan2(x, -y))


def quarter_turns(camera: Camera, up: np.ndarray) -> int:
    """Anticlockwise, as np.rot90 counts them, that bring the camera's image nearest to upright."""
    return round(attitude(camera, up)[1] / (np.pi / 2))


def _detail(image: Tensor) -> float:
    glance = adaptive_avg_pool2d(composite(image, GREY), GLANCE)
    return float(glance.diff(dim=1).abs().mean() + glance.diff(dim=2).abs().mean())


def _levelness(camera: Camera, up: np.ndarray) -> float:
    """From 0 to 1, once its image has had its `quarter_turns`."""
    pitch, lean = attitude(camera, up)
    tilt = (pitch - BEST_PITCH) / PITCH_WIDTHS[int(pitch > BEST_PITCH)]
    roll = (lean - quarter_turns(camera, up) * np.pi / 2) / ROLL_WIDTH
    return float(1 / (1 + tilt**2 + roll**2))


def telling_views(views: Views, points: np.ndarray, up: np.ndarray, count: int) -> list[int]:
    """Up to `count` views, best first: level, rich in detail, taking in much, and unlike one another.

    The images are RGBA, and `points` [P,3] are a sample of the model's centres.
    """
    cameras = views.cameras
    framed = np.stack([camera.in_view(points) for camera in cameras])
    merits = np.array([_detail(views.image(i)) ** 0.5 * _levelness(c, up) for i, c in enumerate(cameras)])
    merits *= framed.mean(1) + SLIVER
    fills = np.array(
        [float(views.image(index)[..., -1].float().mean()) / 255 for index in range(len(cameras))]
    )
    if np.median(fills) > FILLED:
        merits *= np.where(fills > FILLED, 1, SLIVER)
    chosen: list[int] = []
    for _ in range(min(count, len(cameras))):
        chosen.append(max(set(range(len(cameras))) - set(chosen), key=merits.__getitem__))
        merits *= 1 - _likeness(cameras, framed, chosen[-1])
    return chosen


def _likeness(cameras: Sequence[Camera], framed: np.ndarray, index: int) -> np.ndarray:
    """[V] from 0 to 1: how far each view frames the same points [V,P] as this one, from the same side."""
    axes = np.stack([camera.world_to_camera[2, :3] for camera in cameras])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    shared = (framed & framed[index]).sum(1) / np.minimum(framed.sum(1), framed[index].sum()).clip(1)
    return shared * (1 + axes @ axes[index]) / 2
