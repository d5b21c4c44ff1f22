"""Cameras for a model without photos: around an object, inside a scene, or near cameras that are known.

Nothing here depends on which way is up: placed cameras are square, so their roll does not matter. Every
length is a multiple of one that was measured on the model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from splatmerge.kernels.rasterizer.interface import NEAR
from splatmerge.scene.cameras import Camera, rigid_pose
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.subject import subject_rows
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import fibonacci_sphere

FIELDS_OF_VIEW = (40.0, 70.0)  # degrees: from a portrait lens to a phone's main camera
BODY_SHARE = 0.98  # of the Gaussians make up an object; the rest may be strays far from it
OBJECT_DISTANCES = (0.4, 1.8)  # times the distance at which the object fills the view
CLEARANCE = 1.15  # times the object's reach towards a camera, which keeps close views outside it
INSIDE_REACH = 1.3  # times the core's radius: captures are made from about where half the detail is nearer
INSIDE_SHARE = 0.65  # of the Gaussians lie within reach at least, as one dense object can fill the core
LEAST_REACH = 0.1  # of the reach; where the background holds most Gaussians, the capture was far inside it
HEART_SHARE = 0.1  # the innermost of the Gaussians, which are the subject if the capture circled one
CIRCLING_SHARE = 0.5  # of the views inside a scene face its middle, and the others any Gaussian
BLIND_SHARE = 0.4  # a sky has few Gaussians, so views that aim at Gaussians would seldom see it
NEIGHBOURS = 4  # known cameras that a view may lie towards: those before and after, above and below
SHIFT = 0.06  # standard deviation of a view's move from there, as a share of its depth
MAX_ADVANCE = 0.3  # of the depth; the views that move forward show the scene closer than any photo did
TURN = 0.12  # standard deviation in radians about each axis: brings in what lay at the photos' edges
ZOOMS = (0.85, 1.15)
NEAR_SHARE = 0.05  # the near plane as a share of the depth, as in a typical capture at the reference's 0.2

# For `orbit`:
ORBIT_VIEW = 50.0  # degrees
ELEVATIONS = (0.0, 30.0, 0.0, -30.0)  # degrees, taken in turn
BOX_SHARE = 0.001  # of the Gaussians may lie beyond each face of the box that the orbit frames
DISTANCES = {"whole": 1.0, "close": 0.5}  # times the distance at which that box fills the view


@dataclass(frozen=True, eq=False)
class ScaledCamera(Camera):
    """A camera that measures in units of its own: `world_to_camera` is a rigid motion times a factor.

    The factor cancels in the projection, so all it changes is where the fixed near plane lies.
    """

    @cached_property
    def centre(self) -> np.ndarray:
        return np.linalg.solve(self.world_to_camera[:3, :3], -self.world_to_camera[:3, 3])


@dataclass(frozen=True)
class Layout:
    """A summary of where a model's Gaussians are. They are densest where the capture looked closest."""

    points: np.ndarray  # [P,3] a sample of the Gaussians' centres
    centre: np.ndarray  # [3] their median
    core: float  # the radius that holds half of the points
    body: float  # the radius that holds BODY_SHARE of them

    @classmethod
    def of(cls, points: np.ndarray, least_radius: float) -> "Layout":
        """Measure Gaussian centres [P,3]. Neither radius is smaller than `least_radius`."""
        centre = np.median(points, axis=0)
        core, body = np.quantile(np.linalg.norm(points - centre, axis=1), (0.5, BODY_SHARE))
        return cls(points, centre, max(float(core), least_radius), max(float(body), least_radius))

    @cached_property
    def distances(self) -> np.ndarray:
        """The distance [P] of each point from the centre."""
        return np.linalg.norm(self.points - self.centre, axis=1)

    @cached_property
    def inner_radius(self) -> float:
        """The radius that holds the innermost HEART_SHARE of the points."""
        return float(np.quantile(self.distances, HEART_SHARE))

    def depth(self, camera: Camera) -> float:
        """The median distance from `camera` to the points in its view, or `core` if it sees none."""
        distances = np.linalg.norm(self.points[camera.in_view(self.points)] - camera.centre, axis=1)
        return float(np.median(distances)) if len(distances) else self.core


