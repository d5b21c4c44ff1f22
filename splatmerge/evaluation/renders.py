"""Views whose images are a model's own renders."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.rendering import BLACK, WHITE, render
from splatmerge.scene.cameras import Camera, Views, pixel_count
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.views import Chain, Selection
from splatmerge.utils.device import gpu_bytes
from splatmerge.utils.progress import progress_bar

CPU_CACHE_BYTES = 256 << 20  # a CPU's default views of a small model fit
GPU_CACHE_SHARE = 1 / 8  # of the memory that the process may use
PIXEL_BYTES = 4


def cache_bytes(device: torch.device) -> float:
    """The room for a set of renders that `device` draws. It changes a run's speed, and never its result."""
    return CPU_CACHE_BYTES if device.type == "cpu" else GPU_CACHE_SHARE * gpu_bytes(device)


class Renders:
    """Views whose RGBA images are renders of a model, which must not change while it is held.

    The first that fit in `cache_bytes` are kept on `store`, and the others are drawn at each use. None is
    evicted, as training takes every view before it repeats one. The model is freed once all are kept.
    """

    def __init__(self, gaussians: Gaussians, cameras: Sequence[Camera], store: torch.device) -> None:
        self.cameras = cameras
        self._gaussians: Gaussians | None = gaussians
        self._device, self._store = gaussians.device, store
        self._images: dict[int, Tensor] = {}
        sizes = accumulate(PIXEL_BYTES * pixel_count([camera]) for camera in cameras)
        room = cache_bytes(self._device)
        self.kept = sum(size <= room for size in sizes)

    def image(self, index: int) -> Tensor:
        if index in self._images:
            return self._images[index].to(self._device)
        assert self._gaussians is not None
        image = render_rgba(self.cameras[index], self._gaussians)
        if index < self.kept:
            self._images[index] = image.to(self._store)
        if len(self._images) == len(self.cameras):
            self._gaussians = None
        return image

    def preload(self) -> None:
        """Draw the views that are kept."""
        with progress_bar("render", self.kept, unit="view") as bar:
            for index in range(self.kept):
                self.image(index)
                bar.update()


def are_renders(views: Views | None) -> bool:
    """Whether the images of `views` are a model's own renders, and not photos."""
    if isinstance(views, Chain):
        return are_renders(views.first) and are_renders(views.second)
    return are_renders(views.source) if isinstance(views, Selection) else isinstance(views, Renders)


@torch.no_grad()
def layer_of(camera: Camera, gaussians: Gaussians, rasterizer: str = "native") -> Tensor:
    """A render as a layer: float [4,H,W], with premultiplied alpha."""
    raster = render(camera, gaussians, BLACK, rasterizer=rasterizer)
    if (alpha := raster.alpha) is None:
        alpha = 1 - (render(camera, gaussians, WHITE, rasterizer=rasterizer).image - raster.image)[0]
    return torch.cat((raster.image, alpha[None])).nan_to_num()


def over(layer: Tensor, background: Colour) -> Tensor:
    """The image [3,H,W] of a layer over a colour."""
    return layer[:3] + (1 - layer[3]) * layer.new_tensor(background)[:, None, None]


def render_rgba(camera: Camera, gaussians: Gaussians) -> Tensor:
    return rgba_bytes(layer_of(camera, gaussians))


def rgba_bytes(layer: Tensor) -> Tensor:
    """A layer as uint8 [H,W,4], with straight (not premultiplied) alpha."""
    light = layer[:3].clamp(0, 1)
    # A faint Gaussian may be brighter than white. Raising alpha keeps its light, which a byte could not.
    alpha = (255 * layer[3].maximum(light.amax(0))).round()
    colour = (255 * 255 * light / alpha.clamp(min=1)).round().clamp(max=255)
    return torch.stack((*colour.byte(), alpha.byte()), 2)
