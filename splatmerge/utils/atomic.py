"""The one way to write, replace and remove outputs.

A crash leaves either the old content or the new, no file that the command has read is ever replaced, and a
destination has one writer at a time.
"""

import hashlib
import os
import re
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_own, require_no_input, to_be_replaced
from splatmerge.utils.locks import locked_beside

PARTIAL_SUFFIX = ".partial"
ABANDONED_SECONDS = 24 * 3600  # no write pauses this long, on whichever machine it runs
SYNC_SECONDS = 0.05  # how often a long write is sent to the disk; a small file is complete before that
SWEPT_FOLDERS = 256  # remembered as cleaned, so that a thousand files do not each list their folder

_HOST = hashlib.blake2s(socket.gethostname().encode(errors="replace"), digest_size=4).hexdigest()
_PARTIAL = re.compile(
    rf"\.(?:(?P<host>[0-9a-f]{{8}})-(?P<process>[0-9]{{1,9}})-)?[0-9a-f]{{32}}\{PARTIAL_SUFFIX}"
)


@dataclass(frozen=True)
class _Claim:
    may_replace: bool
    when_complete: Callable[[Path], None] | None


_claims: ContextVar[dict[Path, _Claim] | None] = ContextVar("claims", default=None)


def _place(path: Path) -> Path:
    """A name that is the same however its folder is reached."""
    return Path(os.path.realpath(path.parent), path.name)


@contextmanager
def claim(
    path: Path, may_replace: bool = True, when_complete: Callable[[Path], None] | None = None, wait: float = 0
) -> Iterator[None]:
    """Reserve a file's name before the slow work, or refuse it. A second claim inside does nothing.

    Unless it `may_replace` one, no file may have the name: now, or when it is written. `when_complete` is
    shown the new file just before it takes the name. Another writer has `wait` seconds to finish.
    """
    claims = _claims.get() or {}
    if _place(path) in claims:
        yield
        return
    with locked_beside(path, path, wait):
        _require_free(path, may_replace)
        token = _claims.set(claims | {_place(path): _Claim(may_replace, when_complete)})
        try:
            with to_be_replaced(path):
                yield
        finally:
            _claims.reset(token)


def _require_free(path: Path, may_replace: bool) -> None:
    if path.is_dir():
        raise UserError(f"Cannot write {path}: a folder of that name exists. Choose another name.")
    require_no_input(path)
    if not may_replace and os.path.lexists(path):
        raise UserError(f"{path} exists. Choose another name, or add --overwrite.")


def _has_ended(process: int) -> bool:
    if os.name == "posix":  # on Windows, any signal ends the process
        try:
            os.kill(process, 0)
        except ProcessLookupError:
            return True
    return False


@lru_cache(SWEPT_FOLDERS)
def _remove_abandoned(folder: Path) -> None:
    """Remove what killed processes were writing, before this one first writes to `folder`.

    A partial file's name says which process that was.
    """
    with suppress(OSError):  # a folder may allow writing and not listing
        for found in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):  # noqa: PTH208 (names are quicker)
            with suppress(OSError):  # another user's, or just finished
                old = time.time() - (folder / found[0]).stat().st_mtime > ABANDONED_SECONDS
                if old or (found["host"] == _HOST and _has_ended(int(found["process"]))):
                    _remove(folder / found[0])


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`, for a file or folder. It is removed at the end."""
    partial = path.with_name(f".{_HOST}-{os.getpid()}-{os.urandom(16).hex()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent.absolute())
        try:
            yield partial
        finally:
            _remove(partial)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only once it is complete and on disk."""
    with partial_beside(path) as partial:
        with partial.open("wb") as file, _synced(file):
            yield file
        put_in_place(partial, path)


@contextmanager
def _synced(file: BinaryIO) -> Iterator[None]:
    """Put on disk what the block writes. The disk works alongside, so that little is left to wait for."""
    over = threading.Event()

    def keep_up() -> None:
        while not over.wait(SYNC_SECONDS):
            os.fsync(file.fileno())

    with ThreadPoolExecutor(1) as pool:
        try:
            syncing = pool.submit(keep_up)
            yield
        finally:
            over.set()
    syncing.result()  # the system reports a failed write only once
    file.flush()
    os.fsync(file.fileno())


def put_in_place(complete: Path, path: Path) -> None:
    """Give a complete file its name, in one step."""
    claims = _claims.get()
    held = (claims and claims.get(_place(path))) or _Claim(True, None)
    _require_free(path, held.may_replace)
    if held.when_complete:
        held.when_complete(complete)
    path.parent.mkdir(parents=True, exist_ok=True)
    complete.replace(path)
    note_own(path)


def remove(*paths: Path) -> None:
    """Remove files and folders, in order and each in one step. If one holds an input, none is removed."""
    require_no_input(*paths)
    for path in paths:
        if path.is_dir():
            with partial_beside(path) as hidden, suppress(FileNotFoundError):  # it may be an abandoned one
                path.rename(hidden)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def replacing_files(folder: Path, patterns: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder to write in. If the block succeeds, its files go to the same places in `folder`.

    The old files of those names, and any that match the glob `patterns`, are removed first, so that old and
    new never mix. They go in reverse order of their names and the new come in order, so the last is there
    only with the rest.
    """
    with locked_beside(folder / "files", folder), partial_beside(folder / "files") as staging:
        surplus = {path for pattern in patterns for path in folder.glob(pattern)}
        with to_be_replaced(*surplus):
            yield staging
        new = {folder / path.relative_to(staging): path for path in staging.rglob("*") if path.is_file()}
        for path in new:
            _require_free(path, may_replace=True)
        remove(*sorted(surplus | new.keys(), reverse=True))
        for path in sorted(new):
            put_in_place(new[path], path)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", errors="backslashreplace"))
