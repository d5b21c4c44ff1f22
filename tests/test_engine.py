"""Our web formats in the real PlayCanvas engine."""

from dataclasses import replace

import numpy as np

from splatmerge.evaluation.renders import Renders
from splatmerge.packing.pack import pack
from splatmerge.scene.camera_placement import look_at
from splatmerge.scene.model_io import load_gaussians, save_gaussians
from tests.engine import engine, our_picture, psnr
from tests.scenes import random_gaussians

AGREEMENT = 33  # dB. The engine cuts Gaussians off at 2.8 σ, keeps fewer bits, and blends in bytes


def test_the_engine_draws_our_files_as_we_do(tmp_path):
    model = random_gaussians(300)
    model.sh[:, 0] *= 0.5  # the engine cannot blend colours above white
    camera = look_at(np.array([2.0, -1.5, -2.5]), np.zeros(3), 128, 50)
    tiny = replace(model, log_scales=model.log_scales - 2, antialiased=True, filter_variance=0.1)
    cases = {
        "a.sog": (model, {}),
        "b.sog": (model, {"sog_version": 3}),
        "c.glb": (model, {}),
        "d.sog": (tiny, {}),
    }
    with engine() as browser:
        for name, (written, options) in cases.items():
            save_gaussians(written, tmp_path / name, **options)
            browser.show(tmp_path / name)
            picture = browser.draw(camera)
            found = psnr(picture, our_picture(camera, written))
            wrong = replace(tiny, antialiased=False) if written is tiny else model.with_sh_degree(2)
            assert found > AGREEMENT > psnr(picture, our_picture(camera, wrong)), name
        (tmp_path / "e.sog").write_bytes(
            pack(model, Renders(model, [camera], model.device), "sog", steps=0).data
        )
        browser.show(tmp_path / "e.sog")
        assert psnr(browser.draw(camera), our_picture(camera, load_gaussians(tmp_path / "e.sog"))) > AGREEMENT
