"""The posed photos of a job, read as its settings ask."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatmerge.options.settings import Settings
from splatmerge.options.train import TRAIN
from splatmerge.pipeline.resolving import resolve
from splatmerge.scene.cameras import Views
from splatmerge.scene.datasets import Dataset, load_dataset
from splatmerge.scene.views import Split
from splatmerge.utils.device import choose_device


class Scene:
    """Training and test views. What `options` leave open, such as the resolution, comes from each model."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        self._opened: tuple[dict[str, Any], Dataset] | None = None

    @property
    def train(self) -> Views:
        """`cameras`, and `image(index)` as uint8 [H,W,3], or [H,W,4] with alpha."""
        return self.own_split().train

    @property
    def test(self) -> Views:
        """Likewise; there are none without `eval`."""
        return self.own_split().test

    def own_split(self) -> Split:
        settings = resolve(TRAIN, self.options, None)
        return self.split(settings, choose_device(settings.pipeline.device))

    def dataset(self, settings: Settings, device: torch.device) -> Dataset:
        """Photos that have been decoded are kept, until other settings are asked for."""
        options = settings.scene
        reading: dict[str, Any] = {
            "source": Path(options.source_path),
            "images": options.images,
            "resolution": options.resolution,
            "hold_out": options.eval,
            "device": device,
            "data_device": torch.device("cpu") if options.data_device == "cpu" else device,
            "seed": settings.pipeline.seed,
            "masks": options.masks,
            "ignore_split_files": options.ignore_split_files,
            "ignore_unlisted_masks": options.ignore_unlisted_masks,
            "depths": options.depths,
            "depth_unit": options.depth_unit,
        }
        if self._opened is None or self._opened[0] != reading:
            self._opened = reading, load_dataset(**reading)
        return self._opened[1]

    def split(self, settings: Settings, device: torch.device, preload: bool = False) -> Split:
        """The views in the model's frame. To `preload` finds a broken photo before the slow work."""
        dataset = self.dataset(settings, device)
        if preload:
            dataset.train.preload()
            dataset.test.preload()
        return Split(dataset.train, dataset.test).moved(settings.scene.scene_transform)

    def gsplat_frames(self, settings: Settings) -> list[np.ndarray]:
        """As `Dataset.gsplat_frames`."""
        return self.dataset(settings, choose_device(settings.pipeline.device)).gsplat_frames()
