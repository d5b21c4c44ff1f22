"""A run from its first step to its summary: progress, evaluations, saved models and checkpoints."""

import logging
import time
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.run import RunOptions
from splatmerge.runs.folder import FINAL_VIEWS, METRICS, PROGRESS_VIEWS, SUMMARY, RunFolder
from splatmerge.runs.levels import levels_table
from splatmerge.runs.logs import MetricsLog
from splatmerge.runs.report import BEFORE_VIEWS, Report
from splatmerge.runs.resume import fixed_options
from splatmerge.runs.saved_models import Result, SavedModels, score
from splatmerge.runs.summary import SUMMARY_VERSION, closing_table
from splatmerge.runs.tensorboard_log import TensorBoardLog
from splatmerge.runs.view_pairs import write_pair, write_strided
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import write_checkpoint
from splatmerge.scene.views import Split
from splatmerge.training.loop import Loop, Progress
from splatmerge.utils.atomic import write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.json_text import to_json
from splatmerge.utils.log import log
from splatmerge.utils.progress import progress_bar
from splatmerge.utils.signals import SIGNAL_STATUS, StopRequest, deferred_stop
from splatmerge.utils.stopwatch import Stopwatch

LOSS_STEPS = 100  # steps between the loss records in metrics.jsonl
FINAL_STRIDE = 25  # between the test views that are written at the end

# Records of other kinds, such as densifications, are too many for the console.
CONSOLE_LEVELS = dict.fromkeys(("round", "level", "trial", "evaluation"), logging.INFO) | {
    "skipped": logging.WARNING
}


@dataclass
class History:
    """What a checkpoint remembers of the run, besides the loop."""

    first_step: int
    before: dict[str, Any]
    input_saw_test_views: bool | None  # None if nothing says
    metrics: str = ""
    kept_checkpoints: list[int] = field(default_factory=list)  # the others are automatic
    phase_seconds: dict[str, float] = field(default_factory=dict)
    peak_gpu_bytes: int = 0
    levels: list[dict[str, Any]] = field(default_factory=list)  # of detail, that are saved and scored
    export_problems: list[str] = field(default_factory=list)  # of those levels


