"""Reading a sweep file, and checking every option in it before anything runs."""

import difflib
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splatmerge.arguments.option import Option
from splatmerge.arguments.stored import read_yaml
from splatmerge.arguments.sweep import SWEEP
from splatmerge.arguments.train import MERGE, TRAIN
from splatmerge.utils.errors import UserError

PROTOCOLS = Path(__file__).with_name("protocols")
SECTIONS = ("scenes", "common", "train", "merge", "seeds")
MAX_RUNS = 100_000  # more is a slip, and would take all memory to list

SET_BY_THE_SWEEP = {"model_path", "resume", "overwrite", "tag_output", "device", "eval", "seed"}
PATHS = ("source_path", "start_checkpoint")

Values = dict[str, Any]


@dataclass(frozen=True)
class Scene:
    name: str
    source_path: str
    start_checkpoint: str | None
    options: Values  # for training and merging alike


@dataclass(frozen=True)
class Grid:
    """What a sweep file asks for."""

    scenes: list[Scene]
    train: Values
    settings: list[Values]  # the merge options of each
    axes: list[str]  # the options that are written as lists, or differ between the blocks
    seeds: list[int] | None
    sweep_options: Values  # as for the command line


def find_sweep_file(name: str) -> Path:
    """A file by its path, or a protocol by its name."""
    protocols = {path.stem: path for path in sorted(PROTOCOLS.glob("*.yaml"))}
    if Path(name).is_file():
        return Path(name)
    if name in protocols:
        return protocols[name]
    raise UserError(f"There is no sweep file at {name}. Give its path, or one of {', '.join(protocols)}.")


def read_grid(path: Path) -> Grid:
    document = read_yaml(path)
    _refuse_unknown(document, [*SECTIONS, *SWEEP.options.keys() - {"file"}], str(path))
    common = _values(document.get("common"), _shared_options(), f"`common` of {path}")
    scenes = [_scene(entry, common, path) for entry in _listed(document.get("scenes"), f"`scenes` of {path}")]
    settings, axes = _settings(document.get("merge"), f"`merge` of {path}")
    seeds = None
    if "seeds" in document:
        seed = MERGE.options["seed"]
        seeds = [seed.convert(value, path) for value in _listed(document["seeds"], f"`seeds` of {path}")]
    _refuse_too_many(len(scenes) * len(settings) * len(seeds or [0]), str(path))
    return Grid(
        scenes,
        _values(document.get("train"), _settable(TRAIN.options), f"`train` of {path}"),
        settings,
        axes,
        seeds,
        {name: value for name, value in document.items() if name not in SECTIONS},
    )


def _settable(options: Mapping[str, Option]) -> dict[str, Option]:
    return {name: option for name, option in options.items() if name not in {*SET_BY_THE_SWEEP, *PATHS}}


def _shared_options() -> dict[str, Option]:
    return {n: option for n, option in _settable(TRAIN.options).items() if n in MERGE.options}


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
            cure = "It belongs to an entry of `scenes`."
        elif name in SET_BY_THE_SWEEP:
            cure = "List seeds under `seeds`." if name == "seed" else "The sweep sets it."
        else:
            close = difflib.get_close_matches(name, known, n=1)
            cure = f"Did you mean {close[0]}?" if close else "docs/sweeps.md lists the keys."
        raise UserError(f"{where} cannot set {name!r}. {cure}")


def _refuse_too_many(runs: int, where: str) -> None:
    if runs > MAX_RUNS:
        raise UserError(f"{where} asks for more than {MAX_RUNS:,} runs. Shorten its lists.")


def _values(block: Any, options: Mapping[str, Option], where: str) -> Values:
    values = _mapping(block, where)
    _refuse_unknown(values, options, where)
    return {name: options[name].convert(value, where) for name, value in values.items()}


def _scene(entry: Any, common: Values, path: Path) -> Scene:
    where = f"`scenes` of {path}"
    given = _mapping(entry, where) if isinstance(entry, dict) else {"source_path": entry}
    texts = {key: given.pop(key) for key in ("name", *PATHS) if key in given}
    if "name" not in texts and "source_path" not in texts:
        raise UserError(f"Each entry in {where} needs a name or a source_path.")
    for text in texts.values():
        if not isinstance(text, str) or not text.isprintable():
            raise UserError(f"{text!r} in {where} must be one line of text. Put a number in quotes.")
    source = texts["source_path" if "source_path" in texts else "name"]
    name = texts.get("name", Path(source).name)
    if name in ("", ".", "..") or "/" in name or "\\" in name:
        raise UserError(f"{name!r} in {where} cannot name a folder. Give the scene a `name` with no slash.")
    return Scene(
        name, source, texts.get("start_checkpoint"), common | _values(given, _shared_options(), where)
    )


def _settings(section: Any, where: str) -> tuple[list[Values], list[str]]:
    """Every combination of each block's lists, and the names of the options that tell them apart."""
    options = _settable(MERGE.options)
    blocks = [_mapping(block, where) for block in _listed({} if section is None else section, where)]
    settings: list[Values] = []
    for block in blocks:
        lists = [_listed([v] if v is None else v, f"{name} in {where}") for name, v in block.items()]
        for combination in itertools.product(*lists):
            settings.append(_values(dict(zip(block, combination, strict=True)), options, where))
            _refuse_too_many(len(settings), where)
    listed = {name for block in blocks for name, value in block.items() if isinstance(value, list)}
    names = dict.fromkeys(name for block in blocks for name in block)
    return settings, [n for n in names if n in listed or len({setting.get(n) for setting in settings}) > 1]
