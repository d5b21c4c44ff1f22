"""Scenes of several small models side by side, for the tests of blocks."""

from dataclasses import replace

import torch

from splatmerge.scene.gaussians import joined
from tests.small_scene import small_model

QUICK = ("--iterations", 4, "--teacher_views", 4, "--teacher_size", 32, "--merge_rounds", 1)


def row_of(count, rows=150, spacing=3.0):
    """Models two units wide, along x."""
    parts = [small_model(rows, seed) for seed in range(count)]
    return joined(
        [replace(p, means=p.means + torch.tensor([spacing * n, 0, 0])) for n, p in enumerate(parts)]
    )


def with_sky(model, rows=30):
    sky = small_model(rows, 99)
    means = 200 * torch.nn.functional.normalize(sky.means, dim=1)
    return joined((model, replace(sky, means=means, log_scales=sky.log_scales + 6)))
