"""Writing SOG's codes as lossless WebP images and a meta.json, loose or bundled in a ZIP archive."""

import io
import json
import math
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, WebPImagePlugin  # noqa: F401 (or Pillow would load all its plugins to find this one)

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.comments import variance_comment
from splatmerge.scene.model_io.sog_codes import CODEBOOK_SIZE, MAX_PALETTE, Palette, SogCodes
from splatmerge.utils.errors import UserError
from splatmerge.utils.version import VERSION

META = "meta.json"
ENTRIES_PER_ROW = 64  # of the palette's image
MAX_SIDE = 16383  # WebP's own limit
MAX_BUNDLE_BYTES = (1 << 31) - 1  # beyond this zipfile writes Zip64, which PlayCanvas does not read
MAX_COUNT = 160_000_000  # Gaussians that fill a bundle at 13 bytes each, which is about the least
THREADED_COUNT = 1 << 23  # the images of more Gaussians are made in turn, as libwebp takes 30 bytes a pixel

# libwebp's method and quality. Both only set how long it searches; the pixels stay exact.
# "tiled" chooses code tables for tiles of 32 pixels, not of 8, which suits long runs of like Gaussians.
# Above quality 25 libwebp takes twice as long over such images, and makes them larger.
EFFORTS = {"quick": (1, 25), "usual": (4, 75), "tiled": (2, 25)}


def _grid(rows: np.ndarray, width: int) -> np.ndarray:
    """Rows [N,...] as a grid [H,W,...]. The last row is repeated to fill it, which costs next to nothing."""
    padding = [(0, -len(rows) % width)] + [(0, 0)] * (rows.ndim - 1)
    return np.pad(rows, padding, mode="edge").reshape(-1, width, *rows.shape[1:])


def images(codes: SogCodes, width: int | None = None) -> dict[str, np.ndarray]:
    """The pixels [H,W,3 or 4] of each image, by file name. They are about square, or `width` wide."""
    width = width or math.ceil(math.sqrt(len(codes)))
    if max(width, math.ceil(len(codes) / width)) > MAX_SIDE:
        raise UserError(f"SOG cannot hold {len(codes):,} Gaussians in images {width:,} pixels wide.")
    tables = {
        "means_l": codes.positions & 255,
        "means_u": codes.positions >> 8,
        "scales": codes.scales,
        "quats": codes.rotations,
        "sh0": np.column_stack((codes.colours, codes.opacities)),
    }
    if codes.palette:
        tables["shN_labels"] = codes.palette.labels.astype("<u4")[:, None].view(np.uint8)[:, :3]
    grids = {f"{name}.webp": _grid(rows.astype(np.uint8), width) for name, rows in tables.items()}
    if codes.palette:
        entries = _grid(codes.palette.entries.astype(np.uint8), ENTRIES_PER_ROW)
        grids["shN_centroids.webp"] = entries.reshape(len(entries), -1, 3)
    return grids


def webp(pixels: np.ndarray, effort: str = "usual") -> bytes:
    """A lossless image of uint8 pixels [H,W,3 or 4], which keeps the colours under alpha 0 too."""
    method, quality = EFFORTS[effort]
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "WEBP", lossless=True, exact=True, method=method, quality=quality)
    return file.getvalue()


def _codebook(values: np.ndarray) -> list[float]:
    """All 256 values, each in the fewest digits that give its float32 back."""
    padded = np.pad(values.astype(np.float32), (0, CODEBOOK_SIZE - len(values)), mode="edge")
    return [float(str(value)) or 0 for value in padded]


def _palette_meta(palette: Palette) -> dict[str, Any]:
    return {
        "count": len(palette.entries),
        "bands": math.isqrt(palette.entries.shape[1] + 1) - 1,
        "codebook": _codebook(palette.codebook),
        "files": ["shN_centroids.webp", "shN_labels.webp"],
    }


def _json(meta: dict[str, Any]) -> bytes:
    return json.dumps(meta, separators=(",", ":"), allow_nan=False).encode()


