"""Reading a model a piece at a time, so that it need not fit in memory."""

import itertools
import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from splatmerge.kernels.rasterizer.interface import MIN_ALPHA
from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import Gaussians, Piece, joined
from splatmerge.scene.model_io.origin import SAMPLE_ROWS, user_positions
from splatmerge.scene.model_io.tables import sorted_by_key
from splatmerge.scene.model_io.tally import Note, Totals, defer_reports
from splatmerge.utils.arrays import Array, library_of
from splatmerge.utils.errors import UserError
from splatmerge.utils.threads import MAX_THREADS, ahead

PIECE_ROWS = 1 << 15  # long enough to hide Python's own time, and short enough to stay in the cache

Result = TypeVar("Result")


@dataclass(frozen=True)
class Survey:
    """The count and bounds of a model's Gaussians, which writers need before they start."""

    count: int
    corners: Piece  # two rows, whose means are the least and the greatest along each axis
    doubles: bool  # float32 does not hold the positions in the user's frame
    drawn: np.ndarray  # [2,3] like the corners' means, for the Gaussians that are drawn; else +inf and −inf

    @property
    def bounds(self) -> np.ndarray:
        """The lower and upper corners [2,3] of the means, in the user's frame."""
        return user_positions(self.corners).astype(np.float64)


class _Extent(NamedTuple):
    """What a survey has found of some of the rows."""

    rows: int = 0
    low: np.ndarray = np.full((2, 3), np.inf)  # of all the means, and of those that are drawn
    high: np.ndarray = np.full((2, 3), -np.inf)
    doubles: bool = False

    @staticmethod
    def of(piece: Piece) -> "_Extent":
        columns = np.ascontiguousarray(piece.means.T)
        sets = (columns, columns.compress(drawn_rows(piece), axis=1))
        low = np.array([one.min(axis=1, initial=np.inf) for one in sets])
        high = np.array([one.max(axis=1, initial=-np.inf) for one in sets])
        return _Extent(len(piece), low, high, user_positions(piece).dtype == np.float64)

    def plus(self, other: "_Extent") -> "_Extent":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _Extent(self.rows + other.rows, low, high, self.doubles or other.doubles)

    def survey(self, like: Piece) -> Survey:
        every, drawn = np.stack((self.low, self.high), axis=1)
        corners = like.map(lambda value: np.ones((2, *value.shape[1:]), value.dtype))
        return Survey(self.rows, replace(corners, means=every.astype(np.float32)), self.doubles, drawn)


