"""One run of a sweep: its commands, and the files by which its state is known."""

import json
import shlex
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from splatmerge.options.merge import MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.options.option import options_of
from splatmerge.options.stored import CONFIG, read_options, stored_command
from splatmerge.utils.errors import UserError
from splatmerge.utils.json_text import to_json
from splatmerge.workers.orders import ORDERS, PROMPT, Order, read_record

RESULT = "sweep_result.json"  # the last thing that a worker writes
SCRIPTS = {"train": "train", "train_merge": "merge", "render": "render", "metrics": "metrics"}  # to commands
TUNING = [option.name for group in (OptimizationOptions, MergeOptions) for option in options_of(group)]
BASELINE, BASELINE_SIZE = "baseline", "size"  # the keys of a baseline's setting


class Defaults(NamedTuple):
    """The default options of the command that makes the run in `folder`."""

    folder: Path
    values: dict[str, Any]


@dataclass(frozen=True)
class Job(Order):
    """A scene's input model, a baseline's model, or one merge or training, with its rendering and scoring."""

    options: dict[str, Any]  # all that decides the result
    scene: str
    setting: dict[str, Any] | None = None  # the options that tell it from the scene's other merges
    seed: int = 0
    defaults: dict[str, Defaults] = field(default_factory=dict)  # by the prefix that they have in `options`
    code: dict[str, str] = field(default_factory=dict)  # a digest of each of the user's files that it runs
    model: Path | None = None  # the one that it merges, or else the one that it scores

    @property
    def is_baseline(self) -> bool:
        return BASELINE in (self.setting or ())

    @property
    def name(self) -> str:
        if self.is_baseline:
            return f"{self.folder.parent.name} on {self.scene}"
        return self.folder.name if self.setting is not None else f"the input model of {self.scene}"

    def shell_lines(self) -> list[str]:
        """What the worker does, as commands for a POSIX shell."""
        return [
            shlex.join([sys.executable, "-m", "splatmerge", SCRIPTS[script], *arguments])
            for script, arguments in self.commands.items()
        ]

    def result(self) -> dict[str, Any] | None:
        """The figures of a finished job."""
        return read_record(self.folder / RESULT)

    def is_due(self) -> bool:
        """A model that is missing is trained again, even if its figures are still here."""
        return self.result() is None or self._trains_input

    @property
    def _trains_input(self) -> bool:
        return "train" in self.commands and self.setting is None

    def _earlier_orders(self) -> dict[str, Any] | None:
        """The stored orders of the run that has begun in the folder, if one has."""
        begun = any((self.folder / name).exists() for name in (CONFIG, RESULT))
        return read_record(self.folder / ORDERS) if begun else None

    def _defaults_now(self) -> dict[str, Any]:
        return {start + name: v for start, run in self.defaults.items() for name, v in run.values.items()}

    def earlier_defaults(self) -> dict[str, Any]:
        """The defaults that the run in the folder began with. If its orders list none, its config does."""
        if (orders := self._earlier_orders()) is None or orders.get("defaults"):
            return orders["defaults"] if orders else {}
        found: dict[str, Any] = {}
        for start, run in self.defaults.items():
            stored = read_options(run.folder / CONFIG) if stored_command(run.folder) else {}
            if stored.get("iterations") == 0:
                stored.pop("merge_rounds", None)
            found |= {start + name: stored[name] for name in TUNING if name in stored}
        return {name: value for name, value in found.items() if name not in orders.get("options", {})}

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """By option, the value of the run that is in the folder and this one's, where they differ."""
        if (orders := self._earlier_orders()) is None:
            return {}
        then, now = self.earlier_defaults(), self._defaults_now()
        old = {name: then[name] for name in then.keys() & now.keys()}
        new = {name: now[name] for name in old}
        old, new = old | orders.get("options", {}), json.loads(to_json(new | self.options))
        pairs = {name: (old.get(name), new.get(name)) for name in sorted(old | new)}
        return {name: (was, now) for name, (was, now) in pairs.items() if was != now}

    def has_other_input(self) -> bool:
        """Whether the job has finished, but on a model with other content than is there now."""
        earlier = (self.result() or {}).get("input")
        return bool(earlier and self.model and _model_digest(self.model) not in (None, earlier))

    def edited_code(self) -> list[str]:
        """The user's files that have changed since the run in the folder began."""
        earlier = (self._earlier_orders() or {}).get("code", {})
        return [file for file, digest in self.code.items() if earlier.get(file, digest) != digest]

    def write_orders(self, **more: Any) -> None:
        code = (self._earlier_orders() or {}).get("code", self.code)
        ships = self.setting is not None and not self.is_baseline  # it is scored by its export, if any
        super().write_orders(
            options=self.options, defaults=self._defaults_now(), code=code, ships=ships, **more
        )
        if self._trains_input:
            (self.folder / RESULT).unlink(missing_ok=True)

    def rendering_warnings(self) -> list[str]:
        """Those of the latest render, such as that the model does not look like the photos."""
        lines = self.log_text().rpartition(f"{PROMPT}render.py")[2].partition(PROMPT)[0].splitlines()
        return [line.removeprefix("Warning: ") for line in lines if line.startswith("Warning: ")]


def _model_digest(model: Path) -> str | None:
    """Of the file that a command given `model` would read; None if there is none."""
    from splatmerge.scene.model_io.folders import find_model_file  # here, as it imports torch

    try:
        file = find_model_file(model, -1) if model.is_dir() else model
        return _file_digest(file, file.stat().st_ctime_ns)
    except (UserError, FileNotFoundError):
        return None


@cache
def _file_digest(file: Path, changed_at: int) -> str:
    """Many jobs share an input, which is read once unless it changes while the sweep runs."""
    from splatmerge.runs.receipts import digest

    return digest([file])
