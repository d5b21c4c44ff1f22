"""Damaged model files are refused at once, in bounded memory. SPLATMERGE_FUZZ_CASES fuzzes for longer."""

import gzip
import os
import random
import re
import struct
import tracemalloc
import zipfile

import pytest
import torch
import zstandard

from splatmerge.scene.model_io import limits, load_gaussians, save_gaussians, write_checkpoint
from splatmerge.utils.errors import UserError
from tests.model_files import (
    edit_archive,
    gsplat_checkpoint,
    in_range,
    nerfstudio_checkpoint,
    ply_columns,
    reference_checkpoint,
    torch_save,
    write_ply,
)
from tests.scenes import random_gaussians

FUZZ_CASES = int(os.environ.get("SPLATMERGE_FUZZ_CASES", 150))
MEMORY_BYTES = 4 << 20
SOG_PARTS = ("meta.json", "meta.json", "quats.webp", "centroids.webp")


def write_spz_4(model, path):
    save_gaussians(model, path, spz_version=4, spz_axes="ply")


WRITERS = {
    "a.ply": save_gaussians,
    "text.ply": lambda model, path: write_ply(path, ply_columns(model), text=True),
    "a.compressed.ply": save_gaussians,
    "a.splat": save_gaussians,
    "3.spz": save_gaussians,
    "4.spz": write_spz_4,
    "a.sog": save_gaussians,
    "a.glb": save_gaussians,
    "ours.pth": lambda model, path: write_checkpoint(path, model, 1, {"rate": 0.5}),
    "reference.pth": lambda model, path: torch_save(reference_checkpoint(model), path),
    "gsplat.pt": lambda model, path: torch_save(gsplat_checkpoint(model), path),
    "nerfstudio.ckpt": lambda model, path: torch_save(nerfstudio_checkpoint(model), path),
}


def sample(folder, name):
    WRITERS[name](in_range(random_gaussians(5, sh_degree=1)), folder / name)
    return folder / name


def assert_refused_cheaply(path, message):
    tracemalloc.start()  # sees NumPy's arrays too
    try:
        with pytest.raises(UserError, match=f"{re.escape(path.name)} .*{message}"):
            load_gaussians(path)
        assert tracemalloc.get_traced_memory()[1] < MEMORY_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_files(tmp_path, name):
    path = sample(tmp_path, name)
    data = path.read_bytes()
    last = data.rindex(b" ") if name == "text.ply" else len(data) - 1  # a number cut short is still a number
    for length in (9, 21, len(data) // 2, len(data) - 40, last):
        path.write_bytes(data[:length])
        assert_refused_cheaply(path, "truncated")


@pytest.mark.parametrize("name", ["a.ply", "text.ply", "a.compressed.ply", "3.spz", "4.spz"])
@pytest.mark.parametrize(("count", "message"), [(4 * 10**9, "above the limit"), (10**8, "damaged")])
def test_headers_that_claim_too_many_rows(tmp_path, name, count, message):
    path = sample(tmp_path, name)
    data = gzip.decompress(path.read_bytes()) if name == "3.spz" else path.read_bytes()
    if name.endswith("spz"):
        data = data[:8] + struct.pack("<I", count) + data[12:]
    else:
        data = re.sub(rb"(element (vertex|sh)) 5", rb"\1 %d" % count, data)
        data = data.replace(b"chunk 1", b"chunk %d" % (count // 256))
    path.write_bytes(gzip.compress(data) if name == "3.spz" else data)
    assert_refused_cheaply(path, message)


def test_streams_that_unpack_to_more_than_their_header_gives(tmp_path):
    path = sample(tmp_path, "3.spz")
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()) + bytes(4 * MEMORY_BYTES), 1))
    assert_refused_cheaply(path, "damaged")
    path = sample(tmp_path, "4.spz")
    data = bytearray(path.read_bytes())
    frame = zstandard.compress(bytes(4 * MEMORY_BYTES))
    data[128 : 128 + struct.unpack_from("<Q", data, 32)[0]] = frame
    struct.pack_into("<Q", data, 32, len(frame))
    path.write_bytes(data)
    assert_refused_cheaply(path, "damaged")


def test_checkpoints_that_claim_more_than_they_hold(tmp_path):
    path = sample(tmp_path, "ours.pth")
    edit_archive(path, lambda _: bytes(limits.SMALL_BYTES), "/data/0", zipfile.ZIP_DEFLATED)
    assert_refused_cheaply(path, "claim to unpack")
    assert_refused_cheaply(
        edit_archive(sample(tmp_path, "ours.pth"), lambda data: data[:8], "/data/0"), "damaged"
    )
    for count, message in ((4 * 10**9, "above the limit"), (10**6, "more values than are stored")):
        repeated = random_gaussians(1).map(lambda value, count=count: value.expand(count, *value.shape[1:]))
        assert_refused_cheaply(torch_save(gsplat_checkpoint(repeated), path), message)


def test_a_changed_value_in_a_checkpoint_is_noticed(tmp_path):
    path = sample(tmp_path, "ours.pth")
    value = load_gaussians(path).means[0].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(value, bytes(len(value))))
    assert_refused_cheaply(path, "damaged")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!doctype html>", "not a PLY"),
        (gzip.compress(b"ply\nformat ascii 1.0\n"), "Unpack it"),
        (b"NGSP\5" + bytes(27), "version 5"),
        (b"ply\ncomment " + b"a" * 2 * MEMORY_BYTES, "header has no end"),
        (b"ply\nformat ascii 1.0\nelement vertex -1\nend_header\n", "vertex -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_model(tmp_path, data, message):
    (tmp_path / "a.ply").write_bytes(data)
    assert_refused_cheaply(tmp_path / "a.ply", message)


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 6))):
        start, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        length = rng.choice((1, 1, 2, 4, 20))
        new = rng.choice(
            (
                rng.randbytes(length),
                b"\xff" * length,
                bytes(length),
                b"9" * length,
                data[source : source + length],
            )
        )
        data[start : start + rng.choice((len(new), len(new), len(new), 0, 2 * length))] = new
    return bytes(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITERS)
def test_a_mutated_file_gives_a_sound_model_or_a_message(tmp_path, name):
    path, rng, refused = sample(tmp_path, name), random.Random(name), 0
    original = path.read_bytes()
    is_archive = zipfile.is_zipfile(path)
    for case in range(FUZZ_CASES):
        # Every other case is mutated inside its wrapping, to get past the checksum.
        if case % 2 and is_archive:
            path.write_bytes(original)
            edit_archive(
                path,
                lambda data: mutate(data, rng),
                rng.choice(SOG_PARTS) if name == "a.sog" else "/data.pkl",
            )
        elif case % 2 and name == "3.spz":
            path.write_bytes(gzip.compress(mutate(gzip.decompress(original), rng)))
        else:
            path.write_bytes(mutate(original, rng))
        try:
            model = load_gaussians(path)
        except UserError as error:
            assert name in str(error)
            refused += 1
        else:
            assert len(model) and 0 <= model.sh_degree <= 3 and (model.quats.norm(dim=1) > 0).all()
            assert all(
                value.dtype == torch.float32 and value.isfinite().all() for value in model.tensors().values()
            )
    assert refused
