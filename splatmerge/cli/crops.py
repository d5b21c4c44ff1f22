"""compare --crops: the models that are scored, kept to be shown side by side."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from splatmerge.evaluation.crops import Column, Masks, crop_sheet, worst_places
from splatmerge.evaluation.quality import rendered_bytes, target_bytes
from splatmerge.options.scoring import CompareOptions
from splatmerge.options.settings import Settings
from splatmerge.scene.cameras import Camera, Views, mask_of
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.log import log


class Crops:
    """Without --crops it holds no model and writes nothing."""

    def __init__(self, options: CompareOptions) -> None:
        self._options = options
        self._photos: list[Column] = []
        self._models: list[Column] = []
        self._names: list[str] = []
        self._masks: Masks = lambda _: None

    def add_photos(self, views: Views, settings: Settings) -> None:
        background = settings.scene.background
        self._photos = [Column("Photo", "", lambda index: target_bytes(views.image(index), background))]
        self._masks = partial(mask_of, views)

    def add_model(
        self, name: str, size: int, model: Gaussians, cameras: Sequence[Camera], settings: Settings
    ) -> None:
        """The input comes first. `size` is in bytes, and all models' `cameras` show the same views."""
        if self._options.crops:
            drawn = (model, settings.scene.background, settings.pipeline.rasterizer)
            note = f"{len(model):,} Gaussians, {size / 1e6:,.2f} MB"
            self._models.append(Column(name, note, lambda index: rendered_bytes(cameras[index], *drawn)))
            self._names = [camera.name or f"view {index}" for index, camera in enumerate(cameras)]

    def write(self, path: Path) -> None:
        count, side = self._options.crop_count, self._options.crop_size
        places = worst_places(self._models, len(self._names), self._masks, count, side)
        sheet = crop_sheet(self._photos + self._models, places, self._names, self._masks)
        with atomic_write(path) as file:
            sheet.save(file, "PNG")
        log.info(f"Wrote the {len(places)} places that differ most from the first model to {path}")
