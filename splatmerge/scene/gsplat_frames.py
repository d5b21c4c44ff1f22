"""The coordinates that gsplat's trainer moves a scene to, which it does not save with the model."""

import numpy as np
import scipy

IMAGE_UP = (0.0, -1.0, 0.0)  # in OpenCV axes
# The half turns that leave three axes on their lines. gsplat takes its axes' signs as its linear algebra
# library gives them, and its later versions turn a scene over if it seems upside down.
AXIS_SIGNS = ((1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1))


def gsplat_frames(poses: np.ndarray, points: np.ndarray) -> list[np.ndarray]:
    """Each similarity [3,4] by which `normalize_world_space` may have moved a scene; none if it could not.

    `poses` [V,4,4] are the `world_to_camera` of all the scene's cameras, and `points` [P,3] its 3D points.
    The new axes are the points' principal axes, longest first. The origin is their median, and the unit is
    the cameras' median distance from what they look at. Medians of positions are taken by coordinate, after
    the least turn that takes the cameras' mean up direction to −y.
    """
    turns = poses[:, :3, :3]
    up = (IMAGE_UP @ turns).mean(0)
    if len(points) <= 3 or not up.any():
        return []
    level = scipy.spatial.transform.Rotation.align_vectors([IMAGE_UP], [up])[0].as_matrix()
    centres = -np.einsum("vij,vi->vj", turns, poses[:, :3, 3]) @ level.T
    forwards, points = turns[:, 2] @ level.T, points @ level.T
    passing = centres - forwards * (centres * forwards).sum(1, keepdims=True)  # each axis, nearest to zero
    unit = np.median(np.linalg.norm(centres - np.median(passing, axis=0), axis=1))
    if not unit > 0:
        return []
    axes = np.linalg.eigh(np.cov(points.T))[1].T[::-1]
    axes = axes * np.sign(np.linalg.det(axes))
    frame = axes @ np.column_stack((level, -np.median(points, axis=0))) / unit
    return [np.array(signs)[:, None] * frame for signs in AXIS_SIGNS]
