import torch

from splatmerge.training.colour_model import bake_and_compare
from tests.runs import with_field
from tests.scenes import random_gaussians, ring_cameras


def test_tuning_brings_a_bake_closer_to_its_field_and_leaves_the_field_model():
    model, cameras = with_field(random_gaussians(80, scale=0.2), "baseline"), ring_cameras(6, 32, 24)
    model.field.mlp *= 2  # strong view dependence, which one colour for each Gaussian cannot follow
    before = model.map(torch.clone)
    _, fitted = bake_and_compare(model, cameras, 0, steps=0)
    baked, tuned = bake_and_compare(model, cameras, 0, steps=60)
    assert baked.field is None and tuned > fitted + 0.1
    assert len(baked) == len(model)
    for name, value in before.tensors().items():
        assert torch.equal(getattr(model, name), value)
