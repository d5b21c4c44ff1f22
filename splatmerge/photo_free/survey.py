"""Views from a model's own shape: where one can stand, and which of those views cover its surfaces.

Lengths are in core radii about the model's centre, except in cameras.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy
from torch import Tensor

from splatmerge.photo_free.voxels import FAR, NOTHING, Voxels
from splatmerge.scene.camera_placement import Layout, around_object, look_at
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.geometry import fibonacci_sphere

LENSES = (45.0, 80.0)  # degrees: from a portrait lens to a walk-through's
# A view stands this many times its target's size away, where the Gaussians there are a few pixels wide.
DISTANCES = (150.0, 600.0)
FURTHEST = 3.0  # times the body's radius: all of it is then well inside the view
NEIGHBOURS = 16  # targets whose median size stands for each one's
SPARE = 1.6  # targets for each candidate, as some are buried
DRAWS = 3  # sets of targets that are tried: in a cramped place, most have no room in front of them
TRIES = 12  # directions from each target, of which about half lie behind it
SKIN = (3.5, 2.0)  # Gaussians' sizes or cells around a target that are its own surface, and hide nothing
BACK_OFF = (0.6, 0.9)  # of the free line behind a target, if that is shorter than the distance wanted
CLEARANCE = 0.1  # of the distance to the target must be free all around the eye
LEAST_CLEARANCE = 2.0  # times the size of its Gaussians, or the eye may be in a gap between them
FEELERS = 26  # rays that test this
SURROUNDINGS = 1.0  # the weight of what those meet, beside what is in view: a capture is made amid its detail
TRIAL_RAYS, RAYS = 6, 24  # on a side of a view: to compare directions, and to find what it covers
EMPTY_QUANTILE, EMPTY_FACTOR = 0.9, 1.3  # a ray that meets nothing counts as a Gaussian this large
# Empty background counts only against views that are emptier than this quantile of the candidates: it is
# natural around an object, but in a flat it means that the view is outside.
USUAL_FILL = 0.3
CRAMPED = 1.5  # a view whose Gaussians look this many times larger than usual is inside or against something
LOOKING_ABOUT = 0.2  # of the candidates get a twin that faces anywhere, as no target lies in the sky
BLUR_POWER = 2.0  # a view's worth falls with the area of its Gaussians
OUTSIDE_NATS, OPENNESS_SLACK = 4.0, 0.15  # and with the share of open space around it, beyond the usual share
# A patch weighs as the root of its Gaussians' number, and less if it has under this share of the usual one.
SPARSE = 1.0
SEVERAL, ENOUGH = 3, 0.9  # views are added until so many see this share of the surface that any can see


class Survey:
    """Draws views of a model. Their targets lie in the body of `layout`, and among any `aims` (bool [N])."""

    def __init__(
        self,
        gaussians: Gaussians,
        layout: Layout,
        rng: np.random.Generator,
        aims: Tensor | None = None,
        crowds: np.ndarray | None = None,  # as in Voxels
    ) -> None:
        self.layout, self._voxels = layout, Voxels(gaussians, layout, rng, aims, crowds)
        counts = self._voxels.counts
        self._weights = counts / np.sqrt(counts + SPARSE * (counts @ counts) / (counts.sum() + 1e-9) + 1e-9)
        ranges = np.where(self._voxels.aims, np.linalg.norm(self._voxels.centres, axis=1), math.inf)
        self._body = ranges <= max(layout.body / layout.core, ranges.min())  # [N]
        self._empty = math.log(EMPTY_FACTOR * np.quantile(self._voxels.sizes[self._body], EMPTY_QUANTILE))
        logs, background = self._voxels.log_sizes, self._voxels.ranges > layout.body / layout.core
        # A sky is no worse than none.
        self._log_sizes = np.where(background, logs.clip(max=self._empty), logs)

    def candidates(self, count: int, size: int, rng: np.random.Generator) -> list[Camera]:
        """At least `count` cameras in free space, each on the side of its target that looks finest.

        If there is too little room for them, the rest circle the model.
        """
        cameras: list[Camera] = []
        for _ in range(DRAWS):
            if len(cameras) < count:
                cameras += self._in_free_space(count, size, rng)
        return cameras + around_object(self.layout, max(0, count - len(cameras)), size, rng)

    def _in_free_space(self, count: int, size: int, rng: np.random.Generator) -> list[Camera]:
        """Up to `count` cameras that face a target, and their twins that look about."""
        voxels, layout = self._voxels, self.layout
        body = layout.body / layout.core
        chances = (voxels.opacities + 1e-9) * self._body
        rows = rng.choice(len(chances), math.ceil(SPARE * count), p=chances / chances.sum(dtype=float))
        targets = voxels.centres[rows].astype(float)
        near = scipy.spatial.KDTree(targets).query(targets, min(NEIGHBOURS, len(rows)))[1]
        sizes = np.median(voxels.sizes[rows][near], axis=1)
        nearest, furthest = np.log(DISTANCES)
        wanted = np.minimum(DISTANCES[1] * sizes, FURTHEST * body)
        wanted *= np.exp(rng.uniform(nearest - furthest, 0, len(rows)))

        ways = _directions((len(rows), TRIES), rng)
        skins = np.maximum(SKIN[0] * sizes, SKIN[1] * voxels.cell_sizes[rows])[:, None]
        free = voxels.cast(targets[:, None] + skins[..., None] * ways, ways)[1]
        distances = skins + np.minimum(wanted[:, None], free * rng.uniform(*BACK_OFF, free.shape))
        eyes = targets[:, None] + distances[..., None] * ways
        around, room = voxels.cast(eyes[..., None, :], fibonacci_sphere(FEELERS))
        clear = (free > skins) & (
            room.min(2) > np.maximum(CLEARANCE * distances, LEAST_CLEARANCE * sizes[:, None])
        )

        lenses = rng.uniform(*LENSES, len(rows))
        rays = _fans(-ways[clear], np.radians(lenses[clear.nonzero()[0]]), TRIAL_RAYS)
        kept, best = self._finest(clear, around[clear], *voxels.cast(eyes[clear][:, None], rays))
        kept, best = kept[:count], best[:count]
        places, aims = layout.centre + layout.core * eyes[kept, best], -layout.core * ways[kept, best]
        about = int(LOOKING_ABOUT * len(kept))
        places = np.vstack((places, places[:about]))
        aims = np.vstack((aims, layout.core * _directions((about,), rng)))
        return [
            look_at(p, p + aim, size, lens)
            for p, aim, lens in zip(places, aims, lenses[np.r_[kept, kept[:about]]], strict=True)
        ]

    def _finest(
        self, clear: np.ndarray, around: np.ndarray, cells: np.ndarray, depths: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The targets that have a good view, and which of its tries that is for each.

        The V tries that are `clear` [T,TRIES] see `cells` [V,R] at `depths` [V,R], and have the cells
        `around` [V,FEELERS] them.
        """
        blurs, angles, openness = np.full((3, *clear.shape), math.inf)
        met = cells != NOTHING
        apparent = np.where(met, self._voxels.log_sizes[cells] - np.log(depths + 1e-9), 0)
        blurs[clear], angles[clear] = self._blurs(cells), apparent.sum(1) / met.sum(1).clip(1)
        blurs[clear] += SURROUNDINGS * self._blurs(around)
        openness[clear], first = (around == NOTHING).mean(1), (np.arange(len(clear)), blurs.argmin(1))
        if len(usual := angles[first][clear.any(1)]):
            blurs[angles > np.median(usual) + math.log(CRAMPED)] = math.inf
            blurs[openness > openness[first][:, None] + 2 * OPENNESS_SLACK] = math.inf  # stay indoors
        kept = np.flatnonzero(np.isfinite(blurs).any(1))
        return kept, blurs[kept].argmin(1)

    def cover(
        self, candidates: Sequence[Camera], least: int, most: int, given: Sequence[Camera] = ()
    ) -> list[Camera]:
        """From `least` to `most` of the `candidates`, each the one that adds most to what is seen so far.

        A patch seen from a new side counts as new. The `given` views have been taken already.
        """
        cells, depths, sides = self._look([*candidates, *given])
        merits = self._merits(candidates, cells[: len(candidates)], depths[: len(candidates)])
        views, hits = (cells != NOTHING).nonzero()
        faces, columns = np.unique(
            6 * self._voxels.patches(cells[views, hits]) + sides[views, hits], False, True
        )
        sight = scipy.sparse.csr_array(
            (np.ones(len(views)), (views, columns)), (len(cells), len(faces))
        ).sqrt()
        seen, sight = sight[len(candidates) :].sum(0), sight[: len(candidates)]
        patches, weights = np.unique(faces // 6, return_inverse=True)[1], self._weights[faces // 6]
        # Surface counts towards the end by how many candidates see it, as cracks are never all covered.
        reachable = np.bincount(patches, weights * (merits @ sight))
        times = np.zeros(len(reachable))
        chosen: list[Camera] = []
        gains, by_face = sight @ (weights / (1 + seen) ** 2), sight.tocsc()
        while len(chosen) < least or (
            len(chosen) < most and reachable @ (times >= SEVERAL) < ENOUGH * reachable.sum()
        ):
            best = int((merits * gains).argmax())
            span = slice(*sight.indptr[best : best + 2])
            new, before = sight.indices[span], seen[sight.indices[span]]
            seen[new] += sight.data[span]
            gains += by_face[:, new] @ (weights[new] * ((1 + seen[new]) ** -2 - (1 + before) ** -2))
            gains[best] = -math.inf
            times[patches[new]] += 1
            chosen.append(candidates[best])
        return chosen

    def _merits(self, cameras: Sequence[Camera], cells: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Factors [V] on the gains of views that see `cells` [V,R] at `depths` [V,R].

        They are low behind things, up against them, and outside a place.
        """
        met = cells != NOTHING
        blurs = (self._log_sizes[cells] * met).sum(1) / met.sum(1).clip(1)
        fills = met.mean(1).clip(1 / RAYS**2)
        openness = self.openness(cameras)
        nats = BLUR_POWER * (blurs - np.median(blurs)).clip(0)
        far = np.where(met, np.log(depths + 1e-9), 0).sum(1) / met.sum(1).clip(1)
        nats += BLUR_POWER * (np.median(far) - far - math.log(CRAMPED)).clip(0)
        nats += OUTSIDE_NATS * (openness - np.median(openness) - OPENNESS_SLACK).clip(0)
        return np.exp(-nats) * np.minimum(1 / fills, fills / np.quantile(fills, USUAL_FILL) ** 2)

    def openness(self, cameras: Sequence[Camera]) -> np.ndarray:
        """The share [V] of all directions from each camera in which there is no surface."""
        around = self._voxels.cast(self._eyes(cameras)[:, None], fibonacci_sphere(FEELERS))[0]
        return (around == NOTHING).mean(1)

    def depths(self, eyes: np.ndarray, ways: np.ndarray) -> np.ndarray:
        """How far it is from `eyes` [...,3] along unit `ways` [...,3] to a surface, in the model's units.

        It is infinite to a sky, and to all else that the grid has brought in from afar.
        """
        layout = self.layout
        cells, depths = self._voxels.cast((eyes - layout.centre) / layout.core, ways)
        in_place = self._voxels.ranges[cells] < (FAR - 1) * layout.body / layout.core
        return np.where(in_place, depths * layout.core, math.inf)

    def _eyes(self, cameras: Sequence[Camera]) -> np.ndarray:
        return (np.stack([camera.centre for camera in cameras]) - self.layout.centre) / self.layout.core

    def seen_share(self, train: Sequence[Camera], test: Sequence[Camera]) -> float:
        """The share of the surface in the `test` views that a `train` view sees too."""
        trained, tested = (
            self._voxels.patches(cells[cells != NOTHING]) for cells, *_ in map(self._look, (train, test))
        )
        return float(np.isin(np.unique(tested), trained).mean()) if len(tested) else 1.0

    def _look(self, cameras: Sequence[Camera]) -> tuple[np.ndarray, ...]:
        """The cells [V,R] that square `cameras` see, at what depths, and from which of six sides."""
        eyes = self._eyes(cameras)
        axes = np.stack([camera.world_to_camera[2, :3] for camera in cameras])
        lenses = np.array([2 * math.atan(camera.width / 2 / camera.fx) for camera in cameras])
        rays = _fans(_unit(axes), lenses, RAYS)
        return *self._voxels.cast(eyes[:, None], rays), np.concatenate((rays, -rays), 2).argmax(2)

    def _blurs(self, cells: np.ndarray) -> np.ndarray:
        """The mean log size [V] of the Gaussians in views that see `cells` [V,R]."""
        return np.where(cells == NOTHING, self._empty, self._log_sizes[cells]).mean(1)


def _fans(axes: np.ndarray, lenses: np.ndarray, side: int) -> np.ndarray:
    """Unit rays [V,side²,3] through the views along `axes` [V,3], which are `lenses` [V] radians wide."""
    right = _unit(np.cross(np.eye(3)[abs(axes).argmin(1)], axes))
    across = (2 * np.indices((side, side)).reshape(2, -1).T + 1) / side - 1
    offsets = across @ np.stack((right, np.cross(axes, right)), 1)
    return _unit(axes[:, None] + np.tan(lenses / 2)[:, None, None] * offsets)


def _directions(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return _unit(rng.normal(size=(*shape, 3)))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
