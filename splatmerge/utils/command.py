"""What every command does around its work: load torch, show the log, and explain the user's errors."""

import errno
import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import new_ledger
from splatmerge.utils.log import log

USER_ERROR_STATUS = 2
INTERRUPTED_STATUS = 130  # what a shell reports for Ctrl-C
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
KEPT_BYTES = 30 << 20  # more than the temporaries of a piece of a model; glibc heeds up to 32 MiB

OUT_OF_GPU_MEMORY = (
    "The GPU ran out of memory. These help: --data_device cpu keeps the photos off the GPU, -r 2 halves "
    "their size, --sh_degree 1 shrinks each Gaussian, a higher --densify_grad_threshold makes fewer of them "
    "in training, and --device cpu needs no GPU. nvidia-smi shows whether another program holds the memory."
)


class _Console(logging.Handler):
    """Prints above any progress bar: info to stdout, warnings and errors to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        is_problem = record.levelno >= logging.WARNING
        text = f"{record.levelname.capitalize()}: " * is_problem + record.getMessage()
        stream = sys.stderr if is_problem else sys.stdout
        encoding = stream.encoding or "utf-8"
        bars = sys.modules.get("tqdm")  # slow to import, and without it there is no bar
        write = bars.tqdm.write if bars else print
        try:
            write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
            stream.flush()
        except OSError:
            pass  # a closed pipe or terminal must not end a run


_console = _Console(logging.INFO)
_start: ContextVar[float] = ContextVar("start")


def command_start() -> float:
    """When the running command began, before it loaded torch, by `time.perf_counter`; outside one, now."""
    return _start.get(time.perf_counter())


def set_quiet(quiet: bool) -> None:
    """Show only warnings and errors for the rest of this command. Log files are not affected."""
    _console.setLevel(logging.WARNING if quiet else logging.INFO)


def is_quiet() -> bool:
    return _console.level > logging.INFO


@contextmanager
def warnings_only() -> Iterator[None]:
    """Show only warnings and errors inside the block, for work that has a progress bar of its own."""
    quiet = is_quiet()
    set_quiet(True)
    try:
        yield
    finally:
        set_quiet(quiet)


def logs_info() -> bool:
    """Whether info messages reach the console: a command is running, and without --quiet."""
    return _console in log.handlers and not is_quiet()


def run_command(work: Callable[[], int | None]) -> int:
    """Call `work` with the log on the console, and return the exit status: its own, or 0 if it has none."""
    # Read when torch and NumPy load, inside `work`. Threads that spin as they wait slow the others.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # the least; by default they spin for 0.1 s
    bytes(KEPT_BYTES)  # once glibc has freed such a block, it reuses smaller ones, which saves page faults
    outer_handlers, outer_level, outer_quiet = list(log.handlers), log.level, is_quiet()
    loading = 0 if "torch" in sys.modules else time.process_time()  # of Python, in a command's own process
    start = _start.set(time.perf_counter() - loading)
    log.addHandler(_console)
    log.setLevel(logging.DEBUG)
    try:
        with new_ledger():
            return work() or 0
    except KeyboardInterrupt:
        log.warning("Interrupted.")
        return INTERRUPTED_STATUS
    except (UserError, OSError, RuntimeError) as error:
        message = explain(error)
        if message is None:
            raise
        log.error(message)
        return USER_ERROR_STATUS
    finally:
        if _console not in outer_handlers:
            log.removeHandler(_console)
        _start.reset(start)
        log.setLevel(outer_level)
        set_quiet(outer_quiet)


def explain(error: BaseException) -> str | None:
    """The message for an error that the user can fix; None for any other."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and (error.filename or error.errno in CANNOT_WRITE):
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    # Torch's allocator has an error class of its own; the driver and cuDNN have only their text.
    text = str(error).lower().replace("_", " ")
    if isinstance(error, RuntimeError) and "out of memory" in text and "cuda" in text:
        return OUT_OF_GPU_MEMORY
    return None


@contextmanager
def gc_paused() -> Iterator[None]:
    """Keep the garbage collector from scanning what torch's import makes: now, later and at exit.

    That shortens start-up. Does nothing in a process that has imported torch already, as other work is
    going on there.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
