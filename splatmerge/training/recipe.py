"""Training a model from seed points, by the reference recipe."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatmerge.kernels.adam import Rates
from splatmerge.kernels.kdtree import nearest_neighbours
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.rendering import WHITE
from splatmerge.scene.cameras import Views, camera_extent
from splatmerge.scene.gaussians import SH_C0, Gaussians
from splatmerge.scene.primitives import GAUSSIAN, Primitive
from splatmerge.scene.rows import Rows
from splatmerge.training.densify import densify, prune_useless, reset_opacity
from splatmerge.training.field_step import field_rate
from splatmerge.training.loop import Loop, Plan, Record, Setup, Stage, position_rate
from splatmerge.training.user_densify import densify_by
from splatmerge.utils.seeding import generator

# The reference recipe's constants.
SEED_OPACITY = 0.1
SEED_NEIGHBOURS = 3
MIN_SEED_VARIANCE = 1e-7  # in proportion less for seeds that spread over under one unit
SH_REST_SLOWDOWN = 20
STEPS_PER_SH_DEGREE = 1000


def initial_gaussians(
    xyz: Tensor,
    rgb: Tensor,
    sh_degree: int,
    antialiased: bool = False,
    primitive: Primitive = GAUSSIAN,
    seed: int = 0,
) -> Gaussians:
    """Round, faint Gaussians at points `xyz` [P,3] with colours `rgb` [P,3], as wide as their spacing."""
    distances = nearest_neighbours(xyz, SEED_NEIGHBOURS)[0]
    spread = float((xyz - xyz.median(0).values).norm(dim=1).median())
    variances = distances.mean(1).nan_to_num(0).clamp(min=MIN_SEED_VARIANCE * min(1, spread or 1) ** 2)
    quats = xyz.new_tensor((1, 0, 0, 0)).repeat(len(xyz), 1)
    if primitive.flat:  # facing every way
        random = generator(seed, "seeds", 0, torch.device("cpu"))
        quats = normalize(torch.randn(quats.shape, generator=random).to(xyz))
    gaussians = Gaussians(
        means=xyz.clone(),
        log_scales=0.5 * variances.log()[:, None].repeat(1, 3),
        quats=quats,
        opacity_logits=torch.full_like(variances, math.log(SEED_OPACITY / (1 - SEED_OPACITY))),
        sh=((rgb.to(xyz) - 0.5) / SH_C0)[:, None],
        antialiased=antialiased,
        primitive=primitive,
    )
    return gaussians.flattened().with_sh_degree(sh_degree)


class FieldSwitch(NamedTuple):
    """A change from harmonics to a new colour field, once `step` steps have been taken."""

    step: int
    with_field: Callable[[Gaussians], Gaussians]


class TrainingStage(Stage):
    """Densifies, prunes and resets opacities on the reference's schedule."""

    views: Views  # for a rule of the user's
    max_points: int | None = None  # densification stops at this count
    field_switch: FieldSwitch | None = None

    def __init__(
        self, rows: Rows, extent: float, options: OptimizationOptions, setup: Setup, origin: int
    ) -> None:
        self.rows, self.extent, self.options, self.setup = rows, extent, options, setup
        self.last_step = options.iterations
        self._origin = origin  # the step at which the optimiser was fresh
        # Bands that a loaded model has learned are drawn from the first step.
        in_use = rows.gaussians.sh.any(0).any(1).nonzero()
        self._first_degree = math.isqrt(int(in_use.max())) if len(in_use) else 0

    def act(self, step: int) -> list[Record]:
        if self.field_switch and step == self.field_switch.step and not self.rows.gaussians.field:
            self.rows = Rows.fresh(self.field_switch.with_field(self.rows.gaussians), step, self.rows.lineage)
            self._origin = step
        options, rows, threshold = self.options, self.rows, self.options.densify_grad_threshold
        if field := rows.gaussians.field:
            field.active_levels = max(field.active_levels, field.config.active_levels(step))
            threshold *= field.densify_factor
        if not 0 < step < options.densify_until_iter or self._warming(step):
            return []
        if step > options.densify_from_iter and step % options.densification_interval == 0:
            self._densify(step, threshold)
        early_reset = self.setup.background == WHITE and step == options.densify_from_iter
        if step % options.opacity_reset_interval == 0 or early_reset:
            reset_opacity(rows)
        return []

    def _densify(self, step: int, threshold: float) -> None:
        options, rows, seed = self.options, self.rows, self.setup.seed
        room = None if self.max_points is None else max(0, self.max_points - len(rows))
        if self.setup.densify:
            densify_by(self.setup.densify, rows, step, room, self.views, options, seed)
            return
        random = generator(seed, "split", step, rows.gaussians.device)
        densify(rows, step, threshold, options.percent_dense * self.extent, random, room)
        by_size = options.scale_cull and step > options.opacity_reset_interval
        prune_useless(rows, self.extent if by_size else None, options.opacity_cull, options.scale_cull)

    def _warming(self, step: int) -> bool:
        """Whether a new field is still learning the colours. Until it has, the shapes are held still."""
        field = self.rows.gaussians.field
        return field is not None and step <= field.config.warm_until

    def next_action(self, step: int) -> int:
        options = self.options
        intervals = (options.densification_interval, options.opacity_reset_interval)
        due = [(step // interval + 1) * interval for interval in intervals]
        if field := self.rows.gaussians.field:
            due.append(field.config.next_opening(step))
        elif self.field_switch:
            due.append(self.field_switch.step)
        return min(later for later in (*due, options.densify_from_iter) if later > step)

    def rates(self, step: int) -> Rates:
        options, moving = self.options, not self._warming(step)
        return Rates(
            means=moving * position_rate(options, self.extent, step / options.position_lr_max_steps),
            log_scales=moving * options.scaling_lr,
            quats=moving * options.rotation_lr,
            opacity_logits=moving * options.opacity_lr,
            sh_dc=options.feature_lr,
            sh_rest=options.sh_rest_lr(SH_REST_SLOWDOWN),
            features=options.feature_lr,
            field=field_rate(step, options.net_lr, options.net_lr_step),
        ).corrected(step - self._origin, options.adam_beta2)

    def sh_degree(self, step: int) -> int:
        return min(max(step // STEPS_PER_SH_DEGREE, self._first_degree), self.rows.gaussians.sh_degree)

    def gathers_stats(self, step: int) -> bool:
        return step < self.options.densify_until_iter and not self._warming(step)

    def state_dict(self) -> Record:
        return {"origin": self._origin}

    def load_state_dict(self, state: Record) -> None:
        self._origin = state["origin"]


def start_training(
    gaussians: Gaussians,
    views: Views,
    options: OptimizationOptions,
    setup: Setup,
    first_step: int = 0,
    max_points: int | None = None,
    field_switch: FieldSwitch | None = None,
) -> Loop:
    """A loop that trains `gaussians` in place from step `first_step`, growing to at most `max_points`."""
    rows = Rows.followed(gaussians, first_step)
    stage = TrainingStage(rows, camera_extent(views.cameras), options, setup, first_step)
    stage.views, stage.max_points, stage.field_switch = views, max_points, field_switch
    return Loop(Plan(stage), views, options, setup, first_step)
