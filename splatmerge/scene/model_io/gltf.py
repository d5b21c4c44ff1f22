"""Gaussians in glTF, by KHR_gaussian_splatting. As in PlayCanvas's tools, a PLY's −y is glTF's up."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np

from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.scene.cameras import NO_SHIFT, Origin
from splatmerge.scene.gaussians import SH_C0, Gaussians, Piece, joined
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import gltf_container, gltf_scene, limits, quantise
from splatmerge.scene.model_io.activation import OPACITY_SLACK
from splatmerge.scene.model_io.comments import comments_of, parse_comments
from splatmerge.scene.model_io.gltf_container import Glb
from splatmerge.scene.model_io.gltf_scene import EXTENSION, LINEAR, SRGB
from splatmerge.scene.model_io.limits import FormatError, check_count, damaged, well_formed
from splatmerge.scene.model_io.origin import FAR_FOR_DOUBLES, FAR_FOR_FLOATS, split_origin
from splatmerge.scene.model_io.pieces import Pieces, spans
from splatmerge.scene.model_io.transform import FIT_DIRECTIONS, axes_matrix, transform_gaussians
from splatmerge.utils.geometry import fibonacci_sphere, principal_axes, quats_to_matrices
from splatmerge.utils.log import log
from splatmerge.utils.version import VERSION

STARTS = (gltf_container.MAGIC,)
HALF_TURN = np.diag([-1.0, -1.0, 1.0, 1.0])  # between a PLY's axes and glTF's, either way
UPRIGHT = axes_matrix("x,z,-y")  # a node's turn for a model whose z is up, as glTF's y is
EVEN_STRETCH = 1e-5  # a node's scales count as equal within this share: a few roundings of float32
BLOCK_ROWS = 1 << 14  # Gaussians whose colours are converted at once

SH_ATTRIBUTES = [
    f"{EXTENSION}:SH_DEGREE_{degree}_COEF_{n}" for degree in range(4) for n in range(2 * degree + 1)
]
_ROTATION, _SCALE, _OPACITY = (f"{EXTENSION}:{name}" for name in ("ROTATION", "SCALE", "OPACITY"))


def _to_srgb(sh: np.ndarray) -> np.ndarray:
    """The coefficients [N,K,3] that best give the sRGB encoding of the linear light in `sh`."""
    basis = sh_basis(fibonacci_sphere(FIT_DIRECTIONS).astype(np.float32), sh.shape[1])
    fit, blocks = np.linalg.pinv(basis), []
    for block in np.split(sh, range(BLOCK_ROWS, len(sh), BLOCK_ROWS)):
        light = (0.5 + basis @ block).clip(min=0)
        blocks.append(
            fit @ (np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055) - 0.5)
        )
    return np.concatenate(blocks)


def _rotated(gaussians: Piece, turn: np.ndarray, sign: int = 1, origin: Origin | None = None) -> Piece:
    """Rotate the model by `turn` [3,3]. A half turn gives other tools' quaternions; `sign` −1 undoes it."""
    turned = transform_gaussians(gaussians, np.column_stack((turn, np.zeros(3))), origin)
    if not np.array_equal(turn, HALF_TURN[:3, :3]):
        return turned
    # The product of (0, 0, 0, sign) and each quaternion.
    return replace(
        turned,
        quats=np.asfortranarray(gaussians.quats[:, ::-1]) * np.array([-sign, -sign, sign, sign], np.float32),
    )


def _degree(primitive: dict[str, Any]) -> int:
    return max([0, *(int(name.split("_")[-3]) for name in SH_ATTRIBUTES if name in primitive["attributes"])])


def _length(glb: Glb, primitive: dict[str, Any]) -> int:
    return glb.count(primitive.get("indices", primitive["attributes"].get("POSITION", 0)))


