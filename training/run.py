"""A run from its first step to its summary: progress, evaluations, saved models and checkpoints."""

import logging
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from arguments.model import ModelOptions
from arguments.parser import Configuration
from arguments.pipeline import PipelineOptions
from arguments.run import RunOptions
from scene.gaussians import Gaussians
from scene.model_io import load_gaussians, save_gaussians, write_checkpoint
from training.evaluation import evaluate
from training.loop import Loop, Progress
from training.progress import progress_bar
from training.resume import fixed_options
from training.run_folder import METRICS, SUMMARY, RunFolder
from training.run_log import MetricsLog
from training.summary import SUMMARY_VERSION, closing_table
from training.views import Split
from utils.atomic import write_text
from utils.errors import UserError
from utils.json_text import to_json
from utils.log import log
from utils.signals import StopRequest, deferred_stop
from utils.stopwatch import Stopwatch

LOSS_STEPS = 100  # steps between the loss records in metrics.jsonl
SIGNAL_STATUS = 128  # plus the signal's number, as shells report it

# Records of other kinds, such as densifications, are too many for the console.
CONSOLE_LEVELS = {"round": logging.INFO, "evaluation": logging.INFO, "skipped": logging.WARNING}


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


def score(gaussians: Gaussians, split: Split, config: Configuration) -> dict[str, Any]:
    """A model's count and quality, as the logs and the summary give them."""
    background, rasterizer = config[ModelOptions].background, config[PipelineOptions].rasterizer
    return {"points": len(gaussians)} | asdict(evaluate(gaussians, split.scored, background, rasterizer))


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
        self._checkpointed_at = time.monotonic()
        if not history.metrics:
            self._record_figures(history.first_step, history.before)

    def complete(self, loop: Loop) -> int:
        """Run to the last step, or to a checkpoint if a signal comes first. Returns the exit status."""
        with deferred_stop() as stop:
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
                bar.update(loop.step - first)
                self._record_progress(progress)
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

    def _record_progress(self, progress: Progress) -> None:
        for record in progress.records:
            self._record(record)
        if progress.step > 0 and progress.step % LOSS_STEPS == 0:
            self._record(
                {"kind": "loss", "step": progress.step, "loss": progress.loss, "count": progress.count}
            )

    def _record(self, record: dict[str, Any]) -> None:
        self._metrics.add(record, CONSOLE_LEVELS.get(record["kind"], logging.DEBUG))

    def _do_events(self, loop: Loop) -> None:
        """The checkpoint comes last, so a run that resumes from it has nothing of this step left to do."""
        options = self._options
        if loop.step in options.test_iterations:
            with self._stopwatch.phase("evaluation"):
                self._record_figures(loop.step, score(loop.gaussians, self._split, self._config))
        if loop.step in options.save_iterations:
            self._save_model(loop)
        overdue = 0 < options.checkpoint_minutes * 60 <= time.monotonic() - self._checkpointed_at
        if overdue or loop.step in options.checkpoint_iterations:
            self._checkpoint(loop)

    def _record_figures(self, step: int, figures: dict[str, Any]) -> None:
        self._record({"kind": "evaluation", "step": step, "views": self._split.scored_name} | figures)

    def _save_model(self, loop: Loop) -> Path:
        path = self._folder.model(loop.step)
        with self._stopwatch.phase("saving"):
            save_gaussians(loop.gaussians, path)
        log.debug(f"Saved {path}.")
        return path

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
        device, history = loop.gaussians.device, self._history
        path = self._save_model(loop)
        phases = self._stopwatch.read()
        self._checkpoint(loop)
        saved = load_gaussians(path)
        after = score(saved.to(device), self._split, self._config) | {"bytes": path.stat().st_size}
        self._record_figures(loop.step, after)
        exports, problems = self._export(saved, loop.step, self._config.values.get("export", ()))
        self._update_history(device)
        summary = {
            "format_version": SUMMARY_VERSION,
            "command": self._config.command.name,
            "before": history.before,
            "after": after,
            "views": self._split.scored_name,
            "view_count": len(self._split.scored.cameras),
            "input_saw_test_views": history.input_saw_test_views,
            "steps": loop.step - history.first_step,
            "seconds": sum(phases.values()),
            "phase_seconds": phases,
            "peak_gpu_bytes": history.peak_gpu_bytes if device.type == "cuda" else None,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "model": path.relative_to(self._folder.path).as_posix(),
            "exports": exports,
        }
        write_text(self._folder.path / SUMMARY, to_json(summary, indent=1) + "\n")
        log.info(f"{closing_table(summary)}\nSaved {path}")
        if problems:
            raise UserError("\n".join([*problems, f"The run is complete: convert {path} with export.py."]))

    def _export(self, gaussians: Gaussians, step: int, suffixes: Iterable[str]) -> tuple[dict, list[str]]:
        """The files that were written, by format, and what went wrong with the others."""
        exports, problems = {}, []
        for suffix in dict.fromkeys(suffixes):
            path = self._folder.model(step, suffix)
            try:
                save_gaussians(gaussians, path)
            except UserError as error:
                problems.append(str(error))
                continue
            size = path.stat().st_size
            exports[suffix] = {"path": path.relative_to(self._folder.path).as_posix(), "bytes": size}
            log.info(f"Exported {path} ({size:,} bytes).")
        return exports, problems
