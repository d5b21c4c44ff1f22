"""Runs train_merge.py in forked children, and does things to them. Forking spares each one torch's import.

Usage: python -m tests.interrupter FOLDER FLAGS...; the run folders go under FOLDER, and the
result is printed as JSON. Every thread pool must be limited to one thread, or a child may hang.
"""

import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import train_merge
from splatmerge.runs.folder import RunFolder

KILLS = 20
SPAN = 0.9  # kills fall in this share of an unbroken run's time, so that nearly all of them land


def start(flags, out, size_limit=None):
    if pid := os.fork():
        return pid
    status = 1
    try:
        if size_limit is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
        status = train_merge.main([*flags, "-m", str(out)])
    finally:
        os._exit(status)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kills(folder, flags):
    """The exit statuses of runs that were killed at random moments, then resumed."""
    began = time.perf_counter()
    assert wait(start(flags, folder / "timed")) == 0
    seconds, moments, results = time.perf_counter() - began, random.Random(0), {}
    while len(results) < KILLS:
        out = folder / f"killed{moments.getrandbits(32)}"
        pid = start(flags, out)
        time.sleep(moments.uniform(0, SPAN * seconds))
        os.kill(pid, signal.SIGKILL)
        if wait(pid) == -signal.SIGKILL:
            # A run that died before it recorded its options has to be given them again.
            again = ["--quiet"] if (out / "config.yaml").exists() else flags
            results[out.name] = train_merge.main([*again, "--resume", "-m", str(out)])
        else:
            seconds *= SPAN
    return results


def rival(folder, flags):
    """The exit statuses of a second run in a live run's folder, and of the first once it is sent SIGTERM."""
    out = folder / "shared"
    pid = start([*flags, "--iterations", "10000"], out)
    try:
        while not any(out.glob("chkpnt*.pth")):
            assert os.waitpid(pid, os.WNOHANG) == (0, 0)
            time.sleep(0.01)
        second = [wait(start([*flags, extra], out)) for extra in ("--overwrite", "--quiet")]
        second.append(wait(start(["--resume"], out)))
    finally:
        os.kill(pid, signal.SIGTERM)
    return {"second": second, "first": wait(pid)}


def full_disk(folder, flags):
    """A limit on file size makes writes fail half-way, as a full disk does."""
    out = folder / "full"
    pid = start([*flags, "--iterations", "10000"], out)
    while not any(out.glob("chkpnt*.pth")):
        assert os.waitpid(pid, os.WNOHANG) == (0, 0)
        time.sleep(0.01)
    os.kill(pid, signal.SIGTERM)
    wait(pid)
    last = RunFolder(out).checkpoint(RunFolder(out).checkpoint_steps()[-1])
    return {"last": last.name, "status": wait(start(["--resume"], out, last.stat().st_size // 2))}


if __name__ == "__main__":
    root, arguments = Path(sys.argv[1]), sys.argv[2:]
    assert train_merge.main([*arguments, "-m", str(root / "unbroken")]) == 0
    print(
        json.dumps({scenario.__name__: scenario(root, arguments) for scenario in (kills, rival, full_disk)})
    )
