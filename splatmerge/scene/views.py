"""A scene's training and test views, and selections of them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from splatmerge.options.model import ModelOptions
from splatmerge.scene.cameras import NO_SHIFT, Camera, Origin, Views, inverse_depth_of, mask_of
from splatmerge.scene.gaussians import Gaussians

if TYPE_CHECKING:
    from torch import Tensor

AGREEMENT = "agreement"  # names scores against renders of the input model, as "test" does for photos
SAMPLE_STRIDE = 8  # as many training views as --eval would have held out


@dataclass(frozen=True)
class Selection:
    """The views of `source` at `indices`. Their `cameras` may be replaced by others of the same sizes."""

    source: Views
    indices: Sequence[int]
    cameras: Sequence[Camera]

    def image(self, index: int) -> Tensor:
        return self.source.image(self.indices[index])

    def mask(self, index: int) -> Tensor | None:
        return mask_of(self.source, self.indices[index])

    def inverse_depth(self, index: int) -> Tensor | None:
        return inverse_depth_of(self.source, self.indices[index])


@dataclass(frozen=True)
class Moved(Selection):
    """Views in other coordinates, in which lengths are `scale` times what they were."""

    scale: float

    @classmethod
    def by(cls, similarity: np.ndarray, views: Views) -> Moved:
        """`views` after p → similarity [3,4]·[p,1]."""
        cameras = [camera.moved(similarity) for camera in views.cameras]
        return cls(views, range(len(cameras)), cameras, float(np.linalg.norm(similarity[0, :3])))

    def inverse_depth(self, index: int) -> Tensor | None:
        inverse_depth = super().inverse_depth(index)
        return None if inverse_depth is None else inverse_depth / self.scale


@dataclass(frozen=True)
class Chain:
    """The views of `first`, and then those of `second`. As in a Selection, `cameras` may be others."""

    first: Views
    second: Views
    cameras: Sequence[Camera]

    def _source(self, index: int) -> tuple[Views, int]:
        count = len(self.first.cameras)
        return (self.first, index) if index < count else (self.second, index - count)

    def image(self, index: int) -> Tensor:
        views, place = self._source(index)
        return views.image(place)


@dataclass(frozen=True)
class Surrounded(Selection):
    """Views of one part of a scene. Training renders the `surroundings` too, but does not change them."""

    surroundings: Gaussians  # on the part's device, and of its SH degree
    alone: Collection[int] = ()  # the views that show the part without them


@dataclass(frozen=True)
class Split:
    """A scene's training views and its held-out test views, of which there may be none."""

    train: Views
    test: Views
    teacher: str = ""  # a digest of the model whose renders the images are; empty for photos
    origin: Origin = NO_SHIFT  # the point of the user's frame that the cameras count from
    shown: Views | None = None  # the rendered test views that are best to show in a report
    trials: Views | None = None  # rendered views that a search chooses by, so that the test views stay unused
    exposures: Mapping[str, Tensor] | None = None  # [3,4] by the photo's name, to be saved with a model
    exposure_table: Tensor | None = None  # [V,3,4]; `exposures` and the cameras hold views of its rows

    @property
    def scored_name(self) -> str:
        if self.teacher:
            return AGREEMENT
        return "test" if self.test.cameras else "train"

    @property
    def scored(self) -> Views:
        """The views that a run is scored on: the test views, or else a sample of the training views."""
        if self.test.cameras:
            return self.test
        return sample_views(self.train, -(-len(self.train.cameras) // SAMPLE_STRIDE))

    @property
    def user_cameras(self) -> list[Camera]:
        """The test cameras and then the training cameras, in the user's frame, as cameras.json lists them."""
        x, y, z = self.origin
        return [camera.relative_to((-x, -y, -z)) for camera in (*self.test.cameras, *self.train.cameras)]

    def fingerprint(self) -> str:
        """A digest of the training views' names and sizes, which a resumed run must find unchanged."""
        views = [(camera.name, int(camera.width), int(camera.height)) for camera in self.train.cameras]
        return hashlib.sha256((json.dumps(views) + self.teacher).encode()).hexdigest()

    def with_options(self, options: ModelOptions) -> Split:
        """The split with every principal point centred, if `options` ask for that."""
        if self.teacher or not options.ignore_principal_point:  # renders match their cameras exactly
            return self
        return replace(self, train=centred(self.train), test=centred(self.test))

    def moved(self, scene_transform: Sequence[float]) -> Split:
        """A scene's views in the coordinates that this option leads to: its own, if the option is empty."""
        if not scene_transform:
            return self
        similarity = np.reshape(scene_transform, (3, 4))
        return replace(self, train=Moved.by(similarity, self.train), test=Moved.by(similarity, self.test))

    def relative_to(self, origin: Origin) -> Split:
        """The same views, with camera positions that count from `origin`, as a model's means do."""
        if origin == self.origin:
            return self
        x, y, z = np.subtract(origin, self.origin)
        train, test = (
            Selection(views, range(len(views.cameras)), [c.relative_to((x, y, z)) for c in views.cameras])
            for views in (self.train, self.test)
        )
        return replace(self, train=train, test=test, origin=origin)


def sample_views(views: Views, count: int) -> Selection:
    """Up to `count` views, evenly spaced through the set."""
    total = len(views.cameras)
    indices = np.linspace(0, total, min(count, total), endpoint=False).astype(int).tolist()
    return Selection(views, indices, [views.cameras[index] for index in indices])


def centred(views: Views) -> Views:
    """The same images, with each camera's principal point moved to the middle."""
    return Selection(views, range(len(views.cameras)), [camera.centred() for camera in views.cameras])


def unexposed(views: Views) -> Views:
    """The same images, with cameras that apply no exposure."""
    return Selection(views, range(len(views.cameras)), [replace(c, exposure=None) for c in views.cameras])
