"""In-memory views and rounds for tests of the step and the loop."""

from dataclasses import dataclass, replace

import pytest
import torch

from splatmerge.kernels.adam import Rates
from splatmerge.kernels.loader import runs_kernels
from splatmerge.merging.merged import starting_logits
from splatmerge.merging.pairs import cheapest_pairs
from splatmerge.merging.round import MergeRound, RoundRules
from splatmerge.rendering import render
from splatmerge.scene.colour_field import ColourField, FieldConfig
from splatmerge.training.cpu_step import CpuStepper
from splatmerge.training.fused_step import FusedStepper
from splatmerge.training.step import Step

RATES = Rates(1e-3, 5e-3, 1e-3, 2e-2, 5e-3, 1e-3, 5e-2, means_by_size=4e-3, features=5e-3, field=1e-4)


@dataclass
class Pictures:
    cameras: list
    images: list

    def image(self, index):
        return self.images[index]

    def to(self, device):
        return Pictures(self.cameras, [image.to(device) for image in self.images])


def pictures_of(gaussians, cameras):
    images = [render(camera, gaussians).image.detach().clamp(0, 1) for camera in cameras]
    return Pictures(cameras, [(255 * image).round().byte().permute(1, 2, 0).contiguous() for image in images])


def steps_over(views, rates=RATES, **settings):
    """A stepper's `plan` that cycles through the views."""

    def plan(number):
        view = number % len(views.cameras)
        return Step(
            number, views.cameras[view], views.image(view), (0, 0, 0), rates.corrected(number), **settings
        )

    return plan


def fused_stepper(device, field=None, surroundings=None, flat=False):
    """The fused step of a `step_device`."""
    if runs_kernels(torch.empty(0, device=device)):
        return FusedStepper(device, field, surroundings)
    if field or flat:
        pytest.skip("on a CPU, colour fields and surfels take the autograd step")
    return CpuStepper(surroundings)


def some_pairs(gaussians, count, seed=0):
    """Pairs under random scores, and their starting weight logits."""
    scores = torch.rand(len(gaussians), generator=torch.Generator().manual_seed(seed)) + 0.1
    pairs = cheapest_pairs(gaussians.to("cpu"), torch.zeros(len(scores), 3), scores, 0.3, 8)[:count]
    logits = starting_logits(pairs, scores).to(gaussians.device)
    return type(pairs)(pairs.rows.to(gaussians.device), pairs.similarity.to(gaussians.device)), logits


def some_round(rows, count, quota, steps=10, alone=0, **rules):
    pairs, logits = some_pairs(rows.gaussians, count)
    pairs.rows[:alone, 1] = pairs.rows[:alone, 0]
    return MergeRound.begin(
        rows, pairs, logits, torch.zeros_like(logits), RoundRules(1, steps, quota, **rules)
    )


def with_field(gaussians, method):
    """The same shapes, coloured by a small random field."""
    field, generator = ColourField.fresh(FieldConfig(method, max_hashmap=8)), torch.Generator().manual_seed(0)
    field.grid.normal_(0, 0.3, generator=generator)
    width = field.config.feature_width
    features = torch.randn(len(gaussians), width, generator=generator) if width else None
    return replace(gaussians, sh=gaussians.sh[:, :0], features=features, field=field)
