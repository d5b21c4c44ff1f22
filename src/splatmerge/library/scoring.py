"""The one way in which a job scores a model."""

from dataclasses import asdict, replace
from typing import Any

from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.arguments.settings import Settings
from splatmerge.evaluation.quality import Quality, evaluate
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.views import Split


def drawn_beside(model: Gaussians, first: Gaussians) -> Gaussians:
    """`model` in the viewer that shows `first`: if that antialiases the one, it does both."""
    if first.antialiased and not model.antialiased:
        return replace(model, antialiased=True, filter_variance=first.filter_variance)
    return model


def quality(gaussians: Gaussians, split: Split, settings: Settings) -> Quality:
    """On the split's scored views, drawn as `settings` say."""
    background, rasterizer = settings[ModelOptions].background, settings[PipelineOptions].rasterizer
    return evaluate(gaussians.rebased(split.origin), split.scored, background, rasterizer)


def score(gaussians: Gaussians, split: Split, config: Settings) -> dict[str, Any]:
    """A model's count and `quality`, as the logs and the summary give them."""
    return {"points": len(gaussians)} | asdict(quality(gaussians, split, config))
