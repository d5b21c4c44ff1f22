"""The CPU's kernels: their arithmetic, the loss against its twin, and what must not depend on threads."""

import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from splatmerge.kernels.cpu import compiler, frame, loss
from splatmerge.kernels.cpu.lanes import WIDTH, load, store
from splatmerge.kernels.cpu.loss import CpuLoss
from splatmerge.kernels.cpu.maths import exp, log
from splatmerge.kernels.fused_loss.plain import plain_photo_loss
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.scene.primitives import SURFEL
from splatmerge.scene.rows import Rows
from splatmerge.training import cpu_step
from splatmerge.training.cpu_step import CpuStepper
from splatmerge.training.loop import Loop, Plan, Setup, Stage
from splatmerge.training.step import AutogradStepper
from tests.runs import pictures_of, some_round, steps_over, with_field
from tests.scenes import random_gaussians, relative_error, ring_cameras
from tests.test_fused_loss import BACKGROUND, defined_ssim, pair, value_and_gradient

LOSS = CpuLoss()  # one for all sizes, as a stepper has


@compiler.kernel
def exp_and_log(values, out):
    for start in range(0, len(values), WIDTH):
        store(out, 0, start, exp(load(values, start, 0)))
        store(out, 1, start, log(load(out, 0, start)))


def test_exp_and_log_are_right_to_float32s_precision():
    values = np.linspace(-80, 80, 100 * WIDTH, dtype=np.float32)
    values[7], out = np.nan, np.empty((2, len(values)), np.float32)
    exp_and_log(values, out)
    np.testing.assert_allclose(out[0], np.exp(values.astype(float)), rtol=1e-5)
    np.testing.assert_allclose(out[1], values, rtol=1e-6, atol=1e-6)


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 70), st.sampled_from([3, 4]), st.floats(0, 1), st.floats(0, 1))
@example(1, 1, 3, 0.2, 0.0)
@example(17, 32, 4, 0.2, 1.0)
def test_the_loss_matches_its_twin(height, width, channels, weight, share):
    image, target = pair(height, width, channels)
    total, gradient = torch.ones(1), torch.full(image.shape, torch.nan)
    LOSS.run(image, target, BACKGROUND, weight, total, gradient, share)
    expected, wanted = value_and_gradient(plain_photo_loss, image.double(), target, BACKGROUND, weight, share)
    assert total.item() - 1 == pytest.approx(expected, abs=1e-5)
    assert relative_error(gradient, wanted) < 1e-3 or not (wanted.any() or gradient.any())


def test_a_nan_reaches_the_loss_and_the_ends_of_the_range_have_a_gradient():
    image, target = torch.tensor([0.0, 1.0, -0.1, 1.1]).repeat(3, 1, 1), torch.full((1, 4, 3), 99).byte()
    total, gradient = torch.zeros(1), torch.empty_like(image)
    LOSS.run(image, target, BACKGROUND, 0.0, total, gradient)
    assert gradient[1, 0].sign().tolist() == [-1, 1, 0, 0]
    image[2, 0, 3] = torch.nan
    LOSS.run(image, target, BACKGROUND, 0.0, total, gradient)
    assert total.isnan()


def test_ssim_follows_its_definition():
    a, b = torch.rand(2, 3, 23, 37, generator=torch.Generator().manual_seed(0)).double()
    assert LOSS.ssim(a, (a + b) / 2) == pytest.approx(defined_ssim(a, (a + b) / 2).item(), abs=1e-6)


def test_steps_do_not_depend_on_the_thread_count(monkeypatch):
    for module, name in (
        (frame, "LEAST_ROWS"),
        (frame, "LEAST_ENTRIES"),
        (loss, "LEAST_PIXELS"),
        (cpu_step, "LEAST_ROWS"),
    ):
        monkeypatch.setattr(module, name, 10)
    views, results = pictures_of(random_gaussians(150, seed=9), ring_cameras(3, 70, 50, distance=2.0)), []
    original = torch.get_num_threads()
    for threads in (1, 3):
        rows = Rows.fresh(random_gaussians(1000, scale=0.05))
        merge = some_round(rows, 300, 100)
        torch.set_num_threads(threads)
        try:
            losses = CpuStepper().run(rows, merge, range(1, 6), steps_over(views, rms_share=0.5)).losses
        finally:
            torch.set_num_threads(original)
        models = (*rows.gaussians.tensors().values(), *merge.merged.base.tensors().values())
        results.append((torch.tensor(losses), merge.decisions.state, merge.merged.weights, *models))
    assert all(map(torch.equal, *results))


def test_the_loop_takes_the_fused_step_where_it_can():
    def stepper(model, **setup):
        stage = type("Held", (Stage,), {"rows": Rows.fresh(model), "last_step": 1})()
        return type(Loop(Plan(stage), None, OptimizationOptions(), Setup(**setup)).stepper)

    model = random_gaussians(10)
    assert stepper(model) is CpuStepper
    others = (
        stepper(model, autograd=True),
        stepper(replace(model, primitive=SURFEL)),
        stepper(with_field(model, "add")),
    )
    assert set(others) == {AutogradStepper}


def test_a_change_in_an_imported_module_compiles_again_and_says_so(tmp_path, monkeypatch, caplog):
    name = "splatmerge.kernels.trial"
    (tmp_path / "user.py").write_text(
        f"from splatmerge.kernels.cpu.compiler import kernel\nfrom {name} import GAIN\n"
        "@kernel\ndef scaled(x):\n    return GAIN * x\n"
    )
    for gain, compiles in ((2, True), (2, False), (3, True)):
        (tmp_path / "trial.py").write_text(f"GAIN = {gain}")
        compiler._digest.cache_clear()
        for module, path in ((name, tmp_path / "trial.py"), (f"{name}_user", tmp_path / "user.py")):
            monkeypatch.setitem(sys.modules, module, loaded := type(sys)(module))
            loaded.__file__ = str(path)
            exec(compile(path.read_text(), str(path), "exec"), vars(loaded))
        monkeypatch.setattr(compiler.NOTICE, "said", False)
        caplog.clear()
        with caplog.at_level(logging.INFO, "splatmerge"):
            assert loaded.scaled(5) == 5 * gain
        assert ("Compiling" in caplog.text) == compiles
