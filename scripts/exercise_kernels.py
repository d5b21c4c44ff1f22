"""Run every CUDA kernel briefly, on awkward sizes, as a subject for compute-sanitizer.

docs/development.md gives the command.
"""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch

from scripts.benchmarks.measure import HeldViews
from splatmerge.options.field import FieldOptions
from splatmerge.options.merge import MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.packing.order import shortest_path
from splatmerge.rendering.audience import Audience
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.primitives import PRIMITIVES
from splatmerge.training.colour_model import with_new_field
from splatmerge.training.loop import Setup
from splatmerge.training.merge_plan import start_merging
from splatmerge.training.recipe import initial_gaussians, start_training

POINTS = 7001  # on a few tiles: lists of several chunks, which overflow the first capacity
SIZES = ((150, 121), (37, 29), (1030, 1021))  # large rectangles, partial tiles, and MANY_TILES
# SH degree, method, through autograd, with a regulariser
MODES = ((3, "sh", False, False), (3, "sh", False, True), (2, "sh", True, False), (0, "add", False, False))


def regulariser(model: Gaussians, step: int) -> torch.Tensor:
    """With a gradient for every stored value in odd steps, and for the opacities alone in even ones."""
    values = model.tensors().values() if step % 2 else [model.opacity_logits]
    return 1e-6 * torch.cat([value.flatten() for value in values]).square().mean()


def exercise(device: torch.device) -> list[int]:
    """Train and merge a few steps in each mode. Returns the final counts."""
    torch.manual_seed(0)
    pose = np.eye(4)
    pose[2, 3] = 3
    cameras = [Camera("view", w, h, w, w, 0.4 * w, 0.5 * h, pose) for w, h in SIZES]
    views = HeldViews(
        cameras, [torch.randint(256, (h, w, 4), dtype=torch.uint8).to(device) for w, h in SIZES]
    )
    options, counts = OptimizationOptions(iterations=2, lambda_normal=0.05, normal_iter=1), []
    for primitive, (degree, method, autograd, regularised) in product(PRIMITIVES.values(), MODES):
        points = 0.5 * torch.randn(POINTS, 3).to(device)
        model = initial_gaussians(points, torch.rand(POINTS, 3), degree, primitive=primitive)
        model.log_scales[:5, : primitive.axes] = 0
        if method != "sh":
            model = with_new_field(model, FieldOptions(method=method, max_hashmap=12), cameras, 0)
        setup = Setup(autograd=autograd, regulariser=regulariser if regularised else None)
        start_training(model, views, options, setup).advance(2)
        if not regularised:  # the merge then takes the kernels' variants for viewers
            setup = replace(setup, audience=Audience("any", "sog"))
        loop = start_merging(
            model, views, MergeOptions(keep=(0.7,), merge_rounds=1), replace(options, iterations=4), setup
        )
        while not loop.done:
            loop.advance(loop.total_steps)
        counts.append(loop.count)
    rows = torch.arange(POINTS, device=device)
    shortest_path(torch.randint(256, (POINTS, 5)).to(device), 2 * rows // POINTS, rows)
    return counts


if __name__ == "__main__":
    print("Final counts:", exercise(torch.device("cuda")))
