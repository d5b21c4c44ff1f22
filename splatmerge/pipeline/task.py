"""A job under way, as its observers see it, and its outcome."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from splatmerge.evaluation.lpips import Lpips
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.options.settings import Settings
from splatmerge.pipeline.models import Provenance
from splatmerge.scene.cameras import Camera, Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage, account_of
from splatmerge.scene.placement import UNMOVED, Placement
from splatmerge.scene.views import Split
from splatmerge.training.loop import Loop, Progress, Record
from splatmerge.utils.errors import UserError
from splatmerge.utils.stopwatch import Stopwatch

Drawing = Callable[[Sequence[Camera], Colour], list[Tensor]]  # a model's views, each uint8 [H,W,3]


@dataclass
class History:
    """What a run has found so far. A checkpoint stores it under these names."""

    first_step: int = 0
    before: Record = field(default_factory=dict)  # points, quality and bytes of the input as it was given
    input_saw_test_views: bool | None = None  # None if nothing says
    phase_seconds: dict[str, float] = field(default_factory=dict)
    peak_gpu_bytes: int = 0
    levels: list[Record] = field(default_factory=list)  # those of several that are finished
    export_problems: list[str] = field(default_factory=list)  # why a file could not be written
    surface: Tensor | None = None  # of the input, in a merge of surfels


@dataclass
class Task:
    """A job's resolved options, model and views."""

    settings: Settings
    gaussians: Gaussians  # a copy on the job's device, which the loop takes over; in blocks, a sample
    split: Split  # in the frame of `gaussians`
    provenance: Provenance = field(default_factory=Provenance)  # of the input
    history: History = field(default_factory=History)
    loop: Loop | None = None  # a merge in blocks has none, as each block has its own
    unsettled: Collection[str] = ()  # options whose values each block finds for itself
    recoloured: bool = False  # the colour model is the one that the settings ask for
    tidying: Lineage | None = None  # of `gaussians`, if they were cut from the input
    placement: Placement = UNMOVED  # of the shipped files; all work and scoring is done without it
    lpips: Lpips | None = None  # if the input and the results are measured by it

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch(self.gaussians.device, self.history.phase_seconds)

    @property
    def input_split(self) -> Split:
        """The views to score the input on. Against its own renders it is all but exact, so a few do."""
        return self.split if self.split.shown is None else replace(self.split, test=self.split.shown)

    @property
    def lineage(self) -> Lineage | None:
        """Of the model as it stands, from the input. None if its checkpoint is from a release without one."""
        own = self.loop.lineage if self.loop else Lineage.start(len(self.gaussians), self.gaussians.device)
        return self.tidying.then(own) if self.tidying and own else own

    def note_costs(self) -> None:
        """Bring the history's time and memory up to date."""
        history, device = self.history, self.gaussians.device
        history.phase_seconds = self.stopwatch.read()
        if device.type == "cuda":
            history.peak_gpu_bytes = max(history.peak_gpu_bytes, torch.cuda.max_memory_allocated(device))

    def note_level(self, level: "Level") -> None:
        """Add one of several levels to the history."""
        keeps, levels = self.settings.merge.keep, self.history.levels
        count, input_count = level.figures["points"], self.history.before["points"]
        keep = keeps[len(levels)] if keeps else round(count / input_count, 6)
        levels.append({"keep": keep, "step": level.step} | level.figures | level.files)


@dataclass
class Level:
    """One size of the result, as the user will ship it."""

    step: int
    figures: Record  # points, quality and bytes
    files: Record = field(default_factory=dict)  # the summary's entries for what was written
    gaussians: Gaussians | None = None  # decoded; blocks that were written to a file are not held
    packed: tuple[str, bytes] | None = None  # the format and the bytes that they were decoded from
    lineage: Lineage | None = None  # of its rows; blocks join theirs only for an output that keeps them
    events: Mapping[str, int] | None = None  # those of that lineage

    def descends(self, lineage: Lineage | None) -> None:
        self.lineage, self.events = lineage, lineage.events if lineage else None


@dataclass(frozen=True)
class Outcome:
    task: Task
    levels: list[Level]  # that this call made, largest first
    result: Level  # the one that the summary's `after` describes
    draw: Drawing  # renders the result
    scored: Views  # that its figures were taken on
    records: list[Record]  # the rounds and trials, or the blocks
    details: Record  # further entries for the summary
    in_viewers: Mapping[str, Drawing]  # render the result as each viewer that it is meant for, by name

    @property
    def account(self) -> dict[str, int] | None:
        """What took the input's count to the result's, in a run that reduces."""
        settings, events = self.task.settings, self.result.events
        if events is None or not (settings.merges or settings.trains_to_size):
            return None
        return account_of(events, self.task.history.before["points"], self.result.figures["points"])


class Observer:
    """Watches a run, and never changes its result. It may end one early by raising."""

    def loaded(self, task: Task, draw: Drawing) -> None:
        """The input has been scored, and can be drawn as it was given. A resumed run skips this."""

    def started(self, task: Task) -> None:
        """Nothing is left that could refuse the job, and its settings are final."""

    def next_stop(self, step: int) -> int | None:
        """The next step at which this wants `stepped` to be called."""
        return None

    def stepped(self, task: Task, progress: Progress) -> None:
        """Some steps have been taken, or none but a stage has ended. A finished level is in the history."""

    def failed(self, task: Task, error: UserError) -> None:
        """The steps have gone wrong, and the loop holds the last good state."""

    def finished(self, outcome: Outcome) -> None:
        """Every file has been written and scored."""


def level_iteration(step: int, level: int) -> int:
    """The N of a level's folder iteration_N: its last step, or in a run without steps its own number."""
    return max(step, level)
