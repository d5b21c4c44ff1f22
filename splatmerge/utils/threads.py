"""Mapping a function over a long sequence on threads, with only a few results in memory."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

MAX_THREADS = 8  # each holds an item and its temporaries, and more would wait for the disk

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count() -> int:
    """As many as torch uses. Work that does not load it takes OMP_NUM_THREADS, or else the usable cores."""
    if torch := sys.modules.get("torch"):
        return min(torch.get_num_threads(), MAX_THREADS)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min((asked.isdecimal() and int(asked)) or cores, MAX_THREADS)


def ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, with the next few results under way on threads. `Executor.map` would hold them all."""
    threads = thread_count()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
