"""A smooth path through cameras, for a video.

A view is its turn, the point that it looks at, and its distance from there. Blending these, and not
positions, carries the camera around a subject instead of through it. Lengths along the path are in radians:
a view's turn, together with its moves as shares of that distance.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from splatmerge.scene.camera_placement import Layout
from splatmerge.scene.cameras import Camera, evenly, rigid_pose

MOST_CAMERAS = 2000  # that are compared pair by pair
WALK_SLACK = 3.0  # cameras are a walk if their steps are at most this many times those to their nearest
TOUR_STOPS = 12  # of cameras in no order; a tour of all would zigzag through them
NEIGHBOURS = 16  # that a round trip may go on to from a camera
WAY_SAMPLES = 32  # between two cameras
LEAST_ROOM = 0.4  # of the cameras' own distance from any obstacle; a way with less goes through a wall
CRAMPED, ROOMY_QUANTILE = 0.4, 0.75  # a camera with under this share of a roomy one's distance is passed by
ROOM_ERROR = 0.25  # allowed in those distances, which makes their search many times quicker
SMOOTHING = 0.15  # the standard deviation along the path: it irons out a hand's shake, and rounds corners
GRID = 0.01  # the path's spacing while it is smoothed
STILL = 1e-6  # cameras closer than this are one


@dataclass(frozen=True)
class CameraPath:
    lens: Camera
    states: np.ndarray  # [S,8] as `_states` gives them
    along: np.ndarray  # [S] the length up to each
    closed: bool

    @classmethod
    def through(
        cls, cameras: Sequence[Camera], layout: Layout, obstacles: np.ndarray, longest: float = np.inf
    ) -> "CameraPath":
        """In the cameras' order or that of their names, if that is a walk; otherwise a round trip.

        That keeps clear of the points `obstacles` [P,3]. A walk over `longest` gives way to a shorter trip.
        """
        listed = evenly(cameras, MOST_CAMERAS)
        states = _states(listed, layout)
        gaps = np.stack([_gaps(state, states) for state in states])
        walk = _walk(listed, gaps)
        ways = {} if walk is None else {False: _smoothed(states[walk], closed=False)}
        if walk is None or _along(ways[False])[-1] > longest:
            ways[True] = _smoothed(states[_round_trip(_clear_steps(states, gaps, obstacles))], closed=True)
        closed, smooth = min(ways.items(), key=lambda way: _along(way[1])[-1])
        lens = sorted(cameras, key=lambda camera: camera.width / camera.fx)[len(cameras) // 2]
        return cls(lens, smooth, _along(smooth), closed)

    @property
    def length(self) -> float:
        return float(self.along[-1])

    def cameras(self, count: int) -> list[Camera]:
        """At even steps, with one centred lens. After the last of a closed path comes the first."""
        places = np.linspace(0, self.length, count, endpoint=not self.closed)
        states, lens = _sampled(self.states, self.along, places), self.lens
        poses = map(rigid_pose, *_poses(states))
        near, image = lens.near / _unit(lens), (lens.width, lens.height, lens.fx, lens.fy)
        return [Camera("", *image, lens.width / 2, lens.height / 2, pose, near) for pose in poses]


def _unit(camera: Camera) -> float:
    """1, except for a ScaledCamera."""
    return float(np.linalg.norm(camera.world_to_camera[0, :3]))


def _states(cameras: Sequence[Camera], layout: Layout) -> np.ndarray:
    """For each camera [V,8]: its quaternion, the point that it looks at, and the log of that one's depth."""
    turns = np.stack([camera.world_to_camera[:3, :3] / _unit(camera) for camera in cameras])
    depths = np.array([[layout.depth(camera)] for camera in cameras])
    targets = [camera.centre for camera in cameras] + depths * turns[:, 2]
    return np.hstack((scipy.spatial.transform.Rotation.from_matrix(turns).as_quat(), targets, np.log(depths)))


