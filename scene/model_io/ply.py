"""The reference's point_cloud.ply: one float per stored value."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import torch

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import foreign
from splatmerge.scene.model_io import ply_container as container
from splatmerge.scene.model_io.limits import FormatError, check_count
from splatmerge.scene.model_io.ply_container import Element, Header

REST_COUNTS = (0, 9, 24, 45, 72)  # f_rest properties at SH degree 0 to 4

_GEOMETRY = {
    "means": ["x", "y", "z"],
    "opacity_logits": ["opacity"],
    "log_scales": ["scale_0", "scale_1", "scale_2"],
    "quats": ["rot_0", "rot_1", "rot_2", "rot_3"],
}
_DC = ["f_dc_0", "f_dc_1", "f_dc_2"]


def rest_names(count: int) -> list[str]:
    """The properties of the higher SH bands in file order: all of red, then green, then blue."""
    return [f"f_rest_{index}" for index in range(count)]


def rest_names_by_coefficient(element: Element) -> list[str]:
    """The element's f_rest properties in the order of `sh[:, 1:].flatten(1)`."""
    count = sum(name.startswith("f_rest_") for name in element.properties)
    if count not in REST_COUNTS:
        raise FormatError(
            f"has {count} f_rest properties, where SH degrees 0 to 3 have 0, 9, 24 or 45. "
            "Export it again as a standard 3DGS PLY."
        )
    names = rest_names(count)
    require(element, names)
    return [names[channel * (count // 3) + index] for index in range(count // 3) for channel in range(3)]


def require(element: Element, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in element.properties]:
        raise FormatError(
            f"lacks the {element.name} properties {', '.join(missing)}. "
            "Export it again as a standard 3DGS PLY."
        )


def is_colourless(vertex: Element | None) -> bool:
    return vertex is not None and not vertex.properties.keys() & {*_DC, "red", "packed_color"}


def _layout(vertex: Element) -> dict[str, list[str]]:
    """The properties of each field of Gaussians. Other kinds of model are told apart here."""
    names = vertex.properties.keys()
    if not names & {"scale_0", "rot_0", "f_dc_0"}:
        raise foreign.point_cloud()
    if {"scale_0", "scale_1"} <= names and "scale_2" not in names:
        raise foreign.surfels()
    require(vertex, [name for group in _GEOMETRY.values() for name in group])
    if is_colourless(vertex):
        return _GEOMETRY
    require(vertex, _DC)
    return {**_GEOMETRY, "sh": _DC + rest_names_by_coefficient(vertex)}


def read(file: BinaryIO, header: Header) -> Gaussians:
    """The model in a file whose header has just been read. It is grey if the file has no colours."""
    vertex = header.find("vertex")
    if vertex is None:
        raise foreign.point_cloud()
    layout = _layout(vertex)
    check_count(vertex.count)
    for element in container.needed_elements(file, header, ["vertex"])[:-1]:
        for _ in container.read_blocks(file, header, element):
            pass
    all_floats = header.byte_order == "<" and set(vertex.properties.values()) == {"f4"}
    names = list(vertex.properties) if all_floats else [name for group in layout.values() for name in group]
    places = {key: np.array([names.index(name) for name in group]) for key, group in layout.items()}
    arrays = {key: np.empty((vertex.count, len(group)), np.float32) for key, group in layout.items()}
    start = 0
    for rows in container.read_blocks(file, header, vertex):
        table = rows.view("<f4").reshape(len(rows), -1) if all_floats else container.columns(rows, names)
        for key, array in arrays.items():
            # The default mode would go through a buffer; no index is out of range.
            np.take(table, places[key], axis=1, out=array[start : start + len(rows)], mode="clip")
        start += len(rows)
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    return Gaussians(
        tensors["means"],
        tensors["log_scales"],
        tensors["quats"],
        tensors["opacity_logits"][:, 0],
        tensors["sh"].unflatten(1, (-1, 3)) if "sh" in tensors else torch.zeros(vertex.count, 1, 3),
    )


def write(gaussians: Gaussians, file: BinaryIO, comments: Sequence[str] = ()) -> None:
    """Write a CPU model with the reference's properties, in its order."""
    rest = 3 * (gaussians.sh.shape[1] - 1)
    names = [*_GEOMETRY["means"], "nx", "ny", "nz", *_DC, *rest_names(rest)]
    names += [*_GEOMETRY["opacity_logits"], *_GEOMETRY["log_scales"], *_GEOMETRY["quats"]]
    vertex = Element("vertex", len(gaussians), dict.fromkeys(names, "f4"))
    file.write(container.encode_header([vertex], gaussians.antialiased, comments))
    arrays = {key: value.numpy() for key, value in gaussians.tensors().items()}
    buffer = np.zeros((container.BLOCK_BYTES // (4 * len(names)), len(names)), "<f4")
    for start in range(0, len(gaussians), len(buffer)):
        part = {key: array[start : start + len(buffer)] for key, array in arrays.items()}
        table = buffer[: len(part["means"])]
        table[:, :3] = part["means"]
        table[:, 6:9] = part["sh"][:, 0]
        for channel in range(3):
            first = 9 + channel * (rest // 3)
            table[:, first : first + rest // 3] = part["sh"][:, 1:, channel]
        table[:, -8] = part["opacity_logits"]
        table[:, -7:-4] = part["log_scales"]
        table[:, -4:] = part["quats"]
        file.write(table.data)
