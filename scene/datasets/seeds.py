"""The points that training starts from."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from plyfile import PlyData, PlyParseError

from scene.cameras import Camera, camera_extent
from scene.datasets.capture import Points
from scene.json_fields import MAX_MAGNITUDE
from utils.errors import UserError
from utils.log import log

RANDOM_SEEDS = 100_000  # the reference's count
BLENDER_HALF_SIDE = 1.3  # the reference's cube, which holds the objects of the synthetic NeRF scenes
GREY = 0.5  # the reference's random seed colours are within 0.002 of this
FOCUS_PRIOR = 0.01  # settles the depth where the optical axes are parallel, and is negligible otherwise


def read_ply_points(path: Path) -> Points:
    """A point cloud with optional colours, stored as integers or as floats from 0 to 1 or to 255."""
    try:
        vertices = PlyData.read(path, mmap=False)["vertex"].data
    except (PlyParseError, KeyError, ValueError) as error:
        raise UserError(f"{path} is not a readable PLY point cloud: {error}. Export it again.") from error
    fields = {name for name in vertices.dtype.names if vertices.dtype[name].kind in "iuf"}
    if not fields >= {"x", "y", "z"}:
        raise UserError(f"{path} has no x, y and z properties. Export it as a point cloud.")
    xyz = np.stack([vertices[axis] for axis in "xyz"], axis=1)
    if not fields >= {"red", "green", "blue"}:
        return xyz, np.full(xyz.shape, GREY)
    rgb = np.stack([vertices[channel] for channel in ("red", "green", "blue")], axis=1)
    if rgb.dtype.kind == "f" and not (rgb > 1).any():
        return xyz, rgb
    return xyz, rgb / (65535 if (rgb > 255).any() else 255)


def finite_points(points: Points) -> Points:
    """The usable rows, as float32."""
    xyz, rgb = points
    with np.errstate(invalid="ignore"):
        usable = (abs(xyz.astype(np.float64)) < MAX_MAGNITUDE).all(1) & np.isfinite(rgb).all(1)
    if not usable.all():
        log.warning("Dropped %d seed points that are not finite.", (~usable).sum())
    return xyz[usable].astype(np.float32), rgb[usable].clip(0, 1).astype(np.float32)


def random_points(centre: np.ndarray, half_side: float, seed: int) -> Points:
    """Grey points, uniform in a cube."""
    offsets = np.random.default_rng(seed % 2**64).uniform(-half_side, half_side, (RANDOM_SEEDS, 3))
    return (centre + offsets).astype(np.float32), np.full(offsets.shape, GREY, dtype=np.float32)


def viewed_cube(cameras: Sequence[Camera]) -> tuple[np.ndarray, float]:
    """The centre [3] and half side of a cube about the point nearest the optical axes, out to the cameras."""
    centres = np.stack([camera.centre for camera in cameras])
    axes = np.stack([camera.world_to_camera[2, :3] for camera in cameras])
    across = np.eye(3) - axes[:, :, None] * axes[:, None, :]
    extent = camera_extent(cameras)
    ahead = (centres + extent * axes).mean(0)
    focus = np.linalg.solve(
        across.mean(0) + FOCUS_PRIOR * np.eye(3),
        np.einsum("nij,nj->i", across, centres) / len(cameras) + FOCUS_PRIOR * ahead,
    )
    return focus, max(extent, float(np.median(np.linalg.norm(centres - focus, axis=1))))
