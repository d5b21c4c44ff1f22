"""Finding which way is up: from a capture's cameras, or from the ground and the shape of a model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
import torch

from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.subject import subject_rows
from splatmerge.utils.geometry import quats_to_matrices

PLY_UP = (0.0, -1.0, 0.0)  # as COLMAP leaves it, and as viewers of PLY and SOG take it
SAMPLE_ROWS = 32_768  # these fix a plane to a tenth of a degree
LEAST_ROWS = 100  # fewer show no ground
ROLL = 0.03  # radians by which a hand-held camera leans; where all lean alike, that tells nothing
SOLID = 0.25  # opacity; what is fainter is often haze
GROUND_REACH = 2.0  # times the radius that holds half of the Gaussians: further out lie sky and strays
SHEET, SLAB = 0.1, 0.4  # least variance over the next: of what can only be terrain, and of a room
LEVEL = math.radians(10)  # a Gaussian lies level if its normal is within this of the vertical
GROUND = 3.0  # times more of them lie level on a ground than by chance; round an object, up to about 2
NARROWING = np.radians((15, 10, 5, 5, 5, 3, 3, 3))  # widths of the search for the commonest normal
NEIGHBOURHOOD = 0.02  # of the Gaussians: a piece of ground with what stands on it, but not a whole hill
PROBES = 1000  # such pieces
CLEAR_SKEW = 0.05  # a sample's chance skew is about a third of this
STRAYS, END = 0.02, 0.05  # of the Gaussians: ignored at either end of the heights; and an object's foot
SQUARE = math.radians(2)  # this near to an axis, the file was levelled better than the estimate can


class Vertical(NamedTuple):
    up: np.ndarray  # [3] of unit length
    source: str  # completes "found from ..."
    sure: bool


def find_vertical(model: Gaussians, cameras: Sequence[Camera] = ()) -> Vertical:
    """The direction against gravity: as the file states it, or else by the capture's `cameras` if any."""
    if stated := model.metadata.up:
        return Vertical(np.array(stated), "the file's comment", True)
    found = _of_cameras(cameras) if cameras else _of_shape(model)
    axis = np.where(np.abs(found.up) > math.cos(SQUARE), np.sign(found.up), 0)
    return found._replace(up=axis) if axis.any() else found


def _of_cameras(cameras: Sequence[Camera]) -> Vertical:
    """People tilt a camera but do not roll it, so up is square to the x axes of all."""
    right, down, forward = _unit(np.stack([camera.world_to_camera[:3, :3] for camera in cameras], axis=1))
    # Where the x axes leave a choice, the pictures' tops decide. A drone's cancel out, and it looks down.
    tops = -down.mean(0)
    usual = tops - (1 - np.linalg.norm(tops)) * forward.mean(0)
    up = np.linalg.solve(right.T @ right / len(right) + ROLL**2 * np.eye(3), usual)
    if np.linalg.norm(up) < 1:  # the cameras' own axes give no more than this if they are rolled anyhow
        return Vertical(np.array(PLY_UP), "nothing, as the cameras are rolled in all directions", False)
    return Vertical(_unit(up), f"{len(cameras)} camera{'s' * (len(cameras) > 1)}", True)


def _of_shape(model: Gaussians) -> Vertical:
    points, normals, flatness = _surface(model)
    if len(points) < LEAST_ROWS or not points.any():
        return Vertical(np.array(PLY_UP), "nothing, as the model has too few Gaussians", False)
    ranges = np.linalg.norm(points, axis=1)
    inner = points[ranges <= GROUND_REACH * np.median(ranges)]
    spreads, axes = np.linalg.eigh(np.cov(inner.T))
    choices = axes.T[:1] if spreads[0] < SLAB * spreads[1] else axes.T
    common = np.array([_commonest(normals, flatness, axis) for axis in choices])
    level = (np.abs(normals @ common.T) > math.cos(LEVEL)).mean(0) / (1 - math.cos(LEVEL))
    if level.max() > GROUND or spreads[0] < SHEET * spreads[1]:
        normal = common[level.argmax()] if level.max() > GROUND else axes[:, 0]
        skew = _skew(inner, normal)
        return Vertical(math.copysign(1, skew) * normal, "the model's ground", abs(skew) > CLEAR_SKEW)
    return Vertical(
        _standing(points), "the model's long axis and its broader end, as it has no ground", False
    )


def _surface(model: Gaussians) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A sample of the solid Gaussians: centres [P,3] about their median, normals [P,3] and flatness [P]."""
    rows = np.random.default_rng(0).choice(len(model), min(len(model), SAMPLE_ROWS), replace=False)
    sample = model.select(torch.from_numpy(rows).to(model.device)).map(lambda value: value.detach().cpu())
    opacities = sample.opacity_logits.sigmoid()
    sample = sample.select(subject_rows(sample) & (opacities >= min(SOLID, float(opacities.median()))))
    sizes, order = sample.log_scales.double().sort(1)
    normals = quats_to_matrices(sample.quats.double())[torch.arange(len(sample)), :, order[:, 0]]
    points, flatness = sample.means.double().numpy(), 1 - (sizes[:, 0] - sizes[:, 1]).exp()
    return points - np.median(points, axis=0), normals.numpy(), flatness.numpy()


def _commonest(normals: np.ndarray, weights: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """The peak [3] of the `normals` [P,3] that is nearest to `axis` [3], by mean shift. Signs are ignored."""
    for width in NARROWING:
        near = weights * np.exp(((normals @ axis) ** 2 - 1) / (2 * width**2))
        if near.any():  # round Gaussians have no normal
            axis = np.linalg.eigh((normals.T * near) @ normals)[1][:, 2]
    return axis


def _skew(points: np.ndarray, normal: np.ndarray) -> float:
    """From −1 to 1, and positive if `normal` [3] is up: things rise from a ground, and little lies below it.

    It is the mean of that skew in the whole of the `points` [P,3], and in their neighbourhoods.
    """
    heights, every = points @ normal, -(-len(points) // PROBES)
    low, middle, high = np.quantile(heights, (STRAYS, 0.5, 1 - STRAYS))
    count = max(2, int(NEIGHBOURHOOD * len(points)))
    gaps, near = scipy.spatial.KDTree(points).query(points[::every], count)
    cubes = ((heights[::every] - heights[near].mean(1)) / gaps[:, -1].clip(1e-300)) ** 3
    whole, local = (high + low - 2 * middle) / (high - low or 1), cubes.sum() / (np.abs(cubes).sum() or 1)
    return float(whole + local) / 2


def _standing(points: np.ndarray) -> np.ndarray:
    """Up [3] for an object that stands on the broader end of its longest axis, as people and vases do."""
    axis = np.linalg.eigh(np.cov(points.T))[1][:, 2]
    ordered, count = points[(points @ axis).argsort()], int(END * len(points))
    foot, head = (end.var(0).sum() - (end @ axis).var() for end in (ordered[:count], ordered[-count:]))
    return math.copysign(1, foot - head) * axis


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
