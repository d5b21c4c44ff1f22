"""Gaussians in glTF, by KHR_gaussian_splatting. As in PlayCanvas's tools, a PLY's −y is glTF's up."""

from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from splatmerge.scene.cameras import NO_SHIFT
from splatmerge.scene.gaussians import SH_C0, Gaussians
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import gltf_container, gltf_scene, quantise
from splatmerge.scene.model_io.comments import parse_comments
from splatmerge.scene.model_io.compact import OPACITY_SLACK, principal_axes
from splatmerge.scene.model_io.gltf_container import Glb
from splatmerge.scene.model_io.gltf_scene import EXTENSION, LINEAR, SRGB
from splatmerge.scene.model_io.limits import FormatError, check_count, check_expansion, damaged, size_of
from splatmerge.scene.model_io.origin import FAR_FOR_DOUBLES, FAR_FOR_FLOATS, split_origin
from splatmerge.scene.model_io.ply_header import comments_of
from splatmerge.scene.model_io.transform import FIT_DIRECTIONS, transform_gaussians
from splatmerge.submodules.rasterizer.projection import sh_basis
from splatmerge.utils.geometry import fibonacci_sphere, multiply_quats, quats_to_matrices
from splatmerge.utils.log import log
from splatmerge.utils.version import VERSION

HALF_TURN = np.diag([-1.0, -1.0, 1.0, 1.0])  # between a PLY's axes and glTF's, either way
EVEN_STRETCH = 1e-5  # a node's scales count as equal within this share: a few roundings of float32
BLOCK_ROWS = 1 << 14  # whose colours are converted at once

_SH = [f"{EXTENSION}:SH_DEGREE_{degree}_COEF_{n}" for degree in range(4) for n in range(2 * degree + 1)]
_ROTATION, _SCALE, _OPACITY = (f"{EXTENSION}:{name}" for name in ("ROTATION", "SCALE", "OPACITY"))


def _to_srgb(sh: Tensor) -> Tensor:
    """The coefficients [N,K,3] that best give the sRGB encoding of the linear light in `sh`."""
    basis = sh_basis(torch.from_numpy(fibonacci_sphere(FIT_DIRECTIONS)).float(), sh.shape[1])
    fit, blocks = torch.linalg.pinv(basis), []
    for block in sh.split(BLOCK_ROWS):
        light = (0.5 + basis @ block).clamp(min=0)
        blocks.append(
            fit @ (torch.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055) - 0.5)
        )
    return torch.cat(blocks)


def _turned(gaussians: Gaussians, turn: np.ndarray, sign: int = 1) -> Gaussians:
    """The model turned by [3,3]. Half a turn gives other tools' quaternions; `sign` −1 undoes it."""
    turned = transform_gaussians(gaussians, np.column_stack((turn, np.zeros(3))))
    if not np.array_equal(turn, HALF_TURN[:3, :3]):
        return turned
    return replace(turned, quats=multiply_quats(torch.tensor([0.0, 0, 0, sign]), gaussians.quats))


def _primitive(glb: Glb, primitive: dict[str, Any]) -> Gaussians:
    """A primitive's Gaussians, in its own coordinates."""
    attributes = primitive["attributes"]
    bands = max([1, *(int(name.split("_")[-3]) + 1 for name in _SH if name in attributes)])
    widths = {"POSITION": 3, _SCALE: 3, _ROTATION: 4, _OPACITY: 1} | dict.fromkeys(_SH[: bands**2], 3)
    if missing := [name for name in widths if name not in attributes]:
        raise damaged(f"its Gaussians lack {missing[0]}")
    if f"{EXTENSION}:SH_DEGREE_4_COEF_0" in attributes:
        log.warning("This glTF has SH degree 4, which was cut to 3.")
    columns = [glb.values(attributes[name], width) for name, width in widths.items()]
    if len({len(column) for column in columns}) > 1:
        raise damaged("its attributes differ in length")
    if "indices" in primitive:
        rows = glb.values(primitive["indices"], 1)[:, 0]
        columns = [column[rows] for column in columns]
    means, scales, xyzw, alphas, *sh = (column.astype(np.float32) for column in columns)
    if (scales < 0).any() or (np.abs(alphas - 0.5) > 0.5 + OPACITY_SLACK).any():
        raise FormatError(
            "has negative scales or opacities beyond 0 to 1: its writer stored logarithms or logits, "
            f"as a draft of {EXTENSION} allowed. Export it again with a newer tool, or as PLY."
        )
    quats, alphas = np.roll(xyzw, 1, axis=1), alphas[:, 0].clip(0, 1)
    gaussians = quantise.from_arrays(means, np.log(scales), quats, alphas, np.stack(sh, axis=1), NO_SHIFT)
    linear = primitive["extensions"][EXTENSION].get("colorSpace") == LINEAR
    return replace(gaussians, sh=_to_srgb(gaussians.sh)) if linear else gaussians