def _readers(glb: Glb, primitive: dict[str, Any]) -> list[Callable[[slice], np.ndarray]]:
    """A function that reads rows for each of a primitive's attributes. Indexed ones are read whole."""
    attributes, bands = primitive["attributes"], _degree(primitive) + 1
    widths = {"POSITION": 3, _SCALE: 3, _ROTATION: 4, _OPACITY: 1} | dict.fromkeys(
        SH_ATTRIBUTES[: bands**2], 3
    )
    if missing := [name for name in widths if name not in attributes]:
        raise damaged(f"its Gaussians lack {missing[0]}")
    readers = [glb.reader(attributes[name], width) for name, width in widths.items()]
    if len({glb.count(attributes[name]) for name in widths}) > 1:
        raise damaged("its attributes differ in length")
    rotations, count = readers[2], glb.count(attributes[_ROTATION])
    if not rotations(slice(count - 1, count)).any():  # of all attributes, only these are never zero
        quantise.zeroed_rows(rotations(slice(None)), glb.buffer.file, "are lost")
    if "indices" not in primitive:
        return readers
    rows = glb.reader(primitive["indices"], 1)(slice(None))[:, 0]
    return [reader(slice(None))[rows].__getitem__ for reader in readers]


def _decoded(columns: list[np.ndarray], primitive: dict[str, Any]) -> Piece:
    """Gaussians in a primitive's own coordinates, from rows of the attributes that `_readers` lists."""
    means, scales, xyzw, alphas, *sh = (np.asfortranarray(column, np.float32) for column in columns)
    if (scales < 0).any() or (np.abs(alphas - 0.5) > 0.5 + OPACITY_SLACK).any():
        raise FormatError(
            "has negative scales or opacities beyond 0 to 1: its writer stored logarithms or logits, "
            f"as a draft of {EXTENSION} allowed. Export it again with a newer tool, or as PLY."
        )
    quats, alphas = xyzw.T[[3, 0, 1, 2]].T, alphas[:, 0].clip(0, 1)
    colours = np.hstack(sh).reshape(len(means), -1, 3)
    gaussians = quantise.from_arrays(means, np.log(scales), quats, alphas, colours, NO_SHIFT)
    linear = primitive["extensions"][EXTENSION].get("colorSpace") == LINEAR
    return replace(gaussians, sh=_to_srgb(gaussians.sh)) if linear else gaussians


def _deformed(gaussians: Piece, linear: np.ndarray) -> Piece:
    """Apply any linear map [3,3] to the Gaussians' shapes, and its rotation alone to their colours."""
    left, stretch, right = np.linalg.svd(linear)
    if stretch[0] - stretch[2] <= EVEN_STRETCH * stretch[0]:
        gaussians = replace(gaussians, log_scales=gaussians.log_scales + float(np.log(stretch[1])))
    else:
        quats, log_scales = gaussians.quats.astype(np.float64), gaussians.log_scales.astype(np.float64)
        axes = quats_to_matrices(quats) * np.exp(log_scales)[:, None]
        log_scales, quats = principal_axes(right.T * stretch @ right @ axes)
        gaussians = replace(gaussians, log_scales=log_scales, quats=quats)
    return _rotated(gaussians, (left @ right).round(12), -1, NO_SHIFT)


def _scene(glb: Glb, file_bytes: int, to_ply: np.ndarray) -> Pieces:
    placed = gltf_scene.find_primitives(glb)
    claimed = sum(gltf_scene.row_count(glb, part.primitive) for part in placed)
    check_count(claimed)
    most_attributes = max(len(part.primitive["attributes"]) for part in placed)
    limits.check_expansion(file_bytes, claimed * 4 * 3 * most_attributes)
    starts = [0, *itertools.accumulate(_length(glb, part.primitive) for part in placed)]
    check_count(starts[-1])
    if any(f"{EXTENSION}:SH_DEGREE_4_COEF_0" in part.primitive["attributes"] for part in placed):
        log.warning("This glTF has SH degree 4, which was cut to 3.")
    if any(part.primitive["extensions"][EXTENSION].get("colorSpace") == LINEAR for part in placed):
        log.warning(
            "This glTF's colours are linear light. As sRGB, they blend a little darker where they overlap."
        )
    degree = max(_degree(part.primitive) for part in placed)
    far = FAR_FOR_DOUBLES if any(part.matrix[:3, 3].any() for part in placed) else FAR_FOR_FLOATS
    readers = lru_cache(2)(lambda index: _readers(glb, placed[index].primitive))

    @well_formed("glTF document")
    def decode(rows: slice, origin: Origin | None) -> Piece:
        tables, positions = [], []
        for index, own in spans(starts, rows):
            local = _decoded([reader(own) for reader in readers(index)], placed[index].primitive)
            linear, shift = np.hsplit((to_ply @ placed[index].matrix)[:3], [3])
            positions.append(local.means @ linear.T + shift.T)
            shaped = _deformed(local, linear)
            tables.append(shaped if shaped.sh_degree == degree else shaped.with_sh_degree(degree))
        whole = joined(tables)
        means, origin = split_origin(np.concatenate(positions), whole.log_scales, far, origin)
        return replace(whole, means=means, origin=origin)

    return Pieces.decoded(starts[-1], decode)


