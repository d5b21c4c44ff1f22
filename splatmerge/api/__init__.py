"""The names that `splatmerge` offers."""

from splatmerge.api.jobs import Result, evaluate, merge, pack, render, train
from splatmerge.api.models import from_tensors, join, place, save, tidy, to_tensors
from splatmerge.api.scenes import load_scene, scene_from_tensors
from splatmerge.evaluation.quality import Quality
from splatmerge.merging.strategies import Request
from splatmerge.pipeline.models import Model, load
from splatmerge.pipeline.scenes import Scene
from splatmerge.scene.cameras import Camera, Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.training.user_densify import DensifyRequest
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import Status

__all__ = [
    "Camera",
    "DensifyRequest",
    "Gaussians",
    "Model",
    "Quality",
    "Request",
    "Result",
    "Rows",
    "Scene",
    "Status",
    "UserError",
    "Views",
    "evaluate",
    "from_tensors",
    "join",
    "load",
    "load_scene",
    "merge",
    "pack",
    "place",
    "render",
    "save",
    "scene_from_tensors",
    "tidy",
    "to_tensors",
    "train",
]
