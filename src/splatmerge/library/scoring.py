"""The one way in which a job scores a model."""

from dataclasses import asdict
from typing import Any

from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.arguments.settings import Settings
from splatmerge.evaluation.quality import Quality, evaluate
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.views import Split


def quality(gaussians: Gaussians, split: Split, settings: Settings) -> Quality:
    """On the split's scored views, drawn as `settings` say."""
    background, rasterizer = settings[ModelOptions].background, settings[PipelineOptions].rasterizer
    return evaluate(gaussians.rebased(split.origin), split.scored, background, rasterizer)


def score(gaussians: Gaussians, split: Split, config: Settings) -> dict[str, Any]:
    """A model's count and `quality`, as the logs and the summary give them."""
    return {"points": len(gaussians)} | asdict(quality(gaussians, split, config))
