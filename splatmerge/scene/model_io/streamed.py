"""Reading PlayCanvas's streamed SOG: an index of leaves, whose levels of detail lie in SOG chunks."""

import reprlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import MAX_SH_DEGREE
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import limits, sog_reader
from splatmerge.scene.model_io.comments import parse_comments
from splatmerge.scene.model_io.limits import FormatError, damaged, reading
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.origin import FAR_FOR_FLOATS, split_origin
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.sog_codes import SogCodes
from splatmerge.utils.log import log

INDEX = sog_reader.STREAMED_META
VERSION = 1
CODE_BYTES = 20  # a Gaussian's bytes in the five images that every chunk has
MAX_LEVELS = 64  # each is for three times the distance of the one before


def is_streamed(path: Path) -> bool:
    """Whether `path` is named lod-meta.json, the only name by which PlayCanvas knows a streamed SOG."""
    return path.name == INDEX


def recognises(file: BinaryIO, path: Path) -> bool:
    return path.name.lower().endswith(INDEX) and sog_reader.is_loose(file)


def _whole_number(value: Any, name: str, end: float = float("inf")) -> int:
    if type(value) is not int or not 0 <= value < end:
        raise damaged(f"its {name} is {reprlib.repr(value)}")
    return value


def _leaves(tree: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if node.get("lods") and node.get("children"):
            raise FormatError(
                "has levels in the inner nodes of its tree, which are not read. Convert it to PLY first."
            )
        pending += node.get("children") or ()
        if node.get("lods"):
            yield node


def _runs(index: dict[str, Any], leaves: list[dict[str, Any]]) -> list[list[tuple[int, int, int]]]:
    """For each level, its ranges of rows as (chunk number, offset, count), with adjacent ones joined."""
    level_count = _whole_number(index["lodLevels"], "lodLevels", MAX_LEVELS)
    levels: list[list[tuple[int, int, int]]] = [[] for _ in range(level_count)]
    runs = [
        (
            _whole_number(int(level), "level", len(levels)),
            _whole_number(run["file"], "file number", len(index["filenames"])),
            _whole_number(run.get("offset", 0), "offset"),
            _whole_number(run["count"], "count"),
        )
        for leaf in leaves
        for level, run in leaf["lods"].items()
    ]
    for level, file, offset, count in sorted(run for run in runs if run[-1]):
        last_file, start, length = levels[level][-1] if levels[level] else (None, 0, 0)
        if last_file == file and start + length > offset:
            raise damaged("two of its leaves claim the same Gaussians")
        if last_file == file and start + length == offset:
            levels[level][-1] = file, start, length + count
        else:
            levels[level].append((file, offset, count))
    return levels


class _Chunk:
    """One SOG of a streamed model, loose or bundled. Only its meta.json is read until `codes` is called."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.path = name, sog_reader.part_of(folder, name, "chunk")
        with reading(self.path), self.path.open("rb") as file:
            meta, self.loose = sog_reader.read_meta(file), sog_reader.is_loose(file)
            self.count, images = sog_reader.count_and_images(meta)
        images = [str(Path(name).parent / image) for image in images if self.loose]
        self.files = [self.path] + [sog_reader.part_of(folder, image, "image") for image in images]
        with reading(self.path):
            limits.check_expansion(sum(part.stat().st_size for part in self.files), CODE_BYTES * self.count)
        bands = meta["shN"].get("bands") if meta.get("shN") else 0
        self.sh_degree = bands if bands in range(MAX_SH_DEGREE) else MAX_SH_DEGREE  # early files do not say

    def codes(self) -> SogCodes:
        with reading(self.path), self.path.open("rb") as file:
            if self.loose:
                return sog_reader.read_loose(file, self.path.parent)[0]
            return sog_reader.read_bundle(file)


def _missing(chunk: Callable[[str], _Chunk], names: list[str]) -> sog_reader.MissingPart | None:
    """The error for the first file that the chunks `names` lack, if there is one."""
    try:
        for name in names:
            chunk(name)
    except sog_reader.MissingPart as error:
        return error
    return None


def _chosen_level(wanted: int | None, missing: list[sog_reader.MissingPart | None], path: Path) -> int:
    """The level to read, given what each lacks. Viewers fetch only some levels, so copies may be partial."""
    if not -len(missing) <= (wanted or 0) < len(missing):
        raise FormatError(f"has the levels 0 to {len(missing) - 1}, and no level {wanted or 0}.")
    whole = [level for level, error in enumerate(missing) if not error]
    if not (error := missing[wanted or 0]):
        return (wanted or 0) % len(missing)
    if not whole:
        raise error
    if wanted is not None:
        raise FormatError(f"{error} Or take a level that is whole: {', '.join(map(str, whole))}.")
    log.warning(f"Taking level {whole[0]}, the finest that is whole. For level 0, {path} {error}")
    return whole[0]


def open_level(file: BinaryIO, path: Path, level: int | None) -> LoadedModel:
    """Open one level of detail, with the environment. Chunks are decoded when their rows are read."""
    index = sog_reader.read_json(file)
    if index.get("version", VERSION) != VERSION:
        raise FormatError(
            f"is a streamed SOG of version {reprlib.repr(index['version'])}; version {VERSION} can be read. "
            "Convert it to PLY first."
        )
    with limits.well_formed("index"):
        leaves = list(_leaves(index["tree"]))
        levels = _runs(index, leaves)
        counts = [sum(count for *_, count in runs) for runs in levels]
        if index.get("counts", counts) != counts:
            raise damaged("its counts are not those of its leaves")
        chunk_at, names = cache(partial(_Chunk, path.parent)), index["filenames"]
        missing = [_missing(chunk_at, [names[number] for number, *_ in runs]) for runs in levels]
        level = _chosen_level(level, missing, path)
        runs = [(chunk_at(names[number]), offset, count) for number, offset, count in levels[level]]
        if sky := index.get("environment"):
            if any(missing) and _missing(chunk_at, [sky]):
                log.warning(f"This partial copy of {path} also lacks its environment {sky!r}, such as a sky.")
            else:
                runs.append((chunk_at(sky), 0, chunk_at(sky).count))
        corners = [
            limits.json_numbers(leaf["bound"][end], (3,), "bound")
            for leaf in leaves
            for end in ("min", "max")
        ]
    limits.check_count(sum(count for *_, count in runs))
    if short := [chunk for chunk, offset, count in runs if offset + count > chunk.count]:
        raise damaged(f"its chunk {short[0].name!r} has fewer Gaussians than its leaves claim")
    codes_of = lru_cache(1)(_Chunk.codes)

    def part(chunk: _Chunk, offset: int, count: int, origin: Origin | None = None) -> Pieces:
        return sog_reader.pieces_of(codes_of(chunk).select(slice(offset, offset + count)), origin)

    first = part(runs[0][0], 0, 1).like  # its filter and comments apply unless the index has its own
    antialiased = sog_reader.is_antialiased(index) if "model" in index else first.antialiased
    like = replace(first, antialiased=antialiased).with_sh_degree(max(chunk.sh_degree for chunk, *_ in runs))
    if "comments" in index or antialiased != first.antialiased:
        comments, variance = parse_comments(index.get("comments"), antialiased)
        like = replace(like, filter_variance=variance, metadata=Metadata(comments))
    _, origin = split_origin(np.reshape(corners, (-1, 3)), np.array([-np.inf]), FAR_FOR_FLOATS)
    parts = [(count, partial(part, chunk, offset, count, origin)) for chunk, offset, count in runs]
    pieces = replace(Pieces.chain(parts, replace(like, origin=origin)), starts=(0,))
    return LoadedModel(
        pieces.like,
        path,
        antialiasing_recorded=antialiased,
        parts=tuple(dict.fromkeys(name for chunk, *_ in runs for name in chunk.files)),
        format_name="Streamed SOG",
        stored=pieces,
        level=level,
        missing_levels=tuple(number for number, error in enumerate(missing) if error),
        level_counts=tuple(counts) if len(counts) > 1 else (),
    )
