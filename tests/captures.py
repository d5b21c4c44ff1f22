"""Tiny scenes on disk in each dataset format, written without the readers' code."""

import json
import struct
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from splatmerge.scene.datasets import load_dataset

CPU = torch.device("cpu")
MODEL_IDS = {"PINHOLE": 1, "SIMPLE_RADIAL": 2, "RADIAL": 3, "OPENCV": 4, "OPENCV_FISHEYE": 5, "FOV": 7}
POINTS = np.array([[0.5, -1.25, 2.0], [3.0, 0.25, -0.75], [-2.0, 1.5, 0.125]])
COLOURS = np.array([[255, 0, 10], [0, 128, 20], [30, 40, 50]])


@dataclass(frozen=True)
class Intrinsics:
    model: str = "PINHOLE"
    width: int = 24
    height: int = 16
    params: tuple = (30.0, 31.0, 12.5, 7.25)


PINHOLE = Intrinsics()


def load(source, **options):
    return load_dataset(source, **{"device": CPU, **options})


def names(photos):
    return [camera.name for camera in photos.cameras]


def numbered(count):
    return [f"{index:04d}.png" for index in range(count)]


def pose(index):
    """The world-to-camera matrix of the index-th photo."""
    random = np.random.default_rng(index)
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(random.normal(size=3)).as_matrix()
    matrix[:3, 3] = random.normal(size=3)
    return matrix


def pixels(index, width=24, height=16, channels=3):
    return np.random.default_rng(index).integers(0, 256, (height, width, channels), dtype=np.uint8)


def save(path, image, **options):
    """Write a PNG, whatever the suffix, so that pixels can be compared exactly."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(path, **{"format": "PNG", "compress_level": 1, **options})


def write_model(folder, photo_names, cameras=(PINHOLE,), text=False):
    """A COLMAP model whose photos take the cameras in turn. Ids have gaps; odd photos have keypoints."""
    folder.mkdir(parents=True, exist_ok=True)
    images = []
    for index, name in enumerate(photo_names):
        matrix = pose(index)
        x, y, z, w = Rotation.from_matrix(matrix[:3, :3]).as_quat().tolist()
        keypoints = [(1.5, 2.5, -1)] * (index % 2 * (index % 5 + 1))
        images.append(
            (3 * index + 2, [w, x, y, z, *matrix[:3, 3].tolist()], 7 + index % len(cameras), name, keypoints)
        )
    (_write_text if text else _write_binary)(folder, cameras, images)


def _write_binary(folder, cameras, images):
    def write(name, records):
        (folder / name).write_bytes(struct.pack("<Q", len(records)) + b"".join(records))

    write(
        "cameras.bin",
        [
            struct.pack(f"<IiQQ{len(c.params)}d", 7 + i, MODEL_IDS[c.model], c.width, c.height, *c.params)
            for i, c in enumerate(cameras)
        ],
    )
    write(
        "images.bin",
        [
            struct.pack("<I7dI", image_id, *values, camera)
            + name.encode(errors="surrogateescape")
            + struct.pack("<xQ", len(keypoints))
            + b"".join(struct.pack("<ddq", *keypoint) for keypoint in keypoints)
            for image_id, values, camera, name, keypoints in images
        ],
    )
    write(
        "points3D.bin",
        [struct.pack("<Q3d3BdQII", i, *POINTS[i], *COLOURS[i], 0.5, 1, 2, 0) for i in range(len(POINTS))],
    )


def _write_text(folder, cameras, images):
    def line(*values):
        return " ".join(map(str, values)) + "\n"

    def write(name, kind, records):
        text = f"# A list\n# Number of {kind}: {len(records)}\n" + "".join(records)
        (folder / name).write_bytes(text.encode(errors="surrogateescape"))

    write(
        "cameras.txt",
        "cameras",
        [line(7 + i, c.model, c.width, c.height, *c.params) for i, c in enumerate(cameras)],
    )
    write(
        "images.txt",
        "images",
        [
            line(image_id, *values, camera, name) + line(*(value for point in keypoints for value in point))
            for image_id, values, camera, name, keypoints in images
        ],
    )
    write("points3D.txt", "points", [line(i, *POINTS[i], *COLOURS[i], 0.5, 2, 0) for i in range(len(POINTS))])


def write_colmap(root, photo_names=None, cameras=(PINHOLE,), text=False, model="sparse/0"):
    photo_names = photo_names or numbered(3)
    write_model(root / model, photo_names, cameras, text)
    for index, name in enumerate(photo_names):
        camera = cameras[index % len(cameras)]
        save(root / "images" / name, pixels(index, camera.width, camera.height))
    return root


def frame(index, file_path):
    return {
        "file_path": file_path,
        "transform_matrix": (np.linalg.inv(pose(index)) * [1, -1, -1, 1]).tolist(),
    }


def write_nerfstudio(root, photo_names=None, **settings):
    photo_names = photo_names or numbered(3)
    for index, name in enumerate(photo_names):
        save(root / "images" / name, pixels(index))
    frames = [frame(index, f"images/{name}") for index, name in enumerate(photo_names)]
    scene = {
        "w": 24,
        "h": 16,
        "fl_x": 30.0,
        "fl_y": 31.0,
        "cx": 12.5,
        "cy": 7.25,
        **settings,
        "frames": frames,
    }
    (root / "transforms.json").write_text(json.dumps(scene))
    return root


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def write_blender(root):
    for split, indices in {"train": (10, 2, 1), "test": (3, 4)}.items():
        for index in indices:
            save(root / split / f"r_{index}.png", pixels(index, channels=4))
        frames = [frame(index, f"./{split}/r_{index}") for index in indices]
        (root / f"transforms_{split}.json").write_text(json.dumps({"camera_angle_x": 0.7, "frames": frames}))
    return root


def assert_clean(photos, photo_names=None):
    """The views are those that write_colmap and write_nerfstudio wrote."""
    photo_names = photo_names or numbered(3)
    assert names(photos) == sorted(photo_names)
    for position, camera in enumerate(photos.cameras):
        index = photo_names.index(camera.name)
        assert (camera.fx, camera.fy, camera.cx, camera.cy) == PINHOLE.params
        np.testing.assert_allclose(camera.world_to_camera, pose(index), atol=1e-12)
        np.testing.assert_array_equal(photos.image(position), pixels(index))


def assert_seeds(dataset):
    xyz, rgb = dataset.seed_points()
    assert xyz.dtype == rgb.dtype == torch.float32
    np.testing.assert_array_equal(xyz, POINTS)
    np.testing.assert_allclose(rgb, COLOURS / 255, atol=1e-6)


def png(width, height, depth, colour_type, scanlines):
    """A PNG that Pillow cannot write."""
    header = struct.pack(">IIBBxxx", width, height, depth, colour_type)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
