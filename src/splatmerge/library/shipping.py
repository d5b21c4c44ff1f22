"""From a model to the bytes that the user ships, and back to what a viewer makes of them."""

from dataclasses import dataclass, replace

from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.arguments.settings import Settings
from splatmerge.arguments.shipping import ShippingOptions
from splatmerge.library.resolving import setup_of
from splatmerge.packing.budget import STEPS
from splatmerge.packing.pack import pack
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import decode, encode
from splatmerge.scene.views import Split


@dataclass(frozen=True)
class Shipped:
    suffix: str
    data: bytes
    gaussians: Gaussians  # decoded, in the frame and on the device of the model that was written


def ship(model: Gaussians, suffix: str, split: Split, settings: Settings, fitted: bool = True) -> Shipped:
    """`model` in a format: `fitted` to its rounding and to `max_bytes`, or just converted."""
    options, optimization = settings[ShippingOptions], settings[OptimizationOptions]
    if fitted:
        steps, setup = options.pack_iterations, setup_of(settings)
        if steps is None:
            steps = STEPS[model.device.type, not split.teacher].pack if optimization.iterations else 0
        data = pack(
            model, split.train, suffix, setup, optimization, options.max_bytes, steps, **options.versions
        ).data
    else:
        data = encode(model, suffix, **options.versions)
    # A format without the antialiasing mark is scored as a viewer with that setting shows it.
    decoded = replace(decode(data, suffix).rebased(model.origin), antialiased=model.antialiased)
    return Shipped(suffix, data, decoded.to(model.device))
