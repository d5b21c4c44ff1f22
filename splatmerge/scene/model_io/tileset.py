"""Writing 3D Tiles as CesiumJS draws them: each tile is a .glb that holds an SPZ file.

A leaf is a chain of tiles, from its coarsest level to its finest, of which each replaces the one before.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy

from splatmerge.scene.gaussians import Piece
from splatmerge.scene.model_io import gltf_container, quantise, spz
from splatmerge.scene.model_io.gltf import HALF_TURN, SH_ATTRIBUTES, UPRIGHT
from splatmerge.scene.model_io.gltf_scene import EXTENSION, SRGB
from splatmerge.scene.model_io.leaves import (
    ENVIRONMENT,
    TILE,
    Chunk,
    LeafWriter,
    Node,
    Overhead,
    bounding_box,
    claim_model,
    tree,
    union,
)
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.utils.atomic import partial_beside
from splatmerge.utils.version import VERSION

COMPRESSION = f"{EXTENSION}_compression_spz_2"
CONTENT = "3DTILES_content_gltf"  # Cesium draws splats only if this requires both extensions
SPZ_OPTIONS = {"spz_version": 3, "spz_axes": "ply"}  # gzip, and not turned: the tile's node does that
TO_TILESET = UPRIGHT.T @ HALF_TURN  # from a PLY's axes, by way of glTF's, to a tileset's, whose z is up
DRAWN_DEVIATIONS = 3.0  # a tile's box holds all that is drawn of it
ERROR_QUANTILE = 0.95  # of the distances between two levels; the largest are those of a few strays
DECIMALS = 4  # of the lengths in the index, which are metres

_REQUIRED = {"extensionsUsed": [EXTENSION, COMPRESSION], "extensionsRequired": [EXTENSION, COMPRESSION]}
_FLOAT, _BYTE = 5126, 5121


class _Tile(NamedTuple):
    stem: str
    error: float


def _spz(model: Piece, clip: bool) -> bytes:
    file = io.BytesIO()
    spz.write(quantise.ready_to_round(model), file, clip, 3, "ply")
    return file.getvalue()


def _decoded(data: bytes) -> Piece:
    return spz.open_pieces(io.BytesIO(data)).held()


def as_glb(data: bytes) -> bytes:
    """The tile that holds an SPZ file with a PLY's axes."""
    model = _decoded(data)
    positions = user_positions(model)
    attributes: dict[str, Node] = {
        "POSITION": {"type": "VEC3", "min": positions.min(0).tolist(), "max": positions.max(0).tolist()},
        "COLOR_0": {"type": "VEC4", "componentType": _BYTE, "normalized": True},
        f"{EXTENSION}:SCALE": {"type": "VEC3"},
        f"{EXTENSION}:ROTATION": {"type": "VEC4"},
        # Cesium tells the degree by the number of these, and does not expect the constant term among them.
        **{name: {"type": "VEC3"} for name in SH_ATTRIBUTES[1 : model.sh.shape[1]]},
    }
    splats = {"kernel": "ellipse", "colorSpace": SRGB, "extensions": {COMPRESSION: {"bufferView": 0}}}
    indices = {name: index for index, name in enumerate(attributes)}
    document = {
        "asset": {"version": "2.0"},
        **_REQUIRED,
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "matrix": HALF_TURN.T.ravel().tolist()}],
        "meshes": [{"primitives": [{"attributes": indices, "mode": 0, "extensions": {EXTENSION: splats}}]}],
        "accessors": [{"componentType": _FLOAT, "count": len(model)} | own for own in attributes.values()],
        "bufferViews": [{"buffer": 0, "byteLength": len(data)}],
        "buffers": [{"byteLength": len(data)}],
    }
    padded = data + bytes(-len(data) % 4)
    return gltf_container.header(document, len(padded)) + padded


# A chunk's 300 are for its entry, and 150 more for the longer numbers in a real tile's glTF.
OVERHEAD = Overhead(1100, 250, 450, lambda data: len(as_glb(data)))


def geometric_error(coarse: Piece, finest: Piece) -> float:
    """The width of the detail that is lost if `coarse` is drawn in place of `finest`.

    Each of its Gaussians stands for the finer ones that are nearest to it, and blurs them into one.
    """
    gaps = scipy.spatial.KDTree(user_positions(coarse)).query(user_positions(finest))[0]
    return 2 * float(np.quantile(gaps, ERROR_QUANTILE))


