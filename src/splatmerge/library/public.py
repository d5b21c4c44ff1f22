"""The names that `splatmerge` offers."""

from splatmerge.evaluation.quality import Quality
from splatmerge.library.jobs import Result, evaluate, merge, pack, render, train
from splatmerge.library.models import Model, from_tensors, load, save, tidy, to_tensors
from splatmerge.library.scenes import Scene, load_scene, scene_from_tensors
from splatmerge.merging.strategies import Request
from splatmerge.scene.cameras import Camera, Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import Status

__all__ = [
    "Camera",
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
    "load",
    "load_scene",
    "merge",
    "pack",
    "render",
    "save",
    "scene_from_tensors",
    "tidy",
    "to_tensors",
    "train",
]
