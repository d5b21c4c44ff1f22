"""Masked pixels are left out of the loss, the merge scores and the metrics."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from PIL import Image

import splatmerge
import train_merge
from splatmerge.evaluation.quality import compare, evaluate
from splatmerge.kernels.rasterizer import cpu, cuda
from splatmerge.kernels.rasterizer.interface import Settings
from splatmerge.options.merge import MERGE_DEFAULTS, MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.rendering import BLACK, WHITE, render
from splatmerge.scene.datasets import pixels as image_files
from splatmerge.scene.rows import Rows
from splatmerge.training.field_step import FieldOptimiser
from splatmerge.training.loop import Setup
from splatmerge.training.merge_plan import start_merging
from splatmerge.training.step import AutogradStepper
from splatmerge.utils.errors import UserError
from tests.captures import edit_json, load, pixels, save, write_colmap, write_nerfstudio
from tests.runs import Pictures, fused_stepper, pictures_of, steps_over, with_field
from tests.scenes import leaves, random_camera, random_gaussians, random_splats, relative_error, ring_cameras
from tests.small_scene import call, small_model, write_model, write_scene

KEEP = pixels(9)[..., 0] > 100
ENCODINGS = {
    "0 and 255": KEEP.astype(np.uint8) * 255,
    "0 and 1": KEEP.astype(np.uint8),
    "labels": KEEP * (1 + pixels(3)[..., 0] // 2),
    "one bit": KEEP,
    "0 and 1 in 16 bits": KEEP.astype(np.uint16),
    "red": np.dstack([KEEP, 0 * KEEP, 0 * KEEP]).astype(np.uint8) * 128,
    "alpha": np.dstack([pixels(5), KEEP.astype(np.uint8) * 255]),
}


def with_mask(root, mask, photo=None, **lens):
    save(write_nerfstudio(root, **lens) / "m.png", mask)
    edit_json(root / "transforms.json", lambda scene: scene["frames"][0].update(mask_path="m.png"))
    if photo is not None:
        save(root / "images/0000.png", photo)
    return root


@pytest.mark.parametrize("mask", ENCODINGS.values(), ids=ENCODINGS)
def test_black_leaves_a_pixel_out(tmp_path, mask):
    save(write_colmap(tmp_path / "a") / "masks/0000.png.png", mask)
    for scene in (tmp_path / "a", with_mask(tmp_path / "b", mask)):
        train = load(scene).train
        train.preload()
        np.testing.assert_array_equal(train.subset([1, 0]).mask(1), KEEP)
        np.testing.assert_array_equal(train.image(0), pixels(0))
        assert train.mask(1) is load(scene, masks="none").train.mask(0) is None


def test_a_mask_is_decoded_once(tmp_path, monkeypatch):
    decoded, read = [], image_files._mask_pixels
    monkeypatch.setattr(image_files, "_mask_pixels", lambda path: decoded.append(path) or read(path))
    train = load(with_mask(tmp_path, KEEP)).train
    train.preload()
    assert train.mask(0).any() and len(decoded) == 1


def test_a_resumed_run_notices_a_changed_mask(tmp_path, capsys):
    scene, keep = write_scene(tmp_path / "scene", small_model()), np.tile(np.arange(32) > 3, (24, 1))
    save(scene / "masks/03.png", keep)
    edit_json(scene / "transforms.json", lambda stated: stated["frames"][3].update(mask_path="masks/03.png"))
    flags = (
        "-s",
        scene,
        "--start_checkpoint",
        write_model(tmp_path / "in", small_model()),
        "--iterations",
        0,
    )
    assert call(train_merge, *flags, "-m", tmp_path / "out") == 0
    (tmp_path / "out" / "summary.json").unlink()
    for mask, status in ((keep[:, ::-1], 2), (keep | True, 2), (keep, 0)):
        save(scene / "masks/03.png", mask)
        assert call(train_merge, "--resume", "-m", tmp_path / "out") == status
    assert capsys.readouterr().err.count("the mask of 03.png has changed") == 2


def test_a_scene_of_tensors_takes_masks():
    model, cameras = small_model(), ring_cameras(2, 32, 24)
    keep = (torch.arange(32) > 15).expand(24, 32)
    images = [render(camera, model).image.clamp(0, 1).where(keep, 1) for camera in cameras]
    given = [keep, keep[None].float()]
    scene = splatmerge.scene_from_tensors(cameras, images, cameras, images, masks=given, test_masks=given)
    assert torch.equal(scene.train.mask(1), keep) and splatmerge.evaluate(model, scene).psnr > 50
    for bad, message in (
        ([keep], "1 masks"),
        ([keep.T, None], "must be"),
        ([None, keep & False], "no pixel"),
    ):
        with pytest.raises(UserError, match=message):
            splatmerge.scene_from_tensors(cameras, images, masks=bad)


def test_a_jpeg_masks_ringing_is_black(tmp_path):
    keep = np.arange(24) + np.arange(16)[:, None] > 17
    save(write_colmap(tmp_path) / "masks/0000.jpg", keep.astype(np.uint8) * 255, format="JPEG")
    assert np.asarray(Image.open(tmp_path / "masks/0000.jpg"))[~keep].any()
    np.testing.assert_array_equal(load(tmp_path).train.mask(0), keep)


@pytest.mark.parametrize(("resolution", "lens"), [(2, {}), (1, {"k1": -0.3}), (2, {"k1": 0.2})])
def test_nothing_masked_reaches_a_pixel_that_counts(tmp_path, resolution, lens):
    keep = np.tile(np.arange(24) > 6, (16, 1))
    other = np.where(keep[..., None], pixels(0), pixels(1))
    first, second = (
        load(with_mask(tmp_path / name, keep, photo, **lens), resolution=resolution).train
        for name, photo in (("a", pixels(0)), ("b", other))
    )
    mask = first.mask(0)
    assert 0.4 < mask.float().mean() < keep.mean()
    assert torch.equal(first.image(0)[mask], second.image(0)[mask])


def test_masks_that_leave_nothing_or_fit_no_photo_are_reported(tmp_path, caplog):
    save(write_colmap(tmp_path, ["a.png"]) / "masks/b.png", KEEP)
    with pytest.raises(UserError, match=r"would be 'a\.png'.*--masks none"):
        load(tmp_path)
    assert load(tmp_path, masks="none").train.mask(0) is None
    save(tmp_path / "masks/a.png", KEEP & False)
    with pytest.raises(UserError, match="leave no pixel"):
        load(tmp_path)
    save(write_colmap(tmp_path / "b") / "masks/0001.png", KEEP & False)
    assert len(load(tmp_path / "b").train) == 2 and "left out: '0001.png'" in caplog.text


@dataclass
class Masked(Pictures):
    keep: torch.Tensor

    def mask(self, index):
        return self.keep


def spoilt(views, seed, alpha=False):
    """The views with noise over their left part, which is masked."""
    keep = (torch.arange(40) >= 17).repeat(30, 1)
    images = [torch.cat((image, image[..., :1]), 2) if alpha else image for image in views.images]
    noise = torch.from_numpy(pixels(seed, 40, 30, 3 + alpha))
    return Masked(views.cameras, [image.where(keep[..., None], noise) for image in images], keep)


@pytest.fixture(scope="module")
def truth():
    return random_gaussians(150, seed=9, sh_degree=0)


@pytest.fixture(scope="module")
def views(truth):
    return pictures_of(truth, ring_cameras(2, 40, 30))


@pytest.mark.parametrize("kind", ["plain", "alpha", "field", "own loss"])
def test_both_steps_pass_over_masked_pixels(step_device, views, kind):
    def stepped(seed, fused):
        device = step_device if fused else torch.device("cpu")
        model = random_gaussians(100, sh_degree=0, scale=0.03)
        rows = Rows.fresh((with_field(model, "baseline") if kind == "field" else model).to(device))
        field = rows.gaussians.field and FieldOptimiser(rows.gaussians.field)
        masked = spoilt(views, seed, kind == "alpha")
        loss = (lambda image, target: (image - target).square().mean()) if kind == "own loss" else None
        plan = steps_over(masked.to(device), mask=masked.keep.to(device), loss=loss)
        stepper = fused_stepper(device, field) if fused else AutogradStepper(field=field)
        outcome = stepper.run(rows, None, range(1, 2), lambda n: replace(plan(n), background=WHITE))
        return outcome.losses, rows.first.means.cpu()

    (loss, moments), (other_loss, other_moments) = stepped(0, False), stepped(1, False)
    assert loss == other_loss and torch.equal(moments, other_moments)
    fused_loss, fused_moments = stepped(2, True)
    assert fused_loss == pytest.approx(loss, rel=2e-3) and relative_error(fused_moments, moments) < 0.02
    camera, model = views.cameras[1], random_gaussians(100, sh_degree=0, scale=0.03)
    x, _, z = camera.world_to_camera[:3, :3] @ (model.means.numpy() - camera.centre).T
    hidden = camera.fx * x / z + camera.cx + render(camera, model).radii.numpy() < 16
    assert hidden.sum() > 5 and moments.any()
    assert not moments[hidden].any() and not fused_moments[hidden].any()


def test_scores_sum_over_the_pixels_that_count(kernel_device):
    splats, camera = random_splats(100), random_camera(5)
    mask = torch.from_numpy(pixels(0, 48, 40)[..., 0] > 100)
    whole, kept, rest = (torch.zeros(100, 2) for _ in range(3))
    for sums, part in ((whole, None), (kept, mask), (rest, ~mask)):
        cpu.add_scores(sums, splats, camera, Settings(), part)
    assert relative_error(kept + rest, whole) < 1e-5 and 0.3 < relative_error(kept, whole) < 0.5
    fused = torch.zeros(100, 2, device=kernel_device)
    cuda.add_scores(fused, leaves(splats, kernel_device), camera, Settings(), mask.to(kernel_device))
    assert relative_error(fused, kept) < 1e-3


@pytest.mark.parametrize(("strategy", "steps"), [("prune", 0), ("instant", 0), ("learned", 6)])
def test_a_merge_spends_its_gaussians_on_pixels_that_count(truth, views, strategy, steps):
    def merged(given):
        options = replace(OptimizationOptions(**MERGE_DEFAULTS), iterations=steps)
        loop = start_merging(
            truth.copy(), given, MergeOptions(keep=(0.3,), strategy=strategy), options, Setup()
        )
        while not loop.done:
            loop.advance(loop.total_steps)
        return loop.gaussians

    views = Pictures(views.cameras[:1], views.images[:1])
    masked = spoilt(views, 0)
    assert evaluate(merged(masked), masked, BLACK).psnr > evaluate(merged(views), masked, BLACK).psnr + 1


def test_metrics_are_those_of_the_pixels_that_count(truth, views):
    masked = spoilt(views, 0)
    perfect = evaluate(truth, masked, BLACK)
    assert (perfect.psnr, perfect.ssim, perfect.l1) == pytest.approx((100, 1, 0), abs=1e-4)
    image, target = (render(camera, truth).image.clamp(0, 1) for camera in views.cameras)
    scores, cropped = compare(image, target, masked.keep), compare(image[..., 17:], target[..., 17:])
    torch.testing.assert_close(scores[[0, 2]], cropped[[0, 2]])
    torch.testing.assert_close(compare(image, target, masked.keep | True), compare(image, target))
    with pytest.raises(UserError, match="no pixel to score"):
        evaluate(truth, replace(masked, keep=masked.keep & False), BLACK)


def test_a_mask_does_not_flatter_ssim():
    random = torch.Generator().manual_seed(0)
    image, target = 0.5 + 0.1 * torch.randn(2, 3, 120, 120, generator=random)
    mask = torch.rand(120, 120, generator=random) > 0.3
    assert abs(compare(image, target, mask)[1] - compare(image, target)[1]) < 0.03
    assert compare(image * mask, target * mask)[1] > 0.8
