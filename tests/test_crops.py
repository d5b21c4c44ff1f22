"""compare --crops."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from splatmerge.cli import run
from splatmerge.evaluation.crops import GAP, LINE, Column, crop_sheet, worst_places
from splatmerge.evaluation.quality import rendered_bytes
from splatmerge.scene.model_io import save_gaussians
from tests.small_scene import ring_camera, small_model, write_scene


def column(images):
    return Column("a\nvery long name " * 9, "\udc80", images.__getitem__)


def no_masks(_):
    return None


def cell(sheet, row, index, shown):
    top, left = 2 * LINE + row * (shown + LINE + GAP), index * (shown + GAP)
    return np.asarray(sheet)[top : top + shown, left : left + shown]


def test_planted_changes_are_found_in_order_unless_masked():
    first = torch.zeros(3, 40, 64, 3, dtype=torch.uint8)
    second = first.clone()
    second[0, 2:10, 50:58], second[2, 30:38, 5:13], second[2, 0:8, 20:28] = 100, 200, 50
    models, mask = [column(first), column(second)], torch.ones(40, 64, dtype=torch.bool)
    places = worst_places(models, 3, no_masks, 2, 8)
    assert [place[1:] for place in places] == [(2, 30, 5, 8), (0, 2, 50, 8)]
    sheet = crop_sheet(models, places, "abc", no_masks)
    assert [np.unique(cell(sheet, *at, 256)).tolist() for at in ((0, 1), (0, 2), (1, 2))] == [
        [0],
        [200],
        [100],
    ]
    mask[30:] = False
    assert [place[1:4] for place in worst_places(models, 3, lambda _: mask, 2, 8)] == [(0, 2, 50), (2, 0, 20)]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 50), st.integers(1, 50), st.none() | st.integers(1, 60))
def test_places_lie_in_the_view_and_apart(height, width, side):
    images = torch.randint(256, (2, 1, height, width, 3), generator=torch.Generator().manual_seed(0)).byte()
    places = worst_places(list(map(column, images)), 1, no_masks, 5, side)
    assert places and all(p.cut(images[0, 0]).shape == (p.side, p.side, 3) for p in places)
    assert all(
        max(abs(a.top - b.top), abs(a.left - b.left)) >= a.side for a, b in itertools.combinations(places, 2)
    )


@pytest.fixture
def models(tmp_path):
    save_gaussians(small_model(), tmp_path / "a.ply")
    save_gaussians(small_model().select(torch.arange(150)), tmp_path / "b.ply")
    return [str(tmp_path / "a.ply"), str(tmp_path / "b.ply"), "--device", "cpu", "--no_lpips"]


def test_photo_input_and_result_stand_side_by_side(tmp_path, models):
    scene = write_scene(tmp_path / "scene", small_model(), views=8)  # its first view alone is a test view
    flags = ["-s", str(scene), "--crops", str(tmp_path / "c.png"), "--crop_size", "99", "--crop_count", "1"]
    assert run("compare", [*models, *flags]) == 0
    sheet, zoom = Image.open(tmp_path / "c.png"), 11  # from 24 pixels to 256 or more
    photo, before, after = (
        cell(sheet, 0, index, 24 * zoom)[::zoom, ::zoom].astype(int) for index in (1, 2, 3)
    )
    fewer = rendered_bytes(
        ring_camera(0, 8), small_model().select(torch.arange(150)), (0, 0, 0), "native"
    ).numpy()
    assert abs(photo - before).max() <= 1 < abs(before - after).max()
    assert min(abs(after - fewer[:, left : left + 24]).max() for left in range(9)) <= 1


def test_crops_without_photos_and_bad_names(tmp_path, models, capsys):
    assert run("compare", [*models, "--views", "2", "--size", "32", "--crops", str(tmp_path / "c.png")]) == 0
    sheet = Image.open(tmp_path / "c.png")
    assert sheet.size == (3 * 256 + 2 * GAP, 2 * LINE + 4 * (256 + LINE + GAP))
    assert all((cell(sheet, row, 1, 256) != cell(sheet, row, 2, 256)).any() for row in range(4))
    assert run("compare", [*models, "--crops", str(tmp_path / "c.gif")]) == 2
    assert "must end in .png" in capsys.readouterr().err
