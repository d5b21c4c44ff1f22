"""The models that a run writes: saved, read back, scored and exported."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.settings import Settings
from splatmerge.library.task import score as score
from splatmerge.runs.folder import RunFolder
from splatmerge.scene.baking import bake
from splatmerge.scene.cameras import evenly
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import load_model, save_gaussians
from splatmerge.scene.model_io.field_files import save_field_model
from splatmerge.scene.views import Split
from splatmerge.training.colour_model import bake_and_compare
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.stopwatch import Stopwatch

PREVIEW_VIEWS = 16  # cameras behind the one colour that a field model's PLY has for each Gaussian


class Result(NamedTuple):
    gaussians: Gaussians  # as read back
    figures: dict[str, Any]  # points, quality and bytes
    files: dict[str, Any]  # the summary's `model` and `exports`, and `baked` if a field was exported
    problems: list[str]  # with the exports that could not be written


class SavedModels:
    """Everything under a run's point_cloud/, and the fields that go with it."""

    def __init__(self, config: Settings, folder: RunFolder, split: Split) -> None:
        self._config, self._folder, self._split = config, folder, split

    def save(self, gaussians: Gaussians, step: int) -> None:
        path = self._folder.model(step)
        if gaussians.field is None:
            save_gaussians(gaussians, path)
        else:
            preview = bake(gaussians, evenly(self._split.train.cameras, PREVIEW_VIEWS), degree=0)
            save_field_model(gaussians, preview, path, step)
        log.debug(f"Saved {path}.")

    def deliver(self, step: int, device: torch.device, stopwatch: Stopwatch | None = None) -> Result:
        """Read the model of `step` back to `device`, score it, and write its exports."""
        model = load_model(self._folder.model(step))
        saved = exported = model.gaussians.rebased(self._split.origin).to(device)
        figures = score(saved, self._split, self._config) | {"bytes": model.size}
        files: dict[str, Any] = {"model": self._relative(model.path), "exports": {}}
        suffixes = dict.fromkeys(self._config.values.get("export", ()))
        if saved.field is not None and suffixes:
            exported, files["baked"] = self._bake(saved, figures["psnr"])
        problems = []
        for suffix in suffixes:
            clashes = saved.field is not None and suffix == "ply"
            path = self._folder.model(step, "baked.ply" if clashes else suffix)
            try:
                save_gaussians(exported, path)
            except UserError as error:
                problems.append(str(error))
                continue
            size = path.stat().st_size
            files["exports"][suffix] = {"path": self._relative(path), "bytes": size}
            log.info(f"Exported {path} ({size:,} bytes).")
        return Result(saved, figures, files, problems)

    def _bake(self, gaussians: Gaussians, field_psnr: float) -> tuple[Gaussians, dict[str, Any]]:
        degree = self._config[ModelOptions].sh_degree
        baked, agreement = bake_and_compare(gaussians, self._split.train.cameras, degree)
        figures = score(baked, self._split, self._config)
        log.info(f"Baking changes the PSNR by {figures['psnr'] - field_psnr:+.2f} dB.")
        return baked, figures | {"agreement": agreement}

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()
