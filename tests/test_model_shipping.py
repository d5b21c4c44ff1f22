"""What all written formats have in common: far origins, metadata, cut-off files, and `info`."""

import gzip
import json
import os
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from splatmerge import cli
from splatmerge.scene.metadata import Metadata, Table
from splatmerge.scene.model_io import FORMATS, decode, encode, load_gaussians, save_gaussians
from splatmerge.scene.model_io.quantise import salvaging
from splatmerge.scene.model_io.transform import axes_matrix, transform_gaussians
from splatmerge.utils import atomic
from splatmerge.utils.atomic import write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.version import ROOT
from tests.model_files import assert_identical, errors, in_range
from tests.scenes import random_gaussians

ON_A_MAP = (500_000.25, 5_000_000.5, 300.0)


@pytest.fixture
def model():
    return in_range(random_gaussians(300, sh_degree=1))


def position_error(found, expected):
    places = [model.means.double().numpy() + model.origin for model in (found, expected)]
    return KDTree(places[0]).query(places[1])[0].max()


@pytest.mark.parametrize("suffix", FORMATS)
def test_bytes_in_memory_are_those_of_the_file(tmp_path, model, suffix):
    path = tmp_path / f"a.{suffix}"
    save_gaussians(model, path)
    assert encode(model, f".{suffix.upper()}") == path.read_bytes()
    assert_identical(decode(path.read_bytes(), suffix), load_gaussians(path))
    with pytest.raises(UserError, match="truncated"):
        decode(path.read_bytes()[:-5], suffix)


@pytest.mark.parametrize("suffix", ["ply", "glb"])
def test_a_far_model_keeps_its_place(model, suffix):
    far = replace(model, origin=ON_A_MAP)
    assert position_error(decode(encode(far, suffix), suffix), far) < 1e-6


@pytest.mark.parametrize(
    ("suffix", "clipped"), [("compressed.ply", 0.01), ("splat", 0.3), ("spz", 0.9), ("sog", 1e-4)]
)
def test_a_far_model_is_refused_where_it_would_be_rounded(model, suffix, clipped):
    far, near = replace(model, origin=ON_A_MAP), replace(model, origin=(100.0, -50.0, 0.0))
    with pytest.raises(UserError, match=r"cannot hold this model.* as \.glb"):
        encode(far, suffix)
    assert position_error(decode(encode(far, suffix, clip=True), suffix), far) < clipped
    assert position_error(decode(encode(near, suffix), suffix), near) < 0.005


@pytest.mark.parametrize("suffix", FORMATS)
def test_metadata_is_kept_or_named(model, suffix, caplog):
    metadata = Metadata(
        ("epsg 32633", "offsetx 5.5", "Zürich"), (Table("intrinsic", (("f", "f4"),), bytes(4)),)
    )
    model = replace(model, metadata=metadata, antialiased=True, filter_variance=0.1)
    found = decode(encode(model, suffix), suffix)
    room = suffix not in ("splat", "spz")
    assert (found.metadata.comments, found.dilation) == ((metadata.comments, 0.1) if room else ((), 0.3))
    assert ("'epsg 32633'" in caplog.text) == ("0.1 px²" in caplog.text) == (not room)
    assert bool(found.metadata.tables) == ("'intrinsic'" not in caplog.text) == (suffix == "ply")
    assert ("no antialiasing mark" in caplog.text) == (suffix in ("splat", "glb"))


@pytest.mark.parametrize("origin", [(0.0, 0.0, 0.0), ON_A_MAP])
def test_a_z_up_model_stands_upright_in_gltf(model, origin):
    model = replace(model, origin=origin, metadata=Metadata(("Vertical Axis: z",)))
    data = encode(model, "glb")
    found = decode(data, "glb").rebased(origin)
    assert found.metadata.up == (0, 0, 1) and max(errors(found, model).values()) < 1e-5
    as_viewed = decode(data.replace(b"ply_up", b"unread"), "glb")  # where up is −y, as in any PLY
    assert position_error(as_viewed, transform_gaussians(model, axes_matrix("x,-z,y"))) < 1e-5


@pytest.mark.parametrize(
    ("suffix", "degree", "zeros", "left", "message"),
    [
        ("compressed.ply", 1, 9 * 40 + 4, 300, "41 of its 300 Gaussians have no view-dependent colour"),
        ("compressed.ply", 1, 9 * 300 + 16 * 10, 290, "10 of its 300 Gaussians are lost"),
        ("compressed.ply", 0, 16 * 50, 250, "50 of its 300 Gaussians are lost"),
        ("ply", 1, 104 * 50 - 20, 250, "50 of its 300 Gaussians are lost"),
        ("splat", 0, 32 * 50, 250, "50 of its 300 Gaussians are lost"),
        ("glb", 1, 16 * 50, 250, "Dropped 50 of 300"),
    ],
)
def test_a_tail_of_zeros_is_refused_unless_it_is_salvaged(
    model, caplog, suffix, degree, zeros, left, message
):
    data = encode(model.with_sh_degree(degree), suffix)
    whole = decode(data, suffix)
    assert not caplog.text
    damaged = data[:-zeros] + bytes(zeros)
    with pytest.raises(UserError, match="ends in zeros"):
        decode(damaged, suffix)
    with salvaging():
        found = decode(damaged, suffix)
    assert message in caplog.text and torch.equal(found.means, whole.means[:left])
    assert found.sh.abs().max() < 2


