"""A report without photos: the views that it chooses, and its plan."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from splatmerge.cli import run
from splatmerge.rendering import render
from splatmerge.rendering.viewers import VIEWERS
from splatmerge.runs.report.choosing import quarter_turns, telling_views
from splatmerge.runs.report.site_plan import overhead
from splatmerge.scene.camera_placement import look_at, upright
from splatmerge.scene.model_io import save_gaussians
from tests.small_scene import read_json
from tests.test_photo_free import blobs
from tests.wide_scene import row_of

UP = np.array((0.0, 0, 1))
SEEDS = st.integers(0, 10**6)


def room(rng, count=3000, roofed=True):
    """Points on the faces of a box of 8 × 4 × 3."""
    points, axes = rng.uniform(size=(count, 3)), rng.integers(3, size=count)
    points[np.arange(count), axes] = rng.integers(2, size=count)
    return points[roofed | (points[:, 2] < 1)] * (8, 4, 3)


def eyes_in(rng, turn=None, scale=1.0):
    places = rng.uniform((1, 1, 1), (7, 3, 2), (12, 3))
    places = scale * (turn.apply(places) if turn else places)
    return [look_at(place, place + rng.normal(size=3), 32, 60) for place in places]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(SEEDS, st.sampled_from([1e-3, 1, 1e3]))
def test_the_plan_is_square_to_the_walls_and_marks_what_it_draws_however_the_model_lies(seed, scale):
    rng, turn = np.random.default_rng(seed), Rotation.random(random_state=seed)
    view = overhead(scale * turn.apply(room(rng)), eyes_in(rng, turn, scale), (), turn.apply(UP))
    corners = scale * turn.apply([(0, 0, 1.5), (8, 0, 1.5), (0, 4, 1.5), (8, 4, 1.5)])
    marks = np.array([view.place(corner) for corner in corners])
    along, across = marks[1] - marks[0], marks[2] - marks[0]
    assert view.indoors and abs(along[1]) < 0.02 * abs(along[0]) and view.camera.in_view(corners).all()
    assert along[0] * across[1] < 0  # it is not mirrored, and the page's y runs down
    assert np.abs(view.camera.project(corners)[0] - marks).max() < 3


@pytest.mark.parametrize("roofed", [True, False])
def test_a_ceiling_is_cut_away_and_the_floor_shows(roofed):
    rng = np.random.default_rng(0)
    points = room(rng, roofed=roofed)
    model = blobs(points, np.full(len(points), 0.25))
    model.sh[:, 0] = torch.tensor(np.where(points[:, 2:] == 0, (2, -2, -2), (-2, 2, -2)))
    view = overhead(points, eyes_in(rng), (), UP)
    image = render(view.camera.downscaled(60), model).image
    red, green, _ = image[:, image.shape[1] // 2, 30]
    assert red > 0.9 and green < 0.1 and view.indoors >= roofed


def test_cameras_around_an_object_cut_nothing():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2000, 3))
    view = overhead(
        points, [look_at(9 * p / np.linalg.norm(p), np.zeros(3), 32, 50) for p in points[:20]], (), UP
    )
    assert (
        not view.indoors
        and (
            points @ view.camera.world_to_camera[2, :3] + view.camera.world_to_camera[2, 3] > view.camera.near
        ).all()
    )


@given(SEEDS)
def test_quarter_turns_bring_up_to_the_top(seed):
    place, up = np.random.default_rng(seed).normal(size=(2, 3))
    camera = look_at(place, np.zeros(3), 101, 60)
    step = camera.project(1e-4 * up[None])[0][0] - 50.5
    x, y = (50 + 40 * step / np.linalg.norm(step)).round().astype(int)
    image = np.zeros((101, 101))
    image[y, x] = 1
    ((row, column),) = np.argwhere(np.rot90(image, quarter_turns(camera, up)))
    assert 50 - row >= abs(column - 50) - 1


def test_views_are_chosen_level_with_detail_and_unlike_each_other():
    rng = np.random.default_rng(0)
    places = {
        "blank": (5, 1, 0),
        "below": (1, 0, -5),
        "front": (5, 0, 1),
        "twin": (5, 0.2, 1),
        "back": (-5, 0, 0),
        "outside": (0, 9, 1.5),
    }
    cameras = [upright(look_at(np.array(p, float), np.zeros(3), 48, 60), UP) for p in places.values()]
    noise = torch.from_numpy(rng.integers(256, size=(48, 48, 4), dtype=np.uint8))
    images = [noise * (name != "blank") for name in places]
    for name, image in zip(places, images, strict=True):
        image[..., 3] = 255
        image[:24, :, 3] = 255 * (name != "outside")
    views = SimpleNamespace(cameras=cameras, image=images.__getitem__)
    first, second = (list(places)[i] for i in telling_views(views, rng.normal(size=(500, 3)) / 2, UP, 2))
    assert first in ("front", "twin") and second == "back"


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_plan_has_the_figures_that_the_run_reports(tmp_path, blocks):
    save_gaussians(row_of(2, rows=200), tmp_path / "in.ply")
    flags = f"--keep 0.5 --iterations 0 --teacher_views 6 --teacher_size 24 --blocks {blocks} --device cpu"
    assert (
        run(
            "merge",
            ["--start_checkpoint", str(tmp_path / "in.ply"), "-m", str(tmp_path / "o"), *flags.split()],
        )
        == 0
    )
    summary, html = read_json(tmp_path / "o/summary.json"), (tmp_path / "o/report.html").read_text("utf-8")
    marks, after = [float(text) for text in re.findall(r"<title>([\d.]+) dB", html)], summary["after"]
    assert len(marks) == summary["view_count"] and np.mean(marks) == pytest.approx(after["psnr"], abs=0.06)
    low = re.findall(r'"scored low".*?<title>([\d.]+) dB', html)
    assert np.mean([float(text) for text in low]) == pytest.approx(after["low_psnr"], abs=0.06)
    assert (
        f"Worst view: {after['worst_psnr']:.1f} dB" in html and f"{after['low_psnr']:.1f} dB<small>" in html
    )
    assert html.count('class="trained"') == 6 and f"<dd>{summary['seen_share']:.0%}" in html


@pytest.mark.parametrize("blocks", [1, 2])
def test_pictures_are_drawn_as_the_named_viewer_does_and_for_any_as_the_worst_does_too(tmp_path, blocks):
    save_gaussians(row_of(2, rows=200), tmp_path / "in.ply")

    def report(viewer):
        flags = (
            f"--keep 0.5 --iterations 0 --teacher_views 4 --teacher_size 24 --blocks {blocks} --device cpu"
        )
        files = [str(tmp_path / "in.ply"), str(tmp_path / f"{viewer}.splat")]
        assert run("shrink", [*files, "--report", "--viewer", viewer, *flags.split()]) == 0
        return (tmp_path / f"{viewer}.splat.html").read_text("utf-8")

    def first(html, kind):
        return re.search(f'class="{kind}"[^>]*base64,([^"]*)', html)[1]

    mixed = report("any")
    figure, title = re.search(r"In the worst viewer</dt><dd>([^<]*)<small>([^<]*)", mixed).groups()
    named = report(next(name for name, viewer in VIEWERS.items() if viewer.title == title))
    assert f"Likeness</dt><dd>{figure}" in named and f"as {title} draws it" in named
    assert first(named, "after") == first(mixed, "other") != first(mixed, "after")
    assert 'id="worst-viewer"' in mixed and 'id="worst-viewer"' not in named
