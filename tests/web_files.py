"""SOG and glTF files as other programs write them, made without our writers."""

import io
import json
import struct
import zipfile

import numpy as np
from PIL import Image

SPLATS = "KHR_gaussian_splatting"
COMPONENTS = {"i1": 5120, "u1": 5121, "i2": 5122, "u2": 5123, "u4": 5125, "f4": 5126}


def image_bytes(pixels, kind="WEBP"):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file, kind, lossless=True, exact=True, method=0)
    return file.getvalue()


def write_sog_1(folder, degree):
    """A loose version 1 of 10 random Gaussians: its meta.json's path, and its pixels by file."""
    rng, rest = np.random.default_rng(0), (degree + 1) ** 2 - 1
    pixels = {name: rng.integers(0, 256, (3, 4, 4)) for name in ("l", "u", "s", "q", "c")}
    pixels["q"] = np.dstack((rng.integers(70, 190, (3, 4, 3)), rng.integers(252, 256, (3, 4))))
    meta = {
        "means": {"shape": [10, 3], "mins": [-1, 0, -2], "maxs": [1, 2, -1], "files": ["l.webp", "u.webp"]},
        "scales": {"mins": [-5, -6, -7], "maxs": [-1, -2, 0], "files": ["s.webp"]},
        "quats": {"encoding": "quaternion_packed", "files": ["q.webp"]},
        "sh0": {"mins": [-1, -2, 0, -4], "maxs": [1, 2, 1, 6], "files": ["c.webp"]},
    }
    if rest:
        pixels["p"] = rng.integers(0, 256, (5, 64 * rest, 3))
        pixels["i"] = np.dstack((rng.integers(0, 64, (3, 4)), rng.integers(0, 2, (3, 4)), np.full((3, 4), 9)))
        meta["shN"] = {"mins": -0.5, "maxs": 0.25, "files": ["p.webp", "i.webp"]}
    for name, values in pixels.items():
        (folder / f"{name}.webp").write_bytes(image_bytes(values))
    (folder / "meta.json").write_text(json.dumps(meta))
    return folder / "meta.json", pixels


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def glb_bytes(document, buffer):
    text = json.dumps(document).encode()
    chunks = [(b"JSON", text + b" " * (-len(text) % 4)), (b"BIN\0", buffer + bytes(-len(buffer) % 4))]
    body = b"".join(struct.pack("<I", len(data)) + kind + data for kind, data in chunks)
    return b"glTF" + struct.pack("<II", 2, 12 + len(body)) + body


def glb_parts(data):
    end = 20 + struct.unpack_from("<I", data, 12)[0]
    return json.loads(data[20:end]), data[end + 8 :]


def glb_columns(model):
    """The attributes of a model that is in glTF's axes already."""
    names = [f"SH_DEGREE_{band}_COEF_{n}" for band in range(4) for n in range(2 * band + 1)]
    columns = {
        "ROTATION": (model.quats / model.quats.norm(dim=1, keepdim=True))[:, [1, 2, 3, 0]],
        "SCALE": model.log_scales.exp(),
        "OPACITY": model.opacity_logits.sigmoid()[:, None],
        **dict(zip(names, model.sh.unbind(1), strict=False)),
    }
    return {"POSITION": model.means.numpy()} | {f"{SPLATS}:{k}": v.numpy() for k, v in columns.items()}


def interleaved_glb(meshes, nodes=({"mesh": 0},), normalized=(), **settings):
    """A document and buffer with a mesh for each dictionary of columns, whose rows share one view."""
    document = {"asset": {"version": "2.0"}, "extensionsUsed": [SPLATS], "nodes": list(nodes)}
    views, accessors, buffer, described = [], [], b"", []
    for columns in meshes:
        attributes, offset, blocks = {}, 0, []
        for name, rows in columns.items():
            attributes[name] = len(accessors)
            kind = {"componentType": COMPONENTS[rows.dtype.str[1:]], "normalized": name in normalized}
            shape = {"count": len(rows), "type": f"VEC{rows.shape[1]}".replace("VEC1", "SCALAR")}
            accessors.append({"bufferView": len(views), "byteOffset": offset} | kind | shape)
            block = np.ascontiguousarray(rows).view(np.uint8)
            blocks.append(np.pad(block, ((0, 0), (0, -block.shape[1] % 4))))
            offset += blocks[-1].shape[1]
        data = np.hstack(blocks).tobytes()
        views.append({"buffer": 0, "byteOffset": len(buffer), "byteLength": len(data), "byteStride": offset})
        buffer += data
        extension = {SPLATS: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"} | settings}
        described.append({"primitives": [{"attributes": attributes, "mode": 0, "extensions": extension}]})
    tables = {"meshes": described, "accessors": accessors, "bufferViews": views}
    return document | tables | {"buffers": [{"byteLength": len(buffer)}]}, buffer
