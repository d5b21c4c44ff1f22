"""Rendering a model from a camera, on the back end that suits its device."""

from torch import Tensor, sigmoid

from scene.cameras import Camera
from scene.gaussians import MAX_SH_DEGREE, Gaussians
from submodules.rasterizer import Colour, Raster, Settings, Splats, rasterize

BLACK: Colour = (0.0, 0.0, 0.0)
WHITE: Colour = (1.0, 1.0, 1.0)


def activate(gaussians: Gaussians, screen_probe: Tensor | None = None) -> Splats:
    """The rasteriser's inputs for a model."""
    return Splats(
        means=gaussians.means,
        opacities=sigmoid(gaussians.opacity_logits),
        scales=gaussians.log_scales.exp(),
        quats=gaussians.quats,
        sh=gaussians.sh,
        screen_probe=screen_probe,
    )


def draw(splats: Splats, camera: Camera, settings: Settings, rasterizer: str = "native") -> Raster:
    """Rasterise with our own back ends ("native") or an installed diff-gaussian-rasterization ("inria")."""
    if rasterizer == "native":
        return rasterize(splats, camera, settings)
    if rasterizer == "inria":
        from gaussian_renderer.inria import rasterize_inria

        return rasterize_inria(splats, camera, settings)
    raise ValueError(f"unknown rasterizer {rasterizer!r}")


def render(
    camera: Camera,
    gaussians: Gaussians,
    background: Colour = BLACK,
    *,
    sh_degree: int = MAX_SH_DEGREE,
    rasterizer: str = "native",
) -> Raster:
    """Render a model. The image is differentiable with respect to the stored values."""
    return draw(
        activate(gaussians), camera, Settings(background, gaussians.antialiased, sh_degree), rasterizer
    )
