"""The time that a job has left, from the work that it plans and the speeds that it has had so far."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

RECENT_SHARE = 0.5  # of a phase's work so far gives its speed, as the start has caches to fill
REACH = 4  # times the work that has been timed: to more than that, its delay is not carried over
OVERRUN = 0.15  # work that is overdue is taken to need this share of its time so far again


@dataclass(frozen=True)
class Phase:
    """Planned work. Only the ratios of the amounts matter.

    Drawing and other work have a speed each, since a GPU speeds up the one far more than the other.
    """

    name: str
    other: float = 0.0  # such as searching, sorting and coding; it comes first
    drawing: Sequence[float] = ()  # for each step, view or block
    amid: float = 0.0  # more of the other work, which comes between the steps


@dataclass
class _Speed:
    seconds: float = 0.0
    work: float = 0.0

    def add(self, seconds: float, work: float) -> None:
        if work > 0:
            self.seconds, self.work = self.seconds + seconds, self.work + work


class Forecast:
    """Follows a job through its phases. Every `now` is in seconds, on one clock."""

    def __init__(self, first: str, now: float) -> None:
        self._later: list[tuple[Phase, float]] | None = None  # with the sum of each one's drawing
        self._spent: dict[str, float] = defaultdict(float)
        self._drawing, self._other = _Speed(), _Speed()
        self._start(Phase(first), now)

    def _start(self, phase: Phase, now: float) -> None:
        self.phase, self._began = phase, now
        self._sums = [0.0, *accumulate(phase.drawing)]
        self._times: list[float] = []  # at which progress was counted,
        self._works: list[float] = []  # and the drawing done by then

    def expect(self, phases: Iterable[Phase] | None) -> None:
        """Plan all that follows the current phase, in any order. None if that is not known."""
        self._later = None if phases is None else [(phase, sum(phase.drawing)) for phase in phases]

    def measured(self, seconds: float, drawing: float) -> None:
        """Take note of a trial of so much drawing."""
        self._drawing.add(seconds, drawing)

    def begin(self, name: str, now: float) -> None:
        """End the current phase, and go on to the first planned one of this name, or to an unplanned one."""
        self._spent[self.phase.name] += now - self._began
        self._drawing, self._other = self._speeds(now if not self._times else None)
        later = self._later or []
        index = next((i for i, (phase, _) in enumerate(later) if phase.name == name), None)
        self._start(Phase(name) if index is None else later.pop(index)[0], now)

    def count(self, done: float, now: float) -> None:
        """So many of the current phase's steps, views or blocks are `done`, perhaps one of them in part."""
        if drawing := self.phase.drawing:
            whole = min(int(done), len(drawing) - 1)  # any beyond the plan are like its last
            work = self._sums[whole] + (done - whole) * drawing[whole]
            if not self._works or work > self._works[-1]:
                self._times.append(now)
                self._works.append(work)

    def _speeds(self, ended: float | None = None) -> tuple[_Speed, _Speed]:
        """Of drawing and of other work, with what the current phase has shown, or if it `ended` uncounted."""
        drawing, other = _Speed(**vars(self._drawing)), _Speed(**vars(self._other))
        if self._times:
            if not (self.phase.amid and drawing.work):
                drawing.add(self._times[-1] - self._times[0], self._works[-1] - self._works[0])
            seconds, drawn = self._times[0] - self._began, self._works[0]
        elif ended is not None:
            seconds, drawn = ended - self._began, self._sums[-1]
        else:
            return drawing, other
        if not self.phase.other and not (self._times and drawing.work):
            drawing.add(seconds, drawn)
        elif drawing.work:
            other.add(max(0, seconds - drawn * _pace(drawing)), self.phase.other)
        return drawing, other

    def seconds_left(self, now: float) -> float | None:
        """None until the work is planned, and some drawing has been timed."""
        drawing, other = self._speeds()
        if self._later is None or not drawing.work:
            return None
        if self._times:
            first = min(bisect_left(self._works, (1 - RECENT_SHARE) * self._works[-1]), len(self._works) - 2)
            recent = _Speed(self._times[-1] - self._times[first], self._works[-1] - self._works[first])
            waited, due = now - self._times[-1], _pace(recent, drawing) * (self._sums[-1] - self._works[-1])
            if self.phase.amid:  # it comes in lumps, which the latest steps may all have missed
                whole = _pace(other, drawing) * self.phase.amid + _pace(drawing) * self._sums[-1]
                due = max(due, whole * (1 - self._works[-1] / self._sums[-1]))
        else:
            waited, opening = now - self._began, _pace(other, drawing) * self.phase.other
            if self.phase.other and waited > opening:  # such work is slower than was thought, later too
                other.add(waited, self.phase.other)
            due = max(opening, (1 + OVERRUN) * waited * bool(opening))
            due += _pace(other, drawing) * self.phase.amid + _pace(drawing) * self._sums[-1]
        # A little work says little of much more: its delay may have been a compiler's, which comes once.
        others = sum(phase.other + phase.amid for phase, _ in self._later)
        other.add(_pace(drawing) * (untried := max(0, others / REACH - other.work)), untried)
        later = _pace(other, drawing) * others + _pace(drawing) * sum(work for _, work in self._later)
        return max(due - waited, OVERRUN * waited) + later

    def spent(self, now: float) -> dict[str, float]:
        """The seconds so far, by phase."""
        name = self.phase.name
        return {**self._spent, name: self._spent.get(name, 0) + now - self._began}


def _pace(*speeds: _Speed) -> float:
    """Seconds for a unit of work, by the first of the `speeds` that has been measured."""
    return next(speed.seconds / speed.work for speed in speeds if speed.work)
