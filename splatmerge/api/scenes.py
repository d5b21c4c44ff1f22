"""Scenes for the library: from a folder, or from cameras and images that the caller holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatmerge.api.keywords import SCENE_KEYWORDS, checked_keywords
from splatmerge.evaluation.quality import to_bytes
from splatmerge.kernels.rasterizer.interface import NEAR
from splatmerge.options.settings import Settings
from splatmerge.options.train import TRAIN
from splatmerge.pipeline.models import PathLike, as_path
from splatmerge.pipeline.scenes import Scene
from splatmerge.scene.cameras import Camera
from splatmerge.scene.datasets import Dataset
from splatmerge.scene.datasets.near_plane import near_plane
from splatmerge.scene.views import Split
from splatmerge.utils.errors import UserError

MAX_FLOAT_PIXEL = 16.0  # a render may overshoot 1, but an image that reaches this is on a scale of 255


def load_scene(path: PathLike, **options: Any) -> Scene:
    """Open a COLMAP, nerfstudio or Blender scene. Photos are decoded when they are first needed.

    The options are the commands' own: `eval`, `resolution`, `images`, `white_background` and so on.
    """
    given = checked_keywords(TRAIN, options, "load_scene", only=SCENE_KEYWORDS)
    scene = Scene(given | {"source_path": str(as_path(path).absolute())})
    scene.own_split()
    return scene


@dataclass(frozen=True)
class _Images:
    cameras: Sequence[Camera]
    pixels: Sequence[Tensor]
    device: torch.device
    masks: Sequence[Tensor | None]

    def image(self, index: int) -> Tensor:
        return self.pixels[index].to(self.device)

    def mask(self, index: int) -> Tensor | None:
        mask = self.masks[index]
        return None if mask is None else mask.to(self.device)


class _HeldScene(Scene):
    def __init__(self, options: Mapping[str, Any], train: _Images, test: _Images) -> None:
        super().__init__(options)
        self._views = train, test

    def dataset(self, settings: Settings, device: torch.device) -> Dataset:
        raise UserError("A scene made of tensors has no seed points. Give train a model to start from.")

    def split(self, settings: Settings, device: torch.device, preload: bool = False) -> Split:
        if settings.scene.depths:
            raise UserError("depths names a folder of a scene, and a scene made of tensors has none.")
        train, test = (replace(views, device=device) for views in self._views)
        return Split(train, test).moved(settings.scene.scene_transform)

    def gsplat_frames(self, settings: Settings) -> list[np.ndarray]:
        return []  # they follow from a scene's points


def scene_from_tensors(
    cameras: Sequence[Camera],
    images: Sequence[Tensor],
    test_cameras: Sequence[Camera] = (),
    test_images: Sequence[Tensor] = (),
    *,
    white_background: bool = False,
    masks: Sequence[Tensor | None] | None = None,
    test_masks: Sequence[Tensor | None] | None = None,
) -> Scene:
    """A scene from a trainer's own views. Each image is float [3,H,W] in [0,1], or uint8 [H,W,3 or 4].

    A mask is [H,W] or [1,H,W], or None. Its zeros leave pixels out of training and scores.
    """
    if not len(cameras):
        raise UserError("A scene needs at least one camera.")
    options = {"white_background": white_background, "ignore_principal_point": False}
    if all(camera.near == NEAR for camera in (*cameras, *test_cameras)):
        near = near_plane([*cameras, *test_cameras])
        cameras, test_cameras = ([replace(c, near=near) for c in some] for some in (cameras, test_cameras))
    train, test = _images(cameras, images, masks), _images(test_cameras, test_images, test_masks)
    return _HeldScene(options | {"eval": bool(test_cameras)}, train, test)


def _images(
    cameras: Sequence[Camera], images: Sequence[Tensor], masks: Sequence[Tensor | None] | None
) -> _Images:
    if len(cameras) != len(images):
        raise UserError(f"There are {len(cameras)} cameras for {len(images)} images.")
    masks = [None] * len(cameras) if masks is None else masks
    if len(cameras) != len(masks):
        raise UserError(
            f"There are {len(cameras)} cameras for {len(masks)} masks. Give None where there is none."
        )
    pixels = []
    for camera, image in zip(cameras, map(torch.as_tensor, images), strict=True):
        size = (camera.height, camera.width)
        if image.dtype == torch.uint8 and image.shape in ((*size, 3), (*size, 4)):
            pixels.append(image.contiguous())
        elif image.is_floating_point() and image.shape == (3, *size) and image.max() < MAX_FLOAT_PIXEL:
            pixels.append(to_bytes(image.detach().float()))
        else:
            raise UserError(
                f"The image of {camera.name!r} must be float [3, {size[0]}, {size[1]}] from 0 to 1, or uint8 "
                f"[{size[0]}, {size[1]}, 3 or 4]. It is {image.dtype} {list(image.shape)}."
            )
    return _Images(list(cameras), pixels, torch.device("cpu"), list(map(_mask, cameras, masks)))


def _mask(camera: Camera, mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    mask, size = torch.as_tensor(mask), (camera.height, camera.width)
    if mask.shape not in (size, (1, *size)):
        raise UserError(f"The mask of {camera.name!r} must be {list(size)}. It is {list(mask.shape)}.")
    if not mask.any():
        raise UserError(f"The mask of {camera.name!r} leaves no pixel. Zero leaves a pixel out.")
    return (mask.reshape(size) != 0).contiguous()
