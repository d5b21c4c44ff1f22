"""Where the files of a run folder and of `shrink` go."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splatmerge.options.publishing import PlacingOptions
from splatmerge.options.stored import write_cfg_args
from splatmerge.pipeline.job import Output
from splatmerge.pipeline.resolving import Values
from splatmerge.pipeline.task import Task
from splatmerge.publishing.targets import Target
from splatmerge.runs.folder import RunFolder
from splatmerge.scene.baking import bake
from splatmerge.scene.cameras import evenly
from splatmerge.scene.exposures import write_exposures
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io import save_gaussians
from splatmerge.scene.model_io.field_files import save_field_model
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.placement import Capture, Placement
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.log import log

PREVIEW_VIEWS = 16  # cameras behind the one colour that a field model's PLY has for each Gaussian


def _write_destination(path: Path, lineage: Lineage) -> None:
    with atomic_write(path) as file:
        np.save(file, lineage.destination.cpu().numpy())


class FileOutput(Output):
    """One file, page or set of streamed levels. The input rows' `destinations` are written if named."""

    def __init__(self, target: Target, destinations: Path | None = None) -> None:
        self.target, self.streamed = target, target if target.streams else None
        self.destinations, self.keeps_destinations = destinations, destinations is not None

    def place(self, options: PlacingOptions, model: Pieces, capture: Capture) -> Placement:
        return self.target.place(options, model, capture)

    def paths(self, task: Task, iteration: int, suffix: str, count: int) -> list[Path]:
        return [self.target.path]

    def save_destination(self, task: Task, file: Path, lineage: Lineage) -> None:
        if self.destinations:
            _write_destination(self.destinations, lineage)

    def write(self, path: Path, data: bytes) -> int:
        return self.target.write(data)

    def convert(self, path: Path, model: Pieces, encoding: Values) -> None:
        self.target.save(model, **encoding)


@dataclass
class FolderOutput(Output):
    """Everything under a run's point_cloud/, and the fields and exposures that go with it."""

    folder: RunFolder

    def save(self, task: Task, model: Gaussians | Pieces, iteration: int) -> Path:
        path, settings = self.folder.model(iteration), task.settings
        if exposures := task.split.exposures:
            for folder in (path.parent, self.folder.path):  # the reference reads the latest, in the second
                write_exposures(folder, exposures)
        like = model.like.in_torch() if isinstance(model, Pieces) else model
        if like.field is None:
            save_gaussians(model, path)
            if like.sh_degree != settings.scene.sh_degree:  # a byte budget has cut bands on the way
                write_cfg_args(self.folder.path, {**settings.values, "sh_degree": like.sh_degree})
        else:
            preview = bake(like, evenly(task.split.train.cameras, PREVIEW_VIEWS), degree=0)
            save_field_model(like, preview, path, iteration)
        log.debug(f"Saved {path}.")
        return path

    def paths(self, task: Task, iteration: int, suffix: str, count: int) -> list[Path]:
        """One of several levels also bears its count, as point_cloud_15275.sog, to be told apart anywhere."""
        if suffix == "ply" and task.settings.colours.method != "sh":
            suffix = "baked.ply"
        elif suffix == "ply" and task.settings.shipping.max_bytes:
            suffix = "packed.ply"
        path = self.folder.model(iteration, suffix)
        counted = path.with_name(f"point_cloud_{count}.{suffix}")
        return [path, counted] if task.settings.merge.level_count > 1 else [path]

    def save_destination(self, task: Task, file: Path, lineage: Lineage) -> None:
        """destination.npy for a merge's PLY, and destination.sog.npy and the like for its exports."""
        if task.settings.merges:
            suffix = "" if file.suffixes == [".ply"] else "".join(file.suffixes)
            _write_destination(file.with_name(f"destination{suffix}.npy"), lineage)

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder.path).as_posix()
