"""Reading SOG versions 1 to 3, from a .sog bundle or loose files. Sizes are checked before decoding."""

import codecs
import io
import posixpath
import reprlib
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import SogColours
from splatmerge.scene.model_io import limits, sog_codes
from splatmerge.scene.model_io.comments import parse_comments
from splatmerge.scene.model_io.limits import (
    ZIP_MAGIC,
    FormatError,
    damaged,
    json_numbers,
    parse_json,
    peek,
    size_of,
)
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.sog_codes import CODEBOOK_SIZE, OPAQUE_CODE, ROTATION_TAG, Palette, SogCodes
from splatmerge.scene.model_io.sog_writer import ENTRIES_PER_ROW, META, THREADED_COUNT
from splatmerge.scene.primitives import marked
from splatmerge.utils.log import log
from splatmerge.utils.threads import ahead

STREAMED_META = "lod-meta.json"
REST_COUNTS = (3, 8, 15, 24)  # coefficients above the constant term, at SH degree 1 to 4
IMAGE_FORMATS = ("WEBP", "PNG")

_FILE_COUNTS = {"means": 2, "scales": 1, "quats": 1, "sh0": 1, "shN": 2}
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError)


class MissingPart(FormatError):
    """An image or a chunk that a JSON file lists is not there."""


def _misplaced_index() -> FormatError:
    return FormatError(
        f"is a streamed SOG, which is read only from a folder, by an index named {STREAMED_META}. "
        "Unpack or rename it."
    )


def _find_entry(archive: zipfile.ZipFile, name: str) -> str | None:
    """The path of the shallowest entry called `name`. Zipping a folder puts its files one level down."""
    return min(
        (path for path in archive.namelist() if posixpath.basename(path) == name), key=len, default=None
    )


def is_loose(file: BinaryIO) -> bool:
    """Whether the file is JSON, as the meta.json of a SOG whose images lie beside it is."""
    return peek(file).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def recognises(file: BinaryIO, path: Path) -> bool:
    """Whether the file is a SOG, and not a checkpoint (also a ZIP archive) or an LCC scene (also JSON)."""
    if is_loose(file):
        return path.suffix.lower() not in (".lcc", ".lcc2")
    if not peek(file).startswith(ZIP_MAGIC):
        return False
    named = path.suffix.lower() == ".sog"
    try:
        with zipfile.ZipFile(file) as archive:
            return bool(_find_entry(archive, META)) or (named and not _find_entry(archive, "data.pkl"))
    except (*_ZIP_FAULTS, NotImplementedError):
        return named


def read_bundle(file: BinaryIO) -> SogCodes:
    with _unpacking(file) as read:
        return _codes(parse_json(read(META), META), read, size_of(file))


def read_meta(file: BinaryIO) -> dict[str, Any]:
    """The description of a bundle or of a loose SOG."""
    if not peek(file).startswith(ZIP_MAGIC):
        return read_json(file)
    with _unpacking(file) as read:
        return parse_json(read(META), META)


@contextmanager
def _unpacking(file: BinaryIO) -> Iterator[Callable[[str], bytes]]:
    """Yield a function that reads a bundle's files by name."""
    try:
        with zipfile.ZipFile(file) as archive:
            if _find_entry(archive, STREAMED_META):
                raise _misplaced_index()
            if (meta := _find_entry(archive, META)) is None:
                raise FormatError(f"is a ZIP archive without a {META}, so no SOG. Unpack it first.")
            limits.check_expansion(size_of(file), sum(entry.file_size for entry in archive.infolist()))

            def read(name: str) -> bytes:
                path = posixpath.normpath(posixpath.join(posixpath.dirname(meta), name))
                if path not in archive.namelist():
                    raise damaged(f"it lacks {name!r}")
                entry = archive.getinfo(path)
                if (
                    entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                    or entry.flag_bits & 1
                ):
                    raise NotImplementedError
                with archive.open(entry) as stream:
                    return stream.read(entry.file_size)  # an unbounded read would inflate past the size

            yield read
    except NotImplementedError as error:
        raise FormatError(
            "is an encrypted ZIP archive, or neither stored nor deflated. Unpack it, and give the folder."
        ) from error
    except _ZIP_FAULTS as error:
        raise damaged("its ZIP archive is broken") from error


def read_loose(file: BinaryIO, folder: Path) -> tuple[SogCodes, list[Path]]:
    """The codes of a meta.json whose images lie in `folder`, and those images' paths."""
    paths = []

    def read(name: str) -> bytes:
        paths.append(part_of(folder, name, "image"))
        return paths[-1].read_bytes()

    return _codes(read_json(file), read), paths


