"""Damaged scene files load or raise UserError, quickly and in little memory."""

import json
import random
import struct
import tracemalloc

import numpy as np
import pytest
import torch

from splatmerge.scene import json_fields
from splatmerge.scene.camera_json import read_cameras_json, write_cameras_json
from splatmerge.scene.datasets import colmap_text
from splatmerge.utils.errors import UserError
from tests.captures import Intrinsics, load, numbered, pixels, png, save, write_colmap, write_nerfstudio

PLY = (
    "ply\nformat {} 1.0\nelement vertex {}\n"
    + "".join(f"property float {a}\n" for a in "xyz")
    + "end_header\n"
)
BINARY_FILES = [f"sparse/0/{part}.bin" for part in ("cameras", "images", "points3D")]
TEXT_FILES = [name.replace(".bin", ".txt") for name in BINARY_FILES]
SPLICES = [b"\xff" * 8, b"\0" * 8, b"nan", b"-", b"1e999", b"9" * 30, b"\n", b" ", b'"', b"[", b"/", b".."]
ODD_VALUES = [
    None,
    True,
    "",
    "x",
    "\0",
    "/",
    "\ud800",
    "a" * 5000,
    -1,
    0,
    1e308,
    10**400,
    [],
    [[]],
    [1, "a"],
    {},
    {"a": 1},
]


def write_scene(root, file):
    if file.startswith("sparse"):
        lens = Intrinsics("OPENCV", params=(30.0, 31.0, 12.5, 7.25, 0.1, 0.01, 0.001, 0.002))
        write_colmap(root, numbered(2), [lens], text=file.endswith(".txt"))
    else:
        write_nerfstudio(
            root, numbered(2), k1=0.1, ply_file_path="ascii.ply" if "ascii" in file else "binary.ply"
        )
        (root / "ascii.ply").write_text(PLY.format("ascii", 2) + "1 2 3\n4 5 6\n")
        (root / "binary.ply").write_bytes(PLY.format("binary_little_endian", 2).encode() + bytes(range(24)))
        save(root / "images/0001.png", pixels(1), format="JPEG")
    return root / file


def use(root):
    dataset = load(root)
    for index, camera in enumerate(dataset.train.cameras):
        assert np.isfinite([*camera.world_to_camera.flat, camera.fx, camera.fy, camera.cx, camera.cy]).all()
        assert dataset.train.image(index).shape[:2] == (camera.height, camera.width)
    assert torch.cat(dataset.seed_points()).isfinite().all()


def is_refused(action, *arguments):
    try:
        action(*arguments)
    except UserError:
        return True
    return False


def mutate(data, generator):
    start = generator.randrange(len(data))
    splice = generator.choice([generator.choice(SPLICES), generator.randbytes(1), b""])
    return data[:start] + splice + data[start + generator.choice([len(splice), 0, 1, 7]) :]


@pytest.mark.parametrize("file", [*BINARY_FILES, "transforms.json", "binary.ply"])
def test_every_truncation_is_refused(tmp_path, file):
    path = write_scene(tmp_path, file)
    data = path.read_bytes()
    for length in range(0, len(data), 3):
        path.write_bytes(data[:length])
        with pytest.raises(UserError, match=path.name):
            load(tmp_path).seed_points()


@pytest.mark.parametrize("file", TEXT_FILES[1:])
def test_text_cut_mid_line_is_refused(tmp_path, file):
    path = write_scene(tmp_path, file)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:2]) + lines[2][:-3])
    with pytest.raises(UserError, match="truncated"):
        use(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        *[(file, lambda data: struct.pack("<Q", 5 * 10**9) + data[8:]) for file in BINARY_FILES],
        ("sparse/0/images.bin", lambda data: data[:81] + struct.pack("<Q", 2**63) + data[89:]),
        ("sparse/0/points3D.bin", lambda data: data[:51] + struct.pack("<Q", 2**63) + data[59:]),
        ("ascii.ply", lambda data: data.replace(b"vertex 2", b"vertex 5000000000")),
        ("binary.ply", lambda data: data.replace(b"vertex 2", b"vertex 5000000000")),
        ("images/0000.png", lambda data: png(60_000, 40_000, 8, 2, b"")),
        ("transforms.json", lambda data: b"[" * 100_000),
    ],
)
def test_huge_claims_are_refused_in_little_memory(tmp_path, file, damage):
    path = write_scene(tmp_path, file)
    use(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=path.name):
            use(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(json_fields, "MAX_JSON_BYTES", 100)
    monkeypatch.setattr(colmap_text, "MAX_LINE_LENGTH", 100)
    with pytest.raises(UserError, match="too large"):
        load(write_nerfstudio(tmp_path / "a"))
    with pytest.raises(UserError, match="has a line over"):
        load(write_colmap(tmp_path / "b", text=True))


@pytest.mark.parametrize(
    "file",
    [
        *BINARY_FILES,
        *TEXT_FILES,
        "transforms.json",
        "ascii.ply",
        "binary.ply",
        "images/0000.png",
        "images/0001.png",
    ],
)
def test_fuzzed_bytes(tmp_path, file):
    path = write_scene(tmp_path, file)
    use(tmp_path)
    data, generator, refused = path.read_bytes(), random.Random(file), 0
    for _ in range(60):
        path.write_bytes(mutate(data, generator))
        refused += is_refused(use, tmp_path)
    assert refused > 0


def test_odd_values_in_transforms(tmp_path):
    path = write_scene(tmp_path, "transforms.json")
    scene = json.loads(path.read_text())
    first, second = scene["frames"]
    shared = [*scene, "applied_transform", "camera_model", "distortion_params", "train_filenames"]
    refused = 0
    for value in ODD_VALUES:
        variants = [{**scene, key: value} for key in shared]
        variants += [{**scene, "frames": [{**first, key: value}, second]} for key in (*first, "mask_path")]
        for variant in variants:
            path.write_text(json.dumps(variant))
            refused += is_refused(load, tmp_path)
    assert refused > 100


def test_fuzzed_cameras_json(tmp_path):
    path = tmp_path / "cameras.json"
    write_cameras_json(path, load(write_colmap(tmp_path)).train.cameras)
    data, generator = path.read_bytes(), random.Random(0)
    entry = json.loads(data)[0]
    variants = [mutate(data, generator) for _ in range(200)]
    variants += [json.dumps([{**entry, key: value}]).encode() for key in entry for value in ODD_VALUES]
    refused = 0
    for variant in variants:
        path.write_bytes(variant)
        refused += is_refused(read_cameras_json, path)
    assert 0 < refused < len(variants)
