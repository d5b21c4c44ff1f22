"""SOG: each version's values, its bundled and loose forms, and the files that are refused."""

import io
import json
import math
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import export
from splatmerge.scene.model_io import (
    decode,
    encode,
    limits,
    load_gaussians,
    load_model,
    save_gaussians,
    sog,
    sog_codes,
    sog_reader,
    sog_writer,
    write_checkpoint,
)
from splatmerge.utils.errors import UserError
from tests.model_files import assert_identical, assert_within_rounding, errors
from tests.scenes import random_gaussians
from tests.test_model_limits import assert_refused_cheaply
from tests.web_files import image_bytes, unzipped, write_sog_1, zipped


@pytest.fixture(scope="module")
def files():
    return unzipped(encode(random_gaussians(20, sh_degree=1), "sog"))


def with_meta(files, **changes):
    return files | {"meta.json": json.dumps(json.loads(files["meta.json"]) | changes)}


@settings(max_examples=10)
@given(
    count=st.integers(1, 70),
    degree=st.integers(1, 4),
    version=st.sampled_from([2, 3]),
    width=st.sampled_from([None, 1, 9]),
)
def test_codes_come_back_bit_for_bit(count, degree, version, width):
    rng = np.random.default_rng(count)

    def codes(*shape):
        return rng.integers(0, 40, shape).astype(np.uint8)

    rotations = sog_codes.rotation_codes(np.eye(4)[codes(count) % 4], version)
    palette = sog_codes.Palette(
        rng.integers(0, 300, count), codes(300, degree * (degree + 2), 3), rng.random(40)
    )
    positions, bounds = rng.integers(0, 65536, (count, 3)).astype(np.uint16), np.sort(rng.random((2, 3)), 0)
    written = sog_codes.SogCodes(
        *(positions, bounds, rotations, codes(count, 3), rng.random(40), codes(count, 3), rng.random(40)),
        *(codes(count) % 2, palette, version),  # half are transparent, and keep their colours
    )
    data = sog_writer.to_bytes(written, "quick", width)
    assert data == sog_writer.to_bytes(written, "quick", width)
    read = sog_reader.read_bundle(io.BytesIO(data))
    assert_identical(sog_codes.to_gaussians(read).in_torch(), sog_codes.to_gaussians(written).in_torch())


def test_version_3_is_written_on_request(tmp_path):
    model = random_gaussians(200)
    save_gaussians(model, tmp_path / "a.ply")
    for flags, version in (([], 2), (["--sog_version", "3"], 3)):
        path = tmp_path / f"{version}.sog"
        assert export.main([str(tmp_path / "a.ply"), str(path), *flags]) == 0
        assert json.loads(unzipped(path.read_bytes())["meta.json"])["version"] == version
        assert_within_rounding(load_gaussians(path), model, "sog")
    with pytest.raises(UserError, match="Choose 2 or 3"):
        encode(model, "sog", sog_version=1)


def test_version_3_pixel_by_pixel(caplog):
    labels, entries = [[[1, 0, 1], [2, 0, 0]]], np.zeros((1025, 192, 3))
    entries[1024, 3:6], entries[0, 6:9] = np.arange(9).reshape(3, 3), 10
    pixels = {
        "l": [[[0, 255, 0]] * 2],
        "u": [[[0, 255, 128]] * 2],
        "s": [[[0, 1, 2]] * 2],
        "q": [[[128, 128, 128], [128, 128, 255]]],
        "c": [[[3, 4, 5, 102], [0, 0, 0, 255]]],
        "p": entries,
        "i": labels,
    }
    codebook = list(range(256))
    meta = {
        "version": 3,
        "count": 2,
        "means": {"mins": [-1, 0, 0], "maxs": [0, 2, 1], "files": ["l", "u"]},
        "scales": {"codebook": [None, *range(-254, 1)], "files": ["s"]},
        "quats": {"files": ["q"]},
        "sh0": {"codebook": codebook, "files": ["c"]},
        "shN": {"count": 65538, "bands": 1, "codebook": codebook, "files": ["p", "i"]},
        "blind": [{"files": ["c"]}],
    }
    images = {name: image_bytes(values, "PNG") for name, values in pixels.items()}
    codes = sog_reader.read_bundle(io.BytesIO(zipped(images | {"meta.json": json.dumps(meta)})))
    assert codes.scale_codebook[:3] == pytest.approx([-255, -254, -253], abs=0.01)
    model = sog_codes.to_gaussians(codes).in_torch()
    assert model.means[0].tolist() == pytest.approx([1 - math.e, math.e**2 - 1, math.expm1(32768 / 65535)])
    assert torch.allclose(model.quats, torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 1]]), atol=1e-7)
    assert model.opacity_logits.sigmoid().tolist() == pytest.approx([0.25, 1])
    assert model.sh[0].flatten().tolist() == [3, 4, 5, *range(9)] and (model.sh[1, 1:] == 10).all()
    assert "1 of this SOG's 2 Gaussians have an opacity above 1" in caplog.text and "blind" in caplog.text


