"""Choosing the fastest step that can train a model."""

from splatmerge.kernels.loader import runs_kernels
from splatmerge.scene.gaussians import Gaussians
from splatmerge.training.field_step import FieldOptimiser
from splatmerge.training.fused_step import FusedStepper
from splatmerge.training.step import AutogradStepper, Stepper


def fastest_stepper(
    model: Gaussians, field: FieldOptimiser | None = None, surroundings: Gaussians | None = None
) -> Stepper:
    """A fused step where the device's kernels can run `model`, and else the autograd step."""
    on_gpu = runs_kernels(model.means)
    if on_gpu and not (model.field and model.field.per_pixel):
        return FusedStepper(model.device, field, surroundings)
    if on_gpu or model.field or model.primitive.flat:
        return AutogradStepper(field=field, surroundings=surroundings)
    from splatmerge.training.cpu_step import CpuStepper  # on demand: Numba is slow to load

    return CpuStepper(surroundings)
