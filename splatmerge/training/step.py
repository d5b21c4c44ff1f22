"""One training step through autograd: render, loss, backward, update.

This is the step to edit for what neither `--loss` nor `--regulariser` can say (run with `--autograd`). It
runs on any back end, and it is the twin of the fused steps, fused_step.py and cpu_step.py.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from splatmerge.kernels.adam import BETA2, Rates, adam_update
from splatmerge.kernels.fused_loss.fused import photo_loss
from splatmerge.kernels.fused_loss.surface import SurfaceWeights, surface_loss
from splatmerge.kernels.fused_step import MAX_WEIGHT_LOGIT, MIN_WEIGHT_LOGIT
from splatmerge.kernels.rasterizer.interface import Colour, Maps, Raster, Settings, Splats
from splatmerge.merging.round import MergeRound
from splatmerge.rendering import BLACK, draw, draw_with_field
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians, Look, harmonics, joined, unpainted
from splatmerge.scene.rows import Rows
from splatmerge.training.field_step import FieldOptimiser
from splatmerge.training.perceptual import PerceptualTerm
from splatmerge.training.regulariser import GEOMETRY, Penalty, Regulariser, Regularising
from splatmerge.training.user_loss import Loss, loss_and_gradient
from splatmerge.utils.geometry import covariance_matrices, pack_symmetric, quats_to_matrices, transposed_times


@dataclass(frozen=True)
class Step:
    """Everything that one step needs besides the model."""

    number: int  # from 1
    camera: Camera
    target: Tensor  # uint8 [H,W,3 or 4]
    background: Colour
    rates: Rates  # with Adam's bias correction
    sh_degree: int = 3
    ssim_weight: float = 0.2
    catch_up: bool = True  # False gives sparse Adam: a row's missed steps are forgotten
    gather_stats: bool = False  # for densification; not inside a round
    beta2: float = BETA2  # of Adam; a colour field and its features always use BETA2
    loss: Loss | None = None  # the user's, in place of L1 + SSIM
    mask: Tensor | None = None  # bool [H,W], true for the pixels that count
    # For surfels, 2DGS's losses on the surface:
    normal_weight: float = 0.0
    distortion_weight: float = 0.0
    depth_ratio: float = 0.0  # normals are compared with those of the expected depth at 0, the median at 1
    alone: bool = False  # the stepper's surroundings are not drawn
    inverse_depth: Tensor | None = None  # [H,W], to pull the rendered one towards; NaN where unknown
    depth_weight: float = 0.0
    # Takes the gradient [3,4] of the camera's exposure, and optionally whether to use it.
    learn_exposure: Callable[..., None] | None = None
    rms_share: float = 0.0  # of L1's weight, which goes to the root-mean-square error
    perceptual: PerceptualTerm | None = None  # added to our loss or the user's
    look: Look | None = None  # draw as a viewer does, and not with the model's own filter
    regulariser: Regulariser | None = None  # the user's; regulariser.py says what a stepper does with it

    def settings(self, model: Gaussians) -> Settings:
        """How `model` is drawn. A loss on depth takes its depths from the order, so that must be by depth."""
        look = self.look
        if look and self.inverse_depth is not None:
            look = look._replace(rules=look.rules._replace(by_distance=False))
        return model.settings(self.background, self.sh_degree, look)

    @property
    def surface(self) -> SurfaceWeights:
        return SurfaceWeights(self.normal_weight, self.distortion_weight, self.depth_ratio)


class Outcome(NamedTuple):
    """The result of several steps. A step whose loss is not finite has changed no Gaussian."""

    losses: list[float]
    rejected_rows: int  # row updates refused for a non-finite gradient

    @classmethod
    def of(cls, steps: Iterable[tuple[float, int]]) -> "Outcome":
        """From each step's loss and refused rows."""
        results = list(steps)
        return cls([loss for loss, _ in results], sum(rejected for _, rejected in results))


class Stepper(Protocol):
    """A back end's way to train."""

    STRIDE: ClassVar[int]  # the most steps for one `run`

    def run(
        self, rows: Rows, merge: MergeRound | None, numbers: range, plan: Callable[[int], Step]
    ) -> Outcome:
        """Take the steps `plan(number)`, inside the round `merge` if there is one."""


