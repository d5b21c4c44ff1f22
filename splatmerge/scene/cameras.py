"""Pinhole cameras, and sets of them with their images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from splatmerge.kernels.rasterizer.interface import NEAR

if TYPE_CHECKING:
    from torch import Tensor

Origin = tuple[float, float, float]  # the point of the user's frame that float32 coordinates count from
NO_SHIFT: Origin = (0.0, 0.0, 0.0)
EXTENT_MARGIN = 1.1  # the reference's factor on the radius of the camera centres
SAME_PLACE = 1e-6  # cameras of one tripod differ by this much from rounding alone
FAR_EXTENTS = 100  # this far from zero, float32 has steps of 1e-5 of the scene: a hundredth of a pixel


@dataclass(frozen=True, eq=False)
class Camera:
    """A pinhole camera with OpenCV axes: x right, y down, z forward.

    The first pixel's centre is at (0.5, 0.5), so a centred camera has cx = width / 2.
    """

    name: str
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    world_to_camera: np.ndarray  # [4,4] float64, rigid
    near: float = NEAR  # Gaussians whose centres are no deeper than this are not drawn
    # Under --train_test_exp:
    exposure: Tensor | None = None  # [3,4], see `exposed`; training changes it in place
    right_half: bool = False  # only the right half is scored, and the view's image and mask hold only it

    @cached_property
    def centre(self) -> np.ndarray:
        """The camera's position in the world [3]."""
        return -self.world_to_camera[:3, :3].T @ self.world_to_camera[:3, 3]

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pixel positions [P,2] and depths [P] of world points [P,3]. Only positive depths are seen."""
        local = (points - self.centre) @ self.world_to_camera[:3, :3].T
        with np.errstate(divide="ignore", invalid="ignore"):
            return local[:, :2] / local[:, 2:] * (self.fx, self.fy) + (self.cx, self.cy), local[:, 2]

    def in_view(self, points: np.ndarray) -> np.ndarray:
        """A mask [P] of the world points [P,3] that lie in the field of view."""
        pixels, depths = self.project(points)
        return (depths > 0) & ((pixels > 0) & (pixels < (self.width, self.height))).all(axis=1)

    def exposed(self, image: Tensor) -> Tensor:
        """Apply `exposure` to a render [3,H,W]: each RGB row vector times its 3×3, plus its last column."""
        if self.exposure is None:
            return image
        return self.exposure[:, 3:].addmm(self.exposure[:, :3].T, image.flatten(1)).view(image.shape)

    def scored_part(self, pixels: Tensor) -> Tensor:
        """The part of an image [H,W,...] that is scored: all of it, or its right half."""
        return pixels[:, self.width // 2 :].contiguous() if self.right_half else pixels

    def resized(self, width: int, height: int) -> Camera:
        """The same field of view at another image size."""
        x, y = width / self.width, height / self.height
        return replace(
            self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y
        )

    def downscaled(self, side: int) -> Camera:
        """This camera, scaled down if needed so that neither side exceeds `side` pixels."""
        factor = min(1, side / max(self.width, self.height))
        return self.resized(max(1, round(factor * self.width)), max(1, round(factor * self.height)))

    def centred(self) -> Camera:
        """This camera as the reference trainer sees it: with the principal point in the middle."""
        return replace(self, cx=self.width / 2, cy=self.height / 2)

    def relative_to(self, origin: Origin) -> Camera:
        """The same camera in a frame that has been moved to `origin`."""
        if not any(origin):
            return self
        pose = self.world_to_camera.copy()
        pose[:3, 3] += pose[:3, :3] @ origin
        return replace(self, world_to_camera=pose)

    def moved(self, similarity: np.ndarray) -> Camera:
        """The camera that has the same view once the world has gone through p → similarity [3,4]·[p,1]."""
        scale = float(np.cbrt(np.linalg.det(similarity[:, :3])))
        turn = self.world_to_camera[:3, :3] @ similarity[:, :3].T / scale
        pose = rigid_pose(turn, similarity @ (*self.centre, 1))
        return replace(self, world_to_camera=pose, near=scale * self.near)


class Views(Protocol):
    """Cameras with the images that a model should reproduce.

    An implementation may also have `mask(index)` and `inverse_depth(index)`, which callers reach through
    `mask_of` and `inverse_depth_of`.
    """

    @property
    def cameras(self) -> Sequence[Camera]: ...

    def image(self, index: int) -> Tensor:
        """uint8 [H,W,3], or [H,W,4] with straight alpha; contiguous, on the compute device."""
        ...


def rigid_pose(rotation: np.ndarray, position: np.ndarray) -> np.ndarray:
    """The `world_to_camera` [4,4] of a camera at `position` [3], whose axes are the rows of `rotation`."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = rotation, -rotation @ position
    return pose


def mask_of(views: Views, index: int) -> Tensor | None:
    """A view's mask, bool [H,W] on the compute device and true for pixels that count; None if all do."""
    mask = getattr(views, "mask", None)
    return None if mask is None else mask(index)


def inverse_depth_of(views: Views, index: int) -> Tensor | None:
    """A view's target inverse depths, float [H,W] on the compute device; None if it has none."""
    inverse_depth = getattr(views, "inverse_depth", None)
    return None if inverse_depth is None else inverse_depth(index)


def composite(image: Tensor, background: tuple[float, float, float]) -> Tensor:
    """The float target [3,H,W] for a uint8 image [H,W,3 or 4]: rgb·alpha + background·(1 − alpha)."""
    values = image.permute(2, 0, 1).contiguous() / 255
    if len(values) == 3:
        return values
    alpha = values[3:]
    return (values[:3] * alpha).add_(values.new_tensor(background)[:, None, None] * (1 - alpha))


def evenly(cameras: Sequence[Camera], most: int) -> list[Camera]:
    """Up to `most` cameras, evenly spaced through the list."""
    count = min(most, len(cameras))
    return [cameras[index * len(cameras) // count] for index in range(count)]


def pixel_count(cameras: Sequence[Camera]) -> int:
    return sum(int(camera.width) * int(camera.height) for camera in cameras)


def camera_extent(cameras: Sequence[Camera]) -> float:
    """The scene size that position learning rates scale with: a little over the cameras' radius.

    Cameras that all stand in one place give 1, scaled like their near plane.
    """
    centres = np.stack([camera.centre for camera in cameras])
    radius = float(np.linalg.norm(centres - centres.mean(0), axis=1).max())
    return EXTENT_MARGIN * radius if radius > SAME_PLACE else cameras[0].near / NEAR


def working_origin(cameras: Sequence[Camera]) -> Origin:
    """The point to count coordinates from: zero, or a round point amid cameras too far out for float32."""
    middle, extent = np.mean([camera.centre for camera in cameras], axis=0), camera_extent(cameras)
    if abs(middle).max() < FAR_EXTENTS * extent:
        return NO_SHIFT
    x, y, z = (round(value, -math.floor(math.log10(extent))) + 0.0 for value in middle.tolist())
    return x, y, z
