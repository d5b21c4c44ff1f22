"""The views that blocks without photos take from the whole scene."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import splatmerge
from splatmerge.blocks import blocked_scene, cutting, phases
from splatmerge.blocks.districts import Districts, Sample
from splatmerge.blocks.sights import TILES, Sights, pixel_mask, put_sights, sights_of, tile_rays
from splatmerge.blocks.store import Store
from splatmerge.scene.camera_placement import look_at, upright
from splatmerge.scene.gaussians import joined
from splatmerge.utils.errors import UserError
from tests.small_scene import small_model
from tests.wide_scene import ball, row_of

INSTANT = {"iterations": 0, "teacher_views": 12, "teacher_size": 32, "device": "cpu"}


@pytest.fixture(autouse=True)
def few_views(monkeypatch):
    monkeypatch.setattr(phases, "SCORED_VIEWS", 1)
    monkeypatch.setattr(phases, "CPU_THREADS", 1)


def test_a_tile_s_ray_passes_through_its_pixels_and_sights_are_stored():
    camera = upright(look_at(np.array([1.0, 2, 3]), np.zeros(3), 64, 60), np.array([0.6, 0.8, 0]))
    camera, clear = camera.resized(64, 48), np.random.default_rng(0).random((1, TILES, TILES)) < 0.5
    put_sights(store := Store(), "train", 0, Sights([camera], np.ones(1), clear))
    found = sights_of(store, "train", 0)
    x, y = camera.project(camera.centre + tile_rays(found.cameras).reshape(-1, 3))[0].astype(int).T
    assert np.array_equal(pixel_mask(torch.from_numpy(found.clear[0]), camera).numpy()[y, x], clear.ravel())


@pytest.mark.parametrize(("blocks", "overlaps"), [(1, [[0], [0]]), (2, [[0], [1]]), (4, [[0, 1], [2, 3]])])
def test_districts_are_the_separate_parts_whatever_the_blocks(blocks, overlaps, monkeypatch):
    monkeypatch.setattr(cutting, "PATCH_ROWS", 200)
    model = row_of(2, spacing=300.0)
    assert Districts(Sample(model, 1)).blocks(cutting.cut(model, len(model), blocks, 1)) == overlaps


@pytest.mark.parametrize("held", [10_000, 1000])
def test_a_block_s_views_are_masked_where_another_hides_it(held, monkeypatch):
    monkeypatch.setattr(blocked_scene, "HELD_ROWS", held)
    monkeypatch.setattr(cutting, "PATCH_ROWS", 1000)
    solid, survey, hidden = ball(1600), phases.PHASES["survey"], []
    solid.opacity_logits[:] = 4

    def watched(blocked, block):
        sights, (low, high) = sights_of(blocked.store, "train", block), blocked.plan.cut.boxes()[block]
        for camera, clear in zip(sights.cameras, sights.clear, strict=True):
            assert clear.all() or not ((low < camera.centre) & (camera.centre < high)).all()
            hidden.append(not clear.all())
        return survey(blocked, block)

    monkeypatch.setitem(phases.PHASES, "survey", watched)
    splatmerge.merge(solid, blocks=2, keep=0.5, **INSTANT | {"teacher_views": 32})
    assert 0 < sum(hidden) < len(hidden)


@pytest.mark.parametrize("patch", [10_000, 400])  # one district, and two
def test_a_focus_draws_gaussians_to_its_block(patch, monkeypatch):
    monkeypatch.setattr(cutting, "PATCH_ROWS", patch)
    one = ball(300)
    model = joined((one, replace(one, means=one.means + torch.tensor([12.0, 0, 0]))))
    for x, order in ((0, 1), (12, -1)):
        result = splatmerge.merge(model, blocks=2, keep=0.3, focus=(x, 0, 0, 2), **INSTANT)
        focused, other = [record["after"]["points"] for record in result.records][::order]
        assert focused > 1.3 * other > 13
    with pytest.raises(UserError, match="within --focus"):
        splatmerge.merge(model, blocks=2, keep=0.3, focus=(6, 0, 0, 1), **INSTANT)


def test_the_rows_that_go_whole_follow_their_size_and_the_gpus_memory(monkeypatch):
    full, bare, cpu = small_model().with_sh_degree(3), small_model().with_sh_degree(0), torch.device("cpu")
    assert cutting.whole_rows(full, cpu) == cutting.WHOLE_ROWS
    assert cutting.whole_rows(bare, cpu) / cutting.WHOLE_ROWS == pytest.approx(2.15, abs=0.1)
    for memory, stays_whole in ((8e9, False), (24e9, True)):
        monkeypatch.setattr(cutting, "gpu_bytes", lambda device, memory=memory: memory)
        assert (cutting.whole_rows(bare, torch.device("cuda")) > 12_000_000) == stays_whole
