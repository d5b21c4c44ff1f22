"""gsplat as a peer."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scripts.benchmarks.peers.base import ADAM_EPSILON, FAR, SH_DEGREE, Peer
from splatmerge.kernels.rasterizer.interface import NEAR
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians


class Gsplat(Peer):
    """gsplat 1.5.3 with PyTorch's fused Adam, and fused-ssim if that is installed."""

    requires = ("gsplat",)

    def __init__(self, gaussians: Gaussians, learning_rates: dict[str, float]) -> None:
        self._backend = import_module("gsplat")
        super().__init__(gaussians, learning_rates)

    def prepare(self, camera: Camera) -> Any:
        intrinsics = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]])
        return {
            "viewmats": self._upload(camera.world_to_camera[None]),
            "Ks": self._upload(intrinsics[None]),
            "width": camera.width,
            "height": camera.height,
        }

    def _make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, eps=ADAM_EPSILON, fused=True)

    def _inputs(self) -> dict[str, Tensor]:
        return {
            "means": self.parameters["means"],
            "scales": self.parameters["log_scales"].exp(),
            "quats": self.parameters["quats"],  # normalised in the kernel
            "opacities": self.parameters["opacity_logits"].sigmoid().squeeze(1),
            "colors": torch.cat([self.parameters["sh_dc"], self.parameters["sh_rest"]], dim=1),
        }

    def _forward(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        # Unpacked is its trainer's default: packing saves memory and costs time.
        images, _alphas, _details = self._backend.rasterization(
            **inputs, **view, near_plane=NEAR, far_plane=FAR, sh_degree=SH_DEGREE, packed=False
        )
        return images.squeeze(0).permute(2, 0, 1)
