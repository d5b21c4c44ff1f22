"""Babylon.js reads a SOG through a 2D canvas: how we make up for that, and how we imitate it."""

import base64
from dataclasses import replace

import numpy as np
import pytest
import torch

import splatmerge
from splatmerge.rendering.viewers import VIEWERS
from splatmerge.scene.model_io import decode, sog, sog_codes, sog_gaps, sog_reader, sog_writer
from splatmerge.scene.model_io.sog_gaps import set_apart, through_canvas
from splatmerge.scene.model_io.transform import transform_gaussians
from splatmerge.utils.geometry import normalised, quats_to_matrices
from tests.browser import browser_page
from tests.forks import DEVICES
from tests.small_scene import small_model, write_scene

BABYLON = VIEWERS["babylon"]

READ_PIXELS = """async (url) => {
    const image = Object.assign(new Image(), {src: url});
    await image.decode();
    const context = new OffscreenCanvas(256, 256).getContext('2d');
    context.drawImage(image, 0, 0);
    return [...context.getImageData(0, 0, 256, 256).data.filter((_, index) => index % 4 == 0)];
}"""


def misread(codes, alphas, rounding=np.floor):
    alphas = alphas[:, None].astype(float)
    return np.floor(rounding(codes * alphas / 255) * 255 / alphas.clip(min=1) + 0.5).astype(np.uint8)


def test_the_formula_is_that_of_a_real_canvas():
    alphas, codes = np.mgrid[:256, :256]
    image = sog_writer.webp(np.dstack((codes, codes, codes, alphas)).astype(np.uint8))
    with browser_page() as (page, _):
        read = page.evaluate(READ_PIXELS, f"data:image/webp;base64,{base64.b64encode(image).decode()}")
    errors = np.reshape(read, (256, 256)) - through_canvas(codes, alphas)
    ties = 2 * (codes * alphas // 255 * 255 % alphas.clip(min=1)) == alphas  # these it breaks either way
    assert abs(errors).max() <= 1 and not errors[~ties].any()


@pytest.mark.parametrize("seed", range(20))
def test_codes_that_are_set_apart_name_the_same_colours(seed, monkeypatch):
    monkeypatch.setattr(sog_gaps, "COUNTED_ROWS", 1000)
    rng = np.random.default_rng(seed)
    codebook, spread = np.linspace(-2, 8, 256), rng.choice((0, 3, 15, 200))
    codes = rng.normal(rng.uniform(0, 255), spread, (rng.integers(1, 3000), 3)).clip(0, 255).astype(np.uint8)
    wider, moved = set_apart(codebook, codes, rng.integers(256, size=len(codes), dtype=np.uint8))
    assert np.array_equal(wider[moved], codebook[codes])
    assert wider.shape == (256,) and -2 <= wider.min() <= wider.max() <= 18


def test_the_gaps_keep_a_scenes_brightness_however_the_browser_rounds():
    rng = np.random.default_rng(0)
    codebook = np.linspace(-2, 8, 256)
    codes = 2 * rng.normal(35, 10, (20_000, 3)).clip(0).astype(np.uint8)
    codes[:30] = rng.integers(256, size=(30, 3))  # a few bright ones stretch the codebook
    alphas = rng.integers(20, 256, len(codes), dtype=np.uint8)

    def shift(values, stored, rounding=np.floor):
        return abs((values[misread(stored, alphas, rounding)] - values[stored]).mean())

    wider, moved = set_apart(codebook, codes, alphas)
    repeating = shift(sog_gaps.nearest_used(wider, moved), moved)
    assert repeating < shift(codebook, codes) / 2
    assert shift(wider, moved) < repeating / 2
    assert shift(wider, moved, np.rint) < repeating


def coarse_file():
    """Its codebook repeats each value, so that a colour alone does not tell its code."""
    model = small_model(500)
    codes = sog.to_codes(replace(model, quats=normalised(model.quats)))
    codebook = np.linspace(1.5, -1.5, 64).repeat(4)
    codes = replace(codes, colours=codes.colours // 4 * 4 + 1, colour_codebook=codebook)
    return replace(codes, palette=replace(codes.palette, codebook=np.linspace(-1.9, 2, 256)))


@pytest.mark.parametrize("device", DEVICES)
def test_the_imitation_draws_what_the_misread_codes_name(device):
    codes = coarse_file()
    others, tags = codes.rotations[:, :3], codes.rotations[:, 3]
    rotations = np.column_stack((misread(others, tags), tags))
    read = replace(codes, colours=misread(codes.colours, codes.opacities), rotations=rotations)
    expected, model = sog_codes.to_gaussians(read).in_torch(), decode(sog_writer.to_bytes(codes), "sog")
    shown = BABYLON.shown(model.to(device), "sog").to("cpu")
    assert (expected.sh[:, 0] != model.sh[:, 0]).any()
    torch.testing.assert_close(shown.sh[:, 0], expected.sh[:, 0])
    cut = expected.sh[:, 1:].clamp(-1, 1) - shown.sh[:, 1:]
    assert cut.min() > -1e-5 and 0.9 / 127.5 < cut.max() < 1.01 / 127.5
    assert ((shown.quats - expected.quats).abs().amax(1) < 0.501 / 127.5).float().mean() > 0.98  # ties aside


def test_only_babylon_misreads_and_only_colours_that_are_still_the_files():
    model = decode(sog_writer.to_bytes(coarse_file()), "sog")
    turned = transform_gaussians(model, [[0.6, 0.8, 0, 0], [-0.8, 0.6, 0, 0], [0, 0, 1, 2]])
    base = BABYLON.shown(model, "sog").sh[:, 0]
    assert not base.equal(model.sh[:, 0]) and BABYLON.shown(turned, "sog").sh[:, 0].equal(base)
    trained = replace(model, sh=model.sh + 0.001)
    assert BABYLON.shown(trained, "sog").sh.equal(trained.sh)
    assert BABYLON.shown(model, "ply").sh.equal(model.sh)
    assert VIEWERS["playcanvas"].shown(model, "sog").sh.equal(model.sh)


def test_a_packed_file_has_opaque_rotations_of_the_same_shapes(tmp_path):
    model = small_model(200)
    model.log_scales -= torch.tensor([0, 1.0, 2.0])
    scene = splatmerge.load_scene(write_scene(tmp_path, model))
    packed = splatmerge.pack(model, scene, pack_iterations=0).model
    splatmerge.save(packed, tmp_path / "a.sog")
    with (tmp_path / "a.sog").open("rb") as file:
        assert (sog_reader.read_bundle(file).rotations[:, 3] == 255).all()
    source = model.select(torch.cdist(packed.means.cpu(), model.means).argmin(1))

    def longest_axes(one):
        return quats_to_matrices(one.quats)[torch.arange(len(one)), :, one.log_scales.argmax(1)]

    assert (longest_axes(source) * longest_axes(packed.to("cpu"))).sum(1).abs().median() > 0.99
