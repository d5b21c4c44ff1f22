"""The process that carries out one job. Its commands share it, so that torch is imported once."""

import json
import os
import shlex
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from splatmerge.cli import run
from splatmerge.cli.measure import measure
from splatmerge.evaluation.input_check import SETTINGS
from splatmerge.options.pipeline import ANY_VIEWER
from splatmerge.options.stored import read_stored
from splatmerge.options.viewing import RENDER
from splatmerge.runs.folder import BLOCKS, SUMMARY
from splatmerge.sweeps.job import RESULT, SCRIPTS
from splatmerge.sweeps.plan import flags
from splatmerge.utils.command import run_command
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.workers.blocks import work_on_blocks
from splatmerge.workers.orders import LOG, ORDERS, PROMPT, read_record, write_record

LOCK = ".sweep.lock"


def work(folder: Path) -> int:
    """Run the commands of the job in `folder`, and write its result. Returns the exit status."""
    with ExitStack() as stack:
        with suppress(NotImplementedError):  # a file system without locks
            stack.enter_context(FileLock(folder / LOCK))  # an earlier worker may still be saving
        if read_record(folder / RESULT) is not None:
            return 0
        orders = json.loads((folder / ORDERS).read_bytes())
        commands, needs = orders["commands"], orders.get("needs")
        if BLOCKS in commands:
            return work_on_blocks(commands[BLOCKS])
        if needs and read_record(Path(needs) / RESULT) is None:  # its folder may hold a half-trained model
            raise UserError(f"The input model did not finish: see {Path(needs) / LOG}.")
        for script, arguments in commands.items():
            if script == "render" and ("train_merge" in commands or orders.get("ships")):
                arguments.extend(_shipped_file(folder))  # `measure` reads them too
            log.info(f"{PROMPT}{script}.py {shlex.join(arguments)}")
            if status := run(SCRIPTS[script], arguments):
                return status
        write_record(folder / RESULT, measure(RENDER.parse(commands["render"]), folder))
    return 0


def _shipped_file(folder: Path) -> list[str]:
    """The flags that turn a render of a finished run to its first export, if it has one."""
    stored = read_stored(folder)
    if not stored.get("export"):
        return []
    summary = read_record(folder / SUMMARY) or {}
    suffix, exports = stored["export"][0], summary.get("exports", {})
    if suffix not in exports:  # its PLY must not stand in for it
        raise UserError(f"The run could not write its {suffix} file: {folder / LOG} says why.")
    drawn_as = {name: stored[name] for name in SETTINGS}
    # Not every format records the filter.
    drawn_as["antialiasing"] = summary.get("antialiased", stored["antialiasing"])
    if (viewer := stored.get("viewer", ANY_VIEWER)) != ANY_VIEWER:
        drawn_as["viewer"] = viewer
    return flags(RENDER, {"model_path": folder / exports[suffix]["path"], "output_dir": folder} | drawn_as)


def _stop_with_parent() -> None:
    """Save and stop if the sweep is killed, so that no run is left holding a GPU."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    if hasattr(signal, "SIGUSR2"):  # Slurm's warning reaches every process of a job, but is for submitit
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sys.exit(run_command(lambda: work(Path(sys.argv[1]))))
