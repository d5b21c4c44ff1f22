"""Two branches of Faster-GS as peers. N = Gaussians."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from scripts.benchmarks.peers.base import ADAM_EPSILON, FAR, SH_DEGREE, Peer
from splatmerge.kernels.rasterizer.interface import NEAR
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians

MORTON_BITS = 21  # per axis: the most that fits an int64


class FasterGS(Peer):
    """The main branch, with its fused Adam and fused-ssim. Kernels take stored values and activate them."""

    requires = ("FasterGSCudaBackend", "fused_ssim")

    def __init__(self, gaussians: Gaussians, learning_rates: dict[str, float]) -> None:
        self._backend = import_module(f"{self.requires[0]}.torch_bindings")
        # Its trainer keeps the model in Morton order, and its kernels' memory access gains by that.
        super().__init__(gaussians.select(_morton_order(gaussians.means)), learning_rates)
        self._no_statistics = torch.empty(0, device=self.device)

    def prepare(self, camera: Camera) -> Any:
        return self._backend.RasterizerSettings(
            w2c=self._upload(camera.world_to_camera),
            cam_position=self._upload(camera.centre),
            bg_color=self._black,
            active_sh_bases=(SH_DEGREE + 1) ** 2,
            width=camera.width,
            height=camera.height,
            focal_x=camera.fx,
            focal_y=camera.fy,
            center_x=camera.cx,
            center_y=camera.cy,
            near_plane=NEAR,
            far_plane=FAR,
            **self._branch_settings(),
        )

    def _branch_settings(self) -> dict[str, Any]:
        """The rasteriser's settings that only this branch has."""
        return {"proper_antialiasing": False}

    def _make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
        return self._backend.FusedAdam(groups, lr=0.0, eps=ADAM_EPSILON)

    def _inputs(self) -> dict[str, Tensor]:
        return {
            "means": self.parameters["means"],
            "scales": self.parameters["log_scales"],
            "rotations": self.parameters["quats"],
            "opacities": self.parameters["opacity_logits"],
            "sh_coefficients_0": self.parameters["sh_dc"],
            "sh_coefficients_rest": self.parameters["sh_rest"],
        }

    def _forward(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        return self._backend.diff_rasterize(
            **inputs, densification_info=self._no_statistics, rasterizer_settings=view
        )

    def _infer(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        return self._backend.rasterize(**inputs, rasterizer_settings=view, to_chw=True, clamp_output=False)


class FasterGSFused(FasterGS):
    """The FasterGSFused branch, whose backward pass also takes the Adam step, in place.

    Only the rate of the means can be set. The others are compiled in, and are the reference's.
    """

    requires = ("FasterGSFusedCudaBackend", "fused_ssim")

    def __init__(self, gaussians: Gaussians, learning_rates: dict[str, float]) -> None:
        super().__init__(gaussians, learning_rates)
        self._means_rate = learning_rates["means"]
        self._steps_taken = 0
        for value in self.parameters.values():
            value.requires_grad_(False)
        # With no gradient wanted for the model, this leaf is what makes autograd call the backward pass.
        self._leaf = torch.zeros(1, device=self.device, requires_grad=True)
        self._moments = {  # each value's first and second moment, side by side
            f"moments_{name}": value.new_zeros(*value.shape, 2) for name, value in self._inputs().items()
        }

    def _branch_settings(self) -> dict[str, Any]:
        return {"current_mean_lr": self._means_rate, "adam_step_count": 0}

    def _make_optimizer(self, groups: list[dict[str, Any]]) -> None:
        return None

    def _penalised(self, inputs: dict[str, Tensor], view: Any) -> tuple[Tensor, Tensor | None]:
        self._steps_taken += 1
        image, leaf = self._draw(inputs | self._moments, view._replace(adam_step_count=self._steps_taken))
        return image, 0.0 * leaf  # its trainer adds this to the loss

    def _forward(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        return self._draw(inputs, view)[0]

    def _infer(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        return self._forward(inputs, view)  # this branch has no kernels for rendering alone

    def _draw(self, inputs: dict[str, Tensor], view: Any) -> tuple[Tensor, Tensor]:
        return self._backend.diff_rasterize(
            self._leaf, **inputs, densification_info=self._no_statistics, rasterizer_settings=view
        )


def _morton_order(points: Tensor) -> Tensor:
    """The rows [N] of `points` [N,3] along a Z curve through their bounding cube."""
    offsets = points.detach().double()
    offsets = offsets - offsets.amin(0)
    cells = (offsets / (float(offsets.max()) or 1.0) * (2**MORTON_BITS - 1)).long()
    axes = torch.arange(3, device=points.device)
    codes = torch.zeros_like(cells)
    for bit in range(MORTON_BITS):
        codes |= ((cells >> bit) & 1) << (3 * bit + axes)
    return codes.sum(1).argsort()
