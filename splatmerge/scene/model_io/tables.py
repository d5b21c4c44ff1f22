"""Tables that stay on disk: reading any of their rows, and sorting more rows than memory holds."""

import itertools
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from splatmerge.scene.model_io.limits import damaged
from splatmerge.utils.arrays import stable_order
from splatmerge.utils.errors import UserError

READ_BYTES = 1 << 19  # read at once; so few stay in the CPU's cache until they are copied
SEEK_BYTES = 1 << 13  # a shorter gap between rows is quicker read than skipped
SCRATCH_BYTES = 64 << 20  # a scratch file stays in memory up to this size
RUN_BYTES = 64 << 20  # of rows that are sorted at once
MARKS_PER_RUN = 1024  # keys of each run that stay in memory; the more, the more even are the merged parts

_SEEKING = threading.Lock()  # threads share a file's position


class ScratchFile(tempfile.SpooledTemporaryFile):
    """A nameless temporary file, which is deleted when no table refers to it any more."""

    def __init__(self) -> None:
        super().__init__(SCRATCH_BYTES)

    def __del__(self) -> None:
        self.close()

    def table(self, blocks: Iterable[Any], kind: np.dtype) -> "FileTable":
        """Append blocks of bytes, and return them as a table whose rows have the dtype `kind`."""
        start = end = self.seek(0, 2)
        for block in blocks:
            try:
                end += self.write(block)
                self.flush()
            except OSError as error:
                raise UserError(
                    f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror or error}. "
                    "Set TMPDIR to a folder with more room."
                ) from error
        return FileTable(self, start, (end - start) // max(1, kind.itemsize), kind)


@dataclass(frozen=True, eq=False)
class FileTable:
    """Rows in an open file, sliced like an array. A memory map would count as the process's memory."""

    file: IO[bytes]
    offset: int
    count: int
    kind: np.dtype  # of a row: a structure, or an array such as np.dtype(("u1", 3))
    stride: int = 0  # from one row to the next, if that is more than a row

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice) -> np.ndarray:
        wanted, width = range(self.count)[rows], self.kind.itemsize
        stride = self.stride or width
        gap = wanted.step * stride
        table = np.empty((len(wanted), width), np.uint8)
        if gap == width:
            self._fill(table, wanted.start * stride)
        else:
            at_once = 1 if gap > SEEK_BYTES else READ_BYTES // gap
            for first in range(0, len(wanted), at_once):
                block = table[first : first + at_once]
                span = np.empty((len(block) - 1) * gap + width, np.uint8)
                self._fill(span, wanted[first] * stride)
                block[:] = np.ndarray(block.shape, np.uint8, span, 0, (gap, 1))
        return np.ndarray(len(wanted), self.kind, table)

    def _fill(self, target: np.ndarray, start: int) -> None:
        with _SEEKING:
            self.file.seek(self.offset + start)
            if self.file.readinto(target.reshape(-1)) < target.size:  # type: ignore[attr-defined]
                raise damaged("it grew shorter while it was read")


def write_columns(file: IO[bytes], sizes: Sequence[int], parts: Iterable[Sequence[np.ndarray]]) -> None:
    """Write arrays of these `sizes` in bytes one after another. Each part has the next rows of them all."""
    places = list(itertools.accumulate(sizes, initial=file.tell()))
    for part in parts:
        for index, rows in enumerate(part):
            file.seek(places[index])
            places[index] += file.write(rows.tobytes())
    file.seek(places[-1])


def batched(tables: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Regroup the rows of `tables` into tables of `size` rows. The last may be shorter."""
    pending: list[np.ndarray] = []
    count = 0
    for table in tables:
        while count + len(table) >= size:
            yield concatenate([*pending, table[: size - count]])
            table, pending, count = table[size - count :], [], 0
        pending.append(table)
        count += len(table)
    if count:
        yield concatenate(pending)


def concatenate(tables: list[np.ndarray]) -> np.ndarray:
    """Concatenate structured arrays as plain bytes, which is many times as fast as field by field."""
    if len(tables) == 1:
        return tables[0]
    return np.concatenate([table.view(np.uint8) for table in tables]).view(tables[0].dtype)


def records(**columns: np.ndarray) -> np.ndarray:
    """A structured array [N] whose fields are the `columns` [N,...]."""
    kind = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    table = np.empty(len(next(iter(columns.values()))), kind)
    for name, column in columns.items():
        table[name] = column
    return table


def _by_key(table: np.ndarray) -> np.ndarray:
    return table.take(stable_order(table["key"]))


def sorted_by_key(tables: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the rows of structured `tables`, stably sorted by their field "key", in bounded memory.

    Sorted runs are written to a scratch file. All are then cut at the same keys, and the slices between two
    cuts, about a run's worth together, are read back and sorted.
    """
    tables = iter(tables)
    first = next(tables)
    size, scratch = max(1, RUN_BYTES // first.itemsize), ScratchFile()
    every = max(1, size // MARKS_PER_RUN)
    runs: list[FileTable] = []
    keys, marks = [], []
    for run in map(_by_key, batched(itertools.chain([first], tables), size)):
        if not runs and len(run) < size:
            yield run
            return
        places = np.arange(0, len(run), every)
        marks.append(records(key=run["key"][places], run=np.full_like(places, len(runs)), place=places))
        runs.append(scratch.table([run.view(np.uint8)], run.dtype))
        keys.append(scratch.table([run["key"].copy()], run.dtype["key"]))
    cuts, edges = _by_key(concatenate(marks))[size // every :: size // every], []
    for index, column in enumerate(stored[:] for stored in keys):
        # Among equal keys, those of earlier runs come first.
        before, after = (np.searchsorted(column, cuts["key"], side) for side in ("left", "right"))
        places = np.select([cuts["run"] < index, cuts["run"] > index], [before, after], cuts["place"])
        edges.append(np.concatenate(([0], places, [len(column)])))
    for part in range(len(cuts) + 1):
        yield _by_key(
            concatenate([run[edge[part] : edge[part + 1]] for run, edge in zip(runs, edges, strict=True)])
        )
