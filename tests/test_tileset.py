"""3D Tiles: their levels, bounds and errors, and their place on the globe."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyproj import Transformer

import splatmerge
from splatmerge.publishing.globe import from_place
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import decode, gltf_container, save_gaussians
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.model_io.tileset import geometric_error, write_tileset
from tests.scenes import random_gaussians
from tests.small_scene import small_model
from tests.test_placing import QUICK, command, yard
from tests.wide_scene import row_of, with_sky

Y_UP_TO_Z_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
PLACE = (37.2, 128.9, 700)


def tiles(node, parents=()):
    yield node, parents
    for child in node.get("children", ()):
        yield from tiles(child, (*parents, node))


def content(index, tile):
    """A tile's Gaussians, and their positions [N,3] in the tileset's own axes, as the standard gives them."""
    glb = gltf_container.open_glb(io.BytesIO((index.parent / tile["content"]["uri"]).read_bytes()))
    model = decode(glb.buffer[: glb.document["bufferViews"][0]["byteLength"]].tobytes(), "spz")
    assert {accessor["count"] for accessor in glb.document["accessors"]} == {len(model)}
    assert len(glb.document["accessors"]) == 3 + model.sh.shape[1] and model.metadata.unnamed_axes
    node = np.reshape(glb.document["nodes"][0]["matrix"], (4, 4)).T
    return model, user_positions(model) @ (Y_UP_TO_Z_UP @ node[:3, :3]).T


def finest_in(crs, index):
    """The positions [N,3] of the finest level, in a coordinate system."""
    root = json.loads(index.read_text())["root"]
    points = np.vstack([content(index, tile)[1] for tile, _ in tiles(root) if "children" not in tile])
    matrix = np.reshape(root["transform"], (4, 4)).T
    earth = points @ matrix[:3, :3].T + matrix[:3, 3]
    return np.column_stack(Transformer.from_crs(4978, crs, always_xy=True).transform(*earth.T))


@settings(max_examples=20)
@given(st.floats(-85, 85), st.floats(-179, 179), st.floats(-400, 8000))
def test_a_plys_axes_go_east_down_and_north(latitude, longitude, height):
    matrix = from_place((latitude, longitude, height), np.zeros(3))
    points = matrix[:3, 3] + np.vstack((np.zeros(3), matrix[:3, :3].T))
    origin, *moved = np.column_stack(Transformer.from_crs(4978, 4979).transform(*points.T))
    assert np.allclose(origin, (latitude, longitude, height), atol=1e-4)
    east, down, north = (moved - origin) * (111_000, 111_000 * np.cos(np.radians(latitude)), 1)
    assert np.allclose([north, east, -down], np.eye(3), atol=0.01)


def test_levels_replace_each_other_within_their_boxes_and_a_budget(tmp_path, capsys):
    model = with_sky(row_of(2, 400, spacing=4))
    model.log_scales[-30:] += 4  # larger than SPZ holds
    save_gaussians(model, tmp_path / "a.ply")
    index, flags = tmp_path / "out/tileset.json", ["--geo", *PLACE, "--blocks", 3, "--max_bytes", "36kB"]
    assert command("shrink", tmp_path / "a.ply", index, *flags, *QUICK) == 0
    size = sum(file.stat().st_size for file in index.parent.rglob("*") if file.is_file())
    said = capsys.readouterr().out
    assert 25_000 < size <= 36_000 and f"{size:,}" in said and "CesiumJS" in said
    root, depths, degrees = json.loads(index.read_text())["root"], [], set()
    assert root["refine"] == "REPLACE"
    for tile, parents in tiles(root):
        if "content" in tile:
            model, points = content(index, tile)
            degrees.add(model.sh_degree)
            for box in (np.reshape(node["boundingVolume"]["box"], (4, 3)) for node in (tile, *parents)):
                assert (np.abs(points - box[0]) <= box[1:].sum(0)).all()
            assert all(tile["geometricError"] < node["geometricError"] for node in parents)
            coarser = [content(index, node)[0] for node in parents if "content" in node]
            assert all(len(other) < len(model) for other in coarser)
        if "children" not in tile:
            assert tile["geometricError"] == 0
            depths.append(1 + len(coarser))
    assert sorted(depths) == [1, 3, 3] and len(degrees) == 1


def test_the_error_is_the_width_of_what_was_merged():
    fine = replace(small_model(1000), means=small_model(1000).means * 0)
    fine.means[:, 0] = 0.01 * fine.means.new_tensor(range(1000))
    assert geometric_error(fine.map(lambda value: value[50::100]), fine) == pytest.approx(1, abs=0.06)


def test_tiles_of_other_degrees_get_the_highest(tmp_path):
    with write_tileset(index := tmp_path / "tileset.json", 2, np.eye(4)) as writer:
        writer.add_leaf([random_gaussians(40, sh_degree=2), random_gaussians(9, sh_degree=0)])
    root = json.loads(index.read_text())["root"]
    assert [content(index, tile)[0].sh_degree for tile, _ in tiles(root)] == [2, 2]


def test_geo_stands_a_place_up_at_its_height(tmp_path):
    splatmerge.save(yard(), index := tmp_path / "tileset.json", geo=PLACE)
    places = finest_in(4979, index)
    assert np.allclose(np.median(places, axis=0), (128.9, 37.2, 700), rtol=0, atol=(1e-5, 1e-5, 0.01))
    assert np.allclose(np.quantile(places[:, 2], (0, 1)), (700, 700.6), atol=0.01)


@pytest.mark.parametrize(
    ("crs", "origin", "comments", "flags", "height_unit"),
    [
        (32632, (0, 0, 0), ("epsg 32632", "offsetx 431250", "offsety  5412300", "offsetz 200"), [], 1),
        (32632, (431250, 5412300, 200), (), ["--crs", "EPSG:32632"], 1),
        (2263, (984000, 200000, 200), (), ["--crs", "EPSG:2263"], 1200 / 3937),  # in feet
        (4978, (4198944, 174747, 4781886), (), [], 1),
    ],
)
@pytest.mark.parametrize("name", ["export", "shrink"])
def test_map_coordinates_are_kept(name, crs, origin, comments, flags, height_unit, tmp_path):
    model = small_model(60)
    model = replace(model, means=20 * model.means, origin=origin, metadata=Metadata(comments))
    save_gaussians(model, tmp_path / "a.ply")
    flags = [*flags, "--keep", 1, *QUICK] if name == "shrink" else flags
    index = tmp_path / "tileset.json"
    assert command(name, tmp_path / "a.ply", index, *flags) == 0
    wanted = user_positions(model) + np.multiply((431250, 5412300, 200), bool(comments))
    gaps = np.linalg.norm(finest_in(crs, index)[:, None] - wanted * (1, 1, height_unit), axis=2)
    assert gaps.min(0).max() < (0.005 if name == "export" else 0.2)


@pytest.mark.parametrize(
    ("origin", "flags", "message"),
    [
        (0, [], "--geo LAT LON HEIGHT"),
        (0, ["--geo", 91, 0, 0], "latitude"),
        (0, ["--crs", "EPSG:4326"], "lengths"),
        (0, ["--crs", "nonsense"], "Cannot use"),
        (0, ["--crs", "EPSG:4978"], "not lie on the Earth"),
        (0, ["--crs", "EPSG:32632", "--upright"], "goes with --geo"),
        (5e5, ["--geo", *PLACE], "--crs instead"),
    ],
)
def test_a_model_with_no_place_on_earth_is_refused(origin, flags, message, tmp_path, capsys):
    save_gaussians(replace(small_model(), origin=(origin, 0, 0)), tmp_path / "a.ply")
    assert command("shrink", tmp_path / "a.ply", tmp_path / "tileset.json", *QUICK, *flags) == 2
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["a.ply"]


def test_a_new_tileset_replaces_only_the_old_ones_tiles(tmp_path):
    splatmerge.save(small_model(), tmp_path / "lod-meta.json")
    for seed in range(2):
        splatmerge.save(small_model(seed=seed), tmp_path / "tileset.json", geo=PLACE)
    assert (
        len(list(tmp_path.glob("*/tile.glb"))) == 1
        and len(splatmerge.load(tmp_path / "lod-meta.json")) == 200
    )