@dataclass(frozen=True, eq=False)
class Pieces:
    """A model whose rows are read on demand, as NumPy's arrays. Iterating reads each piece in order."""

    like: Piece  # no rows, but the SH degree, origin, filter and metadata of every piece
    rows: int  # the stored count; a `map` may leave fewer
    read: Callable[[slice], Piece]  # thread-safe; the slice must have a start, stop and step
    starts: tuple[int, ...] = (0,)  # the first row of each part; writers sort only within a part
    _reported: set[Hashable] = field(default_factory=set, repr=False)
    _surveys: list[Survey] = field(default_factory=list, repr=False, init=False)  # of the first whole pass

    @staticmethod
    def of(model: "Gaussians[Any] | Pieces") -> "Pieces":
        """A model in memory as pieces, moved to the CPU. Pieces are returned as they are."""
        return model if isinstance(model, Pieces) else Pieces.on_demand(model.in_numpy())

    @staticmethod
    def on_demand(model: Gaussians[Any]) -> "Pieces":
        """Like `of`, but only the rows that are read leave the model's device."""

        def read(rows: slice) -> Piece:
            return model.map(lambda value: value[rows]).in_numpy()

        return Pieces(_without_rows(read(slice(0))), len(model), read)

    @staticmethod
    def decoded(rows: int, decode: Callable[[slice, Origin | None], Piece]) -> "Pieces":
        """The pieces that `decode(rows, origin)` reads. It first gets a sample and None, to choose that."""
        with defer_reports():
            like = _without_rows(decode(sample_slice(rows), None))
        return Pieces(like, rows, lambda wanted: decode(wanted, like.origin))

    @staticmethod
    def chain(
        parts: Sequence[tuple[int, Callable[[], "Gaussians[Any] | Pieces"]]], like: Gaussians[Any]
    ) -> "Pieces":
        """Concatenate parts, each given as its count and a function that loads it when it is needed.

        They take the SH degree, origin, filter and metadata of `like`. Writers that sort rows keep each
        part's rows together.
        """
        like = Pieces.of(like).like
        starts = [0, *itertools.accumulate(count for count, _ in parts)]
        held: dict[int, Pieces] = {}
        lock = threading.Lock()
        reach = 2 * MAX_THREADS * PIECE_ROWS  # other threads may still be reading rows this far away

        def part(index: int) -> Pieces:
            with lock:
                if index not in held:
                    for other in [*held]:
                        if max(starts[index] - starts[other + 1], starts[other] - starts[index + 1]) > reach:
                            del held[other]
                    held[index] = Pieces.of(parts[index][1]())
                if held[index].rows != parts[index][0]:
                    raise ValueError(f"part {index} has {held[index].rows} rows, not {parts[index][0]}")
                return held[index]

        def read(rows: slice) -> Piece:
            return concatenated([part(index).read(own) for index, own in spans(starts, rows)], like)

        return Pieces(like, starts[-1], read, tuple(starts[:-1]))

    def map(self, function: Callable[[Piece], Piece]) -> "Pieces":
        """Apply `function`, which may drop rows, lazily: once to `like`, and to each piece in every pass."""
        with defer_reports():
            like = function(self.like)
        return replace(self, like=like, read=lambda rows: function(self.read(rows)))

    def take(self, rows: slice) -> Piece:
        """Read a slice of the stored rows, without reporting warnings about them."""
        wanted = range(self.rows)[rows]
        with defer_reports():
            return self.read(slice(wanted.start, wanted.stop, wanted.step)) if wanted else self.like

    def sample(self, count: int = SAMPLE_ROWS) -> Piece:
        """At most `count` rows from all over the model, and at least one unless there is none."""
        every = sample_slice(self.rows, count).step
        span = every * PIECE_ROWS
        parts = [self.take(slice(start, start + span, every)) for start in range(0, self.rows, span)]
        if not any(map(len, parts)):
            parts = list(itertools.islice(self, 1))
        return concatenated(parts, self.like)

    def each(self, function: Callable[[Piece], Result]) -> Iterator[Result]:
        """Yield `function` of each non-empty piece, in order. The calls run on threads."""
        return (result for _, result in self._pass(function))

    def in_order(self, function: Callable[[Piece], np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the records that `function` makes of the pieces, sorted by "key" within each part."""
        for _, group in itertools.groupby(self._pass(function), lambda found: found[0]):
            yield from sorted_by_key(table for _, table in group)

    def _pass(self, function: Callable[[Piece], Result]) -> Iterator[tuple[int, Result]]:
        """Like `each`, but every result comes with the row at which its part ends."""

        surveying, extent = not self._surveys, _Extent()

        def work(place: tuple[int, int]) -> tuple[list[tuple[int, Result]], list[Note], _Extent]:
            start, end = place
            with defer_reports() as notes:
                piece = self.read(slice(start, min(start + PIECE_ROWS, end), 1))
                own = _Extent.of(piece) if surveying else _Extent()
                return [(end, function(piece))] if len(piece) else [], notes, own

        parts = itertools.pairwise((*self.starts, self.rows))
        places = ((start, end) for first, end in parts for start in range(first, end, PIECE_ROWS))
        totals = Totals(self._reported)
        for results, notes, own in ahead(work, places):
            extent = extent.plus(own)
            totals.add(notes)
            yield from results
        totals.report()
        if surveying:
            self._surveys.append(extent.survey(self.like))

    def __iter__(self) -> Iterator[Piece]:
        return self.each(lambda piece: piece)

    @property
    def survey(self) -> Survey:
        """The model's count and bounds. They take a pass over all the rows, unless there has been one."""
        if not self._surveys:
            for _ in self.each(len):
                pass
        return self._surveys[0]

    def joined(self) -> Gaussians:
        """Read the whole model into memory, as tensors."""
        whole, end = self.like.in_torch().map(lambda value: value.new_empty(self.rows, *value.shape[1:])), 0
        arrays = whole.in_numpy().tensors()
        for piece in self:
            for name, value in piece.tensors().items():
                arrays[name][end : end + len(piece)] = value
            end += len(piece)
        return whole.map(lambda value: value[:end])

    def held(self) -> Piece:
        """Read the whole model into memory, as one piece."""
        return concatenated(list(self), self.like)


def drawn_rows(gaussians: Piece) -> np.ndarray:
    """The mask [N] of the Gaussians that are opaque enough for a renderer to draw."""
    return gaussians.opacity_logits >= math.log(MIN_ALPHA / (1 - MIN_ALPHA))


def _without_rows(gaussians: Gaussians[Array]) -> Gaussians[Array]:
    return gaussians.map(lambda value: library_of(value).empty_like(value[:0]))


def sample_slice(rows: int, count: int = SAMPLE_ROWS) -> slice:
    """A slice that picks at most `count` of `rows` rows, evenly spaced."""
    return slice(0, rows, -(-rows // count) or 1)


def spans(starts: Sequence[int], rows: slice) -> Iterator[tuple[int, slice]]:
    """Split `rows` among the parts that begin at `starts`, whose last entry is the end of all.

    Yields the index of each part that holds some of them, and the slice of that part's own rows.
    """
    first = rows.start
    while first < rows.stop:
        index = bisect_right(starts, first) - 1
        own = range(first - starts[index], min(rows.stop, starts[index + 1]) - starts[index], rows.step)
        yield index, slice(own.start, own.stop, own.step)
        first += len(own) * rows.step


def concatenated(parts: Sequence[Gaussians[Array]], like: Gaussians[Array]) -> Gaussians[Array]:
    """Concatenate `parts`, converted to the SH degree, origin, filter and metadata of `like`."""
    if any(part.primitive != like.primitive for part in parts):
        raise UserError("Gaussians and surfels cannot be joined in one model.")
    return joined([_without_rows(like), *(_matched(part, like) for part in parts)])


def _matched(part: Gaussians[Any], like: Gaussians[Any]) -> Gaussians[Any]:
    part = part.rebased(like.origin)
    return part if part.sh_degree == like.sh_degree else part.with_sh_degree(like.sh_degree)