def test_version_1_runs_between_bounds_and_has_opacity_logits(tmp_path):
    path, pixels = write_sog_1(tmp_path, degree=2)
    model, row = load_gaussians(path), {name: values[1, 2] / 255 for name, values in pixels.items()}
    assert len(model) == 10
    assert model.log_scales[6].tolist() == pytest.approx([-5, -6, -7] + row["s"][:3] * [4, 4, 7])
    assert model.sh[6, 0].tolist() == pytest.approx([-1, -2, 0] + row["c"][:3] * [2, 4, 1])
    assert model.opacity_logits[6].item() == pytest.approx(10 * row["c"][3] - 4, abs=1e-5)
    low, high, _ = pixels["i"][1, 2]
    assert model.sh[6, 1:].numpy() == pytest.approx(
        pixels["p"][4 * high, 8 * low :][:8] / 340 - 0.5, abs=1e-6
    )


def test_every_form_gives_the_same_model(tmp_path, files):
    (tmp_path / "loose").mkdir()
    for name, data in files.items():
        (tmp_path / "loose" / name).write_bytes(b"\xef\xbb\xbf\n" * (name == "meta.json") + data)
    (tmp_path / "renamed.ply").write_bytes(zipped(files))
    (tmp_path / "folder.zip").write_bytes(zipped({f"scan/{name}": data for name, data in files.items()}))
    for name in ("loose", "loose/meta.json", "renamed.ply", "folder.zip"):
        assert_identical(load_gaussians(tmp_path / name), decode(zipped(files), "sog"))
    assert load_model(tmp_path / "loose").size == sum(map(len, files.values())) + 4
    (tmp_path / "loose" / "quats.webp").rename(tmp_path / "quats.webp")
    assert_refused_cheaply(tmp_path / "loose" / "meta.json", "lacks its image 'quats.webp'")
    outside = with_meta(files, quats={"files": ["../quats.webp"]})["meta.json"]
    (tmp_path / "loose" / "meta.json").write_text(outside)
    assert_refused_cheaply(tmp_path / "loose" / "meta.json", "outside its folder")


@pytest.mark.parametrize("has_alpha", [True, False])
def test_webp_gives_the_pixels_that_pillow_reads(files, has_alpha):
    colours = bytearray(files["sh0.webp"])
    assert colours[12:16] == b"VP8L" and colours[24] & 16
    colours[24] ^= 16 * (not has_alpha)  # the header's word on whether alpha counts
    files = files | {"sh0.webp": bytes(colours)}
    pngs = {
        name: image_bytes(np.asarray(Image.open(io.BytesIO(data))), "PNG")
        for name, data in files.items()
        if name != "meta.json"
    }
    assert_identical(decode(zipped(files), "sog"), decode(zipped(files | pngs), "sog"))


def test_a_checkpoint_is_told_from_a_bundle_whatever_its_name(tmp_path):
    write_checkpoint(tmp_path / "a.sog", random_gaussians(5), 1, {})
    assert_identical(load_gaussians(tmp_path / "a.sog"), random_gaussians(5))


def test_an_antialiased_model_has_the_engines_filter_unless_it_states_its_own(files):
    assert decode(zipped(with_meta(files, model="antialiased")), "sog").dilation == 0.1
    assert decode(encode(replace(random_gaussians(5), antialiased=True), "sog"), "sog").dilation == 0.3