def read_json(file: BinaryIO) -> dict[str, Any]:
    return parse_json(file.read(min(size_of(file), limits.MAX_JSON_BYTES + 1)), "description")


def part_of(folder: Path, name: str, kind: str) -> Path:
    """The path of the image or chunk `name` that a JSON file in `folder` lists. It must lie inside."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise FormatError(f"names the {kind} {name!r}, outside its folder. Put the {kind}s beside it.")
    if not (folder / name).is_file():
        raise MissingPart(f"lacks its {kind} {name!r}. Put it beside this file.")
    return folder / name


def _version(meta: dict[str, Any]) -> int:
    """The SOG's version. Unknown versions, and other formats with a similar JSON file, are refused."""
    if "lodLevels" in meta:
        raise _misplaced_index()
    version = meta.get("version", 1)
    if "meshes" in meta:
        raise FormatError("is a glTF in text form (.gltf); only the binary form is read. Export it as .glb.")
    if "means" not in meta and not ("count" in meta and "version" in meta):
        raise FormatError(f"is JSON, but not the {META} of a SOG. Give a model file or folder.")
    if type(version) is not int or version not in (1, 2, 3):
        raise FormatError(
            f"is SOG version {reprlib.repr(version)}; versions 1 to 3 can be read. Convert it to PLY first."
        )
    if version == 1 and ("opacities" in meta or "mins" in _group(meta, "quats")):
        raise FormatError(
            "is in gsplat's PNG compression or a draft of SOG that came from it, which is not read. "
            "Give the model that it was made from."
        )
    is_antialiased(meta)
    return version


def is_antialiased(meta: dict[str, Any]) -> bool:
    """Whether a meta.json or an index marks the model as antialiased. An unknown kind is refused."""
    model = meta.get("model", "default")
    if model not in ("default", "antialiased") and not marked(model).mark:
        raise FormatError(f"is a SOG of the kind {reprlib.repr(model)}; Gaussians and surfels can be read.")
    return model == "antialiased"


