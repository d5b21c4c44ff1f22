"""What a command, the library or a sweep asks of the pipeline, and where its files are to go."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splatmerge.blocks.blocked_scene import BlockedScene
from splatmerge.blocks.phases import run_here
from splatmerge.blocks.store import Store
from splatmerge.options.parser import Command
from splatmerge.options.publishing import PlacingOptions
from splatmerge.options.shipping import TidyOptions
from splatmerge.options.stored import NO_HINTS, Hints
from splatmerge.pipeline.resolving import Values
from splatmerge.pipeline.scenes import Scene
from splatmerge.pipeline.task import History, Task
from splatmerge.publishing.targets import Target
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io import save_gaussians
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.placement import Capture, Placement, placement_of
from splatmerge.utils.atomic import atomic_write


class Output:
    """Where a job's files go. This one takes none, and the results stay in memory."""

    streamed: Target | None = None  # if all levels go into one output that streams

    def place(self, options: PlacingOptions, model: Pieces, capture: Capture) -> Placement:
        """The motion that the shipped files get. It may refuse a model that cannot go there."""
        return placement_of(options, model, capture)

    keeps_destinations = True  # it wants to know where each input row has gone

    def save(self, task: Task, model: Gaussians | Pieces, iteration: int) -> Path | None:
        """Write a level as it is, before packing, if such a copy is kept."""
        return None

    def paths(self, task: Task, iteration: int, suffix: str, count: int) -> list[Path]:
        """Where to write a level of `count` Gaussians in a format. All get the same bytes."""
        return []

    def save_destination(self, task: Task, file: Path, lineage: Lineage) -> None:
        """Write the row of `file` in which each input row has ended, if that is kept."""

    def write(self, path: Path, data: bytes) -> int:
        """Write a packed model to one of the `paths`, and return the size of that file."""
        with atomic_write(path) as file:
            return file.write(data)

    def convert(self, path: Path, model: Pieces, encoding: Values) -> None:
        """Like `write`, by plain rounding."""
        save_gaussians(model, path, **encoding)

    def name(self, path: Path) -> str:
        """A file as the summary names it."""
        return path.name


class BlockHost:
    """Where the blocks of a large scene wait, and who works on them: here, memory and this process."""

    kind: str | None = None  # of the device that works on them, cuda or cpu, if it is not this process's
    own_device: str | None = None  # for this process, if the job's device is only the workers'

    def kept_defaults(self) -> Values:
        """Defaults of an earlier release, with which the waiting blocks were begun."""
        return {}

    @contextmanager
    def store(self, request: Values, source: Path | None) -> Iterator[Store]:
        """The blocks' store. It may hold an earlier try's, if of the same inputs and `request`."""
        yield Store()

    def run(self, blocked: BlockedScene, phase: str) -> None:
        """See to it that every block has been through a phase."""
        run_here(blocked, phase)


@dataclass(frozen=True)
class Interrupted:
    """A run as its checkpoint left it."""

    gaussians: Gaussians
    state: dict[str, Any]  # the loop's under "loop", beside a description of the views
    history: History
    cameras: list[Camera]  # in the user's frame


@dataclass(frozen=True)
class Job:
    """The same job gives the same result, wherever its files go and whoever watches it."""

    command: Command  # TRAIN or MERGE: whose options apply
    given: Values  # the options that the user set
    model: Gaussians | Path | None  # None trains from the scene's seed points
    scene: Scene | None  # None learns from renders of the model
    output: Output = field(default_factory=Output)
    hints: Hints = NO_HINTS  # for reading the model
    tidy: TidyOptions = field(default_factory=TidyOptions)  # what to cut from it first
    placing: PlacingOptions = field(default_factory=PlacingOptions)  # of the shipped files
    only_packs: bool = False  # keep every Gaussian
    resumes: Interrupted | None = None
    host: Callable[["Job"], BlockHost] = lambda _: BlockHost()  # called only if the scene goes in blocks
