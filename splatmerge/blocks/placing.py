"""Placing the views of a scene without photos, once, and dealing them out to the blocks that they see."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from splatmerge.blocks.blocked_scene import BlockedScene
from splatmerge.blocks.cutting import PATCH_ROWS, Cut
from splatmerge.blocks.districts import Districts, Sample, viewpoints_among
from splatmerge.blocks.sights import SCENE, Sights, put_sights, tile_rays
from splatmerge.blocks.views import OVERVIEW_VIEWS, seeing
from splatmerge.photo_free.scoring_views import PLACED_COUNT, PLACED_SIDE, SIDES, from_viewpoints
from splatmerge.photo_free.survey import Survey
from splatmerge.photo_free.teacher import FOCUS_SHARE, NO_FOCUS, finished, growth_of, places_of
from splatmerge.photo_free.viewpoints import Viewpoints, layout_of
from splatmerge.scene.camera_json import camera_entries
from splatmerge.scene.camera_placement import near_cameras
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.subject import subject_of
from splatmerge.scene.tidy import inside
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import progress_bar
from splatmerge.utils.seeding import derive
from splatmerge.utils.threads import ahead

PATCHES_IN_VIEW = 2  # that a view shows, on average, so a district needs fewer views than its patches would
LEAST_SIGHT = 0.02  # of a view's tiles show a block, or it is not worth that block's time
LEAST_VIEWS = 4  # for a block that is hidden from all: those that frame most of it
KEPT_VIEWS = 64  # for a block, if it has so many, however few its steps need
IN_FRONT = 0.85  # a surface hides a block if it is this much nearer: cells are coarse, and Gaussians overhang


class _Draw(NamedTuple):
    """Cameras, and how far each of their tiles sees."""

    cameras: list[Camera]
    eyes: np.ndarray  # [V,1,1,3]
    rays: np.ndarray  # [V,TILES,TILES,3]
    depths: np.ndarray  # [V,TILES,TILES]

    @classmethod
    def of(cls, cameras: Sequence[Camera], survey: Survey, kind: str) -> "_Draw":
        eyes, rays = np.stack([camera.centre for camera in cameras])[:, None, None], tile_rays(cameras)
        return cls(finished(cameras, survey.layout, kind), eyes, rays, survey.depths(eyes, rays))

    def shares(self, cut: Cut) -> np.ndarray:
        """How much [V,blocks] of each view each block fills."""
        met = np.isfinite(self.depths)
        points, views = (
            (self.eyes + self.rays * np.where(met, self.depths, 0)[..., None])[met],
            met.nonzero()[0],
        )
        tiles = np.zeros((len(met), cut.count))
        for block, rows in cut.holding(points):
            tiles[:, block] = np.bincount(views[rows], minlength=len(met))
        if cut.sky is not None:
            tiles[:, cut.sky] = (~met).sum((1, 2))
        return tiles / met[0].size

    def sights(self, views: np.ndarray, box: np.ndarray | None, weight: float) -> Sights:
        """Those `views` of the block in a `box` [2,3], or of the sky."""
        depths = self.depths[views]
        if box is None:
            clear = np.isinf(depths)
        else:
            with np.errstate(divide="ignore", invalid="ignore"):
                walls = (box[:, None, None, None] - self.eyes[views]) / self.rays[views]
            clear = ~(depths < IN_FRONT * walls.min(0).max(3))
        clear = scipy.ndimage.maximum_filter(clear, (1, 3, 3))
        clear[~clear.any((1, 2))] = True  # a view must have some pixels to learn from
        return Sights([self.cameras[view] for view in views], np.full(len(views), weight), clear)


class _Group(NamedTuple):
    """The views that one survey has placed: of a district, or of the focus."""

    blocks: Sequence[int]
    importance: float  # of all its views together, in Gaussians
    train: _Draw
    test: _Draw
    seen_share: float


def place_views(blocked: BlockedScene, pieces: Pieces, shapes: Gaussians) -> None:
    """Store the views of each block, and of the whole. `shapes` is an even sample of the scene's `pieces`."""
    cut, rough = blocked.plan.cut, Sample(shapes.with_sh_degree(0), pieces.rows / len(shapes))
    districts, rows, boxes = Districts(rough), cut.rows(shapes), cut.boxes()
    if len(districts) == 1 and blocked.fits_in_memory and not blocked.known:
        groups = [_of_whole(blocked, pieces.joined())]
    else:
        focus = _of_focus(blocked, pieces, rough)  # first, as it may be refused
        groups = [*_of_districts(blocked, pieces, districts), *focus]
    points = {block: shapes.means[own[:: len(own) // 256 + 1]].numpy() for block, own in rows.items()}
    for kind in ("train", "test"):
        found: dict[int, list[Sights]] = defaultdict(list)
        for group in groups:
            draw: _Draw = getattr(group, kind)
            shares = draw.shares(cut)
            for block in (*group.blocks, *([] if cut.sky is None else [cut.sky])):
                views = np.flatnonzero(shares[:, block] >= LEAST_SIGHT)
                if len(views) < LEAST_VIEWS and not found[block]:
                    own = points.get(block, np.array([blocked.plan.centres[block]]))
                    merits = shares[:, block] + [LEAST_SIGHT * c.in_view(own).mean() for c in draw.cameras]
                    views = np.sort(np.argsort(-merits, kind="stable")[:LEAST_VIEWS])
                found[block].append(draw.sights(views, boxes.get(block), group.importance / len(shares)))
        for block, some in found.items():
            cameras, weights, clear = zip(*some, strict=True)
            sights = Sights(
                [c for own in cameras for c in own], np.concatenate(weights), np.concatenate(clear)
            )
            wanted = blocked.patch["teacher_views"] * math.ceil(blocked.plan.sizes[block] / PATCH_ROWS)
            put_sights(blocked.store, kind, block, sights.thinned(max(wanted, KEPT_VIEWS)))
    _note_scene(blocked, groups)


def _note_scene(blocked: BlockedScene, groups: Sequence[_Group]) -> None:
    """Each group has a part in the whole scene's views by its importance."""
    shares = np.array([group.importance for group in groups]) / sum(group.importance for group in groups)
    record: dict = {"seen_share": float(shares @ [group.seen_share for group in groups])}
    rng = np.random.default_rng(0)
    for kind, total in (("train", max(OVERVIEW_VIEWS, len(groups))), ("test", PLACED_COUNT)):
        counts, cameras = np.diff(np.round(total * shares.cumsum()), prepend=0).astype(int), []
        for group, count in zip(groups, counts, strict=True):
            own = getattr(group, kind).cameras
            cameras += [own[index] for index in np.sort(rng.permutation(len(own))[:count])]
        names = (f"{camera.name.rpartition('_')[0]}_{index:05d}" for index, camera in enumerate(cameras))
        record[kind] = camera_entries(replace(c, name=name) for c, name in zip(cameras, names, strict=True))
    blocked.store.note(SCENE, record)


def _of_whole(blocked: BlockedScene, model: Gaussians) -> _Group:
    """The views that a merge whole would place."""
    size, fixed = blocked.patch["teacher_size"], np.random.default_rng(0)
    options = replace(
        blocked.settings.photo_free, teacher_views=_count(blocked, len(model)), teacher_size=size
    )
    places = places_of(
        model,
        layout_of(model),
        subject_of(model),
        options,
        fixed,
        growth_of(blocked.settings),
    )
    assert places.survey is not None
    blocks = list(blocked.plan.cut.boxes())
    return _group(blocks, len(model), places.survey, places.train(_random(blocked)), places.test(fixed))


def _of_districts(blocked: BlockedScene, pieces: Pieces, districts: Districts) -> Iterator[_Group]:
    """A district gets pixels in proportion to its Gaussians, as training has given it those by its pixels."""

    def of_district(district: tuple[list[int], tuple[Sample, Sample]]) -> _Group:
        blocks, (own, others) = district
        return _placed(blocked, blocks, viewpoints_among(own, others), own.total, follows_known=True)

    samples = districts.samples(Sample.of(pieces, pieces.rows))
    with progress_bar("place", len(districts), unit="district") as bar:
        for group in ahead(of_district, zip(districts.blocks(blocked.plan.cut), samples, strict=True)):
            yield group
            bar.update()


def _of_focus(blocked: BlockedScene, pieces: Pieces, rough: Sample) -> list[_Group]:
    """The views that face a --focus, if there is one."""
    if not (focus := blocked.settings.photo_free.focus):
        return []
    held = inside(rough.rows, focus)
    own = Sample.of(pieces.map(lambda piece: piece.select(inside(piece, focus))), rough.where(held).total)
    if not len(own.rows):
        raise UserError(NO_FOCUS)
    found, blocks = viewpoints_among(own, rough.where(~held)), list(blocked.plan.cut.boxes())
    group = _placed(blocked, blocks, found, own.total, follows_known=False)
    return [group._replace(importance=pieces.rows * FOCUS_SHARE / (1 - FOCUS_SHARE))]


def _placed(
    blocked: BlockedScene, blocks: Sequence[int], found: Viewpoints, rows: int, follows_known: bool
) -> _Group:
    """All districts draw the same random numbers, so that none seems worth more for having closer views."""
    count, size, fixed = _count(blocked, rows), blocked.patch["teacher_size"], np.random.default_rng(0)
    side = int(np.clip(2 * math.isqrt(rows), SIDES[0], PLACED_SIDE))
    if follows_known and (known := [blocked.known[i] for i in seeing(blocked.known, found.layout)]):
        train = near_cameras([c.downscaled(size) for c in known], found.layout, count, _random(blocked))
        test = near_cameras([c.downscaled(side) for c in known], found.layout, PLACED_COUNT, fixed)
    else:
        train = found.cameras(count, growth_of(blocked.settings) * count, size, _random(blocked))
        test = from_viewpoints(found, blocked.sample, side, fixed)
    return _group(blocks, rows, found.survey, train, test)


def _group(
    blocks: Sequence[int], rows: int, survey: Survey, train: list[Camera], test: list[Camera]
) -> _Group:
    draws = _Draw.of(train, survey, "train"), _Draw.of(test, survey, "test")
    return _Group(blocks, rows, *draws, survey.seen_share(train, test))


def _count(blocked: BlockedScene, rows: int) -> int:
    return blocked.patch["teacher_views"] * math.ceil(rows / (PATCHES_IN_VIEW * PATCH_ROWS))


def _random(blocked: BlockedScene) -> np.random.Generator:
    return np.random.default_rng(derive(blocked.setup.seed, "teacher", 0))
