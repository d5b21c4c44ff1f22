"""Finding the Gaussians among a glTF's nodes, and refusing files that hold something else."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from splatmerge.scene.model_io.gltf_container import Glb
from splatmerge.scene.model_io.limits import FormatError, damaged, json_numbers
from splatmerge.utils.geometry import quats_to_matrices
from splatmerge.utils.log import log

EXTENSION = "KHR_gaussian_splatting"
SRGB, LINEAR = "srgb_rec709_display", "lin_rec709_display"
MAX_PRIMITIVES = 4096  # each takes milliseconds to move into place; real files have a handful

# The settings that are drawn as this project draws. The first of each is its default.
_SETTINGS = {"kernel": ("ellipse",), "colorSpace": (SRGB, LINEAR), "projection": ("perspective",)}
# Required extensions that change nothing about Gaussians, or that accessors already describe.
_HARMLESS = ("KHR_materials_", "KHR_texture_", "EXT_texture_", "KHR_lights_", "KHR_mesh_quantization")


class Placed(NamedTuple):
    primitive: dict[str, Any]
    matrix: np.ndarray  # [4,4] to the scene's coordinates


def _local_matrix(node: dict[str, Any]) -> np.ndarray:
    if "matrix" in node:
        return json_numbers(node["matrix"], (16,), "node's matrix").reshape(4, 4).T
    xyzw = json_numbers(node.get("rotation", (0, 0, 0, 1)), (4,), "node's rotation")
    if not xyzw.any():
        raise damaged("one of its nodes has a rotation of zeros")
    turn = quats_to_matrices(np.roll(xyzw, 1))
    matrix = np.eye(4)
    matrix[:3, :3] = turn * json_numbers(node.get("scale", (1, 1, 1)), (3,), "node's scale")
    matrix[:3, 3] = json_numbers(node.get("translation", (0, 0, 0)), (3,), "node's translation")
    return matrix


def _meshes(glb: Glb) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """The default scene's meshes, once for each node that shows them. A file without nodes has them all."""
    document, nodes = glb.document, glb.document.get("nodes")
    if not nodes:
        yield from ((mesh, np.eye(4)) for mesh in document.get("meshes", ()))
        return
    if document.get("scenes"):
        roots = glb.item("scenes", document.get("scene", 0)).get("nodes", [])
    else:
        roots = sorted({*range(len(nodes))} - {child for node in nodes for child in node.get("children", ())})
    pending, seen = [(index, np.eye(4)) for index in reversed(roots)], set()
    while pending:
        index, parent = pending.pop()
        if index in seen:
            raise damaged("its nodes do not form a tree")
        seen.add(index)
        node = glb.item("nodes", index)
        matrix = parent @ _local_matrix(node)
        pending += [(child, matrix) for child in reversed(node.get("children", ()))]
        if "EXT_mesh_gpu_instancing" in node.get("extensions", ()):
            raise _needs("EXT_mesh_gpu_instancing")
        if "mesh" in node:
            yield glb.item("meshes", node["mesh"]), matrix


def _needs(extension: str) -> FormatError:
    return FormatError(
        f"is a glTF that needs the extension {extension!r}, which is not read. Export it without."
    )


def _check_primitive(primitive: dict[str, Any]) -> None:
    settings = primitive["extensions"][EXTENSION]
    for key, known in _SETTINGS.items():
        if settings.get(key, known[0]) not in known:
            raise FormatError(
                f"is a glTF whose Gaussians have the {key} {settings[key]!r}; "
                f"{' and '.join(known)} can be read. Give a plain 3D Gaussian model."
            )
    if "KHR_draco_mesh_compression" in primitive["extensions"]:
        raise _needs("KHR_draco_mesh_compression")
    attributes = primitive["attributes"]
    if "COLOR_0" in attributes and f"{EXTENSION}:SH_DEGREE_0_COEF_0" not in attributes:
        raise FormatError(
            f"follows a draft of {EXTENSION}, with its colours in COLOR_0, which is not read. "
            "Export it again with a newer tool, or as PLY."
        )


def find_primitives(glb: Glb) -> list[Placed]:
    """The default scene's glTF primitives that hold Gaussians, each with its node's transform."""
    document = glb.document
    required = document.get("extensionsRequired", [])
    if spz := [name for name in [*document.get("extensionsUsed", ()), *required] if "spz" in name.lower()]:
        raise FormatError(
            f"is a glTF with SPZ compression ({spz[0]}), as in Cesium's 3D Tiles, which is not read. "
            "Give the SPZ or PLY that it was made from."
        )
    meshes = document.get("meshes", ())
    if not any(EXTENSION in part.get("extensions", ()) for mesh in meshes for part in mesh["primitives"]):
        raise FormatError(
            f"is a glTF of meshes or plain points: nothing in it has {EXTENSION}. Give a splat model."
        )
    for name in required:
        if name != EXTENSION and not name.startswith(_HARMLESS):
            raise _needs(name)
    shown = (Placed(part, matrix) for mesh, matrix in _meshes(glb) for part in mesh["primitives"])
    parts = list(itertools.islice(shown, MAX_PRIMITIVES + 1))
    if len(parts) > MAX_PRIMITIVES:
        raise FormatError(
            f"has over {MAX_PRIMITIVES:,} primitives, the limit. Join them, or split the scene."
        )
    found = [part for part in parts if EXTENSION in part.primitive.get("extensions", ())]
    for part in found:
        _check_primitive(part.primitive)
    if len(found) < len(parts):
        log.warning(
            f"{len(parts) - len(found):,} of this glTF's primitives are not Gaussians, and are dropped."
        )
    if document.get("animations"):
        log.warning("This glTF's animations are dropped.")
    return found


def row_count(glb: Glb, primitive: dict[str, Any]) -> int:
    """The most rows that one of a primitive's accessors claims."""
    indices = [*primitive["attributes"].values(), *([primitive["indices"]] if "indices" in primitive else [])]
    return max(map(glb.count, indices))
