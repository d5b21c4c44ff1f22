"""Reading a sweep file, and checking every option in it before anything runs."""

import difflib
import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splatmerge.options.blocks import WHERE
from splatmerge.options.option import Option
from splatmerge.options.params import Params
from splatmerge.options.parser import Command
from splatmerge.options.shipping import ShippingOptions
from splatmerge.options.stored import read_yaml
from splatmerge.options.sweep import SWEEP
from splatmerge.options.train import MERGE, TO_SIZE_OPTIONS, TRAIN
from splatmerge.utils.errors import UserError

PROTOCOLS = Path(__file__).with_name("protocols")
SECTIONS = ("scenes", "common", "train", "merge", "from_scratch", "seeds", "baselines")
MAX_NAME_BYTES = 255  # what file systems allow
MAX_RUNS = 100_000  # more is a slip, and would take all memory to list

SET_BY_THE_SWEEP = {"model_path", "resume", "overwrite", "tag_output", "device", "eval", "seed", *WHERE}
SCENE_MARK = "{scene}"  # in the path of a baseline
PARAMETER = "params."  # before the name of one, as an axis
PATHS = ("source_path", "start_checkpoint")

Values = dict[str, Any]


@dataclass(frozen=True)
class Scene:
    name: str
    source_path: str
    start_checkpoint: str | None
    options: Values  # for training and merging alike


@dataclass(frozen=True)
class Baseline:
    """Models that another method has made, at one of its sizes."""

    name: str
    size: int | None  # its place in the list, from 1, if the method has a list
    paths: dict[str, str]  # by the scene's name


@dataclass(frozen=True)
class Grid:
    """What a sweep file asks for."""

    scenes: list[Scene]
    train: Values
    settings: list[Values]  # the merge options of each
    axes: list[str]  # the options that are written as lists, or differ between the blocks
    seeds: list[int] | None
    sweep_options: Values  # as for the command line
    baselines: list[Baseline] = field(default_factory=list)
    folder: Path = Path()  # of the file, and so where the paths of its code start
    from_scratch: list[Values] = field(default_factory=list)  # the training options of each such setting
    scratch_axes: list[str] = field(default_factory=list)
    trains_inputs: bool = True  # if not, nothing asks for those of scenes that have no model

    @property
    def all_axes(self) -> list[str]:
        return list(dict.fromkeys([*self.axes, *self.scratch_axes]))


def by_axis(values: Values) -> Values:
    """`values`, with each of their `params` under a name of its own."""
    params = {PARAMETER + name: value for name, value in values.get("params", {}).items()}
    return {name: value for name, value in values.items() if name != "params"} | params


def overridden(values: Values, others: Values) -> Values:
    """As `values | others`, but `params` are overridden one by one."""
    params = {**values.get("params", {}), **others.get("params", {})}
    return values | others | ({"params": Params.of(params, "params")} if params else {})


def find_sweep_file(name: str) -> Path:
    """A file by its path, or a protocol by its name."""
    protocols = {path.stem: path for path in sorted(PROTOCOLS.glob("*.yaml"))}
    if os.path.isfile(name):  # noqa: PTH113 (Path's own raises for a name that is too long)
        return Path(name)
    if name in protocols:
        return protocols[name]
    raise UserError(f"There is no sweep file at {name}. Give its path, or one of {', '.join(protocols)}.")


def read_grid(path: Path) -> Grid:
    document = read_yaml(path)
    _refuse_unknown(document, [*SECTIONS, *SWEEP.options.keys() - {"file"}], str(path))
    common = _values(document.get("common"), _shared_options(), f"`common` of {path}")
    scenes = [_scene(entry, common, path) for entry in _listed(document.get("scenes"), f"`scenes` of {path}")]
    trainings: tuple[list[Values], list[str]] = [], []
    if "from_scratch" in document:
        trainings = _settings(document["from_scratch"], TRAIN, f"`from_scratch` of {path}")
    merges = "merge" in document or "from_scratch" not in document
    settings, axes = _settings(document.get("merge"), MERGE, f"`merge` of {path}") if merges else ([], [])
    seeds = None
    if "seeds" in document:
        seed = MERGE.options["seed"]
        seeds = [seed.convert(value, path) for value in _listed(document["seeds"], f"`seeds` of {path}")]
    _refuse_too_many(len(scenes) * (len(settings) + len(trainings[0])) * len(seeds or [0]), str(path))
    return Grid(
        scenes,
        _input_training(document.get("train"), f"`train` of {path}"),
        settings,
        axes,
        seeds,
        {name: value for name, value in document.items() if name not in SECTIONS},
        _baselines(document.get("baselines"), scenes, f"`baselines` of {path}"),
        path.parent,
        *trainings,
        trains_inputs=merges or "train" in document,
    )


def _input_training(block: Any, where: str) -> Values:
    options, given = _settable(TRAIN.options), _spread(_mapping(block, where), where)
    for name in (name for name, value in given.items() if isinstance(value, list)):
        if name.startswith(PARAMETER) or (name in options and not options[name].many):
            raise UserError(
                f"{where} makes one input model for each scene, so {name} takes one value. To compare "
                "trainings, list them under `from_scratch`."
            )
    return _values(block, options, where)


def _settable(options: Mapping[str, Option]) -> dict[str, Option]:
    return {name: option for name, option in options.items() if name not in {*SET_BY_THE_SWEEP, *PATHS}}


