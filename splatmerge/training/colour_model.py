"""Changing how a model stores colour: fitting a colour field, or baking one into spherical harmonics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from splatmerge.evaluation.agreement import Reference, layers_of
from splatmerge.evaluation.renders import Renders
from splatmerge.options.field import FieldOptions
from splatmerge.options.merge import MERGE_DEFAULTS, MergeOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.rendering import BLACK
from splatmerge.scene.baking import bake
from splatmerge.scene.camera_json import camera_entries, cameras_of
from splatmerge.scene.camera_placement import DISTANCES, Layout, near_cameras, orbit
from splatmerge.scene.cameras import Camera, Views, camera_extent, evenly
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.primitives import Primitive
from splatmerge.training.loop import Setup, finish
from splatmerge.training.merge_plan import start_merging
from splatmerge.training.recipe import start_training
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

COMPARED_VIEWS = 16  # enough for the mean agreement to settle
COMPARED_REACH = 0.5  # of the usual shift and turn: off the views that were fitted, but among them
LAYOUT_ROWS = 4096  # enough to tell how far away a camera's subject is
ORBIT_SIDE = 512  # pixels of the views that compare a model which has no cameras
FIT_MILESTONES = (0.5, 0.8)  # shares of a fit after which the field's rate falls, as it does in training
TUNING_STEPS = {"cuda": 20_000, "cpu": 0}  # seconds on a GPU; a CPU would take hours on a large model
MAX_TUNING_SIDE = 1024  # pixels; bounds the memory of the renders
MAX_TUNING_VIEWS = 256  # likewise
# At a merge's rates the shapes fit the given views better, and other views worse.
TUNING_OPTIONS: dict[str, Any] = {
    "position_lr_init": 1e-5,
    "position_lr_final": 1e-6,
    "scaling_lr": 0.002,
    "rotation_lr": 0.0005,
    "opacity_lr": 0.02,
    "random_background": True,
}


def with_new_field(
    gaussians: Gaussians, options: FieldOptions, cameras: Sequence[Camera], seed: int, step: int = 0
) -> Gaussians:
    """The same shapes with an untrained field in place of their colours, to be trained from `step` on."""
    centre, radius = _inner_ball(gaussians.means, cameras)
    kind = gaussians.primitive.field_type
    config = kind.Config(**options.shape, centre=centre, radius=radius)
    return gaussians.with_field(kind.fresh(config.starting_at(step), seed, gaussians.device))


def _inner_ball(means: Tensor, cameras: Sequence[Camera]) -> tuple[tuple[float, float, float], float]:
    """The space that the grid resolves evenly: what the cameras surround, and at least half of `means`.

    The second matters where the cameras stand close together and look at something further off.
    """
    x, y, z = np.mean([camera.centre for camera in cameras], axis=0).tolist()
    distances = (means - means.new_tensor((x, y, z))).norm(dim=1)
    return (x, y, z), max(camera_extent(cameras), float(distances.median()))


def fit_field(
    gaussians: Gaussians, views: Views, steps: int, options: OptimizationOptions, setup: Setup
) -> Gaussians:
    """Train a model's field and features on `views`, and hold its shapes still."""
    colours_only = replace(
        options,
        iterations=steps,
        net_lr_step=tuple(round(share * steps) for share in FIT_MILESTONES),
        position_lr_init=0,
        position_lr_final=0,
        scaling_lr=0,
        rotation_lr=0,
        opacity_lr=0,
        densify_until_iter=0,
        lambda_normal=0,
        lambda_dist=0,
        perceptual=False,
    )
    loop = start_training(gaussians, views, colours_only, setup)
    loss = finish(loop, "fit field")
    log.info(f"Fitted the colour field in {steps:,} steps, to a loss of {loss:.4f}.")
    return loop.gaussians


def _tuned_on_renders(
    baked: Gaussians, source: Gaussians, cameras: Sequence[Camera], steps: int
) -> Gaussians:
    """A copy of `baked`, in another row order, trained on renders of `source`.

    Harmonics fitted one Gaussian at a time cannot follow a field that changes quickly with the direction.
    Trained on images, overlapping Gaussians share that work, and the better if their shapes may shift.
    """
    known = [replace(c.downscaled(MAX_TUNING_SIDE), exposure=None) for c in evenly(cameras, MAX_TUNING_VIEWS)]
    options = replace(OptimizationOptions(**MERGE_DEFAULTS | TUNING_OPTIONS), iterations=steps)
    no_merging = MergeOptions(keep=(1.0,), position_lr_by_size=0)
    loop = start_merging(replace(baked), Renders(source, known, source.device), no_merging, options)
    finish(loop, "tune bake")
    return loop.gaussians


def _unfitted(cameras: Sequence[Camera], gaussians: Gaussians) -> list[Camera]:
    """As many cameras near these, to judge a fit to them by."""
    if not cameras:
        return []
    points = gaussians.means[:: -(-len(gaussians) // LAYOUT_ROWS)].detach().cpu().double().numpy()
    rigid = cameras_of(camera_entries(cameras), "The model's cameras")  # placed ones have units of their own
    return near_cameras(
        rigid, Layout.of(points, rigid[0].near), len(rigid), np.random.default_rng(0), COMPARED_REACH
    )


def bake_and_compare(
    gaussians: Gaussians,
    cameras: Sequence[Camera],
    degree: int,
    steps: int | None = None,
    primitive: Primitive | None = None,
) -> tuple[Gaussians, float | None]:
    """The model as `primitive`, with harmonics in place of any field, and its PSNR against the input.

    Given cameras, it is then tuned for `steps` steps; the default depends on the device.
    """
    baked = bake(gaussians, cameras, degree) if gaussians.field else gaussians.with_sh_degree(degree).copy()
    baked = baked.with_primitive(primitive or gaussians.primitive)
    steps = TUNING_STEPS[gaussians.device.type] if steps is None else steps
    if cameras and steps:
        baked = _tuned_on_renders(baked, gaussians, cameras, steps)
    sample = _unfitted(evenly(cameras, COMPARED_VIEWS), gaussians)
    changes = [f"Baked the colour field to SH degree {degree}."] if gaussians.field else []
    if baked.primitive != gaussians.primitive:
        changes.append(f"{gaussians.primitive.plural} have become {baked.primitive.plural}.")
        sample = sample or orbit(gaussians, 1, COMPARED_VIEWS, ORBIT_SIDE, DISTANCES["whole"])
    message, source = " ".join(changes), "field's" if gaussians.field else "input's"
    if not sample:
        log.info(message)
        return baked, None
    views = Reference.of(gaussians, sample)
    if not (count := len(views.counted.cameras)):
        raise UserError("None of the cameras sees the model. Give its own with --cameras.")
    agreement = views.agreement(layers_of(baked), BLACK).psnr
    log.info(f"{message} On {count} new views, its renders agree with the {source} to {agreement:.1f} dB.")
    return baked, agreement
