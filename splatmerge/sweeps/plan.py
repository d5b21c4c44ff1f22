"""From a sweep's grid to its jobs and their command lines."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from splatmerge.options.params import Params
from splatmerge.options.parser import Command, group_of
from splatmerge.options.run_name import SIZES, run_suffix, suffix_of
from splatmerge.options.stored import BEFORE_OPTIONS, CONFIG, read_stored, stored_command
from splatmerge.options.sweep import SweepOptions
from splatmerge.options.train import MERGE, TRAIN
from splatmerge.options.viewing import RENDER
from splatmerge.sweeps.job import BASELINE, BASELINE_SIZE, Defaults, Job
from splatmerge.sweeps.sweep_file import MAX_NAME_BYTES, Grid, Scene, Values, by_axis, overridden
from splatmerge.utils.errors import UserError
from splatmerge.utils.json_text import to_json
from splatmerge.workers.orders import ORDERS

MERGING = "merge."  # before the name of a merge's option, in a job's records
FROM_SCRATCH = "from_scratch."  # likewise
INPUTS, BASELINES = "inputs", "baselines"
# These have none on a run's result.
NO_BEARING = ("data_device", "checkpoint_minutes", "tensorboard", "quiet", "lpips", "vgg_weights")
# A merge inherits these from its input, and a baseline must share them.
PHOTOS = ("images", "resolution", *BEFORE_OPTIONS)
AS_TRAINED = ("antialiasing", "ignore_principal_point")  # a baseline has its own


def plan_jobs(grid: Grid, options: SweepOptions, output: Path) -> list[Job]:
    """The input jobs, then the baselines, the merges and the trainings from scratch."""
    kept = kept_defaults(output)
    plans = [_ScenePlan(scene, grid, options, output, kept) for scene in grid.scenes]
    jobs = [plan.input_job() for plan in plans if grid.trains_inputs or plan.scene.start_checkpoint]
    jobs += [job for plan in plans for job in plan.baseline_jobs()]
    jobs += [job for plan in plans for job in plan.merge_jobs()]
    jobs += [job for plan in plans for job in plan.scratch_jobs()]
    uses = Counter(str(job.folder).casefold() for job in jobs)
    for job in jobs:
        if uses[str(job.folder).casefold()] > 1:
            raise UserError(
                f"Two runs would share {job.folder}. Give each scene its own name, and list each value once."
            )
        if long := [name for name in job.folder.parts if len(os.fsencode(name)) > MAX_NAME_BYTES]:
            raise UserError(
                f"{long[0]} is too long for a folder's name, which may have {MAX_NAME_BYTES} bytes. Use "
                "shorter names, or vary fewer options at once."
            )
    return jobs


def kept_defaults(output: Path) -> Values:
    """A merge's defaults that have changed since the sweep began. It keeps them, so that its runs compare."""
    earlier: Values = {}
    for folder in (orders.parent for orders in sorted(output.glob(f"*/{ORDERS}"))):
        earlier |= Job(folder, {}, {}, "", defaults={MERGING: Defaults(folder, {})}).earlier_defaults()
    return {
        name: MERGE.options[name].convert(earlier[MERGING + name])
        for name, value in json.loads(to_json(_static_defaults(MERGE))).items()
        if earlier.get(MERGING + name) not in (None, value)
    }


def _static_defaults(command: Command) -> Values:
    """None for those that each run chooses for itself."""
    options = command.options.items()
    return {
        name: None if option.scheduled else option.default for name, option in options if not option.ignored
    }


def absolute(path: str, start: str = ".") -> Path:
    return Path(*map(os.path.expanduser, (start, path))).absolute()  # Path's own raises for an unknown user


def flags(command: Command, values: Values) -> list[str]:
    """A command line for those of `values` that `command` takes."""
    options, words = command.options, []
    for name, value in values.items():
        if name not in options or value is None or value == ():
            continue
        option = options[name]
        if option.kind is bool:
            words.append(option.flag if value else option.opposite_flag)
        elif isinstance(value, Params):
            words += [word for pair in value.words() for word in (option.flag, pair)]
        elif isinstance(value, str) and value.startswith("-"):
            words.append(f"{option.flag}={value}")
        else:
            words += [
                option.short or option.flag,
                *map(str, value if isinstance(value, list | tuple) else [value]),
            ]
    return words