@pytest.mark.parametrize(
    ("version", "place", "value", "message"),
    [
        (3, 4, 1, "is SPZ version 1"),
        (3, 12, 5, "of SH degree 5"),
        (3, 14, 0x80, "Spark's levels of detail"),
        (4, 14, 0x05, "unknown flags 0x04"),
        (4, 15, 7, "7 streams"),
    ],
)
def test_other_kinds_of_spz_are_refused_by_name(model, version, place, value, message):
    data = encode(model, "spz", spz_version=version)
    data = bytearray(gzip.decompress(data) if version == 3 else data)
    data[place] = value
    with pytest.raises(UserError, match=message):
        decode(gzip.compress(data) if version == 3 else bytes(data), "spz")


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize(("code", "axes"), [(0, "x,y,z"), (4, "x,-y,-z"), (7, "-x,-y,z"), (12, "x,-z,y")])
def test_an_spz_is_turned_from_the_axes_that_it_records(model, version, code, axes, caplog):
    plain, records = (
        encode(model, "spz", spz_version=version, spz_axes="ply"),
        struct.pack("<III", 0xADBE0003, 4, code),
    )
    data = bytearray(gzip.decompress(plain) if version == 3 else plain)
    data[14] |= 2
    if version == 4:
        data[16], data[32:32] = 32 + len(records), records
    found = decode(bytes(data) if version == 4 else gzip.compress(data + records), "spz")
    assert_identical(found, transform_gaussians(decode(plain, "spz"), axes_matrix(axes)))
    assert not caplog.text


def test_the_next_process_removes_what_a_killed_one_left(tmp_path):
    script = (
        "import pathlib, sys; from splatmerge.utils.atomic import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
    )
    command, pipes = [sys.executable, "-c", script, tmp_path / "a.sog"], subprocess.PIPE
    old, recent, users = (tmp_path / f".{name}.partial" for name in ("a" * 32, "b" * 32, "notes"))
    for path, age in ((old, (0, 0)), (recent, None), (users, (0, 0))):
        path.touch()
        os.utime(path, age)
    with subprocess.Popen(command, cwd=ROOT, stdin=pipes, stdout=pipes) as writer:
        writer.stdout.readline()
        write_text(tmp_path / "b", "")
        assert len(list(tmp_path.glob(".*.partial"))) == 3  # a living writer's stays
        writer.kill()
    write_text(tmp_path / "b", "")
    assert len(list(tmp_path.glob(".*.partial"))) == 3  # a process lists a folder only once
    (tmp_path / f".{'c' * 32}.partial" / "0_0").mkdir(parents=True)  # as a streamed SOG leaves
    os.utime(tmp_path / f".{'c' * 32}.partial", (0, 0))
    atomic._remove_abandoned.cache_clear()
    write_text(tmp_path / "b", "")
    assert set(tmp_path.iterdir()) == {recent, users, tmp_path / "b"}


def test_info_describes_a_file_in_the_users_frame(tmp_path, model, capsys):
    path = tmp_path / "a.glb"
    save_gaussians(replace(model, origin=ON_A_MAP, metadata=Metadata(("a\x1b[2J",))), path)
    assert cli.run("info", [str(path), "--json"]) == 0
    facts, positions = json.loads(capsys.readouterr().out), model.means.double().numpy() + ON_A_MAP
    assert [facts[key] for key in ("format", "count", "sh_degree")] == ["glTF", 300, 1]
    assert facts["bytes"] == path.stat().st_size and facts["antialiased"] is None
    assert np.abs(np.array([*facts["bounds"].values()]) - (positions.min(0), positions.max(0))).max() < 1e-6
    assert cli.run("info", [str(path)]) == 0
    table = capsys.readouterr().out
    assert f"{positions[:, 1].max():.3f}" in table and f"{facts['bytes']:,}" in table and "\x1b" not in table
    assert cli.run("info", [str(tmp_path / "absent.sog")]) == 2


def test_only_export_goes_on_with_a_stopped_download(model, tmp_path, capsys):
    data, source = encode(model, "ply"), tmp_path / "in.ply"
    source.write_bytes(data[: len(data) * 3 // 4].ljust(len(data), b"\0"))
    assert cli.run("shrink", [str(source), str(tmp_path / "small.ply"), "--device", "cpu"]) == 2
    assert "download or copy that stopped" in capsys.readouterr().err
    assert cli.run("export", [str(source), str(tmp_path / "rest.ply")]) == 0
    assert 0 < len(load_gaussians(tmp_path / "rest.ply")) < len(model)
