"""--depths: reading the maps, the pull of their loss, and the fused step with depths and exposures."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import splatmerge
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.scene.exposures import with_exposures
from splatmerge.scene.primitives import GAUSSIAN, SURFEL
from splatmerge.scene.rows import Rows
from splatmerge.scene.views import Split
from splatmerge.training.exposure import ExposureOptimiser
from splatmerge.training.step import AutogradStepper
from splatmerge.utils.errors import UserError
from tests.captures import load, numbered, png, save, write_blender, write_colmap
from tests.runs import Pictures, fused_stepper, pictures_of, some_round, steps_over
from tests.scenes import random_gaussians, relative_error, ring_cameras
from tests.small_scene import HEIGHT, WIDTH, small_model, write_scene

RAMP = np.broadcast_to(1000 * np.arange(24, dtype=np.uint16), (16, 24))


@pytest.fixture
def colmap(tmp_path):
    """Five photos: the last two have a wild scale, and no map."""
    write_colmap(tmp_path, numbered(5))
    stems = [name.rpartition(".")[0] for name in numbered(5)]
    (tmp_path / "depths").mkdir()
    for stem in stems[:4]:
        Image.fromarray(RAMP.copy()).save(tmp_path / "depths" / f"{stem}.png")
    fits = {stem: {"scale": s, "offset": 0.25} for stem, s in zip(stems, (2, 2, 3, 11, 2), strict=True)}
    (tmp_path / "sparse/0/depth_params.json").write_text(json.dumps(fits))
    return tmp_path


def test_maps_are_scaled_and_resized_and_doubtful_ones_left_out(colmap, caplog):
    views = load(colmap, depths="depths", resolution=2).train
    expected = torch.tensor(3 * (2000 * np.arange(12) + 500) / 65536 + 0.25).float().expand(8, 12)
    assert torch.allclose(views.inverse_depth(2), expected)
    assert views.inverse_depth(3) is None and views.inverse_depth(4) is None
    assert "2 photos train without depth" in caplog.text


def test_blender_maps_need_no_parameters_and_serve_only_the_training_photos(tmp_path):
    write_blender(tmp_path)
    for name in ("r_10", "r_3"):  # the first photo of each set
        save(tmp_path / f"depths/{name}.png", np.full((16, 24, 3), 128, np.uint8))
    dataset = load(tmp_path, depths="depths", hold_out=True)
    assert dataset.train.inverse_depth(0).eq(0.25).all() and dataset.test.inverse_depth(0) is None


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root, path: (root / "sparse/0/depth_params.json").unlink(), "make_depth_scale"),
        (lambda root, path: (root / "sparse/0/depth_params.json").write_text("[]"), "a scale and an offset"),
        (lambda root, path: (root / "depths").rename(root / "other"), "No photo has a depth map"),
        (lambda root, path: Image.new("L", (48, 16)).save(path), "cropped or stretched"),
        (lambda root, path: Image.new("RGB", (24, 16), "red").save(path), "in colour"),
        (
            lambda root, path: path.write_bytes(png(24, 16, 16, 2, (b"\0" + b"\0\1\0\2\0\3" * 24) * 16)),
            "in colour",
        ),
    ],
)
def test_unusable_maps_are_refused(colmap, damage, message):
    damage(colmap, min((colmap / "depths").iterdir()))
    with pytest.raises(UserError, match=message):
        load(colmap, depths="depths").train.preload()


@pytest.mark.parametrize(("primitive", "planted"), [(GAUSSIAN, 5.0), (SURFEL, 3.0)])
def test_a_wall_that_the_photo_cannot_place_moves_to_the_planted_depth(tmp_path, primitive, planted):
    wall = small_model(1)  # it fills the view from a depth of 4, with one colour
    wall.means[0], wall.quats[0] = 0, torch.tensor([1.0, 0, 0, 0])
    wall.log_scales[0], wall.opacity_logits[0] = torch.tensor([3.0, 3, -3]), 9
    write_scene(tmp_path, wall, views=1)
    (tmp_path / "depths").mkdir()
    Image.fromarray(np.full((HEIGHT, WIDTH), 32768, np.uint16)).save(tmp_path / "depths/00.png")
    (tmp_path / "depth_params.json").write_text(json.dumps({"00": {"scale": 2 / planted, "offset": 0}}))
    data = splatmerge.load_scene(tmp_path, depths="depths", device="cpu")
    rates = {"position_lr_init": 0.08, "position_lr_final": 0.01, "position_lr_max_steps": 50}
    model = splatmerge.train(data, wall.with_primitive(primitive), iterations=50, **rates).model
    assert 4 + float(model.means[0, 2]) == pytest.approx(planted, abs=0.15)


def trained(device, fused, primitive, in_round):
    """The losses of three steps, and the first moments after them. The second step has no depth."""
    random, cameras = torch.Generator().manual_seed(0), ring_cameras(2, 32, 24, distance=2.0)
    views = pictures_of(random_gaussians(150, seed=9), cameras).to(device)
    known = {c.name: torch.eye(3, 4) + 0.2 * torch.rand(3, 4, generator=random) for c in cameras}
    split = with_exposures(Split(views, Pictures([], [])), known, device)
    depth, mask = (value.to(device) for value in torch.rand(2, 24, 32, generator=random))
    depth[:8, :8] = torch.nan  # a sensor's hole
    optimiser = ExposureOptimiser(split, OptimizationOptions(), 0)
    steps = steps_over(split.train, depth_weight=2.0, mask=mask < 0.8, gather_stats=not in_round)

    def plan(number):
        learn = partial(optimiser.update, number % 2, number)
        return replace(steps(number), inverse_depth=depth if number % 2 else None, learn_exposure=learn)

    rows = Rows.fresh(random_gaussians(100, scale=0.1).with_primitive(primitive).to(device))
    merge = some_round(rows, 30, 10) if in_round else None
    stepper = fused_stepper(device, flat=primitive.flat) if fused else AutogradStepper()
    if fused:
        stepper.capacity = 8  # so that the steps are queued twice
    with torch.no_grad():
        losses = stepper.run(rows, merge, range(1, 4), plan).losses
    moments = rows.first.tensors() | {"exposures": optimiser.state_dict()["first"]}
    extra = {"merged": merge.merged_rows.first.means} if merge else {"stats": rows.stats[:, 0]}
    return losses, moments | extra


@pytest.mark.parametrize(("primitive", "in_round"), [(GAUSSIAN, False), (GAUSSIAN, True), (SURFEL, False)])
def test_the_fused_step_follows_depths_and_exposures_as_autograd_does(step_device, primitive, in_round):
    losses, moments = trained(step_device, True, primitive, in_round)
    expected_losses, expected = trained(torch.device("cpu"), False, primitive, in_round)
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    for name, moment in moments.items():
        assert moment.any() and relative_error(moment, expected[name]) < 5e-3, name
