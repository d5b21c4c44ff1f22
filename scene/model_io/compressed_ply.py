"""PlayCanvas's compressed PLY: values as fractions of the bounds of a chunk of neighbours."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import torch

from splatmerge.scene.gaussians import SH_C0, Gaussians
from splatmerge.scene.model_io import ply, ply_header, quantise
from splatmerge.scene.model_io import ply_container as container
from splatmerge.scene.model_io.limits import check_count, damaged
from splatmerge.scene.model_io.ply_container import Element, Header

CHUNK = 256  # Gaussians that share bounds
MORTON_BITS = quantise.MORTON_BITS
LOG_SCALE_LIMIT = 20.0  # PlayCanvas keeps the bounds of log-scales within ± this
REST_LIMIT = 4.0  # a byte spans ± this in the higher SH bands

_VECTOR_BITS = (11, 10, 11)
_ROTATION_BITS = (2, 10, 10, 10)
_COLOUR_BITS = (8, 8, 8, 8)
_PACKED = ["packed_position", "packed_rotation", "packed_scale", "packed_color"]
_POSITION_BOUNDS, _SCALE_BOUNDS, _COLOUR_BOUNDS = (
    [f"{end}_{axis}" for end in ("min", "max") for axis in axes]
    for axes in ("xyz", ("scale_x", "scale_y", "scale_z"), "rgb")
)


def matches(header: Header) -> bool:
    vertex = header.find("vertex")
    return vertex is not None and _PACKED[0] in vertex.properties


def _levels(bits: Sequence[int]) -> np.ndarray:
    return 2.0 ** np.array(bits) - 1


def _read_tables(file: BinaryIO, header: Header) -> dict[str, np.ndarray]:
    chunk, vertex, sh = (header.find(name) for name in ("chunk", "vertex", "sh"))
    if chunk is None or vertex is None:
        raise damaged("it has packed vertices but no chunks")
    check_count(vertex.count)
    ply.require(vertex, _PACKED)
    ply.require(chunk, _POSITION_BOUNDS + _SCALE_BOUNDS)
    if "min_r" in chunk.properties:  # early files have no colour bounds
        ply.require(chunk, _COLOUR_BOUNDS)
    if chunk.count != -(-vertex.count // CHUNK) or (sh is not None and sh.count != vertex.count):
        raise damaged("its chunk, vertex and sh counts disagree")
    if {vertex.properties[name] for name in _PACKED} != {"u4"} or (
        sh and set(sh.properties.values()) - {"u1"}
    ):
        raise damaged("its packed properties have the wrong types")
    return {
        element.name: np.concatenate(list(container.read_blocks(file, header, element)))
        for element in container.needed_elements(file, header, ["chunk", "vertex", "sh"])
    }


def _between_bounds(fractions: np.ndarray, chunks: np.ndarray, names: list[str]) -> np.ndarray:
    bounds = container.columns(chunks, names).repeat(CHUNK, axis=0)[: len(fractions)]
    return bounds[:, :3] * (1 - fractions) + bounds[:, 3:] * fractions


def read(file: BinaryIO, header: Header) -> Gaussians:
    """The model in a file whose header has just been read."""
    tables = _read_tables(file, header)
    chunks = tables["chunk"]
    packed = container.columns(tables["vertex"], _PACKED, np.uint32)
    count = len(packed) - quantise.zero_tail(packed, file, "are lost")
    check_count(count)
    position, rotation, scale, colour = packed[:count].T
    means, log_scales = (
        _between_bounds(quantise.unpack_bits(words, _VECTOR_BITS) / _levels(_VECTOR_BITS), chunks, names)
        for words, names in ((position, _POSITION_BOUNDS), (scale, _SCALE_BOUNDS))
    )
    fields = quantise.unpack_bits(rotation, _ROTATION_BITS)
    quats = quantise.restore_largest(fields[:, 0], (fields[:, 1:] / 1023 - 0.5) * np.sqrt(2))
    rgba = quantise.unpack_bits(colour, _COLOUR_BITS) / 255
    rgb = rgba[:, :3]
    if "min_r" in (chunks.dtype.names or ()):
        rgb = _between_bounds(rgb, chunks, _COLOUR_BOUNDS)
    sh = ((rgb - 0.5) / SH_C0).astype(np.float32)[:, None]
    if (element := header.find("sh")) and (names := ply.rest_names_by_coefficient(element)):
        values = ((np.arange(256, dtype=np.float32) + 0.5) / 128 - 1) * REST_LIMIT
        values[[0, -1]] = -REST_LIMIT, REST_LIMIT
        codes = container.columns(tables["sh"], names, np.uint8)
        rest = values[codes[:count]]
        rest[len(codes) - quantise.zero_tail(codes, file, "have no view-dependent colour") :] = 0
        sh = np.concatenate((sh, rest.reshape(len(sh), -1, 3)), axis=1)
    return quantise.from_arrays(means, log_scales, quats, rgba[:, 3], sh)


def _within_chunks(values: np.ndarray, bits: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's float32 bounds [C,6], and the levels [N,3] of values [N,3] between them."""
    starts = np.arange(0, len(values), CHUNK)
    exact = np.hstack((np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)))
    bounds, outwards = exact.astype(np.float32), np.repeat(np.array([-np.inf, np.inf], np.float32), 3)
    bounds = np.where((exact - bounds) * np.sign(outwards) > 0, np.nextafter(bounds, outwards), bounds)
    low, high = np.hsplit(bounds.astype(np.float64).repeat(CHUNK, axis=0)[: len(values)], 2)
    return bounds, np.rint((values - low) / np.where(high > low, high - low, 1) * _levels(bits))


