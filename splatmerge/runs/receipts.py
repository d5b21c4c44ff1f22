"""Telling whether earlier work is of the same job: by the content of its inputs, and by what was asked."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from splatmerge.options.publishing import PlacingOptions
from splatmerge.options.shipping import ShippingOptions
from splatmerge.photo_free.teacher import has_real_cameras
from splatmerge.pipeline.job import Job
from splatmerge.pipeline.models import model_of
from splatmerge.pipeline.resolving import resolve
from splatmerge.pipeline.scenes import Scene
from splatmerge.pipeline.task import Observer, Task
from splatmerge.runs.folder import INPUT, RunFolder
from splatmerge.runs.resume import MAY_CHANGE
from splatmerge.scene.camera_json import CAMERAS
from splatmerge.scene.model_io import open_model
from splatmerge.utils.atomic import write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.json_text import to_json
from splatmerge.utils.ledger import new_ledger
from splatmerge.utils.log import muted

# These say where things are or what is reported, and leave the files as they are.
PLACES = (MAY_CHANGE | {"start_checkpoint"}) - {"export", "pack_iterations", *ShippingOptions().versions}


def digest(files: Iterable[Path]) -> str:
    """A checksum of the files' contents, in order. Their names and dates play no part."""
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def input_digests(job: Job) -> dict[str, str]:
    """A checksum of each kind of file that a job on a model file reads, under the name that users see."""
    assert isinstance(job.model, Path)
    with muted(), open_model(job.model, need_colours=False, hints=job.hints) as file:  # the job itself warns
        model, cameras = model_of(file), job.given.get("cameras")
        with new_ledger() as scene:
            if job.scene:
                Scene().dataset(resolve(job.command, job.given, model), torch.device("cpu"))
    if not (job.scene or cameras) and file.folder and has_real_cameras(file.folder):
        cameras = file.folder / CAMERAS
    code = (value for name, value in sorted(job.given.items()) if job.command.options[name].names_code(value))
    records = to_json([sorted(model.provenance.settings.items()), model.antialiased, model.dilation])
    return {
        "input": digest([file.path, *file.parts]),
        "the input's settings": hashlib.sha256(records.encode()).hexdigest(),
        "the scene's files": digest(sorted(scene.inputs.values())),
        "the camera file": digest([Path(cameras)] if cameras else []),
        "your code": digest(Path(name.rpartition(":")[0]) for name in code),
    }


def request_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """The options that decide a job's files, as JSON gives them back."""
    return json.loads(to_json({name: value for name, value in values.items() if name not in PLACES}))


class Receipt:
    """A small file that says which job made an output, and what that then held."""

    def __init__(self, job: Job, path: Path) -> None:
        self._job, self._path, self._begun = job, path, False

    @cached_property
    def _inputs(self) -> dict[str, str]:
        return input_digests(self._job)

    @property
    def _request(self) -> dict[str, Any]:
        job, usual = self._job, vars(PlacingOptions())
        placing = {name: value for name, value in vars(job.placing).items() if value != usual[name]}
        return request_of({**job.given, **vars(job.tidy), **placing}) | self._inputs

    def begin(self) -> dict[str, str]:
        """Take the inputs' checksums before the work, and return them. Without this, none is written."""
        self._begun = True
        return self._inputs

    def write(self, output: Path) -> None:
        if self._begun:
            write_text(self._path, to_json({"output": digest([output]), "request": self._request}))

    def objection(self, output: Path) -> str | None:
        """Why `output` is not this job's result, as the rest of a sentence; None if it is."""
        try:
            record = json.loads(self._path.read_bytes())
            unchanged, then = record["output"] == digest([output]), dict(record["request"])
        except (OSError, ValueError, LookupError, TypeError):
            return "exists, and nothing records how it was made"
        if not unchanged:
            return "has been changed since it was made"
        now = self._request
        changed = ", ".join(name for name in then | now if then.get(name) != now.get(name))
        return f"is from a run that differs in {changed}" if changed else None


class InputRecord(Observer):
    """Notes in a new run's folder what its input `model` holds. The checksum is taken while the run loads."""

    def __init__(self, folder: RunFolder, model: Path) -> None:
        pool = ThreadPoolExecutor(1)
        self._path, self._digest = folder.path / INPUT, pool.submit(digest, [model])
        pool.shutdown(wait=False)

    def started(self, task: Task) -> None:
        write_text(self._path, self._digest.result())


def require_same_input(folder: RunFolder, model: Path) -> None:
    """Refuse to go on with a run whose input has changed. One that is gone is not needed with photos."""
    record = folder.path / INPUT
    if record.is_file() and model.is_file() and record.read_bytes() != digest([model]).encode():
        raise UserError(
            f"{model} has changed since the run in {folder.path} began. "
            "Restore it, or start again: remove that folder, or give --overwrite in place of --resume."
        )
