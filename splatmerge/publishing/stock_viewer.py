"""The viewer that a page is built on: one exact release of SuperSplat's, from its npm package."""

import base64
import hashlib
import io
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.cache import cache_root
from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_input
from splatmerge.utils.log import log

PACKAGE = "@playcanvas/supersplat-viewer@1.44.0"
INTEGRITY = "sha512-Yfg2yl465pp8EZ6voTGu6JTas45TMRQqxAnVXdzi13lKqh/gSdxnDAliSk/p7w2pK/4s+pVpUZu7ysPiNVvrHg=="
SCRIPT, STYLE, LICENCES = "public/index.js", "public/index.css", ("LICENSE", "THIRD_PARTY_NOTICES.md")
NPM_SECONDS = 180  # without a network, npm itself gives up after about 70

_BY_HAND = f"Run `npm pack {PACKAGE}` on any machine, and give its file with --viewer_package."


class StockViewer(NamedTuple):
    script: bytes  # a module that exports createViewer
    style: str
    licences: str


def stock_viewer(package: Path | None = None) -> StockViewer:
    """From the given `package`, or else the cache, or else npm. None of its code runs here."""
    cached = cache_root() / "viewers" / f"{hashlib.sha256(INTEGRITY.encode()).hexdigest()[:16]}.tgz"
    if package is not None or not (cached.is_file() and _is_pinned(data := cached.read_bytes())):
        data = _given(package) if package else _from_npm()
        if not _is_pinned(data):
            raise UserError(
                f"{package or 'What npm fetched'} is not {PACKAGE}: its checksum differs. {_BY_HAND}"
            )
        try:
            with atomic_write(cached) as file:
                file.write(data)
        except UserError as error:
            log.debug(f"The viewer is not cached. {error}")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        script, style, *licences = (_member(archive, name) for name in (SCRIPT, STYLE, *LICENCES))
    return StockViewer(script, style.decode(), b"\n\n".join([PACKAGE.encode(), *licences]).decode())


def _is_pinned(data: bytes) -> bool:
    return f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}" == INTEGRITY


def _given(package: Path) -> bytes:
    if not package.is_file():
        raise UserError(f"{package} is not a file. {_BY_HAND}")
    note_input(package)
    return package.read_bytes()


def _from_npm() -> bytes:
    """By the user's own npm, so that their registry and proxy are used."""
    if (npm := shutil.which("npm")) is None:
        raise UserError(f"A page needs its viewer, which npm fetches once. Install npm. Or: {_BY_HAND}")
    log.info(f"Fetching the page's viewer, {PACKAGE}, with npm. It is kept for next time.")
    with tempfile.TemporaryDirectory() as folder:
        command = [npm, "pack", PACKAGE, "--ignore-scripts", "--loglevel=error", "--pack-destination", folder]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=NPM_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise UserError(f"npm did not fetch the page's viewer in {NPM_SECONDS} s. {_BY_HAND}") from None
        if done.returncode or not (files := list(Path(folder).glob("*.tgz"))):
            reason = "\n".join(done.stderr.strip().splitlines()[:3])
            raise UserError(f"npm could not fetch the page's viewer:\n{reason}\n{_BY_HAND}")
        return files[0].read_bytes()


def _member(archive: tarfile.TarFile, name: str) -> bytes:
    file = archive.extractfile(f"package/{name}")
    assert file is not None, "the checksum fixes what the package holds"
    return file.read()
