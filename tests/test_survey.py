"""Views from a model's shape, and the figure that they give."""

import numpy as np
import pytest

import splatmerge
import train_merge
from splatmerge.evaluation.agreement import Reference, layers_of
from splatmerge.evaluation.renders import layer_of
from splatmerge.photo_free.viewpoints import layout_of
from splatmerge.photo_free.voxels import NOTHING, Voxels
from splatmerge.rendering import BLACK
from splatmerge.scene.camera_json import read_cameras_json
from splatmerge.scene.camera_placement import look_at, spread_directions
from splatmerge.scene.model_io import save_gaussians
from tests.small_scene import call, read_json
from tests.test_photo_free import blobs, placed


def rooms(count):
    """A row of closed unit cubes along x."""
    cube = np.mgrid[:13, :13, :13].reshape(3, -1).T
    walls = cube[(cube % 12 == 0).any(1)]
    points = np.unique(np.vstack([walls + np.array((12 * n, 0, 0)) for n in range(count)]), axis=0)
    return blobs(points / 12, 0.045)


def views_in_each(cameras, count):
    eyes = np.array([camera.centre for camera in cameras])
    inside = ((eyes > 0) & (eyes < (count, 1, 1))).all(1)
    return np.bincount(eyes[inside, 0].astype(int), minlength=count)


def test_rays_end_on_a_shell_from_both_sides_and_not_beyond_their_limit():
    rng = np.random.default_rng(0)
    shell = blobs(spread_directions(4000, rng), 0.03)
    layout, ways = layout_of(shell), np.vstack((spread_directions(200, rng), np.eye(3)))
    voxels, unit = Voxels(shell, layout, rng), 1 / layout.core
    for starts, headings, expected in ((0 * ways, ways, 1), (3 * unit * ways, -ways, 2)):
        assert np.median(voxels.cast(starts, headings)[1]) / unit == pytest.approx(expected, abs=0.1)
    assert (voxels.cast(np.zeros(3), ways, 0.6 * unit)[0] == NOTHING).all()
    assert np.isinf(voxels.cast(1.5 * unit * ways, ways)[1]).all()


def test_every_room_gets_views_and_more_rooms_get_more():
    few, many = (placed(rooms(count), 2, 99)[1] for count in (1, 5))
    assert 2 * len(few) < len(many) and views_in_each(many, 5).min() >= 3


def test_the_seen_share_falls_with_the_rooms_that_are_left_out():
    found, cameras = placed(rooms(4), 60)
    half = [camera for camera in cameras if camera.centre[0] < 2]
    assert found.survey.seen_share(cameras, cameras) == 1
    assert found.survey.seen_share(half, cameras) == pytest.approx(0.5, abs=0.2)


def test_a_flats_figure_is_that_of_a_visitor_and_from_other_views_than_it_learns_from(tmp_path, capsys):
    model, out = rooms(3), tmp_path / "out"
    save_gaussians(model, tmp_path / "flat.ply")
    flags = ("--keep", 0.5, "--iterations", 0, "--teacher_size", 32)
    assert call(train_merge, "--start_checkpoint", tmp_path / "flat.ply", "-m", out, *flags) == 0
    summary, cameras = read_json(out / "summary.json"), read_cameras_json(out / "cameras.json")
    test, train = cameras[: summary["view_count"]], cameras[summary["view_count"] :]
    assert views_in_each(test, 3).min() >= 3 and len(train) > 16
    assert not {tuple(camera.centre) for camera in test} & {tuple(camera.centre) for camera in train}
    assert f"teacher_views: {len(train)}" in (out / "config.yaml").read_text()

    middles, ways = np.c_[np.arange(12) % 3 + 0.5, np.full((12, 2), 0.5)], np.random.default_rng(0)
    visits = [look_at(middle, middle + ways.normal(size=3), 96, 70) for middle in middles]
    true, after = (
        Reference.of(model, visits).agreement(layers_of(splatmerge.load(out)), BLACK),
        summary["after"],
    )
    assert true.psnr - 4 < after["psnr"] < true.psnr + 2
    assert after["worst_psnr"] < after["low_psnr"] < after["psnr"] and 0.8 < summary["seen_share"] <= 1
    assert f"saw {summary['seen_share']:.0%} of the surface" in capsys.readouterr().out


@pytest.mark.parametrize("focus", [(0.5, 0.5, 0.5, 0.9), (1.02, 1.1, 1.1, -0.1, -0.1, -0.1)])
def test_a_focus_gets_more_of_the_gaussians_and_the_rest_stays_closed(focus):
    model = rooms(3)
    plain, focused = (
        splatmerge.merge(model, keep=0.3, iterations=0, teacher_size=32, focus=where).model
        for where in ((), focus)
    )
    assert (focused.means[:, 0] < 1.02).sum() > 1.15 * (plain.means[:, 0] < 1.02).sum()
    far_room = np.array((2.5, 0.5, 0.5))
    for way in spread_directions(6, np.random.default_rng(0)):
        assert layer_of(look_at(far_room, far_room + way, 24, 70), focused)[3].min() > 0.5


@pytest.mark.parametrize(
    ("focus", "message"),
    [((9, 9, 9, 1), "No Gaussian lies"), ((0, 0, 0), "takes"), ((0, 0, 0, 0), "above 0")],
)
def test_a_focus_that_holds_nothing_is_refused(focus, message):
    with pytest.raises(splatmerge.UserError, match=message):
        splatmerge.merge(rooms(1), iterations=0, focus=focus)
