"""One run of a sweep: its commands, and the files by which its state is known."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import splatmerge
from splatmerge.aliases import ROOT
from splatmerge.arguments.stored import CONFIG
from splatmerge.utils.atomic import write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.json_text import to_json

ORDERS = "sweep_job.json"
RESULT = "sweep_result.json"  # the last thing that a worker writes
LOG = "sweep.log"
PROMPT = "$ python "  # opens each command's part of the log
FORMAT_VERSION = 1

# A worker runs this very copy of the package, installed or not.
_HOME = Path(splatmerge.__file__).parents[1]
IMPORT_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, (str(_HOME), os.environ.get("PYTHONPATH")))),
}


@dataclass(frozen=True)
class Job:
    """A scene's input model, or one merge of it, with its rendering and scoring."""

    folder: Path
    commands: dict[str, list[str]]  # the arguments of each root script, in the order to run them
    options: dict[str, Any]  # all that decides the result
    scene: str
    setting: dict[str, Any] | None = None  # the options that tell it from the scene's other merges
    seed: int = 0
    needs: Path | None = None  # the folder of the job that trains its input

    @property
    def name(self) -> str:
        return self.folder.name if self.setting is not None else f"the input model of {self.scene}"

    def shell_lines(self) -> list[str]:
        """What the worker does, as commands for a POSIX shell."""
        return [
            shlex.join([sys.executable, str(ROOT / f"{script}.py"), *arguments])
            for script, arguments in self.commands.items()
        ]

    def result(self) -> dict[str, Any] | None:
        """The figures of a finished job."""
        return read_record(self.folder / RESULT)

    def is_due(self) -> bool:
        """A model that is missing is trained again, even if its figures are still here."""
        return self.result() is None or "train" in self.commands

    def changed_options(self) -> list[str]:
        """The options in which the run that is in the folder, if any, differs from this one."""
        orders = read_record(self.folder / ORDERS)
        if orders is None or not any((self.folder / name).exists() for name in (CONFIG, RESULT)):
            return []
        old, new = orders.get("options", {}), json.loads(to_json(self.options))
        return sorted(name for name in old | new if old.get(name) != new.get(name))

    def write_orders(self) -> None:
        needs = self.needs and str(self.needs)
        write_record(
            self.folder / ORDERS, {"options": self.options, "commands": self.commands, "needs": needs}
        )
        if "train" in self.commands:
            (self.folder / RESULT).unlink(missing_ok=True)

    def last_words(self) -> str:
        """Why a job failed: the error that ends its log, or else the log's last line."""
        path = self.folder / LOG
        text = path.read_text(encoding="utf-8", errors="replace").strip() if path.is_file() else ""
        _, found, error = f"\n{text}".rpartition(f"\n{PROMPT}")[2].rpartition("\nError: ")
        return error.replace("\n", " ") if found else text.rpartition("\n")[2] or "It did not start."


def read_record(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    if isinstance(record, dict) and record.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} has a format newer than version {FORMAT_VERSION}. Upgrade splatmerge.")
    return record if isinstance(record, dict) else None


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_text(path, to_json({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n")


def start_worker(folder: Path, environment: Mapping[str, str]) -> subprocess.Popen:
    """Carry out the orders in `folder`. The worker stops when its standard input closes."""
    with (folder / LOG).open("ab") as log_file:
        return subprocess.Popen(
            [sys.executable, "-u", "-m", "splatmerge.commands.sweeps.worker", str(folder)],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            env={**os.environ, **IMPORT_ENVIRONMENT, **environment},
        )


def stop_worker(worker: subprocess.Popen) -> int:
    """Have a worker save a checkpoint if it is still running, and return its exit status."""
    worker.terminate()
    worker.communicate()
    return worker.returncode