def open_pieces(file: BinaryIO) -> Pieces:
    """The Gaussians of every primitive in the default scene, each moved by its node's transform."""
    glb = gltf_container.open_glb(file)
    with well_formed("glTF document"):
        extras = glb.document["asset"].get("extras")
        extras = extras if isinstance(extras, dict) else {}
        to_ply = HALF_TURN @ UPRIGHT.T if extras.get("ply_up") == "z" else HALF_TURN
        pieces = _scene(glb, limits.size_of(file), to_ply)
    antialiased = extras.get("model") == "antialiased"
    comments, variance = parse_comments(extras.get("ply_comments"), antialiased)
    return pieces.map(
        lambda piece: replace(
            piece, antialiased=antialiased, filter_variance=variance, metadata=Metadata(comments)
        )
    )


def max_count(sh_degree: int) -> int:
    """The most Gaussians of this SH degree that fit a .glb file."""
    return gltf_container.MAX_FILE_BYTES // (4 * (12 + 3 * (sh_degree + 1) ** 2))


def _attributes(gaussians: Piece, origin: Origin) -> dict[str, np.ndarray]:
    """Each glTF attribute's array [N,C], in glTF's axes and with positions that count from `origin`."""
    turned = _rotated(gaussians, HALF_TURN[:3, :3], origin=origin)
    sh, alphas = turned.sh, quantise.opacities(turned)[:, None]
    colours = (0.5 + SH_C0 * sh[:, 0]).clip(0, 1)
    light = np.where(colours < 0.04045, colours / 12.92, ((colours + 0.055) / 1.055) ** 2.4)
    return {
        "POSITION": turned.means,
        "COLOR_0": quantise.to_bytes(255 * np.hstack((light, alphas))),  # for viewers that draw points
        **{name: sh[:, index] for index, name in enumerate(SH_ATTRIBUTES[: sh.shape[1]])},
        _OPACITY: alphas,
        _SCALE: np.exp(turned.log_scales),
        _ROTATION: np.roll(turned.quats, -1, axis=1),  # last, so that a tail of zeros is noticed
    }


def write(gaussians: Gaussians[Any] | Pieces, file: BinaryIO) -> None:
    """Write a finite model with unit quaternions. Its origin becomes the node's translation."""
    pieces = Pieces.of(gaussians)
    corners = pieces.survey.corners
    extras: dict[str, Any] = {"model": "antialiased"} if corners.antialiased else {}
    if comments := comments_of(corners):
        extras["ply_comments"] = comments  # they speak of the PLY's axes, which reading restores

    def bare(piece: Piece) -> Piece:
        return replace(piece, metadata=Metadata(), origin=NO_SHIFT)

    shift = _rotated(bare(pieces.sample()), HALF_TURN[:3, :3]).origin
    origin, extremes = HALF_TURN[:3, :3] @ corners.origin + shift, _attributes(bare(corners), shift)
    node: dict[str, Any] = {"translation": origin.tolist()} if origin.any() else {}
    if corners.metadata.up == (0, 0, 1):
        extras["ply_up"] = "z"  # so that reading undoes the turn
        node = {"matrix": np.column_stack((UPRIGHT[:, :3], UPRIGHT @ (*origin, 1))).T.ravel().tolist()}
    primitive = {
        "attributes": {name: index for index, name in enumerate(extremes)},
        "mode": 0,
        "extensions": {EXTENSION: {"kernel": "ellipse", "colorSpace": SRGB}},
    }
    document = {
        "asset": {"version": "2.0", "generator": f"splatmerge {VERSION}"}
        | ({"extras": extras} if extras else {}),
        "extensionsUsed": [EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0} | node],
        "meshes": [{"primitives": [primitive]}],
    }
    parts = pieces.each(lambda piece: _attributes(bare(piece), shift))
    gltf_container.write(file, document, pieces.survey.count, extremes, parts)