def write(gaussians: Gaussians, file: BinaryIO, clip: bool) -> None:
    """Write a finite CPU model with unit quaternions, in Morton order."""
    gaussians = gaussians.select(torch.from_numpy(quantise.morton_order(gaussians.means.numpy())))
    ranges = quantise.Ranges("Compressed PLY", clip)
    log_scales = ranges.log_scales(gaussians, -LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)
    sh = ranges.sh(gaussians, np.inf, REST_LIMIT)
    position_bounds, position = _within_chunks(ranges.float_positions(gaussians), _VECTOR_BITS)
    scale_bounds, scale = _within_chunks(log_scales, _VECTOR_BITS)
    colour_bounds, rgb = _within_chunks(0.5 + SH_C0 * sh[:, 0], _COLOUR_BITS[:3])
    largest, others = quantise.drop_largest(gaussians.quats.numpy())
    rotation = np.column_stack((largest, np.rint((others / np.sqrt(2) + 0.5) * 1023).clip(0, 1023)))
    rgba = np.column_stack((rgb, quantise.to_bytes(255 * quantise.opacities(gaussians))))
    words = (
        quantise.pack_bits(position, _VECTOR_BITS),
        quantise.pack_bits(rotation, _ROTATION_BITS),
        quantise.pack_bits(scale, _VECTOR_BITS),
        quantise.pack_bits(rgba, _COLOUR_BITS),
    )
    bounds = np.hstack((position_bounds, scale_bounds, colour_bounds))
    tables = [
        ("chunk", _POSITION_BOUNDS + _SCALE_BOUNDS + _COLOUR_BOUNDS, "f4", bounds),
        ("vertex", _PACKED, "u4", np.column_stack(words)),
    ]
    if gaussians.sh_degree:
        rest = sh[:, 1:].transpose(0, 2, 1).reshape(len(sh), -1)
        levels = np.floor(128 * (rest / REST_LIMIT + 1)).clip(0, 255)
        tables.append(("sh", ply.rest_names(rest.shape[1]), "u1", levels))
    elements = [Element(name, len(rows), dict.fromkeys(names, code)) for name, names, code, rows in tables]
    file.write(container.encode_header(elements, gaussians.antialiased, ply_header.comments_of(gaussians)))
    for _, _, code, rows in tables:
        file.write(rows.astype("<" + code).tobytes())
