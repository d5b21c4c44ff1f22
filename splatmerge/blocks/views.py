"""The views of one block: those that were placed for it, or those of the capture that see it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from splatmerge.blocks.blocked_scene import INPUT, BlockedScene
from splatmerge.blocks.cutting import PATCH_ROWS, patches
from splatmerge.blocks.sights import Sights, scene_cameras, sights_of
from splatmerge.evaluation.quality import to_bytes
from splatmerge.evaluation.renders import Renders
from splatmerge.kernels.rasterizer import rasterize
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.photo_free.scoring_views import SIDES, side_for
from splatmerge.photo_free.teacher import NAME_PREFIX
from splatmerge.photo_free.viewpoints import layout_of
from splatmerge.rendering import activate, render
from splatmerge.scene.camera_placement import (
    FIELDS_OF_VIEW,
    Layout,
    around_object,
    look_at,
    near_cameras,
    with_near_plane,
)
from splatmerge.scene.cameras import Camera, Views, evenly, mask_of
from splatmerge.scene.gaussians import Gaussians, joined
from splatmerge.scene.views import Chain, Selection, Surrounded, sample_views
from splatmerge.utils.seeding import derive

SAMPLE_ROWS = 8192  # of a block: enough to find its patches, and the cameras that see it
LEAST_SIGHT = 0.01  # of the pixels that its best camera gives a block; one that gives fewer is left out
MAX_PHOTOS = 256  # for a block; a run's steps could not make use of more
OVERVIEW_VIEWS = 256  # at least; packing measures no more
LEVEL_DISTANCE = 3  # the engine shows each level from this much further than the one before
PIXELS_EACH = 4  # that a level's views keep for a Gaussian, as a viewer short of room shows it from nearer
OWN_PIXEL = 0.5  # a pixel is a block's if it gives this share of it


def sample_of(gaussians: Gaussians) -> Gaussians:
    return gaussians.map(lambda value: value[:: -(-len(value) // SAMPLE_ROWS)]).to("cpu")


def seeing(cameras: Sequence[Camera], layout: Layout) -> list[int]:
    """Which `cameras` give the block of this `layout` a fair number of pixels, if nothing is in the way."""
    points = layout.points[::4]
    sights = np.zeros(len(cameras))
    for index, camera in enumerate(cameras):
        if len(framed := points[camera.in_view(points)]):
            sights[index] = len(framed) * camera.fx**2 / np.median(np.square(framed - camera.centre).sum(1))
    return np.flatnonzero(sights > LEAST_SIGHT * sights.max(initial=0)).tolist()


def placed(
    blocked: BlockedScene, block: int, gaussians: Gaussians, count: int, size: int, rng: np.random.Generator
) -> list[Camera]:
    """`count` new cameras for each of the block's patches, of up to `size` pixels.

    They lie near the capture's cameras, or all around a block that none of those sees.
    """
    sample, layout = sample_of(gaussians), layout_of(gaussians)
    parts = patches(sample, len(gaussians))
    if known := [blocked.known[index].downscaled(size) for index in seeing(blocked.known, layout_of(sample))]:
        cameras = near_cameras(known, layout, count * len(parts), rng)
    elif block == blocked.plan.cut.sky:
        places, aims = (rng.choice(p, count * len(parts)) for p in (blocked.plan.centres[:-1], layout.points))
        cameras = [look_at(*ends, size, FIELDS_OF_VIEW[1]) for ends in zip(places, aims, strict=True)]
    else:
        least = 3 * float(sample.log_scales.amax(1).median().exp())  # the radius of a lone Gaussian
        layouts = [
            Layout.of(points[:: -(-len(points) // 1024)].astype(np.float64), least) for points in parts
        ]
        cameras = [camera for part in layouts for camera in around_object(part, count, size, rng)]
    depth = min(layout.core, float(np.median([np.linalg.norm(c.centre - layout.centre) for c in cameras])))
    return [with_near_plane(camera, depth) for camera in cameras]


def training_cameras(
    blocked: BlockedScene, block: int, original: Gaussians, most: int | None = None
) -> list[Camera]:
    """Up to `most` for each patch.

    All blocks draw the same random numbers, so that none seems worth more for having closer views.
    """
    if blocked.places_views:
        cameras = sights_of(blocked.store, "train", block).cameras
        return evenly(cameras, most * math.ceil(len(original) / PATCH_ROWS)) if most else cameras
    count, size = blocked.patch["teacher_views"], blocked.patch["teacher_size"]
    rng = np.random.default_rng(derive(blocked.setup.seed, "block views", 0))
    return placed(blocked, block, original, min(count, most or count), size, rng)


def scored_cameras(blocked: BlockedScene, block: int, original: Gaussians, most: int) -> list[Camera]:
    """Up to `most` for each patch, which no run trains on."""
    if not blocked.places_views:
        return placed(blocked, block, original, most, side_for(original), np.random.default_rng(0))
    cameras = sights_of(blocked.store, "test", block).cameras
    return [
        c.downscaled(side_for(original))
        for c in evenly(cameras, most * math.ceil(len(original) / PATCH_ROWS))
    ]


def cameras_for_level(
    blocked: BlockedScene, cameras: Sequence[Camera], level: int, count: int
) -> list[Camera]:
    """The views of a level of `count` Gaussians: if it is streamed, as small as its distance makes it."""
    least = max(SIDES[0], math.isqrt(PIXELS_EACH * count))
    shrink = LEVEL_DISTANCE**level if blocked.streamed else 1
    return [camera.downscaled(max(max(camera.width, camera.height) // shrink, least)) for camera in cameras]


def overview(blocked: BlockedScene) -> list[Camera]:
    """A few views of each block, for work on the joined scene."""
    if blocked.places_views:
        return evenly(scene_cameras(blocked.store, "train"), max(OVERVIEW_VIEWS, len(blocked.blocks)))
    rng, count = np.random.default_rng(0), -(-OVERVIEW_VIEWS // len(blocked.blocks))
    parts = {
        block: blocked.sample.select(torch.from_numpy(rows))
        for block, rows in blocked.plan.cut.rows(blocked.sample).items()
    }
    cameras = [
        c
        for b, part in parts.items()
        for c in placed(blocked, b, part, count, blocked.patch["teacher_size"], rng)
    ]
    return [replace(camera, name=f"{NAME_PREFIX}test_{index:05d}") for index, camera in enumerate(cameras)]


def rendered_views(
    teacher: Gaussians, halo: Gaussians, cameras: Sequence[Camera], store: torch.device, sights: Sights | None
) -> Views:
    """Renders of a block. Every other one has its `halo` too, so that they interleave as they did.

    The rest show it alone, with its own opacity. So it never leans on a neighbour's Gaussians, which
    that neighbour may merge away or show at another level. If the `cameras` are those of `sights`, the
    pixels that other blocks hide do not count.
    """

    def unhidden(views: Views) -> Views:
        return sights.over(views, teacher.device) if sights else views

    if not len(halo):
        return Surrounded(unhidden(Renders(teacher, cameras, store)), range(len(cameras)), cameras, halo)
    alone = Renders(teacher, cameras[::2], store)
    among = Renders(joined((teacher, halo.with_sh_degree(teacher.sh_degree))), cameras[1::2], store)
    for views in (alone, among):
        views.preload()  # in turn, as the rasteriser keeps its buffers for one model
    both = Chain(alone, among, [*alone.cameras, *among.cameras])
    in_turn = [index // 2 + index % 2 * len(alone.cameras) for index in range(len(cameras))]
    return Surrounded(
        unhidden(Selection(both, in_turn, cameras)),
        range(len(cameras)),
        cameras,
        halo,
        range(0, len(cameras), 2),
    )


def shares_of_rows(scene: Gaussians, rows: slice, camera: Camera) -> Tensor:
    """How much [H,W] of each pixel these `rows` give."""
    marks = torch.zeros_like(scene.means)
    marks[rows] = 1
    return rasterize(replace(activate(scene), sh=None, colours=marks), camera, scene.settings()).image[0]


@dataclass(frozen=True)
class _BesideDrafts(Selection):
    """Photos that show drafts as they are drawn, so that a block never learns to paint over them."""

    scene: Gaussians
    drafts: slice
    background: Colour
    _images: dict[int, Tensor] = field(default_factory=dict)

    def image(self, index: int) -> Tensor:
        if index not in self._images:
            photo, camera = super().image(index).clone(), self.cameras[index]
            drawn = to_bytes(render(camera, self.scene, self.background).image).float()
            share = shares_of_rows(self.scene, self.drafts, camera)[..., None]
            photo[..., :3] = photo[..., :3].float().lerp(drawn, share).round()
            self._images[index] = photo
        return self._images[index]


def photos_of(views: Views, gaussians: Gaussians, most: int) -> Selection:
    """Up to `most` of the views that see a block."""
    indices = seeing(views.cameras, layout_of(gaussians))
    return sample_views(Selection(views, indices, [views.cameras[index] for index in indices]), most)


def photo_views(
    blocked: BlockedScene, block: int, gaussians: Gaussians, kinds: Sequence[str] = ()
) -> Surrounded | None:
    """The training photos that see a block, if there are any, among the input or these `kinds` of blocks."""
    views = blocked.photos and photos_of(blocked.photos.train, gaussians, MAX_PHOTOS)
    if not views or not views.cameras:
        return None
    around, exact = blocked.surroundings(kinds or [INPUT] * len(blocked.blocks), block, gaussians)
    if exact < len(around):
        drafts, scene = slice(len(gaussians) + exact, None), joined((gaussians, around))
        views = _BesideDrafts(
            views.source, views.indices, views.cameras, scene, drafts, blocked.setup.background
        )
    return Surrounded(views, range(len(views.cameras)), views.cameras, around)


@dataclass(frozen=True)
class _Masked(Selection):
    masks: Sequence[Tensor]

    def mask(self, index: int) -> Tensor:
        return self.masks[index]


def on_own_pixels(views: Views, scene: Gaussians, rows: int) -> Views:
    """The `views` in which the first `rows` of a `scene` show, with all other pixels masked."""
    masks = {}
    for index, camera in enumerate(views.cameras):
        own, counted = shares_of_rows(scene, slice(rows), camera) > OWN_PIXEL, mask_of(views, index)
        if (own := own if counted is None else own & counted).any():
            masks[index] = own
    return _Masked(views, list(masks), [views.cameras[index] for index in masks], list(masks.values()))