class Run:
    """Drives a loop, and writes everything in the run folder but the configuration."""

    def __init__(
        self, config: Configuration, folder: RunFolder, split: Split, history: History, stopwatch: Stopwatch
    ) -> None:
        self._config = config
        self._options = config[RunOptions]
        self._folder = folder
        self._split = split
        self._history = history
        self._stopwatch = stopwatch
        self._metrics = MetricsLog(folder.path / METRICS, history.metrics)
        self._models = SavedModels(config, folder, split)
        self._board = (
            TensorBoardLog(folder.path, history.metrics) if config.values.get("tensorboard") else None
        )
        self._report = Report(folder.path, split.scored, config) if config.command.name == "merge" else None
        self._checkpointed_at = time.monotonic()
        self._is_new = not history.metrics
        if self._is_new:
            self._record_figures(history.first_step, history.before)

    def complete(self, loop: Loop) -> int:
        """Run to the last step, or to a checkpoint if a signal comes first. Returns the exit status."""
        with deferred_stop() as stop, closing(self._board) if self._board else nullcontext():
            if self._report and self._is_new:
                self._report.keep_before(loop.gaussians, self._sample(loop.step, loop.gaussians))
            self._advance_all(loop, stop)
            if stop.signal_number is not None and not loop.done:
                self._checkpoint(loop)
                log.warning(
                    f"Stopped and saved at step {loop.step}. Go on with --resume -m {self._folder.path}"
                )
                return SIGNAL_STATUS + stop.signal_number
            self._finish(loop)
        return 0

    def _advance_all(self, loop: Loop, stop: StopRequest) -> None:
        with progress_bar(self._config.command.name, loop.total_steps, unit="step", initial=loop.step) as bar:
            while not loop.done and stop.signal_number is None:
                first = loop.step
                progress = self._advance(loop)
                bar.set_postfix_str(f"loss {progress.loss:.4f}, {progress.count:,} Gaussians", refresh=False)
                bar.total = loop.total_steps
                bar.update(loop.step - first)
                self._follow_records(loop, progress)
                if loop.step == first:
                    continue  # what is due at this step has been done already
                self._record_loss(progress)
                if not loop.done:
                    self._do_events(loop)

    def _advance(self, loop: Loop) -> Progress:
        first = loop.step
        try:
            with self._stopwatch.phase("optimisation"):
                return loop.advance(self._next_event(loop))
        except UserError as error:
            if loop.step == first:
                raise  # it stopped between steps, perhaps half-way through a change of rows
            self._checkpoint(loop)
            raise UserError(
                f"{error} The last good state is {self._folder.checkpoint(loop.step)}."
            ) from error

    def _next_event(self, loop: Loop) -> int:
        options = self._options
        steps = (*options.test_iterations, *options.save_iterations, *options.checkpoint_iterations)
        next_loss = (loop.step // LOSS_STEPS + 1) * LOSS_STEPS
        return min(next_loss, loop.total_steps, *(step for step in steps if step > loop.step))

    def _follow_records(self, loop: Loop, progress: Progress) -> None:
        for record in progress.records:
            self._record(record)
            if record["kind"] == "level":
                self._deliver_level(loop, record["keep"])
        if not loop.done and any(record["kind"] == "round" for record in progress.records):
            self._sample(loop.step, loop.gaussians)

    def _deliver_level(self, loop: Loop, keep: float) -> None:
        self._save_model(loop)
        with self._stopwatch.phase("evaluation"):
            result = self._models.deliver(loop.step, loop.gaussians.device)
        self._record_figures(loop.step, result.figures)
        self._history.levels.append(_level(keep, loop.step, result))
        self._history.export_problems += result.problems

    def _sample(self, step: int, gaussians: Gaussians) -> list[Tensor]:
        """Record the quality on the report's views, and return their renders."""
        if not self._report:
            return []
        with self._stopwatch.phase("evaluation"):
            renders = self._report.renders(gaussians)
            self._record(self._report.sample(step, gaussians, renders))
        return renders

    def _record_loss(self, progress: Progress) -> None:
        if progress.step % LOSS_STEPS == 0:
            self._record(
                {"kind": "loss", "step": progress.step, "loss": progress.loss, "count": progress.count}
            )

    def _record(self, record: dict[str, Any]) -> None:
        self._metrics.add(record, CONSOLE_LEVELS.get(record["kind"], logging.DEBUG))
        if self._board:
            self._board.add(record)

    def _do_events(self, loop: Loop) -> None:
        """The checkpoint comes last, so a run that resumes from it has nothing of this step left to do."""
        options = self._options
        if loop.step in options.test_iterations:
            with self._stopwatch.phase("evaluation"):
                self._record_figures(loop.step, score(loop.gaussians, self._split, self._config))
                self._write_progress_view(loop.gaussians, loop.step)
        if loop.step in options.save_iterations:
            self._save_model(loop)
        overdue = 0 < options.checkpoint_minutes * 60 <= time.monotonic() - self._checkpointed_at
        if overdue or loop.step in options.checkpoint_iterations:
            self._checkpoint(loop)

    def _record_figures(self, step: int, figures: dict[str, Any]) -> None:
        self._record({"kind": "evaluation", "step": step, "views": self._split.scored_name} | figures)

    def _write_progress_view(self, gaussians: Gaussians, step: int) -> None:
        folder, views = self._folder.path / PROGRESS_VIEWS, self._split.scored
        write_pair(folder / f"{step}.png", folder / f"{step}_gt.png", gaussians, views, 0, self._config)

    def _save_model(self, loop: Loop) -> None:
        with self._stopwatch.phase("saving"):
            self._models.save(loop.gaussians, loop.step)

    def _checkpoint(self, loop: Loop) -> None:
        """Write a checkpoint, and only then remove the automatic ones before it."""
        history, path = self._history, self._folder.checkpoint(loop.step)
        if loop.step in history.kept_checkpoints:
            return  # it holds this very state, or is the input model
        if loop.step in self._options.checkpoint_iterations:
            history.kept_checkpoints.append(loop.step)
        self._update_history(loop.gaussians.device)
        with self._stopwatch.phase("checkpoints"):
            state = {
                "command": self._config.command.name,
                "options": fixed_options(self._config),
                "views": self._split.fingerprint(),
                "loop": loop.state_dict(),
                "run": asdict(history),
            }
            write_checkpoint(path, loop.gaussians, loop.step, state)
        for step in self._folder.checkpoint_steps():
            if step < loop.step and step not in history.kept_checkpoints:
                self._folder.checkpoint(step).unlink()
        self._checkpointed_at = time.monotonic()
        log.debug(f"Saved {path}.")

    def _update_history(self, device: torch.device) -> None:
        history = self._history
        history.metrics = self._metrics.text
        history.phase_seconds = self._stopwatch.read()
        if device.type == "cuda":
            history.peak_gpu_bytes = max(history.peak_gpu_bytes, torch.cuda.max_memory_allocated(device))

    def _finish(self, loop: Loop) -> None:
        self._save_model(loop)
        phases = self._stopwatch.read()
        self._checkpoint(loop)
        result = self._models.deliver(loop.step, loop.gaussians.device)
        renders = self._sample(loop.step, result.gaussians)
        self._record_figures(loop.step, result.figures)
        if loop.step in self._options.test_iterations:
            self._write_progress_view(result.gaussians, loop.step)
        if self._split.test.cameras and self._config.values["source_path"]:
            folder = self._folder.path / FINAL_VIEWS
            write_strided(folder, result.gaussians, self._split.test, FINAL_STRIDE, self._config, loop.step)
        summary = self._summary(loop, result, phases)
        try:
            if self._report:
                self._report.write(result.gaussians, summary, self._metrics.text, renders)
        finally:
            write_text(self._folder.path / SUMMARY, to_json(summary, indent=1) + "\n")
        (self._folder.path / BEFORE_VIEWS).unlink(missing_ok=True)
        path = self._folder.model(loop.step)
        levels = [levels_table(summary["levels"])] if "levels" in summary else []
        log.info("\n".join([closing_table(summary), *levels, f"Saved {path}"]))
        if result.gaussians.field is not None:
            log.info(
                "Other viewers show that file without view dependence; export.py bakes the field in full."
            )
        if problems := self._history.export_problems + result.problems:
            raise UserError("\n".join([*problems, f"The run is complete: convert {path} with export.py."]))

    def _summary(self, loop: Loop, result: Result, phases: dict[str, float]) -> dict[str, Any]:
        device, history = loop.gaussians.device, self._history
        self._update_history(device)
        summary = {
            "format_version": SUMMARY_VERSION,
            "command": self._config.command.name,
            "before": history.before,
            "after": result.figures,
            "views": self._split.scored_name,
            "view_count": len(self._split.scored.cameras),
            "input_saw_test_views": history.input_saw_test_views,
            "steps": loop.step - history.first_step,
            "seconds": sum(phases.values()),
            "phase_seconds": phases,
            "peak_gpu_bytes": history.peak_gpu_bytes if device.type == "cuda" else None,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        } | result.files
        if history.levels:
            summary["levels"] = [*history.levels, _level(min(self._config.values["keep"]), loop.step, result)]
        return summary


def _level(keep: float, step: int, result: Result) -> dict[str, Any]:
    return {"keep": keep, "step": step} | result.figures | result.files
