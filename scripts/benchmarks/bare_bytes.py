"""The floor of a conversion IN OUT: read and unpack IN, then pack and write the bytes that OUT holds.

Nothing is converted. Unpacking OUT, to get its bytes, is left out of the time, which is printed.
"""

import gzip
import io
import os
import sys
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image

from splatmerge.scene.model_io.sog_writer import EFFORTS
from splatmerge.scene.model_io.spz_container import DEFLATE_BYTES, GZIP_LEVEL
from splatmerge.utils.threads import thread_count

Packer = Callable[[], bytes]


def _files(path: Path) -> list[bytes]:
    """The contents of a model's file, or of those that it bundles or lists."""
    if path.suffix == ".sog":
        with zipfile.ZipFile(path) as archive:
            return [archive.read(name) for name in archive.namelist()]
    paths = path.parent.glob("*/*") if path.suffix == ".json" else [path]
    return [one.read_bytes() for one in paths]


def _webp(image: Image.Image) -> bytes:
    file, (method, quality) = io.BytesIO(), EFFORTS["quick"]
    image.save(file, "WEBP", lossless=True, exact=True, method=method, quality=quality)
    return file.getvalue()


def _unpacked(data: bytes) -> list[Packer]:
    """Unpack a file, and return the calls that pack it again, which may run side by side."""
    if data.startswith(b"RIFF"):
        image = Image.open(io.BytesIO(data))
        image.load()
        return [partial(_webp, image)]
    if data.startswith(b"\x1f\x8b"):
        plain = memoryview(gzip.decompress(data))
        blocks = (plain[start : start + DEFLATE_BYTES] for start in range(0, len(plain), DEFLATE_BYTES))
        return [partial(gzip.compress, block, GZIP_LEVEL) for block in blocks]
    return [lambda: data]


def main(source: Path, target: Path) -> None:
    packers = [packer for data in _files(target) for packer in _unpacked(data)]
    start = time.perf_counter()
    with ThreadPoolExecutor(thread_count()) as pool, target.with_name("floor").open("wb") as file:
        list(pool.map(_unpacked, _files(source)))
        file.writelines(pool.map(lambda packer: packer(), packers))
        file.flush()
        os.fsync(file.fileno())
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
