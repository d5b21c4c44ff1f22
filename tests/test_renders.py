"""The cache of a model's own renders."""

import weakref

import pytest
import torch

from splatmerge.evaluation import renders
from tests.scenes import random_gaussians, ring_cameras

CPU = torch.device("cpu")
VIEWS, VIEW_BYTES = 6, 4 * 32 * 28


@pytest.mark.parametrize("room", [0, 2, VIEWS])
def test_only_the_renders_that_do_not_fit_are_drawn_again(room, monkeypatch):
    model, cameras, drawn = random_gaussians(50), ring_cameras(VIEWS, 32, 28), []
    wanted, draw = [renders.render_rgba(camera, model) for camera in cameras], renders.render_rgba
    monkeypatch.setattr(renders, "CPU_CACHE_BYTES", room * VIEW_BYTES)
    monkeypatch.setattr(renders, "render_rgba", lambda c, model: drawn.append(c) or draw(c, model))
    views, held = renders.Renders(model, cameras, CPU), weakref.ref(model)
    del model
    views.preload()
    assert drawn == cameras[:room]
    for _ in range(2):
        assert all(torch.equal(views.image(index), wanted[index]) for index in range(VIEWS))
    assert drawn == cameras + cameras[room:]
    assert (held() is None) == (room == VIEWS)
