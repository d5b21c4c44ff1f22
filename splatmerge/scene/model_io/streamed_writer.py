"""Writing PlayCanvas's streamed SOG a leaf at a time. Each level of a leaf is a loose SOG."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from splatmerge.scene.gaussians import Piece
from splatmerge.scene.model_io import quantise, sog, sog_reader, sog_writer, streamed
from splatmerge.scene.model_io.leaves import (
    ENVIRONMENT,
    Chunk,
    LeafWriter,
    Node,
    Overhead,
    bounding_box,
    claim_model,
    even_leaves,
    tree,
    union,
)
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.sog_writer import META
from splatmerge.scene.model_io.tally import Totals, defer_reports
from splatmerge.scene.model_io.wide import Subject
from splatmerge.utils.atomic import partial_beside
from splatmerge.utils.errors import UserError
from splatmerge.utils.version import VERSION


def _unbundled(bundle: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return {Path(name).name: archive.read(name) for name in archive.namelist()}


def loose_size(bundle: bytes) -> int:
    """The size in bytes of a .sog bundle once it is unpacked as a chunk.

    A chunk without the SH palette that the others have also gets one of zeros, of about 1.3 kB.
    """
    return sum(map(len, _unbundled(bundle).values()))


OVERHEAD = Overhead(200, 370, 80, loose_size)


class StreamedWriter(LeafWriter):
    """Collects the leaves of a streamed SOG. Get one from `write_streamed`."""

    def __init__(self, staging: Path, levels: int, clip: bool, version: int) -> None:
        super().__init__(staging, levels)
        self._clip, self._version = clip, version
        self._stems: list[str] = []  # of the leaves' chunks
        self._degrees: dict[str, int] = {}  # of every chunk
        self._leaves: list[tuple[np.ndarray, Node]] = []
        self._like: Piece | None = None
        self._totals = Totals(set())

    def add_leaf(self, levels: Sequence[Chunk | None]) -> None:
        """Add one part of the scene, with a chunk for each level, finest first. None leaves one empty."""
        if len(levels) != len(self.counts):
            raise ValueError(f"a leaf has {len(self.counts)} levels, not {len(levels)}")
        boxes: list[np.ndarray] = []
        runs = {}
        for level, chunk in enumerate(levels):
            if chunk is not None and len(chunk):
                pieces = self._stage(stem := f"{level}_{len(self._leaves)}", chunk)
                runs[str(level)] = {"file": len(self._stems), "offset": 0, "count": pieces.rows}
                self._stems.append(stem)
                self.counts[level] += pieces.rows
                boxes += pieces.each(bounding_box)
        if runs:
            self._leaves.append((union(boxes), {"lods": runs}))

    def set_environment(self, chunk: Chunk) -> None:
        if len(chunk):
            self._stage(ENVIRONMENT, chunk)

    def _stage(self, stem: str, chunk: Chunk) -> Pieces:
        """Save a chunk as a bundle in the staging folder. Returns its Gaussians as viewers decode them."""
        if isinstance(chunk, bytes):
            codes = sog_reader.read_bundle(io.BytesIO(chunk))
        else:
            ready = quantise.ready_to_round(chunk.in_numpy())
            with defer_reports() as notes:
                codes = sog.to_codes(ready, self._clip, self._version)
            self._totals.add(notes)
            chunk = sog_writer.to_bytes(codes, "quick")
        pieces = sog_reader.pieces_of(codes)
        if self._like is not None and sog_writer.kind_of(pieces.like) != sog_writer.kind_of(self._like):
            raise ValueError("some chunks are antialiased, or surfels, and some are not")
        self._like, self._degrees[stem] = pieces.like, pieces.like.sh_degree
        self._hold(stem, chunk)
        return pieces

    def _unpack(self, stem: str) -> str:
        """Unpack a staged chunk into a folder beside it, and return the path of its meta.json from there."""
        bundle, degree = self._held(stem), max(self._degrees.values())
        files = _unbundled(bundle)
        if self._degrees[stem] < degree:  # splat-transform reads only chunks of one degree
            files = sog_writer.with_sh_degree(files, sog_reader.read_bundle(io.BytesIO(bundle)), degree)
        return f"{self._store(stem, files)}/{META}"

    def _index(self) -> Node:
        assert self._like is not None
        self._totals.report()
        names = {stem: self._unpack(stem) for stem in self._degrees}
        return {
            "version": streamed.VERSION,
            "asset": {"generator": f"splatmerge {VERSION}"},
            "count": sum(self.counts),
            "counts": self.counts,
            "lodLevels": len(self.counts),
            **sog_writer.kind_of(self._like),
            **({"environment": names[ENVIRONMENT]} if ENVIRONMENT in names else {}),
            "filenames": [names[stem] for stem in self._stems],
            "tree": tree(
                self._leaves, lambda box: {"bound": {"min": box[0].tolist(), "max": box[1].tolist()}}
            ),
        }


@contextmanager
def write_streamed(
    path: Path, levels: int, *, clip: bool = False, sog_version: int = 2
) -> Iterator[StreamedWriter]:
    """Yield a writer for the index `path`, which is created or replaced only if the block succeeds."""
    if not streamed.is_streamed(path):
        raise UserError(f"Viewers open a streamed SOG only by the name {streamed.INDEX}, not {path.name}.")
    with claim_model(path), partial_beside(path) as staging:
        writer = StreamedWriter(staging, levels, clip, sog_version)
        yield writer
        writer.finish(path)


def write_as_leaves(pieces: Pieces, path: Path, clip: bool, sog_version: int) -> int:
    """Write a finite model as one level, cut evenly along its Morton order, and return the size in bytes.

    Far Gaussians get leaves of their own if they would take the subject's precision.
    """
    subject, parts = Subject.of(pieces), [pieces]
    if sog.crowds_out(subject, pieces.survey.corners):
        parts = [pieces.map(partial(subject.within, inside=inside)) for inside in (True, False)]
    with write_streamed(path, 1, clip=clip, sog_version=sog_version) as writer:
        for part in parts:
            for leaf in even_leaves(part):
                writer.add_leaf([leaf])
    return writer.size