def _meta(codes: SogCodes) -> dict[str, Any]:
    low, high = codes.bounds.tolist()
    meta: dict[str, Any] = {
        "version": codes.version,
        "asset": {"generator": f"splatmerge {VERSION}"},
        "count": len(codes),
        "means": {"mins": low, "maxs": high, "files": ["means_l.webp", "means_u.webp"]},
        "scales": {"codebook": _codebook(codes.scale_codebook), "files": ["scales.webp"]},
        "quats": {"files": ["quats.webp"]},
        "sh0": {"codebook": _codebook(codes.colour_codebook), "files": ["sh0.webp"]},
    }
    if palette := codes.palette:
        if len(palette.entries) > MAX_PALETTE[codes.version]:
            raise ValueError(f"SOG version {codes.version} has no room for {len(palette.entries)} entries")
        meta["shN"] = _palette_meta(palette)
    meta |= kind_of(codes)
    if comments := [*codes.comments, *[variance_comment(codes.filter_variance)] * codes.antialiased]:
        meta["comments"] = comments
    return meta


def kind_of(model: SogCodes | Gaussians[Any]) -> dict[str, str]:
    """The "model" entry of a meta.json or an index, which marks surfels or antialiasing; or nothing."""
    kind = model.primitive.mark or ("antialiased" if model.antialiased else None)
    return {"model": kind} if kind else {}


def _used_only(codebook: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The codebook [256] with zeros, the shortest text, for the values that no code names."""
    used = np.bincount(codes.ravel(), minlength=CODEBOOK_SIZE) > 0
    return np.where(used, np.pad(codebook, (0, CODEBOOK_SIZE - len(codebook))), 0)


def to_files(
    codes: SogCodes, effort: str = "usual", width: int | None = None, chunk_degree: int | None = None
) -> dict[str, bytes]:
    """The contents of a loose SOG's files by name, in version 2 or 3. Equal codes give equal bytes.

    With `chunk_degree` they are as a streamed SOG of that SH degree will hold them, and short undeflated.
    """
    if codes.version not in MAX_PALETTE:
        raise UserError(f"Cannot write SOG version {codes.version}. Choose 2 or 3.")
    palette = codes.palette
    if chunk_degree is not None:
        codes = replace(
            codes,
            scale_codebook=_used_only(codes.scale_codebook, codes.scales),
            colour_codebook=_used_only(codes.colour_codebook, codes.colours),
            palette=palette and replace(palette, codebook=_used_only(palette.codebook, palette.entries)),
        )
    grids = images(codes, width)
    with ThreadPoolExecutor(len(grids) if len(codes) <= THREADED_COUNT else 1) as pool:
        files = dict(zip(grids, pool.map(lambda pixels: webp(pixels, effort), grids.values()), strict=True))
    files = {META: _json(_meta(codes))} | files
    if chunk_degree and (palette.entries.shape[1] if palette else 0) < (chunk_degree + 1) ** 2 - 1:
        return with_sh_degree(files, codes, chunk_degree)
    return files


def with_sh_degree(files: dict[str, bytes], codes: SogCodes, degree: int) -> dict[str, bytes]:
    """Raise the SH degree of the loose `files` of `codes` with zeros. Only the palette is encoded anew."""
    old = codes.palette or Palette(np.zeros(len(codes), np.uint8), np.zeros((1, 0, 3), np.uint8), np.zeros(1))
    codebook = _used_only(old.codebook, old.entries)
    room = ((0, 0), (0, (degree + 1) ** 2 - 1 - old.entries.shape[1]), (0, 0))
    zero = np.abs(codebook).argmin()  # or as near as 256 levels in use come
    palette = Palette(old.labels, np.pad(old.entries, room, constant_values=zero), codebook)
    meta = json.loads(files[META])
    width = Image.open(io.BytesIO(files[meta["means"]["files"][0]])).width
    meta["shN"], grids = _palette_meta(palette), images(replace(codes, palette=palette), width)
    return files | {META: _json(meta)} | {name: webp(grids[name]) for name in meta["shN"]["files"]}


def write_bundle(files: dict[str, bytes], file: BinaryIO, deflate: bool = True) -> None:
    """Write a .sog. Unless it is to `deflate` the description, it is a fixed size larger than its files."""
    if sum(map(len, files.values())) > MAX_BUNDLE_BYTES:
        raise UserError("SOG cannot hold this model in the 2 GiB that viewers read. Merge it further.")
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in files.items():
            method = zipfile.ZIP_DEFLATED if deflate and name == META else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(name), data, method, 9)


def to_bytes(
    codes: SogCodes, effort: str = "usual", width: int | None = None, chunk_degree: int | None = None
) -> bytes:
    """The bytes of a .sog bundle."""
    bundle = io.BytesIO()
    write_bundle(to_files(codes, effort, width, chunk_degree), bundle, deflate=chunk_degree is None)
    return bundle.getvalue()