def _shared_options() -> dict[str, Option]:
    """Not the size: given to both, it would leave a merge nothing to do."""
    shared = MERGE.options.keys() - {"target_points", "export", *TO_SIZE_OPTIONS, *vars(ShippingOptions())}
    return {name: option for name, option in _settable(TRAIN.options).items() if name in shared}


def _listed(value: Any, where: str) -> list:
    if value is None or value == []:
        raise UserError(f"{where} needs at least one entry.")
    return value if isinstance(value, list) else [value]


def _mapping(block: Any, where: str) -> Values:
    if not isinstance(block, dict | None):
        raise UserError(f"{where} must hold `name: value` lines.")
    return {str(name): value for name, value in (block or {}).items()}


def _refuse_unknown(names: Iterable[str], known: Collection[str], where: str) -> None:
    for name in (name for name in names if name not in known):
        if name in PATHS:
            advice = "It belongs to an entry of `scenes`."
        elif name in SET_BY_THE_SWEEP:
            advice = "List seeds under `seeds`." if name == "seed" else "The sweep sets it."
        else:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {close[0]}?" if close else "docs/sweeps.md lists the keys."
        raise UserError(f"{where} cannot set {name!r}. {advice}")


def _refuse_too_many(runs: int, where: str) -> None:
    if runs > MAX_RUNS:
        raise UserError(f"{where} asks for more than {MAX_RUNS:,} runs. Shorten its lists.")


def _values(block: Any, options: Mapping[str, Option], where: str) -> Values:
    values = _mapping(block, where)
    _refuse_unknown(values, options, where)
    return {name: options[name].convert(value, where) for name, value in values.items()}


def _line(text: Any, where: str) -> str:
    if not isinstance(text, str) or not text.isprintable():
        raise UserError(f"{text!r} in {where} must be one line of text. Put a number in quotes.")
    return text


def _folder_name(name: str, where: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\\" in name:
        raise UserError(f"{name!r} in {where} cannot name a folder. Give it a `name` with no slash.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise UserError(f"{name[:40]}... in {where} is too long: a name may have {MAX_NAME_BYTES} bytes.")
    return name


def _baselines(section: Any, scenes: list[Scene], where: str) -> list[Baseline]:
    baselines, names = [], [scene.name for scene in scenes]
    for name, given in _mapping(section, where).items():
        _folder_name(_line(name, where), where)
        for place, entry in enumerate(_listed(given, f"{name} in {where}"), start=1):
            paths = _paths_by_scene(entry, names, f"{name} in {where}")
            baselines.append(Baseline(name, place if isinstance(given, list) else None, paths))
    return baselines


def _paths_by_scene(entry: Any, scenes: list[str], where: str) -> dict[str, str]:
    if isinstance(entry, dict):
        if unknown := _mapping(entry, where).keys() - set(scenes):
            raise UserError(f"{where} names {min(unknown)!r}, which is not one of `scenes`.")
        return {str(scene): _line(path, where) for scene, path in entry.items()}
    if SCENE_MARK not in _line(entry, where) and len(scenes) > 1:
        raise UserError(
            f"{where} needs a model for each scene: put {SCENE_MARK} in its path, or give them by scene."
        )
    return {scene: entry.replace(SCENE_MARK, scene) for scene in scenes}


def _scene(entry: Any, common: Values, path: Path) -> Scene:
    where = f"`scenes` of {path}"
    given = _mapping(entry, where) if isinstance(entry, dict) else {"source_path": entry}
    texts = {key: given.pop(key) for key in ("name", *PATHS) if key in given}
    if "name" not in texts and "source_path" not in texts:
        raise UserError(f"Each entry in {where} needs a name or a source_path.")
    for text in texts.values():
        _line(text, where)
    source = texts["source_path" if "source_path" in texts else "name"]
    name = _folder_name(texts.get("name", Path(source).name), where)
    return Scene(
        name,
        source,
        texts.get("start_checkpoint"),
        overridden(common, _values(given, _shared_options(), where)),
    )


def _spread(block: Values, where: str) -> Values:
    return by_axis(block | {"params": _mapping(block.get("params"), f"`params` in {where}")})


def _gathered(values: Values) -> Values:
    """The inverse of `by_axis`."""
    params = {name.removeprefix(PARAMETER): v for name, v in values.items() if name.startswith(PARAMETER)}
    others = {name: value for name, value in values.items() if not name.startswith(PARAMETER)}
    return others | ({"params": params} if params else {})


def _settings(section: Any, command: Command, where: str) -> tuple[list[Values], list[str]]:
    """Every combination of each block's lists, and the names of the options that tell them apart."""
    options = _settable(command.options)
    blocks = [
        _spread(_mapping(block, where), where) for block in _listed({} if section is None else section, where)
    ]
    settings: list[Values] = []
    for block in blocks:
        lists = [_listed([v] if v is None else v, f"{name} in {where}") for name, v in block.items()]
        for combination in itertools.product(*lists):
            settings.append(_values(_gathered(dict(zip(block, combination, strict=True))), options, where))
            _refuse_too_many(len(settings), where)
    listed = {name for block in blocks for name, value in block.items() if isinstance(value, list)}
    names = dict.fromkeys(name for block in blocks for name in block)
    return settings, [n for n in names if n in listed or len({by_axis(one).get(n) for one in settings}) > 1]