def look_at(position: np.ndarray, target: np.ndarray, size: int, degrees: float) -> Camera:
    """A square camera at `position` facing `target`, `size` pixels wide, with `degrees` of view."""
    forward = _unit(target - position)
    right = _unit(np.cross(np.eye(3)[abs(forward).argmin()], forward))
    focal = size / 2 / math.tan(math.radians(degrees) / 2)
    pose = rigid_pose(np.stack((right, np.cross(forward, right), forward)), position)
    return Camera("", size, size, focal, focal, size / 2, size / 2, pose)


def upright(camera: Camera, up: np.ndarray) -> Camera:
    """A rigid `camera` rolled so that `up` [3] points up in its image."""
    x, y, _ = camera.world_to_camera[:3, :3] @ up
    roll = _rotation(np.array((0, 0, -math.atan2(x, -y))))
    return replace(camera, world_to_camera=rigid_pose(roll @ camera.world_to_camera[:3, :3], camera.centre))


def _rotation(vector: np.ndarray) -> np.ndarray:
    """The rotation matrix [3,3] about the axis `vector` [3], by its length in radians."""
    return scipy.spatial.transform.Rotation.from_rotvec(vector).as_matrix()


def with_near_plane(camera: Camera, depth: float) -> Camera:
    """The same view as a rigid `camera`, with a near plane that suits a subject at `depth`."""
    factor = NEAR / (NEAR_SHARE * depth)
    pose = camera.world_to_camera * np.array([[factor], [factor], [factor], [1]])
    return ScaledCamera(
        camera.name, camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy, pose
    )


def spread_directions(count: int, rng: np.random.Generator) -> np.ndarray:
    """Unit vectors [count,3] that cover the sphere evenly: a Fibonacci lattice, turned at random."""
    return (
        fibonacci_sphere(count) @ scipy.spatial.transform.Rotation.from_quat(rng.normal(size=4)).as_matrix()
    )


def around_object(layout: Layout, count: int, size: int, rng: np.random.Generator) -> list[Camera]:
    """Cameras on all sides of an object. Far ones frame all of it, and near ones a part."""
    body = layout.points[layout.distances <= layout.body]
    cameras = []
    for direction in spread_directions(count, rng):
        degrees, share = rng.uniform(*FIELDS_OF_VIEW), _log_uniform(OBJECT_DISTANCES, rng)
        target = layout.centre + max(0.0, 1 - share**2) * (rng.choice(body) - layout.centre)
        reach = float(((body - target) @ direction).max())
        distance = max(share * layout.body / math.sin(math.radians(degrees) / 2), CLEARANCE * reach)
        cameras.append(look_at(target + distance * direction, target, size, degrees))
    return cameras


def inside_scene(layout: Layout, count: int, size: int, rng: np.random.Generator) -> list[Camera]:
    """Cameras all over the scene's core, as many near as far. Many are inside or behind something."""
    reach = max(INSIDE_REACH * layout.core, float(np.quantile(layout.distances, INSIDE_SHARE)))
    middle, cameras = layout.points[layout.distances <= layout.inner_radius], []
    for direction in spread_directions(count, rng):
        place = layout.centre + reach * _log_uniform((LEAST_REACH, 1), rng) * direction
        target = rng.choice(middle if rng.uniform() < CIRCLING_SHARE else layout.points)
        cameras.append(look_at(place, target, size, rng.uniform(*FIELDS_OF_VIEW)))
    return cameras