def _shaped(gaussians: Gaussians, linear: np.ndarray) -> Gaussians:
    """The shapes and colours after any map [3,3]. Colours follow its rotation alone."""
    left, stretch, right = np.linalg.svd(linear)
    if stretch[0] - stretch[2] <= EVEN_STRETCH * stretch[0]:
        gaussians = replace(gaussians, log_scales=gaussians.log_scales + float(np.log(stretch[1])))
    else:
        axes = quats_to_matrices(gaussians.quats.double()) * gaussians.log_scales.double().exp()[:, None]
        log_scales, quats = principal_axes(torch.from_numpy(right.T * stretch @ right) @ axes)
        gaussians = replace(gaussians, log_scales=log_scales, quats=quats)
    return _turned(gaussians, (left @ right).round(12), -1)


def _scene(glb: Glb, file_bytes: int) -> Gaussians:
    placed = gltf_scene.find_primitives(glb)
    count = sum(gltf_scene.row_count(glb, part.primitive) for part in placed)
    check_count(count)
    check_expansion(file_bytes, count * 4 * 3 * max(len(part.primitive["attributes"]) for part in placed))
    parts, positions = [], []
    for primitive, matrix in placed:
        local, (linear, shift) = _primitive(glb, primitive), np.hsplit((HALF_TURN @ matrix)[:3], [3])
        positions.append(local.means.numpy() @ linear.T + shift.T)
        parts.append(_shaped(local, linear))
    if any(part.primitive["extensions"][EXTENSION].get("colorSpace") == LINEAR for part in placed):
        log.warning(
            "This glTF's colours are linear light. As sRGB, they blend a little darker where they overlap."
        )
    degree = max(part.sh_degree for part in parts)
    tables = [part.with_sh_degree(degree).tensors() for part in parts]
    joined: dict = {name: torch.cat([table[name] for table in tables]) for name in tables[0]}
    far = FAR_FOR_DOUBLES if any(part.matrix[:3, 3].any() for part in placed) else FAR_FOR_FLOATS
    joined["means"], origin = split_origin(np.concatenate(positions), joined["log_scales"], far)
    return Gaussians(**joined, origin=origin)


def read(file: BinaryIO) -> Gaussians:
    """Every primitive of the default scene, where its node puts it."""
    glb = gltf_container.read(file)
    try:
        gaussians, extras = _scene(glb, size_of(file)), glb.document["asset"].get("extras")
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise damaged(f"its glTF document does not hold together ({error!r:.80})") from error
    extras = extras if isinstance(extras, dict) else {}
    antialiased = extras.get("model") == "antialiased"
    comments, variance = parse_comments(extras.get("ply_comments"), antialiased)
    return replace(gaussians, antialiased=antialiased, filter_variance=variance, metadata=Metadata(comments))


def write(gaussians: Gaussians, file: BinaryIO) -> None:
    """Write a finite CPU model with unit quaternions. Its origin becomes the node's translation."""
    extras: dict[str, Any] = {"model": "antialiased"} if gaussians.antialiased else {}
    if comments := comments_of(gaussians):
        extras["ply_comments"] = comments  # they speak of the PLY's axes, which reading restores
    if gaussians.metadata.up == (0, 0, 1):
        log.warning(
            "This model's z is up, so glTF viewers will show it tipped over. Export it with --axes x,-z,y."
        )
    turned = _turned(replace(gaussians, metadata=Metadata(), origin=NO_SHIFT), HALF_TURN[:3, :3])
    origin = HALF_TURN[:3, :3] @ gaussians.origin + turned.origin
    sh, alphas = turned.sh.numpy(), quantise.opacities(turned)[:, None]
    colours = (0.5 + SH_C0 * sh[:, 0]).clip(0, 1)
    light = np.where(colours < 0.04045, colours / 12.92, ((colours + 0.055) / 1.055) ** 2.4)
    arrays = {
        "POSITION": turned.means.numpy(),
        "COLOR_0": quantise.to_bytes(255 * np.hstack((light, alphas))),  # for viewers that draw points
        **{name: sh[:, index] for index, name in enumerate(_SH[: sh.shape[1]])},
        _OPACITY: alphas,
        _SCALE: turned.log_scales.exp().numpy(),
        _ROTATION: turned.quats.roll(-1, dims=1).numpy(),  # last, so that a tail of zeros is noticed
    }
    primitive = {
        "attributes": {name: index for index, name in enumerate(arrays)},
        "mode": 0,
        "extensions": {EXTENSION: {"kernel": "ellipse", "colorSpace": SRGB}},
    }
    document = {
        "asset": {"version": "2.0", "generator": f"splatmerge {VERSION}"}
        | ({"extras": extras} if extras else {}),
        "extensionsUsed": [EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0} | ({"translation": origin.tolist()} if origin.any() else {})],
        "meshes": [{"primitives": [primitive]}],
    }
    gltf_container.write(file, document, arrays)
