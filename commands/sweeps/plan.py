"""From a sweep's grid to its jobs and their command lines."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from splatmerge.arguments.parser import Command, Configuration
from splatmerge.arguments.render import RENDER
from splatmerge.arguments.run_name import run_suffix
from splatmerge.arguments.stored import stored_command
from splatmerge.arguments.sweep import SweepOptions
from splatmerge.arguments.train import MERGE, TRAIN
from splatmerge.commands.sweeps.job import Job
from splatmerge.commands.sweeps.sweep_file import Grid, Scene, Values
from splatmerge.utils.errors import UserError

INPUTS = "inputs"
MAX_NAME_BYTES = 255  # what file systems allow
NO_BEARING = ("data_device", "checkpoint_minutes", "tensorboard", "quiet")  # on a run's result


def plan_jobs(grid: Grid, options: SweepOptions, output: Path) -> list[Job]:
    """The input jobs, then the merges."""
    plans = [_ScenePlan(scene, grid, options, output) for scene in grid.scenes]
    jobs = [plan.input_job() for plan in plans] + [job for plan in plans for job in plan.merge_jobs()]
    uses = Counter(str(job.folder).casefold() for job in jobs)
    for job in jobs:
        if uses[str(job.folder).casefold()] > 1:
            raise UserError(
                f"Two runs would share {job.folder}. Give each scene its own name, and list each value once."
            )
        if len(job.folder.name.encode()) > MAX_NAME_BYTES:
            raise UserError(f"{job.folder.name} is too long for a folder's name. Vary fewer options at once.")
    return jobs


def absolute(path: str, start: str = ".") -> Path:
    try:
        return (Path(start).expanduser() / Path(path).expanduser()).absolute()
    except RuntimeError:  # a name that starts with ~ and is no user's
        return (Path(start) / path).absolute()


def flags(command: Command, values: Values) -> list[str]:
    """A command line for those of `values` that `command` takes."""
    options, words = command.options, []
    for name, value in values.items():
        if name not in options or value is None or value == ():
            continue
        option = options[name]
        if option.kind is bool:
            words.append(option.flag if value else option.opposite_flag)
        elif isinstance(value, str) and value.startswith("-"):
            words.append(f"{option.flag}={value}")
        else:
            words += [option.short or option.flag, *map(str, value if option.many else [value])]
    return words


def _decisive(values: Values, prefix: str = "") -> Values:
    return {prefix + name: value for name, value in values.items() if name not in NO_BEARING}


@dataclass(frozen=True)
class _ScenePlan:
    scene: Scene
    grid: Grid
    options: SweepOptions
    output: Path

    @property
    def _input_folder(self) -> Path:
        return self.output / INPUTS / self.scene.name

    @property
    def _model(self) -> Path:
        if self.scene.start_checkpoint is not None:
            return absolute(self.scene.start_checkpoint)
        return absolute(self.options.models) / self.scene.name if self.options.models else self._input_folder

    def _must_train(self) -> bool:
        model = self._model
        if self.scene.start_checkpoint is not None:
            return False
        if stored_command(model):
            return not (model / "summary.json").is_file()
        return not any(model.glob("point_cloud/iteration_*/point_cloud.ply"))

    def _input_options(self) -> Values:
        scene = self.scene
        paths = {"source_path": scene.source_path, "start_checkpoint": scene.start_checkpoint}
        if scene.start_checkpoint is None:
            paths |= {"models": self.options.models} | _decisive(self.grid.train, "train.")
        return paths | _decisive(scene.options)

    def _values(self, model: Path) -> Values:
        source = absolute(self.scene.source_path, self.options.data)
        device = {} if self.options.device == "auto" else {"device": self.options.device}
        return {"source_path": source, "model_path": model, "eval": True} | device | self.scene.options

    def _scoring(self, values: Values, folder: Path) -> dict[str, list[str]]:
        elsewhere = {} if values["model_path"] == folder else {"output_dir": folder}
        device = ["--device", values["device"]] if "device" in values else []
        return {
            "render": flags(RENDER, values | elsewhere | {"skip_train": True, "detect_settings": True}),
            "metrics": ["-m", str(folder), *device, *["--skip_lpips"] * self.options.skip_lpips],
        }

    def input_job(self) -> Job:
        values, commands = self._values(self._model), {}
        if self._must_train():
            commands["train"] = _checked(TRAIN, values | self.grid.train)
        commands |= self._scoring(values, self._input_folder)
        return Job(self._input_folder, commands, self._input_options(), self.scene.name)

    def merge_jobs(self) -> Iterator[Job]:
        grid, needs = self.grid, self._input_folder if self._must_train() else None
        defaults = {name: option.default for name, option in MERGE.options.items()}
        for setting in grid.settings:
            for seed in grid.seeds or [0]:
                own = setting | {"seed": seed}
                full = defaults | self.scene.options | own
                named = [name for name in grid.axes if name in setting] + ["seed"] * bool(grid.seeds)
                folder = self.output / (self.scene.name + run_suffix(full, named))
                values = self._values(folder) | {"start_checkpoint": self._model} | own
                commands = {"train_merge": _checked(MERGE, values)}
                yield Job(
                    folder,
                    commands | self._scoring(values, folder),
                    self._input_options() | _decisive(own, "merge."),
                    self.scene.name,
                    {name: (defaults | setting)[name] for name in grid.axes},
                    seed,
                    needs,
                )


def _checked(command: Command, values: Values) -> list[str]:
    """A resumable command line, once the command's groups have accepted the values together."""
    config = Configuration(command, {name: o.default for name, o in command.options.items()}, frozenset())
    config = config.with_values(**values)
    for group in command.groups:
        config[group]
    return flags(command, values | {"resume": True})