def from_known_positions(
    known: Sequence[Camera], layout: Layout, count: int, size: int, rng: np.random.Generator
) -> list[Camera]:
    """Cameras at the positions of `known` ones: most face a random Gaussian, the rest any direction."""
    blind = spread_directions(int(BLIND_SHARE * count), rng)
    cameras = []
    for index in range(count):
        place = known[int(rng.integers(len(known)))].centre
        target = place + layout.core * blind[index] if index < len(blind) else rng.choice(layout.points)
        degrees = FIELDS_OF_VIEW[1] if index < len(blind) else rng.uniform(*FIELDS_OF_VIEW)
        cameras.append(look_at(place, target, size, degrees))
    return cameras


def near_cameras(
    known: Sequence[Camera], layout: Layout, count: int, rng: np.random.Generator, reach: float = 1.0
) -> list[Camera]:
    """Random cameras between and around the `known` ones, each with the image size of one of them.

    `reach` scales how far they are shifted and turned.
    """
    centres = np.stack([camera.centre for camera in known])
    turns = np.stack([camera.world_to_camera[:3, :3] for camera in known])
    order = np.resize(rng.permutation(len(known)), count).tolist()
    depths = {index: layout.depth(known[index]) for index in set(order)}
    cameras = []
    for index in order:
        depth = depths[index]
        gaps = np.linalg.norm(centres - centres[index], axis=1) / depth
        gaps += np.linalg.norm(turns[:, 2] - turns[index, 2], axis=1)
        nearest = gaps.argsort(kind="stable")[: NEIGHBOURS + 1]
        other = rng.choice(nearest[gaps[nearest] < 1])  # a wall may stand between cameras further apart
        start = _between(known[index], known[other], rng.uniform(0, 0.5))
        cameras.append(_jittered(start, depth, rng, reach))
    return cameras


def _between(first: Camera, second: Camera, share: float) -> Camera:
    turn = first.world_to_camera[:3, :3]
    swing = np.cross((0, 0, 1), turn @ second.world_to_camera[2, :3])  # of the axis alone: rolls may differ
    position = first.centre + share * (second.centre - first.centre)
    return replace(first, world_to_camera=rigid_pose(_rotation(-share * swing) @ turn, position))


def _jittered(camera: Camera, depth: float, rng: np.random.Generator, reach: float) -> Camera:
    """The camera moved, turned and zoomed at random. The strength is random too, so many change little."""
    strength, turn = rng.uniform(), camera.world_to_camera[:3, :3]
    move = reach * SHIFT * rng.normal(size=3) + MAX_ADVANCE * rng.uniform() ** 2 * turn[2]
    turn = _rotation(strength * reach * TURN * rng.normal(size=3)) @ turn
    zoom = _log_uniform(ZOOMS, rng) ** strength
    pose = rigid_pose(turn, camera.centre + strength * depth * move)
    return replace(camera, fx=zoom * camera.fx, fy=zoom * camera.fy, world_to_camera=pose)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(bounds[0]), math.log(bounds[1])))


def orbit(gaussians: Gaussians, axis: int, views: int, size: int, distance: float) -> list[Camera]:
    """Cameras that circle the bounding box of a model's subject about a coordinate axis."""
    points = gaussians.means[subject_rows(gaussians)].cpu().double().numpy()
    low, high = np.quantile(points, (BOX_SHARE, 1 - BOX_SHARE), axis=0)
    centre = (low + high) / 2
    radius = distance * float(np.linalg.norm(high - low)) / 2 / math.sin(math.radians(ORBIT_VIEW) / 2)
    if not radius:
        raise UserError("The input's Gaussians all lie in one place, so there is nothing to orbit.")
    cameras = []
    for index in range(views):
        around, up = 2 * math.pi * index / views, math.radians(ELEVATIONS[index % len(ELEVATIONS)])
        direction = (math.sin(up), math.cos(up) * math.cos(around), math.cos(up) * math.sin(around))
        camera = look_at(centre + radius * np.roll(direction, axis), centre, size, ORBIT_VIEW)
        cameras.append(with_near_plane(camera, radius))
    return cameras
