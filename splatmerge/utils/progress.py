"""Progress: one bar and one estimate while a command runs, and a callback for a caller of the library."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from time import perf_counter

from tqdm import tqdm

from splatmerge.utils.command import command_start, logs_info
from splatmerge.utils.forecast import Forecast, Phase

TERMINAL_SECONDS = 0.2
FILE_SECONDS = 30.0  # a redirected bar is appended, not redrawn, and would flood a job's log
BAR_FORMAT = "{percentage:3.0f}%|{bar:20}| {desc}"
FIRST_PHASE, LAST_PHASE = "read", "done"


@dataclass(frozen=True)
class Status:
    """How far the work has come."""

    phase: str  # such as "read", "place", "render", "merge", "pack" or "score"; at last "done"
    done: int  # of that phase's steps, views or blocks; 0 of 1 if it has none to count
    total: int
    loss: float | None = None  # these two are the latest, once a model is trained or merged
    count: int | None = None
    fraction: float = 0.0  # of the whole job, from 0 to 1; it never falls
    seconds_left: float | None = None  # of the whole job; None until its speed is known


Listener = Callable[[Status], object]


class WholeJob:
    """Follows the phases of a job, and the bars within them."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener, self._start, self._lock = listener, perf_counter(), threading.RLock()
        self._forecast, self._status = Forecast(FIRST_PHASE, self._start), Status(FIRST_PHASE, 0, 1)
        self._done = 0.0  # of what the phase counts
        self.reached = 0.0  # likewise, with the part that is done of the next
        self._later_ratio = 0.0
        self._bars: list[_Bar] = []  # that are open, outermost first
        self.watched = listener is not None or logs_info()

    def next_input(self, later_ratio: float) -> None:
        """Begin one of several inputs. Those after it are `later_ratio` times as many as all up to here."""
        with self._lock:
            self._later_ratio, self._status = later_ratio, replace(self._status, loss=None, count=None)
            self._forecast.expect(None)
        self.begin(FIRST_PHASE)

    def expect(self, phases: Iterable[Phase]) -> None:
        with self._lock:
            self._forecast.expect(phases)

    def measured(self, seconds: float, drawing: float) -> None:
        with self._lock:
            self._forecast.measured(seconds, drawing)

    def begin(self, name: str) -> None:
        with self._lock:
            self._forecast.begin(name, perf_counter())
            self._done, self._status = 0, replace(self._status, phase=name, done=0, total=1)
        self._tell()

    def opened(self, bar: "_Bar") -> None:
        with self._lock:
            self._bars.append(bar)
            self._name(bar)

    def _own_bar(self) -> "_Bar | None":
        return next((bar for bar in self._bars if bar.phase == self._forecast.phase.name), None)

    def _name(self, bar: "_Bar") -> None:
        """Give the status this bar's label and count, unless the phase has its own."""
        if bar.total and ((own := self._own_bar()) is None or own is bar):
            self._status = replace(self._status, phase=bar.phase, done=int(bar.n), total=int(bar.total))

    def counted(self, bar: "_Bar", more: float, loss: float | None, count: int | None) -> None:
        """The outermost bar of the phase's name counts for it. Steps within that one are part of a unit."""
        with self._lock:
            now = perf_counter()
            if bar is (own := self._own_bar()):
                self._done, bar.since = self._done + more, now
                self.reach(self._done)
            elif own is not None and bar.counts_steps and bar.total:
                # The part is judged by time, as a block has much other work before its first step.
                then, steps = bar.first = bar.first or (now, bar.n)
                if bar.n > steps and now > then:
                    left = (now - then) / (bar.n - steps) * (bar.total - bar.n)
                    self.reach(self._done + (now - own.since) / (now - own.since + left))
            self._name(bar)
            if count is not None:
                self._status = replace(self._status, loss=loss, count=count)
        self._tell()

    def reach(self, done: float) -> None:
        """So many of the phase's steps, views or blocks are `done`, some perhaps in part."""
        with self._lock:
            self.reached = done
            self._forecast.count(done, perf_counter())

    def closed(self, bar: "_Bar") -> None:
        with self._lock:
            self._bars = [one for one in self._bars if one is not bar]
            if self._status.phase == bar.phase != self._forecast.phase.name:
                self._status = replace(self._status, phase=self._forecast.phase.name, done=0, total=1)

    def finish(self) -> None:
        with self._lock:
            self._status = replace(
                self._status, phase=LAST_PHASE, done=1, total=1, fraction=1.0, seconds_left=0.0
            )
        self._tell()

    def status(self) -> Status:
        with self._lock:
            if self._status.phase != LAST_PHASE:
                now = perf_counter()
                taken, left, fraction = (
                    now - self._start,
                    self._forecast.seconds_left(now),
                    self._status.fraction,
                )
                if left is not None:
                    left += self._later_ratio * (taken + left)
                    fraction = max(fraction, taken / (taken + left))
                self._status = replace(self._status, fraction=fraction, seconds_left=left)
            return self._status

    def _tell(self) -> None:
        if self._listener:
            self._listener(self.status())

    def closing_line(self) -> str:
        """The whole time of the command that is running, and its parts."""
        now = perf_counter()
        parts = {"start-up": self._start - command_start()} | self._forecast.spent(now)
        listed = ", ".join(f"{name} {seconds:.1f}" for name, seconds in parts.items())
        return f"Took {now - command_start():.1f} s in all: {listed}."


