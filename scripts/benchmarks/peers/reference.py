"""The reference rasterisers of 3DGS and of 2DGS as peers. H×W = image."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scripts.benchmarks.peers.base import ADAM_EPSILON, SH_DEGREE, Peer, Ssim, convolution_ssim
from splatmerge.kernels.fused_loss.surface import depth_normals
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.primitives import SURFEL

NORMAL_WEIGHT, DISTORTION_WEIGHT = 0.05, 100.0  # the 2DGS paper's for unbounded scenes


class Reference(Peer):
    """diff-gaussian-rasterization at 59f5f77, with PyTorch's default Adam and a convolution SSIM."""

    requires = ("diff_gaussian_rasterization",)

    def __init__(self, gaussians: Gaussians, learning_rates: dict[str, float]) -> None:
        self._backend = import_module(self.requires[0])
        super().__init__(gaussians, learning_rates)
        self._screen_points = torch.zeros_like(gaussians.means)  # required, but only densification reads it

    def prepare(self, camera: Camera) -> Any:
        tan_x, tan_y = camera.width / (2 * camera.fx), camera.height / (2 * camera.fy)
        # The kernels take depth from the view matrix, so clip-space z can stay zero.
        camera_to_clip = np.diag([1 / tan_x, 1 / tan_y, 0.0, 0.0])
        camera_to_clip[3, 2] = 1
        settings = self._backend.GaussianRasterizationSettings(
            image_height=camera.height,
            image_width=camera.width,
            tanfovx=tan_x,
            tanfovy=tan_y,
            bg=self._black,
            scale_modifier=1.0,
            viewmatrix=self._upload(camera.world_to_camera.T),  # both matrices are read column by column
            projmatrix=self._upload((camera_to_clip @ camera.world_to_camera).T),
            sh_degree=SH_DEGREE,
            campos=self._upload(camera.centre),
            prefiltered=False,
            debug=False,
        )
        return self._backend.GaussianRasterizer(settings)

    def _make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, eps=ADAM_EPSILON)

    def _make_ssim(self) -> Ssim:
        return convolution_ssim(self.device)

    def _inputs(self) -> dict[str, Tensor]:
        return {
            "means3D": self.parameters["means"],
            "scales": self.parameters["log_scales"].exp(),
            "rotations": functional.normalize(self.parameters["quats"], dim=1),
            "opacities": self.parameters["opacity_logits"].sigmoid(),
            "shs": torch.cat([self.parameters["sh_dc"], self.parameters["sh_rest"]], dim=1),
        }

    def _forward(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        image, _radii = view(**inputs, means2D=self._screen_points)
        return image


class SurfelReference(Reference):
    """diff-surfel-rasterization at e0ed020. Its step also has 2DGS's normal and distortion losses."""

    requires = ("diff_surfel_rasterization",)
    primitive = SURFEL

    def prepare(self, camera: Camera) -> Any:
        return super().prepare(camera), camera

    def planes(self, view: Any) -> tuple[Tensor, Tensor]:
        """The image, and [7,H,W]: Σw·z, alpha, the normal, the median depth and the distortion."""
        return self._planes(self._inputs(), view)

    def _planes(self, inputs: dict[str, Tensor], view: Any) -> tuple[Tensor, Tensor]:
        image, _radii, maps = view[0](**inputs, means2D=self._screen_points)
        return image, maps

    def _forward(self, inputs: dict[str, Tensor], view: Any) -> Tensor:
        return self._planes(inputs, view)[0]

    def _penalised(self, inputs: dict[str, Tensor], view: Any) -> tuple[Tensor, Tensor | None]:
        image, maps = self._planes(inputs, view)
        normals = depth_normals((maps[0] / maps[1]).nan_to_num(0, 0), view[1]) * maps[1].detach()
        disagreement = 1 - (maps[2:5] * normals).sum(0)
        return image, NORMAL_WEIGHT * disagreement.mean() + DISTORTION_WEIGHT * maps[6].mean()