def _decisive(values: Values, prefix: str = "") -> Values:
    return {prefix + name: value for name, value in values.items() if name not in NO_BEARING}


@dataclass(frozen=True)
class _ScenePlan:
    scene: Scene
    grid: Grid
    options: SweepOptions
    output: Path
    kept: Values  # as `kept_defaults` gives them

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
        vgg: Values = {"lpips": False} if self.options.skip_lpips else {}
        vgg |= {"vgg_weights": absolute(self.options.vgg_weights)} if self.options.vgg_weights else {}
        return {"source_path": source, "model_path": model, "eval": True} | device | vgg | self.scene.options

    def _defaults(self, command: Command, folder: Path) -> Defaults:
        given = self._values(folder).keys() | {"device"}
        values = _static_defaults(command) | (self.kept if command is MERGE else {})
        return Defaults(
            folder, _decisive({name: value for name, value in values.items() if name not in given})
        )

    def _input_defaults(self) -> dict[str, Defaults]:
        """A model from elsewhere is used as it is."""
        own = self._model == self._input_folder
        return {"train.": self._defaults(TRAIN, self._model)} if own else {}

    def _with_code(self, command: Command, values: Values) -> tuple[list[str], dict[str, str]]:
        """The command line, with its code named from any folder, and a digest of each file of that code."""
        found, digests, options = {}, {}, command.options
        for name in (name for name, value in values.items() if options[name].names_code(value)):
            file, _, function = values[name].rpartition(":")
            path = absolute(file, str(self.grid.folder))
            if not path.is_file():
                raise UserError(
                    f"There is no {path} for {name}. Its path starts from the sweep file's folder."
                )
            found[name], digests[file] = f"{path}:{function}", hashlib.sha256(path.read_bytes()).hexdigest()
        return _checked(command, values | found), digests

    def _scoring(self, values: Values, folder: Path) -> dict[str, list[str]]:
        elsewhere = {} if values["model_path"] == folder else {"output_dir": folder}
        device = ["--device", values["device"]] if "device" in values else []
        weights = ["--vgg_weights", str(values["vgg_weights"])] if values.get("vgg_weights") else []
        as_given = {"detect_settings": True, "sh_degree": None}  # as a merge scores its input
        return {
            "render": flags(RENDER, values | elsewhere | as_given | {"skip_train": True}),
            "metrics": ["-m", str(folder), *device, *weights, *["--skip_lpips"] * self.options.skip_lpips],
        }

    def input_job(self) -> Job:
        values, commands, code = self._values(self._model), {}, dict[str, str]()
        if self._must_train():
            commands["train"], code = self._with_code(TRAIN, overridden(values, self.grid.train))
        commands |= self._scoring(values, self._input_folder)
        options, defaults = self._input_options(), self._input_defaults()
        return Job(
            self._input_folder,
            commands,
            options,
            self.scene.name,
            defaults=defaults,
            code=code,
            model=self._model,
        )

    def _input_photos(self) -> Values:
        """The photos that the input model is scored on, whatever a baseline's own folder records."""
        from splatmerge.scene.model_io import folders  # here, as it imports torch

        if self._must_train():
            values = self.scene.options | self.grid.train
        else:
            file = folders.find_model_file(self._model, -1) if self._model.is_dir() else self._model
            folder = folders.find_model_folder(file)
            values = read_stored(folder) if folder else {}
            if not Path(self._values(file)["source_path"], str(values.get("images"))).is_dir():
                values.pop("images", None)  # of another copy of the scene
            values |= self.scene.options
        return {name: values.get(name, RENDER.options[name].default) for name in PHOTOS}

    def baseline_jobs(self) -> Iterator[Job]:
        scene = self.scene.name
        for baseline in (baseline for baseline in self.grid.baselines if scene in baseline.paths):
            model = absolute(baseline.paths[scene])
            if not model.exists():
                raise UserError(f"There is no model at {model}, for the baseline {baseline.name}.")
            name = baseline.name if baseline.size is None else f"{baseline.name}_{baseline.size}"
            folder, photos = self.output / BASELINES / name / scene, self._input_photos()
            values = self._values(model) | photos | dict.fromkeys(AS_TRAINED)
            options = {"source_path": self.scene.source_path, "model": baseline.paths[scene]}
            options |= {
                n: v for n, v in _decisive(self.scene.options | photos).items() if n in RENDER.options
            }
            setting = {BASELINE: baseline.name, BASELINE_SIZE: baseline.size}
            yield Job(folder, self._scoring(values, folder), options, scene, setting, model=model)

    def merge_jobs(self) -> Iterator[Job]:
        grid, needs = self.grid, self._input_folder if self._must_train() else None
        defaults = MERGE.default_values | _static_defaults(MERGE) | self.kept
        for setting in grid.settings:
            for seed in grid.seeds or [0]:
                own = setting | {"seed": seed}
                full = defaults | self.scene.options | own
                folder = self.output / (
                    self.scene.name + run_suffix(by_axis(full), self._named(grid.axes, setting))
                )
                values = overridden(self._values(folder) | {"start_checkpoint": self._model}, own)
                if not (folder / CONFIG).exists():  # one that has begun resumes with what it stored
                    values = _kept_for(full, self.kept) | values
                merge, code = self._with_code(MERGE, values)
                yield Job(
                    folder,
                    {"train_merge": merge} | self._scoring(values, folder),
                    self._input_options() | _decisive(own, MERGING),
                    self.scene.name,
                    {name: by_axis(defaults | setting).get(name) for name in grid.axes},
                    seed,
                    self._input_defaults() | {MERGING: self._defaults(MERGE, folder)},
                    code,
                    self._model,
                    needs=needs,
                )

    def scratch_jobs(self) -> Iterator[Job]:
        """Trainings from the scene's seed points, such as to a size. They need no input model."""
        grid, defaults = self.grid, _static_defaults(TRAIN)
        for setting, seed in product(grid.from_scratch, grid.seeds or [0]):
            own, sizes = setting | {"seed": seed}, [name for name in SIZES if setting.get(name)]
            named = [*sizes, *sorted(self._named(grid.scratch_axes, setting))]
            folder = self.output / f"{self.scene.name}_FROM_SCRATCH{suffix_of(by_axis(own), named)}"
            values = overridden(self._values(folder), own)
            train, code = self._with_code(TRAIN, values)
            axes = {name: by_axis(defaults | setting).get(name) for name in grid.scratch_axes}
            yield Job(
                folder,
                {"train": train} | self._scoring(values, folder),
                {"source_path": self.scene.source_path}
                | _decisive(self.scene.options)
                | _decisive(own, FROM_SCRATCH),
                self.scene.name,
                {"strategy": "from scratch"} | axes,
                seed,
                {FROM_SCRATCH: self._defaults(TRAIN, folder)},
                code,
            )

    def _named(self, axes: list[str], setting: Values) -> list[str]:
        """What a run's folder is named by, besides its size."""
        return [name for name in axes if name in by_axis(setting)] + ["seed"] * bool(self.grid.seeds)


def _kept_for(values: Values, kept: Values) -> Values:
    """The `kept` defaults as flags for a merge with these `values`, which some of them depend on."""
    kept = dict(kept)
    if (steps := kept.pop("iterations", None)) and not values["max_bytes"]:
        kept["iterations"] = max(1, round(steps * values["effort"]))
    if values["iterations"] == 0:
        kept.pop("merge_rounds", None)
    return kept


def _checked(command: Command, values: Values) -> list[str]:
    """A resumable command line, once the command's groups have accepted the values together."""
    for group in command.groups:
        group_of(group, command.default_values | values)
    return flags(command, values | {"resume": True})