def without_masked(image: Tensor, target: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """A render [3,H,W] and its uint8 photo [H,W,3 or 4], both black where `mask` [H,W] is false.

    SSIM pads with black, so a masked pixel is to the loss as one beyond the image's edge.
    """
    if mask is None:
        return image, target
    target = target * mask[..., None]
    if target.shape[2] == 4:
        target[..., 3].masked_fill_(~mask, 255)
    return image.where(mask, 0), target


def depth_errors(inverse_depth: Tensor, step: Step) -> Tensor:
    """The errors [H,W] of a rendered inverse depth against the step's; 0 in its holes and where masked."""
    assert step.inverse_depth is not None
    errors = (inverse_depth - step.inverse_depth).nan_to_num(0)
    return errors if step.mask is None else errors * step.mask


def _learning_exposure(step: Step) -> Camera:
    """The step's camera, with a copy of its exposure whose gradient goes to `step.learn_exposure`."""
    if step.learn_exposure is None or step.camera.exposure is None:
        return step.camera
    leaf = step.camera.exposure.clone().requires_grad_()
    leaf.register_hook(step.learn_exposure)
    return replace(step.camera, exposure=leaf)


def _attached(value: Tensor, gradient: Tensor, image: Tensor) -> Tensor:
    """`value`, as a function of `image` that has this `gradient`."""
    return value + (gradient * (image - image.detach())).sum()


def _leaves(gaussians: Gaussians) -> Gaussians:
    """The same model as autograd leaves, which share its memory and collect its gradients."""
    leaves = gaussians.map(lambda value: value.detach().requires_grad_())
    if field := gaussians.field:
        grid, mlp = field.grid.detach().requires_grad_(), field.mlp.detach().requires_grad_()
        leaves.field = replace(field, grid=grid, mlp=mlp)
    return leaves


def round_splats(model: Gaussians, merged: Splats, gates: Tensor) -> Splats:
    """The N rows of `model`, then the M `merged` ones, with `gates` [N+M]. A field's colours come later."""
    shapes = {"scales": model.log_scales.exp(), "quats": model.quats}
    if merged.covariances is not None:
        shapes = {"covariances": pack_symmetric(covariance_matrices(**shapes))}
    sh = model.sh.new_zeros(len(gates), 0, 3) if merged.sh is None else torch.cat((model.sh, merged.sh))
    return Splats(
        means=torch.cat((model.means, merged.means)),
        opacities=torch.cat((model.opacity_logits.sigmoid(), merged.opacities)),
        gates=gates,
        **{name: torch.cat((own, getattr(merged, name))) for name, own in shapes.items()},
        **harmonics(sh),
    )


def _grad(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def move_along_axes(
    rows: Rows,
    grad: Tensor,
    gaps: Tensor,
    camera: Camera,
    rates: Rates,
    beta2: float,
    look: Look | None = None,
) -> None:
    """Adam for positions along each Gaussian's own axes, for `grad` [N,3] and `adam_update`'s `gaps` [N].

    The image changes with a move in proportion to the Gaussian's width in that direction. With one rate along
    the world's axes, a flat Gaussian either shakes across its plane or creeps within it. Twin: rows.cu.
    """
    model, move = rows.gaussians, torch.zeros_like(grad)
    axes = quats_to_matrices(model.quats)
    local_grad = transposed_times(axes, grad)
    adam_update(move, rows.first.means, rows.second.means, local_grad, gaps, 1.0, beta2=beta2)
    pixels = (model.means - model.means.new_tensor(camera.centre)).norm(dim=1, keepdim=True) / camera.fx
    widths = ((2 * model.log_scales).exp() + model.settings(look=look).dilation * pixels.square()).sqrt()
    move *= rates.means + rates.means_by_size * widths
    model.means += transposed_times(axes.mT, move).where(gaps[:, None] > 0, 0)


def penalty_of(step: Step, *parts: Gaussians) -> Penalty:
    """The step's regulariser, on the rows of all `parts`."""
    return (
        Regularising(parts).penalty(step.regulariser, step.number) if step.regulariser else Penalty(0.0, {})
    )


def _largest(grads: dict[str, Tensor]) -> Tensor:
    return torch.stack([grad.reshape(len(grad), -1).abs().amax(1) for grad in grads.values()]).amax(0)


def _update_rows(rows: Rows, leaves: Gaussians, added: dict[str, Tensor], step: Step) -> tuple[Tensor, int]:
    """Apply Adam, for the gradients of `leaves` and those that a regulariser has `added`.

    Returns each row's gap [N] as `adam_update` takes it, and the rows refused.
    """
    grads = {name: _grad(leaf) for name, leaf in leaves.tensors().items() if leaf.numel()}
    of_image = _largest(grads)
    grads |= {name: grads[name] + grad for name, grad in added.items()}
    # Adam's second moment must stay finite too.
    finite = (_largest(grads) if added else of_image).square().isfinite()
    touched = finite & ((of_image > 0) | bool(added.keys() - {*GEOMETRY}))
    late = touched * ((step.number - rows.last_step).clamp(min=1) if step.catch_up else 1)
    for name, grad in grads.items():
        gaps = finite.int() if step.regulariser and name in GEOMETRY else late
        value, first, second = (getattr(model, name) for model in (rows.gaussians, rows.first, rows.second))
        if name == "means" and step.rates.means_by_size > 0:  # this comes before the axes change
            move_along_axes(rows, grad, gaps, step.camera, step.rates, step.beta2, step.look)
            continue
        rate = step.rates.sh_rest if name == "sh" else getattr(step.rates, name)
        leading_rate = step.rates.sh_dc if name == "sh" else None
        beta2 = BETA2 if name == "features" else step.beta2
        adam_update(value, first, second, grad, gaps, rate, leading_rate, beta2)
    rows.last_step.masked_fill_(touched, step.number)
    return late, int((~finite).sum())


def _gather_stats(rows: Rows, grad_centres: Tensor, radii: Tensor, camera: Camera) -> None:
    """Add to densification's statistics. As in the reference, screen gradients are in half-images."""
    norms = (grad_centres * grad_centres.new_tensor((camera.width / 2, camera.height / 2))).norm(dim=1)
    rows.stats += torch.stack((norms.nan_to_num(0, posinf=0), radii > 0), dim=1)


class AutogradStepper:
    """Takes steps with PyTorch's autograd."""

    STRIDE: ClassVar[int] = (
        5  # steps in one `run`: they are slow, and progress and Ctrl-C should be seen soon
    )

    def __init__(
        self,
        rasterizer: str = "native",
        field: FieldOptimiser | None = None,
        surroundings: Gaussians | None = None,
    ) -> None:
        self.rasterizer, self.field = rasterizer, field
        self.surroundings = surroundings  # drawn, but held still

    def _drawn(self, model: Gaussians, step: Step) -> Gaussians:
        return model if step.alone or not self.surroundings else joined((model, self.surroundings))

    def _update_model(self, rows: Rows, model: Gaussians, penalty: Penalty, step: Step) -> int:
        if self.field and model.field:
            self.field.step(_grad(model.field.grid), _grad(model.field.mlp), step.rates.field)
        return _update_rows(rows, model, penalty.of_rows(0, len(rows)), step)[1]

    def loss(
        self, model: Gaussians, splats: Splats, features: Tensor | None, step: Step
    ) -> tuple[Tensor, Tensor]:
        """The loss of drawing `splats` as `model` is drawn, and their radii.

        If the model has a colour field, that colours the splats, from their `features` [N,F] if it takes any.
        """
        settings = step.settings(model)
        raster = draw_with_field(splats, model.field, features, step.camera, settings, self.rasterizer)
        image, target = without_masked(_learning_exposure(step).exposed(raster.image), step.target, step.mask)
        if step.loss is None:
            loss = photo_loss(image, target, step.background, step.ssim_weight, step.rms_share)
        else:
            loss = _attached(*loss_and_gradient(step.loss, image, target, step.background), image)
        if step.perceptual:
            loss = loss + _attached(*step.perceptual(image, target, step.background), image)
        if raster.maps and (step.normal_weight or step.distortion_weight):
            loss = loss + surface_loss(raster.maps, step.camera, step.surface, step.mask)
        if step.inverse_depth is not None:
            inverse_depth = self._inverse_depth(raster, splats, step.camera, settings)
            loss = loss + step.depth_weight * depth_errors(inverse_depth, step).abs().mean()
        return loss, raster.radii

    def _inverse_depth(self, raster: Raster, splats: Splats, camera: Camera, settings: Settings) -> Tensor:
        """Surfels have it in their maps. Gaussians are drawn again, coloured by their centres' 1 / z."""
        if raster.maps:
            return raster.maps.sums[Maps.NEARNESS] / camera.near
        forward = splats.means.new_tensor(camera.world_to_camera[2])
        depths = (splats.means @ forward[:3] + forward[3]).clamp(min=camera.near)
        tinted = replace(splats, sh=None, colours=depths.reciprocal()[:, None].repeat(1, 3))
        return draw(tinted, camera, replace(settings, background=BLACK), self.rasterizer).image[0]

    def run(
        self, rows: Rows, merge: MergeRound | None, numbers: range, plan: Callable[[int], Step]
    ) -> Outcome:
        """Take the steps `plan(number)`, inside the round `merge` if there is one."""
        return Outcome.of(self.step(rows, merge, plan(number)) for number in numbers)

    @torch.enable_grad()
    def step(self, rows: Rows, merge: MergeRound | None, step: Step) -> tuple[float, int]:
        """Take one step. Returns its loss, and the rows that were refused."""
        return self._plain_step(rows, step) if merge is None else self._round_step(rows, merge, step)

    def _plain_step(self, rows: Rows, step: Step) -> tuple[float, int]:
        model = _leaves(rows.gaussians)
        drawn = self._drawn(model, step)
        probe = model.means.new_zeros(len(drawn), 2, requires_grad=True)
        loss, radii = self.loss(model, replace(unpainted(drawn), screen_probe=probe), drawn.features, step)
        penalty = penalty_of(step, rows.gaussians)
        loss = loss + penalty.value
        if not loss.isfinite():
            return loss.item(), 0
        loss.backward()
        if step.gather_stats:
            _gather_stats(rows, _grad(probe)[: len(rows)], radii[: len(rows)], step.camera)
        return loss.item(), self._update_model(rows, model, penalty, step)

    def _round_step(self, rows: Rows, merge: MergeRound, step: Step) -> tuple[float, int]:
        model, base = _leaves(rows.gaussians), _leaves(merge.merged.base)
        logits, first, second, _ = merge.merged.weights.unbind(1)
        weight_logits, sampling = logits.clone().requires_grad_(), merge.draw(step.number)
        merging = merge.decisions.sample(sampling).requires_grad_()
        drawn = self._drawn(model, step)
        gates = merge.gates(merging, len(drawn))
        splats = round_splats(drawn, merge.merged.splats(base, weight_logits), gates)
        features = merge.merged.features(base, weight_logits)
        if features is not None and drawn.features is not None:
            features = torch.cat((drawn.features, features))
        loss, _ = self.loss(model, splats, features, step)
        penalty = penalty_of(step, rows.gaussians, merge.merged.base)
        loss = loss + penalty.value
        if not loss.isfinite():
            merge.decisions.update(sampling, torch.full_like(logits, sampling.price))  # no gradient at all
            return loss.item(), 0
        loss.backward()
        merge.decisions.update(sampling, _grad(merging))
        gaps, rejected = _update_rows(merge.merged_rows, base, penalty.of_rows(len(rows)), step)
        grad = _grad(weight_logits)
        gaps = gaps * grad.square().isfinite()
        adam_update(logits, first, second, grad, gaps, step.rates.merge_weights, beta2=step.beta2)
        logits.clamp_(MIN_WEIGHT_LOGIT, MAX_WEIGHT_LOGIT)
        return loss.item(), rejected + self._update_model(rows, model, penalty, step)
