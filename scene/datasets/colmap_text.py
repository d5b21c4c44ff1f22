"""COLMAP's cameras.txt, images.txt and points3D.txt."""

import codecs
import re
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from splatmerge.scene.datasets.capture import Points
from splatmerge.scene.datasets.colmap_records import ImageRecord, make_image, make_lens
from splatmerge.scene.datasets.finder import decode_name
from splatmerge.scene.datasets.lenses import Lens
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

MAX_LINE_LENGTH = 64 << 20  # an image with a million keypoints
_STATED_COUNT = re.compile(r"# Number of \w+: (\d{1,20})\b")
_POSE_FIELDS = 10
_BLANKS = " \t\r\n\x1a\ufeff"  # with DOS's end-of-file mark, and the BOM that joined files have mid-way

Record = TypeVar("Record")


def read_cameras(path: Path) -> dict[int, Lens]:
    def parse(line: str, where: str) -> tuple[int, Lens]:
        camera_id, model, width, height, *parameters = line.split()
        values = [float(parameter) for parameter in parameters]
        return int(camera_id), make_lens(model.upper(), _whole(width), _whole(height), values, where)

    lenses: dict[int, Lens] = {}
    for camera_id, lens in _records(path, "CAMERA_ID MODEL WIDTH HEIGHT PARAMS...", parse):
        if lenses.setdefault(camera_id, lens) != lens:
            raise UserError(f"{path} describes camera {camera_id} in two ways. Remove one.")
    return lenses


def read_images(path: Path) -> list[ImageRecord]:
    after_pose = False

    def parse(line: str, where: str) -> ImageRecord | None:
        # Keypoint lines are told by content, as scripts and editors drop the empty ones.
        nonlocal after_pose
        fields = line.split(maxsplit=_POSE_FIELDS - 1)
        if after_pose and _holds_keypoints(fields):
            after_pose = False
            return None
        after_pose = True
        _, qw, qx, qy, qz, tx, ty, tz, camera_id, name = fields
        return make_image(name, int(camera_id), [float(x) for x in (qw, qx, qy, qz, tx, ty, tz)], where)

    return list(_records(path, "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME", parse))


def read_points(path: Path) -> Points:
    def parse(line: str, where: str) -> list[float]:
        _, x, y, z, red, green, blue = line.split(maxsplit=7)[:7]
        return [float(value) for value in (x, y, z, red, green, blue)]

    values = array("d")
    for row in _records(path, "POINT3D_ID X Y Z R G B ERROR TRACK...", parse):
        values.extend(row)
    rows = np.array(values).reshape(-1, 6)
    return rows[:, :3], rows[:, 3:] / 255


def _whole(text: str) -> int:
    """An integer, which scripts also write as 800.0."""
    value = float(text)
    if not value.is_integer():
        raise ValueError(text)
    return int(value)


def _holds_keypoints(fields: list[str]) -> bool:
    """Keypoints are triples of numbers, where a pose has ten fields and ends in a name."""
    last = fields[-1].rsplit(maxsplit=1)
    try:
        float(last[-1])
    except ValueError:
        return False
    return len(fields) % 3 == 0 or len(last) > 1


def _records(path: Path, form: str, parse: Callable[[str, str], Record | None]) -> Iterator[Record]:
    """Parse each line of data, then compare the number of records with COLMAP's header comment."""
    stated, found, raw = 0, 0, ""
    for number, raw in enumerate(_lines(path), start=1):
        line, where = raw.strip(_BLANKS), f"{path}, line {number}"
        if header := _STATED_COUNT.match(line):
            stated = int(header[1])
        if not line.strip() or line.startswith("#"):
            continue
        try:
            record = parse(line, where)
        except ValueError as error:
            raise UserError(
                f"{where}: expected {form}, separated by spaces, but found {line[:120]!r}. "
                "Mend the line or export the model again."
            ) from error
        if record is not None:
            found += 1
            yield record
    if found < stated and not raw.endswith("\n"):
        raise UserError(
            f"{path} is truncated: it ends mid-line after {found:,} of {stated:,} records. Copy it again, "
            "or if you removed records on purpose, correct the 'Number of' comment."
        )
    if found < stated:  # people delete bad records and leave the comment
        log.warning("%s has %d of the %d records that its header states.", path, found, stated)


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as start:
        wide = start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's redirection
    # Latin-1 passes the bytes through, so that each line's encoding can be decided by itself.
    with path.open(encoding="utf-16" if wide else "latin-1", errors="replace") as file:
        while line := file.readline(MAX_LINE_LENGTH):
            if len(line) == MAX_LINE_LENGTH:
                raise UserError(
                    f"{path} has a line over {MAX_LINE_LENGTH >> 20} MiB. Export the model again."
                )
            yield line if wide or line.isascii() else decode_name(line.encode("latin-1"))
