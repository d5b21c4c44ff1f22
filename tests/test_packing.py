"""Files within a byte budget, in every format."""

from dataclasses import replace

import pytest
import torch

from splatmerge.evaluation.quality import evaluate
from splatmerge.evaluation.renders import Renders
from splatmerge.packing.budget import plan_for
from splatmerge.packing.containers import CONTAINERS
from splatmerge.packing.pack import pack
from splatmerge.packing.tuning import tune
from splatmerge.scene.model_io import load_gaussians
from splatmerge.scene.model_io.formats import Encoding
from splatmerge.scene.model_io.save import encode
from splatmerge.training.loop import Setup
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import covariance_matrices
from splatmerge.utils.progress import whole_job
from tests.model_files import job_for
from tests.scenes import random_gaussians, ring_cameras

BLACK = (0.0, 0.0, 0.0)


@pytest.fixture(scope="module")
def model():
    return random_gaussians(300, sh_degree=1)


@pytest.fixture(scope="module")
def views(model):
    return Renders(model, ring_cameras(3, 32, 28), torch.device("cpu"))


@pytest.fixture
def read(tmp_path):
    def read(data, suffix):
        (path := tmp_path / f"packed.{suffix}").write_bytes(data)
        return load_gaussians(path)

    return read


BUDGETS = {
    "sog": [5000, 2200],
    "spz": [400],
    "ply": [9000],
    "compressed.ply": [5000],
    "splat": [2000],
    "glb": [30_000],
}


@pytest.mark.parametrize(("suffix", "max_bytes"), [(s, size) for s in BUDGETS for size in BUDGETS[s]])
def test_a_file_fills_its_budget(model, views, read, suffix, max_bytes):
    before = model.copy()
    packed = pack(model, job_for(views, suffix), max_bytes=max_bytes, steps=0)
    assert 0.95 * max_bytes <= len(packed.data) <= max_bytes
    back = read(packed.data, suffix)
    assert (len(back), back.sh_degree) == (packed.count, packed.sh_degree)
    assert all(torch.equal(value, getattr(model, name)) for name, value in before.tensors().items())


@pytest.mark.parametrize("suffix", ["compressed.ply", "glb"])
def test_a_planned_count_never_overflows(views, suffix):
    model = random_gaussians(3400, sh_degree=0, scale=0.01)
    max_bytes = len(encode(model.select(torch.arange(3329)), suffix)) - 1  # one row into its last chunk
    planned = model.select(torch.arange(plan_for(model, job_for(views, suffix), max_bytes).points))
    assert (
        0.99 * max_bytes
        < len(pack(planned, job_for(views, suffix), max_bytes=max_bytes, steps=0).data)
        <= max_bytes
    )


@pytest.mark.parametrize("suffix", ["sog", "ply"])
def test_a_model_that_fits_is_written_whole(model, views, suffix):
    plan = plan_for(model, job_for(views, suffix), 10**6)
    assert plan == (300, 1)
    assert pack(model, job_for(views, suffix), max_bytes=10**6).data == encode(model, suffix)


@pytest.mark.parametrize("suffix", ["sog", "spz", "ply", "splat"])
def test_an_impossible_budget_is_refused(model, views, suffix):
    for call in (plan_for, pack):
        with pytest.raises(UserError, match="fits in 20 bytes"):
            call(model, job_for(views, suffix), 20)


def test_a_single_gaussian_is_packed(model, views, read):
    one = model.select(torch.tensor([5]))
    assert torch.allclose(
        read(pack(one, job_for(views, "sog"), steps=2).data, "sog").means, one.means, atol=0.03
    )


def test_training_makes_up_for_rounding_with_the_users_loss(model, views, read):
    calls, phases = [], set()

    def loss(image, target):
        calls.append(1)
        return (image - target).square().mean()

    def psnr(seed, steps):
        data = pack(model, job_for(views, "sog", Setup(seed=seed, loss=loss)), 5200, steps).data
        assert 0.95 * 5200 * bool(steps) <= len(data) <= 5200
        return evaluate(read(data, "sog"), views, BLACK).psnr

    with whole_job(lambda status: phases.add(status.phase)):
        gains = [psnr(seed, 32) - psnr(seed, 0) for seed in range(3)]  # one palette may be lucky by 1 dB
    assert len(calls) == 3 * 32 and "pack" in phases
    assert sum(gains) / 3 > 0.2


def test_training_makes_up_for_the_chunks_of_a_compressed_ply(model, views, read):
    wide = model.copy()
    wide.means[0] = 150.0  # makes the steps of its chunk's positions about a pixel wide
    own = Renders(wide, views.cameras, torch.device("cpu"))
    plain, trained = (
        read(pack(wide, job_for(own, "compressed.ply"), steps=n).data, "compressed.ply") for n in (0, 16)
    )
    assert torch.equal(trained.means, plain.means)
    assert evaluate(trained, own, BLACK).psnr > evaluate(plain, own, BLACK).psnr + 0.1


def test_without_a_budget_little_is_lost(model, views, read):
    smooth = replace(model, antialiased=True, filter_variance=0.1)
    own = Renders(smooth, views.cameras, torch.device("cpu"))
    packed = pack(smooth, job_for(own, "sog"), steps=0)
    back = read(packed.data, "sog")
    assert (len(back), back.dilation) == (300, 0.1)
    assert len(packed.data) < 0.9 * len(encode(smooth, "sog"))
    assert evaluate(back, own, BLACK).psnr > 40


def assert_file_holds_the_trained_model(model, views, read, suffix, **options):
    job = job_for(views, suffix, **options)
    quantiser = job.quantiser(model, 2)
    quantiser.price /= 30
    quantiser.choose_palette(quantiser.price, 10**4)
    entries = quantiser.palette.entries.clone()
    tune(job, quantiser, 24, None)
    assert not torch.allclose(quantiser.palette.entries, entries)
    trained = quantiser.gaussians.select(quantiser.order).to("cpu")
    back = read(quantiser.to_bytes(), suffix).rebased(model.origin)
    assert torch.allclose(back.means, trained.means, atol=1e-5)
    assert torch.allclose(back.sh, trained.sh, atol=1e-5)
    assert torch.allclose(back.opacity_logits.sigmoid(), trained.opacity_logits.sigmoid(), atol=1e-3)
    shapes = [covariance_matrices(g.log_scales.exp(), g.quats) for g in (back, trained)]
    assert ((shapes[0] - shapes[1]).norm(dim=(1, 2)) < 0.01 * shapes[1].norm(dim=(1, 2))).all()


@pytest.mark.parametrize(("suffix", "options"), [("sog", {"sog_version": 3}), ("spz", {})])
def test_the_file_holds_what_was_trained(model, views, read, suffix, options):
    assert_file_holds_the_trained_model(
        replace(model, origin=(3.0, -2.0, 0.5)), views, read, suffix, **options
    )


def test_the_fused_step_leaves_fixed_values_alone(kernel_device, model, views, read):
    model = model.to(kernel_device)
    assert_file_holds_the_trained_model(model, Renders(model, views.cameras, kernel_device), read, "sog")


def test_a_palette_that_is_on_its_steps_keeps_them(model):
    container = CONTAINERS["sog"](model, Encoding())
    for wanted in torch.linspace(1e-4, 0.05, 500).tolist():
        step, most = container.entry_step(wanted, 0.0)
        assert container.entry_step(step, float(torch.tensor(most) * step)) == (step, most)