def _volume(box: np.ndarray) -> Node:
    """A box [2,3] in a PLY's axes, as a tileset states it."""
    centre, halves = TO_TILESET[:3, :3] @ box.mean(0), np.abs(TO_TILESET[:3, :3]) @ (box[1] - box[0]) / 2
    numbers = np.append(centre, np.diag(halves + 10.0**-DECIMALS)).round(DECIMALS)
    return {"boundingVolume": {"box": numbers.tolist()}}


class TilesetWriter(LeafWriter):
    """Collects the leaves of a tileset. Get one from `write_tileset`."""

    def __init__(self, staging: Path, levels: int, to_earth: np.ndarray, clip: bool) -> None:
        super().__init__(staging, levels)
        self._to_earth, self._clip = to_earth, clip
        self._leaves: list[tuple[np.ndarray, list[_Tile]]] = []  # each with its levels, finest first
        self._degrees: dict[str, int] = {}

    def add_leaf(self, levels: Sequence[Chunk]) -> None:
        stems = [f"{level}_{len(self._leaves)}" for level in range(len(levels))]
        for level, count in enumerate(self._add(stems, levels)):
            self.counts[level] += count

    def set_environment(self, chunk: Chunk) -> None:
        self._add([ENVIRONMENT], [chunk])

    def _add(self, stems: Sequence[str], chunks: Sequence[Chunk]) -> list[int]:
        models = []
        for stem, chunk in zip(stems, chunks, strict=True):
            data = chunk if isinstance(chunk, bytes) else _spz(chunk.in_numpy(), self._clip)
            self._hold(stem, data)
            models.append(_decoded(data))
            self._degrees[stem] = models[-1].sh_degree
        errors = np.maximum.accumulate([0, *(geometric_error(model, models[0]) for model in models[1:])])
        box = union([bounding_box(model, DRAWN_DEVIATIONS) for model in models])
        self._leaves.append((box, list(map(_Tile, stems, errors.tolist()))))
        return [len(model) for model in models]

    def _chain(self, box: np.ndarray, tiles: Sequence[_Tile]) -> Node:
        """The coarsest of the `tiles`, with the finer ones below it."""
        *finer, (stem, error) = tiles
        data, degree = self._held(stem), max(self._degrees.values())
        if self._degrees[stem] < degree:  # Cesium draws all tiles with the degree of one
            data = _spz(_decoded(data).with_sh_degree(degree), clip=True)
        content = {"uri": f"{self._store(stem, {TILE: as_glb(data)})}/{TILE}"}
        # Only the finest may have no error, or a viewer would never look for it.
        error = max(round(error, DECIMALS), len(finer) * 10.0**-DECIMALS)
        tile = _volume(box) | {"geometricError": error, "content": content}
        return tile | {"children": [self._chain(box, finer)]} if finer else tile

    def _index(self) -> Node:
        # A node without content stands for drawing nothing, which is wrong by the size of the whole.
        whole = union([box for box, _ in self._leaves])
        size = round(float(np.linalg.norm(whole[1] - whole[0])), DECIMALS)
        leaves = [(box, self._chain(box, tiles)) for box, tiles in self._leaves]
        root = tree(leaves, lambda box: _volume(box) | {"geometricError": size})
        return {
            "asset": {"version": "1.1", "extras": {"generator": f"splatmerge {VERSION}"}},
            "extensionsUsed": [CONTENT],
            "extensions": {CONTENT: _REQUIRED},
            "geometricError": size,
            "root": {"transform": (self._to_earth @ TO_TILESET.T).T.ravel().tolist(), "refine": "REPLACE"}
            | root,
        }


@contextmanager
def write_tileset(
    path: Path, levels: int, to_earth: np.ndarray, clip: bool = False
) -> Iterator[TilesetWriter]:
    """Yield a writer for the index `path`. `to_earth` [4,4] leads to Earth-centred coordinates, in metres."""
    with claim_model(path), partial_beside(path) as staging:
        writer = TilesetWriter(staging, levels, to_earth, clip)
        yield writer
        writer.finish(path)
