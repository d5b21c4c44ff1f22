"""A PLY file as a model: its rows, plain or compressed, and what its header says about them."""

from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import compressed_ply, field_files, folders, ply, ply_container
from splatmerge.scene.model_io.model import LoadedModel

STARTS = (b"ply\n", b"ply\r\n", b"\xef\xbb\xbfply")


def read(file: BinaryIO, path: Path) -> LoadedModel:
    header = ply_container.read_header(file)
    mark = ply_container.antialiasing_mark(header)
    gaussians = (compressed_ply if compressed_ply.matches(header) else ply).read(file, header)
    iteration = folders.saved_iteration(path.absolute())
    return LoadedModel(
        replace(gaussians, antialiased=bool(mark)),
        path,
        iteration=iteration,
        frame="unknown" if iteration is None else "dataset",
        antialiasing_recorded=mark is not None,
        colourless=ply.is_colourless(header.find("vertex")),
        field_mark=field_files.find_mark(header),
    )


def write(gaussians: Gaussians, file: BinaryIO) -> None:
    """Write a CPU model as a plain PLY."""
    ply.write(gaussians, file)
