"""What every peer shares: a copy of the model, the loss and the step. N = Gaussians, H×W = image."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.primitives import GAUSSIAN, Primitive

SH_DEGREE = 3
FAR = 1e10  # the reference has no far plane, so the others get one that drops nothing
SSIM_WEIGHT = 0.2  # L1 takes the rest
SSIM_WINDOW = 11  # pixels on a side
SSIM_SIGMA = 1.5  # pixels
SSIM_C1, SSIM_C2 = 0.01**2, 0.03**2  # stabilisers for values in [0, 1]
ADAM_EPSILON = 1e-15  # the same in all their trainers

Ssim = Callable[[Tensor, Tensor], Tensor]  # two images [1,3,H,W] to their mean SSIM


class Peer(ABC):
    """A private, trainable copy of a model inside another implementation, at SH degree 3 on black.

    `learning_rates` has the keys means, log_scales, quats, opacity_logits, sh_dc and sh_rest.
    """

    requires: ClassVar[tuple[str, ...]]  # top-level modules
    primitive: ClassVar[Primitive] = GAUSSIAN

    def __init__(self, gaussians: Gaussians, learning_rates: dict[str, float]) -> None:
        self.device = gaussians.device
        self.parameters = _trainable_copy(gaussians)
        self._black = torch.zeros(3, device=self.device)
        self._ssim = self._make_ssim()
        self._optimizer = self._make_optimizer(
            [{"params": [value], "lr": learning_rates[name]} for name, value in self.parameters.items()]
        )
        self._render_inputs: dict[str, Tensor] | None = None

    @abstractmethod
    def prepare(self, camera: Camera) -> Any:
        """The view that `render` and `step` take, for a camera with a centred principal point."""

    @torch.no_grad()
    def render(self, view: Any) -> Tensor:
        """The image [3,H,W], not clamped. As in a viewer, a model at rest is activated only once."""
        if self._render_inputs is None:
            self._render_inputs = self._inputs()
        return self._infer(self._render_inputs, view)

    def step(self, view: Any, target: Tensor) -> None:
        """Forward, loss against `target` [3,H,W], backward and one Adam update."""
        self._render_inputs = None
        image, penalty = self._penalised(self._inputs(), view)
        similarity = self._ssim(image[None], target[None])
        loss = (1 - SSIM_WEIGHT) * functional.l1_loss(image, target) + SSIM_WEIGHT * (1 - similarity)
        (loss if penalty is None else loss + penalty).backward()
        if self._optimizer:
            self._optimizer.step()
            self._optimizer.zero_grad(set_to_none=True)

    @abstractmethod
    def _make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
        """None if the backward pass updates the model itself."""

    @abstractmethod
    def _inputs(self) -> dict[str, Tensor]:
        """The model as keyword arguments of the peer's rasteriser."""

    @abstractmethod
    def _forward(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        """A differentiable image [3,H,W]."""

    def _infer(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        return self._forward(inputs, view)

    def _penalised(self, inputs: dict[str, Tensor], view: Any) -> tuple[Tensor, Tensor | None]:
        """The image, and any loss besides that on the image."""
        return self._forward(inputs, view), None

    def _make_ssim(self) -> Ssim:
        if find_spec("fused_ssim"):
            return import_module("fused_ssim").fused_ssim
        return convolution_ssim(self.device)

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device).contiguous()


def _trainable_copy(gaussians: Gaussians) -> dict[str, Tensor]:
    """Stored values as fresh, contiguous leaves: the peers' kernels do not check strides."""
    sh = gaussians.with_sh_degree(SH_DEGREE).sh
    stored = {
        "means": gaussians.means,
        "log_scales": gaussians.log_scales[:, : gaussians.primitive.axes],
        "quats": gaussians.quats,
        "opacity_logits": gaussians.opacity_logits[:, None],
        "sh_dc": sh[:, :1],
        "sh_rest": sh[:, 1:],
    }
    return {
        name: value.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
        for name, value in stored.items()
    }


def convolution_ssim(device: torch.device) -> Ssim:
    """SSIM at the cost it has in the reference trainer: five zero-padded 2D convolutions under autograd."""
    distances = torch.arange(SSIM_WINDOW, device=device) - SSIM_WINDOW // 2
    taps = torch.softmax(-0.5 * (distances / SSIM_SIGMA) ** 2, dim=0)
    window = torch.outer(taps, taps).repeat(3, 1, 1, 1)
    blur = partial(functional.conv2d, weight=window, padding=SSIM_WINDOW // 2, groups=3)

    def ssim(x: Tensor, y: Tensor) -> Tensor:
        mean_x, mean_y = blur(x), blur(y)
        product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
        covariance, variances = blur(x * y) - product, blur(x * x) + blur(y * y) - squares
        numerator = (2 * product + SSIM_C1) * (2 * covariance + SSIM_C2)
        return (numerator / ((squares + SSIM_C1) * (variances + SSIM_C2))).mean()

    return ssim
