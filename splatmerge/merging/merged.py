"""The Gaussian that replaces a pair, as a function of the pair's learnable weights.

With weights (1 − w, w), the softmax of (0, logit), parents i and j merge by matching moments:

    mean and colour   (1 − w)·i + w·j
    covariance        (1 − w)·Σi + w·Σj + w(1 − w)·d·dᵀ,  d = mean_j − mean_i
    optical depth     (t_i·A_i + √ρ·t_j·A_j) / A,  t = −ln(1 − opacity),  A = the mean projected area

A round stores the result at the starting weight w₀ as ordinary rows. What training then adds to those
rows is the learnable correction. The weight acts through w − w₀: in the frame where the starting covariance
is the identity, the covariance is a `core` that is quadratic in w. The rasteriser gets axes·core·axesᵀ, so
no gradient passes through eigenvectors. The parents are read once, and the weights never touch them.

Two surfels merge into one whose normal is the mean of theirs, and the moments are matched within its plane.
Its core stays the identity: the weight moves only its mean and colour, and the correction does the rest.

Kernel twins: kernels/fused_step/merged.cuh and kernels/cpu/merged.py.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from splatmerge.kernels.fused_step import MAX_WEIGHT_LOGIT, MIN_SQUARED_AREA, MIN_WEIGHT_LOGIT
from splatmerge.kernels.rasterizer.interface import Splats
from splatmerge.merging.pairs import Pairs
from splatmerge.scene.gaussians import Gaussians, harmonics
from splatmerge.utils.geometry import (
    diagonalise,
    multiply_matrices,
    multiply_quats,
    pack_symmetric,
    quats_to_matrices,
    relative_quats,
    transposed_times,
    unpack_symmetric,
)

MIN_ASPECT = 1e-4  # of the longest axis; float32 cannot resolve a thinner one in a sum of covariances
MIN_RELATIVE_SCALE = 1e-8  # of the pair's size, so that squared areas stay above float32's smallest
DEPTH_RANGE = (1e-8, 16.0)  # optical depths whose opacity logits are finite
TERM_WIDTHS = (3, 1, 6, 3, 3)  # d, w₀, whitened Σj − Σi, whitened d, each axis pair's share of A²


def _face_areas(variances: Tensor) -> Tensor:
    """Squared areas [M,3] of the faces across each axis; their sum is A²."""
    return variances.roll(1, 1) * variances.roll(2, 1)


def _areas(scales: Tensor) -> Tensor:
    return _face_areas(scales.square()).sum(1).sqrt()


def logits_of_depths(depths: Tensor) -> Tensor:
    """The opacity logits [M] of optical depths [M]."""
    return depths.clamp(*DEPTH_RANGE).expm1().log()


def _not_too_thin(scales: Tensor) -> Tensor:
    return scales.maximum(MIN_ASPECT * scales.amax(-1, keepdim=True)).clamp(min=MIN_RELATIVE_SCALE)


def _gram(axes: Tensor) -> Tensor:
    return multiply_matrices(axes, axes.mT)


def _into_frames(frames: Tensor, vectors: Tensor) -> Tensor:
    return transposed_times(quats_to_matrices(frames), vectors)


def within_span(model: Gaussians, vectors: Tensor) -> Tensor:
    """`vectors` [M,3,...] in each row's own frame, with the part along a surfel's normal set to zero."""
    spanned = torch.arange(3, device=vectors.device) < model.primitive.axes
    return vectors.where(spanned.view(3, *[1] * (vectors.ndim - 2)), 0)


def _towards_mean_normal(normals: Tensor, weight: Tensor) -> Tensor:
    """The smallest rotations [M,4] from z to its mean with unsigned `normals` [M,3] of `weight` [M,1].

    The covariance's thinnest axis would not do: of one surfel behind another, it lies in their plane.
    """
    x, y, z = (weight * normals.where(normals[:, 2:] >= 0, -normals)).unbind(1)
    z = z + 1 - weight[:, 0]
    length = (x * x + y * y + z * z).sqrt()
    return normalize(torch.stack((length + z, -y, x, torch.zeros_like(z)), dim=1), dim=1)


def starting_logits(pairs: Pairs, scores: Tensor) -> Tensor:
    """Logits [M] for w_i ∝ √S_i and w_j ∝ √(ρ·S_j), S being a score and ρ the pair's similarity.

    So a partner that is unimportant, or unlike the greater parent, fades out.
    """
    greater, lesser = scores[pairs.rows].unbind(1)
    return (0.5 * (pairs.similarity * lesser / greater).log()).clamp(MIN_WEIGHT_LOGIT, MAX_WEIGHT_LOGIT)


@dataclass(eq=False)
class MergedGaussians:
    """One merged Gaussian for each of M pairs."""

    base: Gaussians  # at the starting weights, plus the correction
    weights: Tensor  # [M,4] the logit of w, its two Adam moments, and its starting value
    terms: Tensor  # [M,16] constants, see TERM_WIDTHS
    sh_gaps: Tensor  # [M,K,3] sh_j − sh_i
    feature_gaps: Tensor | None = None  # [M,F] likewise, for a colour field that takes features

    @classmethod
    def of(cls, model: Gaussians, pairs: Pairs, logits: Tensor) -> "MergedGaussians":
        """Merge each pair with w = sigmoid(`logits` [M]). A lone Gaussian becomes one too faint to draw."""
        i, j = pairs.rows.unbind(1)
        weight = logits.sigmoid()[:, None]
        offset = model.means[j] - model.means[i]
        # Lengths are in units of the pair's size, so the result does not depend on the scene's units.
        log_scales = model.log_scales[pairs.rows]  # [M,2,3]
        log_unit = log_scales.amax((1, 2)).maximum(offset.norm(dim=1).log())[:, None]
        scales_i, scales_j = _not_too_thin((log_scales - log_unit[:, None]).exp()).unbind(1)
        gap = (offset * (-log_unit).exp()).nan_to_num(0)
        quats_i, quats_j = model.quats[i], model.quats[j]

        local_gap, axes_j = _into_frames(quats_i, gap), quats_to_matrices(relative_quats(quats_i, quats_j))
        covariances = weight[:, None] * _gram(axes_j * scales_j[:, None])
        covariances += (weight * (1 - weight) * local_gap)[:, :, None] * local_gap[:, None]
        covariances += torch.diag_embed((1 - weight) * scales_i.square())
        frames = normalize(quats_i, dim=1)
        if model.primitive.flat:
            turns = _towards_mean_normal(axes_j[:, :, 2], weight)
            onto_plane = within_span(model, quats_to_matrices(turns).mT)
            frames = multiply_quats(frames, turns)
            covariances = multiply_matrices(multiply_matrices(onto_plane, covariances), onto_plane.mT)
        variances, quats = diagonalise(covariances, frames)
        scales = _not_too_thin(variances.clamp(min=0).sqrt())

        def whitened(parent_quats: Tensor, parent_scales: Tensor) -> Tensor:
            axes = quats_to_matrices(relative_quats(quats, parent_quats)) * parent_scales[:, None]
            return pack_symmetric(_gram(axes / scales[:, :, None]))

        depth_i, depth_j = softplus(model.opacity_logits[pairs.rows]).unbind(1)
        mass = depth_i * _areas(scales_i) + pairs.similarity.sqrt() * depth_j * _areas(scales_j)
        faces = _face_areas(scales.square())
        shape_gap = whitened(quats_j, scales_j) - whitened(quats_i, scales_i)
        core = torch.cat((shape_gap, _into_frames(quats, gap) / scales), dim=1)
        if model.primitive.flat:
            core.zero_()
        terms = torch.cat((offset, weight, core, faces / faces.sum(1, keepdim=True)), dim=1)

        def blended(values: Tensor) -> tuple[Tensor, Tensor]:
            start = values[i]
            gaps = values[j].sub_(start)
            return start.addcmul_(weight.view(-1, *[1] * (gaps.ndim - 1)), gaps), gaps

        sh, sh_gaps = blended(model.sh)
        features, feature_gaps = (None, None) if model.features is None else blended(model.features)
        base = replace(
            model,
            means=model.means[i] + weight * offset,
            log_scales=scales.log() + log_unit,
            quats=quats * quats_i.norm(dim=1, keepdim=True),  # the length sets how fast Adam turns it
            opacity_logits=logits_of_depths(mass / _areas(scales) * ~pairs.alone),
            sh=sh,
            features=features,
        ).flattened()
        zeros = torch.zeros_like(logits)
        return cls(base, torch.stack((logits, zeros, zeros, logits), dim=1), terms, sh_gaps, feature_gaps)

    def _weight_effects(self, base: Gaussians, logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """w − w₀ [M,1], and the means [M,3], cores [M,3,3] and optical depths [M] at w."""
        offset, start, shape_gap, gap, area_shares = self.terms.split(TERM_WIDTHS, dim=1)
        weight = logits.sigmoid()[:, None]
        change = weight - start
        spread = (change * (1 - weight - start) * gap)[:, :, None] * gap[:, None]
        core = torch.eye(3, device=change.device) + unpack_symmetric(change * shape_gap) + spread
        minors = _face_areas(core.diagonal(dim1=1, dim2=2)) - core[:, (1, 0, 0), (2, 2, 1)].square()
        squared_areas = (area_shares * minors).sum(1).clamp(min=MIN_SQUARED_AREA)
        depths = softplus(base.opacity_logits) * squared_areas.rsqrt()
        return change, base.means + change * offset, core, depths

    def splats(self, base: Gaussians, logits: Tensor) -> Splats:
        """The rasteriser's inputs, differentiable in the given stand-ins for `base` and the weight logits."""
        change, means, core, depths = self._weight_effects(base, logits)
        shapes = {"scales": base.log_scales.exp(), "quats": base.quats}
        if not base.primitive.flat:
            axes = quats_to_matrices(base.quats) * shapes["scales"][:, None]
            covariances = multiply_matrices(multiply_matrices(axes, core), axes.mT)
            shapes = {"covariances": pack_symmetric(covariances)}
        opacities = -(-depths).expm1()
        return Splats(means, opacities, **shapes, **harmonics(base.sh + change[:, None] * self.sh_gaps))

    def features(self, base: Gaussians, logits: Tensor) -> Tensor | None:
        """The colour field's features [M,F] that go with `splats`."""
        if base.features is None or self.feature_gaps is None:
            return None
        return base.features + (logits.sigmoid() - self.terms[:, TERM_WIDTHS[0]])[:, None] * self.feature_gaps

    def fold_weights(self) -> None:
        """Write the learned weights' effect into `base`, and free the rest. Only `base` is usable after."""
        base = self.base
        change, base.means, core, depths = self._weight_effects(base, self.weights[:, 0])
        log_unit = base.log_scales.amax(1, keepdim=True)
        scales = (base.log_scales - log_unit).exp()
        variances, base.quats = diagonalise(scales[:, :, None] * core * scales[:, None], base.quats)
        base.log_scales = variances.clamp(min=0).sqrt().clamp(min=MIN_RELATIVE_SCALE).log() + log_unit
        base.log_scales, base.opacity_logits = base.flattened().log_scales, logits_of_depths(depths)
        base.sh.addcmul_(change[:, None], self.sh_gaps)
        if base.features is not None and self.feature_gaps is not None:
            base.features.addcmul_(change, self.feature_gaps)
        self.sh_gaps = self.feature_gaps = self.terms = self.terms.new_empty(0)
