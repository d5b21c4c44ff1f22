"""Running a command line on its inputs, and measuring what it costs."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from splatmerge.utils.errors import UserError

ROOT = Path(__file__).resolve().parents[2]
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024  # the unit of ru_maxrss


@dataclass(frozen=True, order=True)
class Cost:
    wall: float  # seconds
    processor: float  # seconds, of all threads and children
    megabytes: float  # the peak of resident memory
    timed_out: bool = False

    def __str__(self) -> str:
        return f"{'>' * self.timed_out}{self.wall:.2f} ({self.processor:.2f}), {self.megabytes:,.0f} MB"


def measured(arguments: Sequence[str], timeout: float, checkout: Path | None = None) -> tuple[Cost, str]:
    """The cost and the output of a command. Python finds the splatmerge of a `checkout` first."""
    # An installed package has its bytecode, so a checkout is allowed to keep it too.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        child = subprocess.Popen(
            arguments, cwd=checkout or ROOT, env=environment, stdout=output, stderr=output
        )
        timer = threading.Timer(timeout, os.kill, (child.pid, signal.SIGKILL))
        timer.start()
        try:
            _, status, usage = os.wait4(child.pid, 0)
        finally:
            timer.cancel()
        wall, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read().decode(errors="replace")
    if child.returncode and wall < timeout:
        raise UserError(f"{' '.join(arguments)} failed:\n{text}")
    megabytes = usage.ru_maxrss * MAXRSS_BYTES / 1e6
    return Cost(wall, usage.ru_utime + usage.ru_stime, megabytes, timed_out=bool(child.returncode)), text


@dataclass(frozen=True)
class Inputs:
    """The inputs of one size. Each is made in `folder` when it is first needed, by a process of its own."""

    folder: Path
    gaussians: int
    photos: int
    model: Path | None = None  # to use in place of a generated one
    scene: Path | None = None

    def filled(self, command: Sequence[str], output: Path) -> list[str]:
        """A command line of cases.py, with real paths."""
        words = []
        for word in command:
            place, _, name = word.partition("/")
            if place == "OUT":
                (output / name).parent.mkdir(parents=True, exist_ok=True)
            words.append(
                str(self._path(name) if place == "IN" else output / name if place == "OUT" else word)
            )
        return words

    def _path(self, name: str) -> Path:
        if self.scene and name in ("scene", "photos"):
            return self.scene.resolve()
        given = [f"--{kind}={path.resolve()}" for kind in ("model", "scene") if (path := getattr(self, kind))]
        own = self.folder / f"{self.gaussians}_{self.photos}_{zlib.crc32(repr(given).encode()):08x}"
        if not (own / name).exists():
            counts = str(self.gaussians), str(self.photos)
            maker = [sys.executable, "-m", "scripts.benchmarks.inputs", str(own), name, *counts, *given]
            measured(maker, threading.TIMEOUT_MAX)
        return own / name