_job: ContextVar[WholeJob | None] = ContextVar("job", default=None)


@contextmanager
def whole_job(listener: Listener | None = None) -> Iterator[WholeJob]:
    """Gather the block's phases and bars under one bar, if a command shows any, and tell the `listener`."""
    job, over = WholeJob(listener), threading.Event()
    shower = threading.Thread(target=_show, args=(job, command_start(), over), daemon=True)
    if shown := logs_info():
        shower.start()
    token = _job.set(job)
    try:
        job.begin(FIRST_PHASE)
        yield job
        job.finish()
    finally:
        _job.reset(token)
        over.set()
        if shown:
            shower.join()


def begin_phase(name: str) -> None:
    """Say what the job does from now on."""
    if job := _job.get():
        job.begin(name)


def watched_job() -> WholeJob | None:
    """The job under way, if anybody will see its estimate."""
    job = _job.get()
    return job if job and job.watched else None


def described(status: Status, seconds: float) -> str:
    """What stands beside the bar, after so many `seconds`."""
    left = (
        "estimating" if status.seconds_left is None else f"{tqdm.format_interval(status.seconds_left)} left"
    )
    words = [f"{tqdm.format_interval(seconds)}, {left}: {status.phase}"]
    if status.total > 1:
        words.append(f" {status.done:,}/{status.total:,}")
    if status.total > 1 and status.count is not None:
        words.append(f", {status.count:,} Gaussians, loss {status.loss:.4f}")
    return "".join(words)


def _show(job: WholeJob, start: float, over: threading.Event) -> None:
    """In a thread of its own, so that the time runs on through work that counts nothing."""
    terminal = sys.stderr.isatty()
    with (
        suppress(OSError),  # a closed pipe or terminal must not end a run
        tqdm(total=1, bar_format=BAR_FORMAT, leave=False, dynamic_ncols=True, disable=not terminal) as bar,
    ):
        while not over.wait(TERMINAL_SECONDS if terminal else FILE_SECONDS):
            status = job.status()
            text = described(status, perf_counter() - start)
            if terminal:
                bar.n = status.fraction
                bar.set_description_str(text)
            else:
                tqdm.write(f"{status.fraction:4.0%} {text}", file=sys.stderr)


class _Bar(tqdm):
    phase: str
    counts_steps: bool
    since: float  # when it was opened, or last counted for its phase
    first: tuple[float, float] | None = None  # the time and the number of its first count within a block
    job: WholeJob | None = None

    def update(self, n: float | None = 1, loss: float | None = None, count: int | None = None) -> None:
        if self.disable:
            self.n += n or 0  # a hidden bar does not count
        elif count is not None:
            self.set_postfix_str(f"loss {loss:.4f}, {count:,} Gaussians", refresh=False)
        super().update(n or 0)
        if self.job:
            self.job.counted(self, n or 0, loss, count)

    def close(self) -> None:
        if self.job:
            self.job.closed(self)
            self.job = None
        super().close()


def progress_bar(label: str, total: int, *, unit: str, initial: int = 0) -> _Bar:
    """A bar on stderr with the time left. It is hidden under --quiet, and outside a command.

    Within a `whole_job` it is hidden too, and moves that one's bar.
    """
    job = _job.get()
    bar = _Bar(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        disable=not (logs_info() and total and job is None),
        dynamic_ncols=True,
        mininterval=TERMINAL_SECONDS if sys.stderr.isatty() else FILE_SECONDS,
        miniters=1,
    )
    bar.phase, bar.counts_steps, bar.since, bar.job = label, unit == "step", perf_counter(), job
    if job:
        job.opened(bar)
    return bar
