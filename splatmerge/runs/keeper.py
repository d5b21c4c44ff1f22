"""The observer that keeps a run folder: its configuration, models and views on the way, and its summary."""

from collections.abc import Collection
from pathlib import Path

from splatmerge.evaluation.input_check import SETTINGS
from splatmerge.options.stored import write_cfg_args, write_config
from splatmerge.photo_free.teacher import has_real_cameras
from splatmerge.pipeline.scoring import figures_of
from splatmerge.pipeline.task import Outcome, Task, level_iteration
from splatmerge.runs.folder import BEFORE_VIEWS, CAMERAS, FINAL_VIEWS, LOG, METRICS, SUMMARY
from splatmerge.runs.journal import Journal
from splatmerge.runs.logs import TextLog, log_record
from splatmerge.runs.outputs import FolderOutput
from splatmerge.runs.report.report import Report
from splatmerge.runs.resume import NOT_STORED
from splatmerge.runs.summary import closing_table, summary_of
from splatmerge.runs.tensorboard_log import TensorBoardLog
from splatmerge.runs.view_pairs import write_progress_view, write_strided
from splatmerge.scene.camera_json import write_cameras_json
from splatmerge.training.loop import Progress, Record
from splatmerge.utils.atomic import write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.json_text import to_json
from splatmerge.utils.log import log

FINAL_STRIDE = 25  # between the test views that are written at the end
STEP_OPTIONS = ("test_iterations", "save_iterations", "checkpoint_iterations")


class FolderKeeper(Journal):
    """A journal that writes its records, and all else but the checkpoints, into the run folder.

    It replaces nothing until the run starts. It then removes the outputs after step `clears_after`, if given.
    """

    def __init__(
        self, output: FolderOutput, lines: TextLog, report: Report | None, text: str, clears_after: int | None
    ) -> None:
        super().__init__(report, text)
        self._output, self._folder, self._lines = output, output.folder, lines
        self._clears_after = clears_after
        self._board: TensorBoardLog | None = None

    def started(self, task: Task) -> None:
        self._options, self._step = task.settings.run, task.loop.step if task.loop else 0
        if task.loop:
            fresh = self._clears_after is not None
            opening = f"Starting in {self._folder.path}" if fresh else f"Resuming from step {self._step}"
            log.info(
                f"{opening} with {len(task.gaussians):,} Gaussians, {len(task.split.train.cameras)} training "
                f"views and {len(task.split.test.cameras)} test views, on {task.gaussians.device}."
            )
        for name in STEP_OPTIONS:
            if task.settings.values[name] and not task.loop:
                log.warning(
                    f"--{name} has no effect on a merge in blocks, where each block has its own steps."
                )
        blocks_go_on = self._options.resume and not task.loop  # they have no checkpoint to show it
        if self._clears_after is not None and not blocks_go_on:
            self._folder.clear(self._clears_after)
        self._write_configuration(task)
        write_text(self._folder.path / METRICS, self.text)
        if self._options.tensorboard:
            self._board = TensorBoardLog(self._folder.path, self.text)
        super().started(task)

    def next_stop(self, step: int) -> int:
        due = (*self._options.test_iterations, *self._options.save_iterations, super().next_stop(step))
        return min(later for later in due if later > step)

    def stepped(self, task: Task, progress: Progress) -> None:
        super().stepped(task, progress)
        loop, settings = task.loop, task.settings
        if loop is None or loop.done or loop.step == self._step:
            return
        self._step = loop.step
        if loop.step in self._options.test_iterations:
            with task.stopwatch.phase("evaluation"):
                self.add_figures(task, loop.step, figures_of(loop.gaussians, task.split, settings))
                write_progress_view(self._folder, loop.gaussians, task.split, settings, loop.step)
        if loop.step in self._options.save_iterations:
            with task.stopwatch.phase("saving"):
                self._output.save(task, loop.gaussians, level_iteration(loop.step, len(task.history.levels)))

    def finished(self, outcome: Outcome) -> None:
        task, path, summary = outcome.task, self._folder.path, summary_of(outcome)
        model, step, split = outcome.result.gaussians, outcome.result.step, task.split
        if model is not None and step in self._options.test_iterations:
            write_progress_view(self._folder, model, split, task.settings, step)
        if model is not None and split.test.cameras and not split.teacher:
            write_strided(path / FINAL_VIEWS, model, split.test, FINAL_STRIDE, task.settings, step)
        try:
            super().finished(outcome)
        finally:
            if task.unsettled:  # only now, as a resumed run finds these again
                self._write_config(task, set(task.unsettled) - {*SETTINGS, "scene_transform"})
            write_text(path / SUMMARY, to_json(summary, indent=1) + "\n")
        (path / BEFORE_VIEWS).unlink(missing_ok=True)
        saved = [f"Saved {path / name}" for name in dict.fromkeys((summary["model"], summary["shipped"]))]
        log.info("\n".join([closing_table(summary), *saved]))
        if model is not None and model.field is not None:
            log.info(
                "Other viewers show that file without view dependence; "
                "splatmerge export bakes the field in full."
            )
        if problems := task.history.export_problems:
            advice = f"The run is complete: convert {path / summary['model']} with splatmerge export."
            raise UserError("\n".join([*problems, advice]))

    def add(self, record: Record) -> None:
        super().add(record)
        log_record(self._folder.path / METRICS, record)
        if self._board:
            self._board.add(record)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _write_configuration(self, task: Task) -> None:
        """config.yaml comes first: it marks the other files as this program's."""
        path, values = self._folder.path, dict(task.settings.values)
        cameras = values.get("cameras")
        given = cameras and (path / CAMERAS).resolve() == Path(cameras).resolve()
        spared = [CAMERAS] if not values["source_path"] and (given or has_real_cameras(path)) else []
        self._folder.remove_partial_files()
        self._folder.take_over(spared)
        self._write_config(task, task.unsettled)
        # The reference's programs insist on the PLY's own degree, and a field model's has one colour a row.
        write_cfg_args(path, values if values["method"] == "sh" else values | {"sh_degree": 0})
        if not spared:
            write_cameras_json(path / CAMERAS, task.split.user_cameras, len(task.split.test.cameras))
        self._lines.path = path / LOG

    def _write_config(self, task: Task, left_out: Collection[str]) -> None:
        values = {n: v for n, v in task.settings.values.items() if n not in NOT_STORED and n not in left_out}
        write_config(self._folder.path, task.settings.command.name, values)