def test_a_palette_finds_the_colours_that_gaussians_share(monkeypatch):
    monkeypatch.setattr(sog, "MIN_PALETTE", 1)
    monkeypatch.setattr("splatmerge.scene.model_io.sog_palette.GROUP_ENTRIES", 40)
    model = random_gaussians(600, sh_degree=1)
    model.sh[:, 1:] = model.sh[:20, 1:].repeat(30, 1, 1) + 0.01 * model.sh[:, 1:]
    once = decode(encode(model, "sog"), "sog")
    assert len(once.sh[:, 1:].unique(dim=0)) <= 150
    assert errors(once, model)["rest"] < 0.05 * model.sh[:, 1:].abs().max()
    assert max(errors(decode(encode(once, "sog"), "sog"), once)[name] for name in ("rest", "colour")) == 0


def test_an_outlier_leaves_the_codebook_to_the_others():
    model = random_gaussians(500, sh_degree=0)
    model.sh[0] = 5000
    assert errors(decode(encode(model, "sog"), "sog"), model)["colour"] < 0.02


def test_positions_too_coarse_for_the_gaussians_are_refused():
    model = random_gaussians(50)
    model = replace(model, log_scales=model.log_scales - 12)
    with pytest.raises(UserError, match="smaller than the rounding"):
        encode(model, "sog")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "is SOG version 4"),
        ({"model": "triangles"}, "the kind 'triangles'"),
        ({"version": 1, "lodLevels": 3}, "streamed SOG"),
        ({"version": 1, "opacities": {}}, "gsplat's PNG compression"),
        ({"meshes": []}, "glTF in text form"),
        ({"count": 4 * 10**9}, "above the limit"),
        ({"count": 0}, "no Gaussians"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, files, changes, message):
    (tmp_path / "a.sog").write_bytes(zipped(with_meta(files, **changes)))
    (tmp_path / "a.json").write_text(with_meta(files, **changes)["meta.json"])
    for name in ("a.sog", "a.json"):
        assert_refused_cheaply(tmp_path / name, f"(?!truncated).*{message}(?!.*truncated)")


def test_a_streamed_sog_is_named_if_it_is_renamed_or_zipped(tmp_path, files):
    (tmp_path / "meta.json").write_text('{"lodLevels": 2}')
    (tmp_path / "a.zip").write_bytes(zipped({"lod-meta.json": "{}", "0_0/meta.json": files["meta.json"]}))
    for path in (tmp_path, tmp_path / "a.zip"):
        with pytest.raises(UserError, match="is a streamed SOG"):
            load_gaussians(path)


def test_parts_that_do_not_fit_each_other(tmp_path, files):
    def flat(value, shape=(4, 5, 4)):
        return image_bytes(np.full(shape, value))

    cases = [
        (with_meta(files, count=10**8), "does not fit"),
        (files | {"scales.webp": flat(0, (5, 4, 3))}, "scales image does not fit"),
        (files | {"quats.webp": flat(7)}, "which component"),
        (files | {"shN_labels.webp": flat(20)}, "labels do not fit"),
        (files | {"shN_centroids.webp": flat(0)}, "no SH degree"),
        (files | {"sh0.webp": files["sh0.webp"][:-9]}, "'sh0.webp' is broken"),
        ({name: data for name, data in files.items() if name != "sh0.webp"}, "lacks 'sh0.webp'"),
    ]
    for changed, message in cases:
        (tmp_path / "a.sog").write_bytes(zipped(changed))
        assert_refused_cheaply(tmp_path / "a.sog", f"damaged.*{message}")


@pytest.mark.filterwarnings("error")
def test_archives_and_images_that_unpack_to_far_more(tmp_path, files):
    path = tmp_path / "a.sog"
    for side, message in ((5000, "claim to unpack"), (10_000, "claim to unpack"), (16_383, "more pixels")):
        image = bytearray(files["means_l.webp"])
        assert image[12:16] == b"VP8L"
        struct.pack_into("<I", image, 21, (side - 1) | (side - 1) << 14)
        path.write_bytes(zipped(files | {"means_l.webp": bytes(image)}))
        assert_refused_cheaply(path, message)
    bomb = zipped(files | {"sh0.webp": bytes(limits.SMALL_BYTES)})
    path.write_bytes(bomb)
    assert_refused_cheaply(path, "claim to unpack")
    path.write_bytes(bomb.replace(struct.pack("<I", limits.SMALL_BYTES), struct.pack("<I", 9)))
    assert_refused_cheaply(path, "damaged")
    path.write_bytes(zipped(files, zipfile.ZIP_BZIP2))
    assert_refused_cheaply(path, "neither stored nor deflated")
