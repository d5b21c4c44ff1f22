"""Photos taken through a lens come out as a pinhole camera would have taken them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splatmerge.scene.datasets import pixels as pixel_module
from splatmerge.scene.datasets.lenses import Distortion, Lens, least_zoom
from tests.captures import Intrinsics, load, save, write_colmap, write_nerfstudio

WIDTH, HEIGHT = 96, 64


def pattern(x, y):
    """The world's colour at (x, y, 1). The finest period, 12 px, shows up blur."""
    return 128 + 100 * np.stack((np.sin(42 * x), np.cos(40 * y), np.sin(20 * (x + y))), axis=-1)


def rays(width, height, fx, fy, cx, cy):
    return np.meshgrid((np.arange(width) + 0.5 - cx) / fx, (np.arange(height) + 0.5 - cy) / fy)


def photograph(k1=0.0, k2=0.0, p1=0.0, p2=0.0, fisheye=False):
    """The pattern through OpenCV's lens model, inverted by fixed-point iteration."""
    seen_x, seen_y = x, y = rays(WIDTH, HEIGHT, 80, 80, 50, 30)
    for _ in range(60):
        r2 = x**2 + y**2
        gain = 1 + k1 * r2 + k2 * r2**2
        x, y = (
            (seen_x - 2 * p1 * x * y - p2 * (r2 + 2 * x**2)) / gain,
            (seen_y - 2 * p2 * x * y - p1 * (r2 + 2 * y**2)) / gain,
        )
    stretch = np.tan(np.hypot(x, y)) / np.hypot(x, y) if fisheye else 1
    return pattern(x * stretch, y * stretch).round().astype(np.uint8)


def assert_pinhole(photos, zoomed):
    c = photos.cameras[0]
    assert (c.width, c.height, c.cx, c.cy) == (WIDTH, HEIGHT, 50, 30) and c.fx == c.fy
    assert 80 < c.fx < 90 if zoomed else c.fx == 80
    error = abs(photos.image(0).numpy() - pattern(*rays(c.width, c.height, c.fx, c.fy, c.cx, c.cy)))
    assert error[2:-2, 2:-2].mean() < 1.5  # half a pixel of shift would give 14
    assert error.max() < 60  # one repeated pixel at most, and nothing black


@pytest.mark.parametrize(
    ("model", "params", "lens", "zoomed"),
    [
        ("SIMPLE_RADIAL", (80, 50, 30, -0.12), {"k1": -0.12}, False),
        ("SIMPLE_RADIAL", (80, 50, 30, 0.15), {"k1": 0.15}, True),
        ("RADIAL", (80, 50, 30, 0.1, 0.1), {"k1": 0.1, "k2": 0.1}, True),
        (
            "OPENCV",
            (80, 80, 50, 30, -0.1, 0.02, 0.01, -0.02),
            {"k1": -0.1, "k2": 0.02, "p1": 0.01, "p2": -0.02},
            False,
        ),
        (
            "OPENCV_FISHEYE",
            (80, 80, 50, 30, 0.1, 0.02, 0, 0),
            {"k1": 0.1, "k2": 0.02, "fisheye": True},
            False,
        ),
    ],
)
def test_distortion_is_removed(tmp_path, model, params, lens, zoomed):
    colmap = write_colmap(tmp_path / "colmap", cameras=[Intrinsics(model, WIDTH, HEIGHT, params)])
    intrinsics = {"w": WIDTH, "h": HEIGHT, "fl_x": 80, "fl_y": 80, "cx": 50, "cy": 30}
    nerfstudio = write_nerfstudio(
        tmp_path / "nerfstudio", ["0000.png"], camera_model=model, **intrinsics, **lens
    )
    for scene in (colmap, nerfstudio):
        save(scene / "images/0000.png", photograph(**lens))
        assert_pinhole(load(scene).train, zoomed)


def test_undistortion_at_a_reduced_size(tmp_path):
    write_colmap(
        tmp_path, cameras=[Intrinsics("SIMPLE_RADIAL", 4 * WIDTH, 4 * HEIGHT, (320, 200, 120, 0.15))]
    )
    save(tmp_path / "images_4/0000.png", photograph(k1=0.15))
    full = load(tmp_path, images="images_4").train
    assert_pinhole(full, zoomed=True)
    half = load(tmp_path, images="images_4", resolution=2).train
    assert half.cameras[0].fx == pytest.approx(full.cameras[0].fx / 2)
    pooled = full.image(0).float().reshape(HEIGHT // 2, 2, WIDTH // 2, 2, 3).mean((1, 3))
    assert (half.image(0) - pooled).abs().mean() < 3


def test_the_spellings_of_a_nerfstudio_lens_agree(tmp_path):
    def image(**lens):
        return load(write_nerfstudio(tmp_path, **lens)).train.image(0)

    terms = {"k1": 0.1, "k2": -0.2, "k3": 0.3, "k4": 0.4, "p1": 0.01, "p2": 0.02}
    assert torch.equal(image(**terms), image(distortion_params=list(terms.values())))
    assert torch.equal(image(is_fisheye=True), image(camera_model="OPENCV_FISHEYE"))
    assert not torch.equal(image(is_fisheye=True), image())


def test_photos_of_one_camera_share_a_map(tmp_path):
    pixel_module._sampling_map.cache_clear()
    load(write_nerfstudio(tmp_path, k1=0.1)).train.preload()
    assert pixel_module._sampling_map.cache_info()[:2] == (2, 1)


def test_a_polynomial_that_folds_back_is_zoomed_past():
    lens = Lens(200, 200, 100, 100, 100, 100, Distortion(radial=(-0.4,)))
    corner, fold = np.hypot(0.995, 0.995), (1 / (3 * 0.4)) ** 0.5
    assert least_zoom(lens) == pytest.approx(corner / fold, rel=0.04)


@settings(max_examples=40)
@given(st.floats(-0.1, 0.5), st.floats(0, 0.2), st.floats(-0.02, 0.02), st.floats(-30, 30), st.booleans())
def test_the_zoom_leaves_no_border_and_wastes_none(k1, k2, p, offset, fisheye):
    lens = Lens(300, 200, 250, 260, 150 + offset, 100 - offset, Distortion(fisheye, (k1, k2), (), (p, -p)))
    zoom = least_zoom(lens)
    u, v = lens.sources(zoom, np.arange(300) + 0.5, np.arange(200) + 0.5)
    overshoot = max(0.5 - u.min(), u.max() - 299.5, 0.5 - v.min(), v.max() - 199.5)
    assert overshoot < 1.02 and (zoom == 1 or overshoot > 0.98)
