"""Which of a bare model's scored views a person would pick to show it."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from splatmerge.scene.cameras import Camera, Views, composite

GLANCE = 160  # pixels across: enough to tell a sharp view from a blurred one, and too few for grain
GREY = (0.5, 0.5, 0.5)
BEST_PITCH = np.radians(-10)  # people look slightly down
PITCH_WIDTHS = np.radians((40, 20))  # below and above that: terrain is seen from above, nothing from below
ROLL_WIDTH = np.radians(15)
LEAST_FILL = 0.25  # of a view; a model that fills less is too far off, however sharp it looks
FILLED, OUTSIDE = 0.9, 0.6  # of a view; where most are that full, one this empty is outside a place
SLIVER = 0.02  # of the model; a view that frames less is no worse for that, as in a large place all do


def attitude(camera: Camera, up: np.ndarray) -> tuple[float, float]:
    """The camera's pitch above the horizon, and the clockwise lean of `up` [3] in its image, in radians."""
    x, y, z = camera.world_to_camera[:3, :3] @ up
    return float(np.arctan2(z, np.hypot(x, y))), float(np.arctan2(x, -y))


def quarter_turns(camera: Camera, up: np.ndarray) -> int:
    """Anticlockwise, as np.rot90 counts them, that bring the camera's image nearest to upright."""
    return round(attitude(camera, up)[1] / (np.pi / 2))


def _detail(image: Tensor) -> float:
    """How sharp the part of an RGBA image is that the model fills. Smooth ramps count for nothing."""
    glance = adaptive_avg_pool2d(composite(image, GREY), min(GLANCE, *image.shape[:2]))
    bends = glance.diff(n=2, dim=1).abs().mean() + glance.diff(n=2, dim=2).abs().mean()
    return float(bends) / max(_fill(image), LEAST_FILL)


def _fill(image: Tensor) -> float:
    return float(image[..., 3].float().mean()) / 255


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
    merits = np.array([_detail(views.image(i)) * _levelness(c, up) for i, c in enumerate(cameras)])
    merits *= np.sqrt(framed.mean(1) + SLIVER)
    fills = np.array([_fill(views.image(index)) for index in range(len(cameras))])
    if np.median(fills) > FILLED:
        merits *= np.where(fills > OUTSIDE, 1, SLIVER)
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
