"""The reference's point_cloud.ply: one float per stored value."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import foreign, ply_columns, ply_header
from splatmerge.scene.model_io import ply_container as container
from splatmerge.scene.model_io.limits import check_count
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.model_io.ply_columns import DC, POSITION, ROTATION, SCALE
from splatmerge.scene.model_io.ply_columns import REST_COUNTS as REST_COUNTS
from splatmerge.scene.model_io.ply_columns import require as require
from splatmerge.scene.model_io.ply_columns import rest_names as rest_names
from splatmerge.scene.model_io.ply_columns import rest_names_by_coefficient as rest_names_by_coefficient
from splatmerge.scene.model_io.ply_container import Element, Header
from splatmerge.utils.log import log


def is_colourless(vertex: Element | None) -> bool:
    return vertex is not None and not ply_columns.has_colours(vertex)


def property_names(sh_degree: int) -> list[str]:
    """The reference's properties, in its order."""
    return [
        *POSITION,
        "nx",
        "ny",
        "nz",
        *DC,
        *rest_names(REST_COUNTS[sh_degree]),
        "opacity",
        *SCALE,
        *ROTATION,
    ]


def read(file: BinaryIO, header: Header) -> Gaussians:
    """The model in a file whose header has just been read. It is grey if the file has no colours."""
    vertex = header.find("vertex")
    if vertex is None:
        raise foreign.without_vertices([element.name for element in header.elements])
    layout = ply_columns.find_layout(vertex)
    check_count(vertex.count)
    for element in container.needed_elements(file, header, ["vertex"])[:-1]:
        for _ in container.read_blocks(file, header, element):
            pass
    groups = layout.groups
    all_floats = header.byte_order == "<" and set(vertex.properties.values()) == {"f4"}
    names = list(vertex.properties) if all_floats else [name for group in groups.values() for name in group]
    places = {key: np.array([names.index(name) for name in group]) for key, group in groups.items()}
    arrays = {key: np.empty((vertex.count, len(group)), np.float32) for key, group in groups.items()}
    if not all_floats:  # positions may have more digits than float32 holds
        arrays["means"] = np.empty((vertex.count, 3), np.float64)
        del places["means"]
    start = 0
    for rows in container.read_blocks(file, header, vertex):
        block = slice(start, start := start + len(rows))
        if all_floats:
            table = rows.view("<f4").reshape(len(rows), -1)
        else:
            table = container.columns(rows, names)
            arrays["means"][block] = container.columns(rows, groups["means"], np.float64)
        for key, columns in places.items():
            # The default mode would go through a buffer; no index is out of range.
            np.take(table, columns, axis=1, out=arrays[key][block], mode="clip")
    if layout.unread:
        log.warning(
            f"The properties {foreign.listed(layout.unread)} of {container.name_of(file)} are not read, "
            "and no output will have them."
        )
    return ply_columns.to_gaussians(arrays, layout, container.name_of(file))


def write(gaussians: Gaussians, file: BinaryIO, comments: Sequence[str] = ()) -> None:
    """Write a CPU model with the reference's properties. Positions are doubles only if they need to be."""
    names, positions = property_names(gaussians.sh_degree), user_positions(gaussians)
    code, rest = positions.dtype.str[1:], REST_COUNTS[gaussians.sh_degree]
    if code == "f8":
        log.info(
            "The model is far from the origin, so its positions are written as doubles. "
            "Viewers that read only floats cannot open such a file."
        )
    tables = ply_header.tables_of(gaussians)
    elements = [Element("vertex", len(gaussians), dict.fromkeys(names, "f4") | dict.fromkeys(POSITION, code))]
    elements += [Element(table.name, len(table.rows), dict(table.properties)) for table in tables]
    comments = [*ply_header.comments_of(gaussians), *comments]
    file.write(container.encode_header(elements, gaussians.antialiased, comments))
    arrays = {key: value.numpy() for key, value in gaussians.tensors().items()} | {"means": positions}
    row_type = np.dtype([("position", "<" + code, 3), ("others", "<f4", len(names) - 3)])
    buffer = np.zeros(container.BLOCK_BYTES // row_type.itemsize, row_type)
    for start in range(0, len(gaussians), len(buffer)):
        part = {key: array[start : start + len(buffer)] for key, array in arrays.items()}
        rows = buffer[: len(part["means"])]
        rows["position"], others = part["means"], rows["others"]
        others[:, 3:6] = part["sh"][:, 0]
        for channel in range(3):
            first = 6 + channel * (rest // 3)
            others[:, first : first + rest // 3] = part["sh"][:, 1:, channel]
        others[:, -8] = part["opacity_logits"]
        others[:, -7:-4] = part["log_scales"]
        others[:, -4:] = part["quats"]
        file.write(rows.data)
    for table in tables:
        file.write(table.data)
