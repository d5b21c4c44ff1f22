"""Running a kernel on plain Python threads, so that no second OpenMP runtime meets torch's."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from splatmerge.kernels.cpu.compiler import inline

PARTS_PER_THREAD = 2  # so that a fast core can take over work from a slow one


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """A forked `process` has none of its parent's threads, and so needs its own pool."""
    return ThreadPoolExecutor(threads, "splatmerge-kernel")


def parts_for(items: int, least: int) -> int:
    """Into how many parts to cut `items`, if fewer than `least` do not pay for waking a thread."""
    threads = torch.get_num_threads()
    return 1 if threads == 1 else max(1, min(PARTS_PER_THREAD * threads, items // least))


def in_parts(kernel: Callable[..., Any], parts: int, *arguments: Any) -> list[Any]:
    """The results of `kernel(part, parts, *arguments)` for each part."""
    if parts == 1:
        return [kernel(0, 1, *arguments)]
    threads, waiting, results = torch.get_num_threads(), iter(range(parts)), [None] * parts

    def work() -> None:
        for part in waiting:
            results[part] = kernel(part, parts, *arguments)

    helpers = [_pool(threads - 1, os.getpid()).submit(work) for _ in range(min(threads, parts) - 1)]
    work()  # waking a thread can take as long as a small kernel, so this one does not sleep
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


@inline
def share(part: int, parts: int, items: int) -> tuple[int, int]:
    """The first of a part's consecutive items, and one past its last."""
    return items * part // parts, items * (part + 1) // parts
