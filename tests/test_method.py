"""The strategies rank as the method says they should, on views that they were not given."""

import pytest
import torch

from splatmerge.arguments.merge import MERGE_DEFAULTS, MergeOptions
from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.evaluation.quality import evaluate
from splatmerge.training.merge_plan import start_merging
from tests.runs import pictures_of
from tests.scenes import random_gaussians, ring_cameras

CAMERAS = ring_cameras(8, 40, 32)
TRAIN, TEST = CAMERAS[::2], CAMERAS[1::2]


def psnr(smaller, model):
    return evaluate(smaller, pictures_of(model, TEST), (0, 0, 0), "native").psnr


def reduced(model, steps, **options):
    optimization = OptimizationOptions(**MERGE_DEFAULTS | {"iterations": steps})
    loop = start_merging(
        model.map(torch.clone), pictures_of(model, TRAIN), MergeOptions(**options), optimization
    )
    while not loop.done:
        loop.advance(steps)
    return loop.gaussians


def twins(count):
    """Translucent Gaussians, each with a copy close by."""
    random, model = torch.Generator().manual_seed(0), random_gaussians(count, sh_degree=0)
    model.opacity_logits = 2 * torch.rand(count, generator=random) - 1.5
    model = model.select(torch.arange(count).repeat(2))
    model.means += 0.02 * torch.randn(2 * count, 3, generator=random)
    return model


@pytest.mark.parametrize("score", ["removal", "sensitivity"])
def test_pruning_beats_dropping_at_random(score):
    model, random = random_gaussians(200, sh_degree=0), torch.Generator().manual_seed(0)
    luckiest = max(psnr(model.select(torch.randperm(200, generator=random)[:100]), model) for _ in range(5))
    pruned = reduced(model, 0, keep=(0.5,), strategy="prune", merge_score=score)
    assert len(pruned) == 100 and psnr(pruned, model) > luckiest + 6


def test_learned_merging_beats_pruning_on_planted_duplicates():
    model = twins(100)
    learned, pruned = (
        psnr(reduced(model, 24, keep=(0.5,), merge_rounds=2, strategy=strategy), model)
        for strategy in ("learned", "prune")
    )
    assert learned > pruned + 6