def _group(meta: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(meta.get(key), dict):
        raise damaged(f"its {META} has no {key!r}")
    return meta[key]


def _numbers(meta: dict[str, Any], group: str, key: str, shape: tuple[int, ...]) -> np.ndarray:
    return json_numbers(_group(meta, group).get(key), shape, f"{group}.{key}")


def _bounds(meta: dict[str, Any], group: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.stack([_numbers(meta, group, key, shape) for key in ("mins", "maxs")])


def _codebook(meta: dict[str, Any], group: str, channels: tuple[int, ...], codes: np.ndarray) -> np.ndarray:
    if meta.get("version", 1) == 1:
        low, high = _bounds(meta, group, channels)
        return np.linspace(low, high, CODEBOOK_SIZE)
    values: Any = _group(meta, group).get("codebook")
    size = len(values) if isinstance(values, list) else 0
    if size != CODEBOOK_SIZE and not codes.max() < size < CODEBOOK_SIZE:
        raise damaged(f"its {group}.codebook does not fit its image")
    if values[0] is not None:
        return json_numbers(values, (len(values),), f"{group}.codebook")
    # Early writers left null for the first value. PlayCanvas puts it one mean step before the second.
    rest = json_numbers(values[1:], (CODEBOOK_SIZE - 1,), f"{group}.codebook")
    return np.insert(rest, 0, rest[0] + (rest[0] - rest[-1]) / len(rest))


def _image_names(meta: dict[str, Any]) -> dict[str, list[str]]:
    names: dict[str, Any] = {
        key: _group(meta, key).get("files") for key in _FILE_COUNTS if key != "shN" or meta.get(key)
    }
    for key, group in names.items():
        if not isinstance(group, list) or [type(name) for name in group] != [str] * _FILE_COUNTS[key]:
            raise damaged(f"its {key}.files are not {_FILE_COUNTS[key]} names")
    return names


def count_and_images(meta: dict[str, Any]) -> tuple[int, list[str]]:
    """The number of Gaussians that a meta.json states, and the names of its images."""
    count = int(_numbers(meta, "means", "shape", (2,))[0]) if _version(meta) == 1 else meta.get("count")
    if type(count) is not int or count < 0:
        raise damaged(f"its {META} gives no count")
    limits.check_count(count)
    return count, [name for group in _image_names(meta).values() for name in group]


def _pixels(
    meta: dict[str, Any], read: Callable[[str], bytes], packed: int | None
) -> dict[str, list[np.ndarray]]:
    """Each group's RGBA images [H,W,4]. `packed` is the size of their bundle, if they have one."""
    names = _image_names(meta)
    files = {name: read(name) for group in names.values() for name in group}
    packed, unpacked, images = packed or sum(len(data) for data in files.values()), 0, {}
    for name, data in files.items():
        if data[4:12] == b"ftypavif":
            raise FormatError("is a SOG with AVIF images; WebP and PNG can be read. Convert it to PLY first.")
        with (
            _decoding(name),
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        ):
            images[name] = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        unpacked += 4 * images[name].width * images[name].height
        limits.check_expansion(packed, unpacked)

    def decode(name: str) -> np.ndarray:
        with _decoding(name), images.pop(name) as image:
            return np.asarray(image.convert("RGBA"))

    each = ahead if unpacked <= 4 * len(files) * THREADED_COUNT else map
    pixels = dict(zip(files, each(decode, files), strict=True))
    return {key: [pixels[name] for name in group] for key, group in names.items()}


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    """Turn Pillow's errors for the image `name` into ours."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise FormatError(f"has an image, {name!r}, of more pixels than are decoded safely.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise damaged(f"its image {name!r} is broken") from error


def _palette(meta: dict[str, Any], image: np.ndarray, label_bytes: np.ndarray) -> Palette:
    rest = image.shape[1] / ENTRIES_PER_ROW
    if rest not in REST_COUNTS:
        raise damaged(f"its palette is {image.shape[1]} pixels wide, which fits no SH degree")
    entries = image[..., :3].reshape(-1, int(rest), 3)
    labels = label_bytes @ (256 ** np.arange(label_bytes.shape[1]))
    used = meta["shN"].get("count", len(entries))  # early files do not say
    if type(used) is not int or not labels.max() < used <= len(entries):
        raise damaged("its SH labels do not fit its palette")
    return Palette(labels, entries[:used], _codebook(meta, "shN", (), entries[:used]))


def _codes(meta: dict[str, Any], read: Callable[[str], bytes], packed: int | None = None) -> SogCodes:
    version, (count, _) = _version(meta), count_and_images(meta)
    pixels = _pixels(meta, read, packed)

    def rows(key: str, index: int = 0) -> np.ndarray:
        image = pixels[key][index]
        if image.shape != pixels["means"][0].shape or image.size < 4 * count:
            raise damaged(f"its {key} image does not fit its {count:,} Gaussians and its other images")
        return np.asfortranarray(image.reshape(-1, 4)[:count])

    rotations, scales, colours = rows("quats"), rows("scales")[:, :3], rows("sh0")
    if version < 3 and rotations[:, 3].min() < ROTATION_TAG:
        raise damaged("its rotations do not say which component is left out")
    if version == 3 and (over := int((colours[:, 3] > OPAQUE_CODE[3]).sum())):
        log.warning(
            f"{over:,} of this SOG's {count:,} Gaussians have an opacity above 1, which is read as 1."
        )
    if dropped := [key for key in ("blind", "extras") if meta.get(key)]:
        log.warning(f"This SOG's application data ({', '.join(dropped)}) is dropped.")
    palette = None
    if "shN" in pixels:
        palette = _palette(meta, pixels["shN"][0], rows("shN", 1)[:, : 3 if version == 3 else 2])
    antialiased = is_antialiased(meta)
    return SogCodes(
        rows("means", 0)[:, :3] | rows("means", 1)[:, :3].astype(np.uint16) << 8,
        _bounds(meta, "means", (3,)),
        rotations,
        scales,
        _codebook(meta, "scales", (3,), scales),
        colours[:, :3],
        _codebook(meta, "sh0", (4,), colours[:, :3]),
        colours[:, 3],
        palette,
        version,
        antialiased,
        *parse_comments(meta.get("comments"), antialiased),
        primitive=marked(meta.get("model")),
    )


def pieces_of(codes: SogCodes, origin: Origin | None = None) -> Pieces:
    return Pieces.decoded(
        len(codes), lambda rows, chosen: sog_codes.to_gaussians(codes, rows, origin or chosen)
    )


def _colours(codes: SogCodes) -> SogColours:
    used = np.zeros(CODEBOOK_SIZE, bool)
    used[codes.colours] = True
    return codes.colour_codebook.astype(np.float32).tolist(), np.flatnonzero(used).tolist()


def open_file(file: BinaryIO, path: Path) -> LoadedModel:
    """Open a bundle or a loose meta.json. WebP can only be decoded whole, so all codes are in memory."""
    loose = is_loose(file)
    codes, parts = read_loose(file, path.parent) if loose else (read_bundle(file), [])
    pieces = pieces_of(codes)
    if codes.version == 2:  # not in `pieces_of`: Babylon.js reads the chunks of a streamed SOG exactly
        pieces = pieces.map(partial(replace, sog_colours=_colours(codes)))
    return LoadedModel(
        pieces.like, path, antialiasing_recorded=codes.antialiased, parts=tuple(parts), stored=pieces
    )
