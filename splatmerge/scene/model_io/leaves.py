"""What the formats that stream have in common: an index, and a tree of leaves with levels of detail.

Each level of a leaf is a chunk, in a folder that is named by its content, and the index is written last. So
until then an older model stays whole, and a web cache never mixes the chunks of two.
"""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splatmerge.scene.gaussians import Gaussians, Piece
from splatmerge.scene.model_io import quantise, streamed
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.sog_writer import META
from splatmerge.scene.model_io.tables import batched, records
from splatmerge.utils.atomic import atomic_write, claim, put_in_place, remove, write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import quats_to_matrices
from splatmerge.utils.ledger import to_be_replaced

LEAF_ROWS = 1 << 19  # as in splat-transform's chunks, which the engine loads whole
HASH_BYTES = 6
ENVIRONMENT = "env"
TILESET, TILE = "tileset.json", "tile.glb"

_CHUNK_FOLDER = re.compile(rf"(\d+_\d+|{ENVIRONMENT})_[0-9a-f]{{{2 * HASH_BYTES}}}")
_CHUNK_FILES = {  # by the name of the index
    streamed.INDEX: re.compile(rf"{META}|(means_[lu]|quats|scales|sh0|shN_\w+)\.webp|\..*"),
    TILESET: re.compile(rf"{TILE}|\..*"),
}

Chunk = Gaussians[Any] | bytes  # Gaussians to quantise, or a packed file whose codes are kept as they are
Node = dict[str, Any]


class Overhead(NamedTuple):
    """The most bytes that a format's index takes: once, for each leaf, and for each chunk."""

    once: int
    leaf: int
    chunk: int
    size: Callable[[bytes], int]  # of a packed file, once it is stored as a chunk


def bounding_box(gaussians: Piece, deviations: float = 1) -> np.ndarray:
    """The bounding box [2,3] of the Gaussians out to so many standard deviations, in the user's frame."""
    axes = quats_to_matrices(gaussians.quats) * np.exp(gaussians.log_scales)[:, None]
    extents = deviations * np.sqrt(np.einsum("nij,nij->in", axes, axes, dtype=np.float64, order="C"))
    means = gaussians.means.T
    return np.stack(((means - extents).min(axis=1), (means + extents).max(axis=1))) + gaussians.origin


def union(boxes: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack((np.min(boxes, axis=(0, 1)), np.max(boxes, axis=(0, 1))))


def tree(leaves: Sequence[tuple[np.ndarray, Node]], bounded: Callable[[np.ndarray], Node]) -> Node:
    """A binary tree over (box, entries) leaves, split along the axis on which they spread most.

    Every node has the entries that `bounded` gives for its box.
    """
    boxes = [box for box, _ in leaves]
    node = bounded(union(boxes))
    if len(leaves) == 1:
        return node | leaves[0][1]
    centres = np.mean(boxes, axis=1)
    halves = np.array_split(np.argsort(centres[:, np.ptp(centres, axis=0).argmax()], kind="stable"), 2)
    return node | {"children": [tree([leaves[at] for at in half], bounded) for half in halves]}


class LeafWriter(ABC):
    """Collects chunks in a `staging` folder, until `finish` moves them beside their index."""

    def __init__(self, staging: Path, levels: int) -> None:
        self.counts = [0] * levels  # of Gaussians, by level
        self.size = 0  # bytes, with the index once it is written
        self._staging = staging
        self._folders: set[str] = set()

    @abstractmethod
    def add_leaf(self, levels: Sequence[Chunk]) -> None:
        """Add one part of the scene, with a chunk for each level, finest first."""

    @abstractmethod
    def set_environment(self, chunk: Chunk) -> None:
        """Set the Gaussians that are drawn at every level and distance, such as the sky."""

    @abstractmethod
    def _index(self) -> Node:
        """Store every chunk, and return the index that names them."""

    def _hold(self, stem: str, data: bytes) -> None:
        """Keep a packed chunk on disk until the SH degree of all is known."""
        self._staging.mkdir(exist_ok=True)
        (self._staging / stem).write_bytes(data)

    def _held(self, stem: str) -> bytes:
        data = (self._staging / stem).read_bytes()
        (self._staging / stem).unlink()
        return data

    def _store(self, stem: str, files: Mapping[str, bytes]) -> str:
        """Write a chunk's files, and return the name of their folder."""
        folder = f"{stem}_{hashlib.blake2s(b''.join(files.values()), digest_size=HASH_BYTES).hexdigest()}"
        for name, data in files.items():
            with atomic_write(self._staging / folder / name) as file:
                self.size += file.write(data)
        self._folders.add(folder)
        return folder

    def finish(self, path: Path) -> None:
        """Move the chunks beside `path`, write the index, and only then remove the older model's chunks."""
        if not any(self.counts):
            raise UserError(f"There are no Gaussians to write to {path}.")
        index = json.dumps(self._index(), separators=(",", ":"), allow_nan=False)
        folder, old = path.parent, _chunk_folders(path)
        try:
            for name in self._folders:
                if (folder / name).is_dir():  # the same content, unless damaged; the older index may need it
                    for file in (self._staging / name).iterdir():
                        put_in_place(file, folder / name / file.name)
                else:
                    (self._staging / name).rename(folder / name)
            write_text(path, index)
        except Exception:
            remove(*(_chunk_folders(path) - old))
            raise
        remove(*(old - {folder / name for name in self._folders}))
        self.size += len(index)


def _chunk_folders(index: Path) -> set[Path]:
    """The chunks that this module has written beside `index`. A user's folder may have such a name too."""
    named = (path for path in index.parent.iterdir() if _CHUNK_FOLDER.fullmatch(path.name) and path.is_dir())
    own = _CHUNK_FILES[index.name]
    return {path for path in named if all(own.fullmatch(file.name) for file in path.iterdir())}


@contextmanager
def claim_model(
    path: Path, may_replace: bool = True, when_complete: Callable[[Path], None] | None = None, wait: float = 0
) -> Iterator[None]:
    """`claim` for a model of any format. To replace an index is also to replace its chunks."""
    with claim(path, may_replace, when_complete, wait):
        chunks = _chunk_folders(path) if path.name in _CHUNK_FILES else ()
        with to_be_replaced(*chunks):
            yield


def even_leaves(pieces: Pieces) -> Iterator[Piece]:
    """A finite model, cut evenly along its Morton order."""
    count, extremes = pieces.survey.count, pieces.survey.corners.means

    def keyed(piece: Piece) -> np.ndarray:
        columns = piece.tensors()
        return records(key=quantise.morton_keys(columns["means"], extremes), **columns)

    leaves = -(-count // LEAF_ROWS)
    for rows in batched(pieces.in_order(keyed), -(-count // leaves)) if count else ():
        columns: dict = {name: rows[name].copy() for name in pieces.like.tensors()}
        yield replace(pieces.like, **columns)