def _poses(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rotations [S,3,3] and positions [S,3] of states [S,8]."""
    turns = scipy.spatial.transform.Rotation.from_quat(states[:, :4]).as_matrix()
    return turns, states[:, 4:7] - np.exp(states[:, 7:]) * turns[:, 2]


def _gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The lengths [...] between states [...,8]."""
    a, b = (
        states[..., :4] / np.linalg.norm(states[..., :4], axis=-1)[..., None] for states in (first, second)
    )
    turn = 4 * np.arcsin(np.minimum(np.linalg.norm(a - b, axis=-1), np.linalg.norm(a + b, axis=-1)) / 2)
    depth = np.exp((first[..., 7] + second[..., 7]) / 2)
    move = np.linalg.norm(first[..., 4:7] - second[..., 4:7], axis=-1) / depth
    return np.sqrt(turn**2 + move**2 + (first[..., 7] - second[..., 7]) ** 2)


def _walk(cameras: Sequence[Camera], gaps: np.ndarray) -> np.ndarray | None:
    """The order in which the cameras were carried along, if it is known. That way is free of obstacles."""
    names = [re.sub("[0-9]+", lambda digits: digits[0].zfill(20), camera.name) for camera in cameras]
    orders = (np.arange(len(cameras)), np.argsort(names, kind="stable"))
    order = min(orders, key=lambda order: gaps[order[:-1], order[1:]].sum())
    nearest = np.where(gaps > STILL, gaps, np.inf).min(1)
    return order if gaps[order[:-1], order[1:]].sum() <= WALK_SLACK * nearest[order[1:]].sum() else None


def _clear_steps(states: np.ndarray, gaps: np.ndarray, obstacles: np.ndarray) -> np.ndarray:
    """The `gaps` [V,V] between neighbours with a clear way from one to the other, and zero elsewhere."""
    tree, steps = scipy.spatial.KDTree(obstacles, balanced_tree=False), np.zeros_like(gaps)
    rooms = tree.query(_poses(states)[1], eps=ROOM_ERROR)[0]
    roomy = np.flatnonzero(rooms >= CRAMPED * np.quantile(rooms, ROOMY_QUANTILE))
    for first in roomy:
        for second in roomy[gaps[first, roomy].argsort()[: NEIGHBOURS + 1]]:
            way = _sampled(states[[first, second]], np.arange(2), np.linspace(0, 1, WAY_SAMPLES))
            if (
                tree.query(_poses(way)[1], eps=ROOM_ERROR)[0].min()
                >= LEAST_ROOM * rooms[[first, second]].min()
            ):
                steps[first, second] = max(gaps[first, second], STILL)
    return steps


def _round_trip(steps: np.ndarray) -> list[int]:
    """Cameras in turn and back to the first, by `steps` [V,V] alone, in the largest group that these join."""
    graph = scipy.sparse.csr_array(steps)
    groups = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    members = np.flatnonzero(groups == np.bincount(groups).argmax())
    lengths, previous = scipy.sparse.csgraph.dijkstra(graph, directed=False, return_predecessors=True)
    stops = members[_tour(lengths[np.ix_(members, members)])]
    trip = [stops[0]]
    for stop in np.roll(stops, -1):
        while trip[-1] != stop:
            trip.append(previous[stop, trip[-1]])
    return trip


def _tour(gaps: np.ndarray) -> np.ndarray:
    """Cameras that stand for the others, in the order of a short round trip, from their `gaps` [V,V]."""
    stops = [int(gaps.sum(1).argmin())]
    while len(stops) < min(TOUR_STOPS, len(gaps)):  # each brings the cameras nearest to a stop
        stops.append(int(np.minimum(gaps, gaps[stops].min(0)).sum(1).argmin()))
    order = np.array(list(dict.fromkeys(stops)))
    while True:  # 2-opt: reverse the stretch that shortens the trip most
        after = np.roll(order, -1)
        steps = gaps[order, after]
        gains = np.triu(steps[:, None] + steps - gaps[np.ix_(order, order)] - gaps[np.ix_(after, after)], 1)
        if gains.max() < STILL:
            return order
        first, last = np.unravel_index(gains.argmax(), gains.shape)
        order[first + 1 : last + 1] = order[first + 1 : last + 1][::-1].copy()


def _along(states: np.ndarray) -> np.ndarray:
    return np.append(0, _gaps(states[:-1], states[1:]).cumsum())


def _sampled(states: np.ndarray, along: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The states [P,8] at `places` [P]. Quaternions q and −q are one turn, and the nearer is taken."""
    flips = np.where((states[:-1, :4] * states[1:, :4]).sum(1) < 0, -1, 1)
    states = np.hstack((states[:, :4] * np.append(1, flips.cumprod())[:, None], states[:, 4:]))
    return np.stack([np.interp(places, along, column) for column in states.T], axis=1)


def _smoothed(states: np.ndarray, closed: bool) -> np.ndarray:
    """A fine path along `states`. A `closed` one, which ends as it begins, is smoothed across that seam."""
    laps = np.concatenate((states[:-1], states[:-1], states)) if closed else states
    along, count = _along(laps), int(_along(states)[-1] / GRID) + 1
    fine = _sampled(laps, along, np.linspace(0, along[-1], count * (3 if closed else 1) + 1))
    fine = scipy.ndimage.gaussian_filter1d(fine, SMOOTHING / GRID, axis=0, mode="nearest")
    return fine[count : 2 * count + 1] if closed else fine
