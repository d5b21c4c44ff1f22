"""Renders beside their photos, as PNG files for looking at."""

from pathlib import Path
from statistics import fmean

from PIL import Image
from torch import Tensor

from splatmerge.evaluation.quality import Quality, compare, rendered_bytes, target_bytes, to_floats
from splatmerge.options.settings import Settings
from splatmerge.runs.folder import PAIR_METRICS, PROGRESS_VIEWS, RunFolder
from splatmerge.scene.cameras import Views, mask_of
from splatmerge.scene.gaussians import Gaussians, method_of
from splatmerge.scene.views import Split
from splatmerge.utils.atomic import atomic_write, write_text

QUICK_PNG = 1  # zlib's level for the views that a run waits for: on photos, hardly larger than the usual


def write_png(path: Path, pixels: Tensor, compress_level: int = -1) -> None:
    """Write uint8 [H,W,3] atomically, by default at zlib's usual level."""
    with atomic_write(path) as file:
        Image.fromarray(pixels.cpu().numpy()).save(file, "PNG", compress_level=compress_level)


def write_pair(
    render_path: Path, photo_path: Path, gaussians: Gaussians, views: Views, index: int, settings: Settings
) -> Quality:
    """Write one view's render and photo, and score the one against the other."""
    background, rasterizer = settings.scene.background, settings.pipeline.rasterizer
    image = rendered_bytes(views.cameras[index], gaussians, background, rasterizer)
    target = target_bytes(views.image(index), background).to(image.device)
    write_png(render_path, image, QUICK_PNG)
    write_png(photo_path, target, QUICK_PNG)
    return Quality(*compare(to_floats(image), to_floats(target), mask_of(views, index)).tolist())


def write_progress_view(
    run: RunFolder, gaussians: Gaussians, split: Split, settings: Settings, step: int
) -> None:
    folder = run.path / PROGRESS_VIEWS
    write_pair(folder / f"{step}.png", folder / f"{step}_gt.png", gaussians, split.scored, 0, settings)


def write_strided(
    folder: Path, gaussians: Gaussians, views: Views, stride: int, settings: Settings, step: int | None
) -> Quality:
    """Write every `stride`-th view under its index, and metrics.txt. Returns the mean scores."""
    scores = {}
    for index in range(0, len(views.cameras), stride):
        render, photo = (folder / f"{index:03d}_{side}.png" for side in ("render", "gt"))
        scores[index] = write_pair(render, photo, gaussians, views, index, settings)
    psnr, ssim, l1 = (fmean(getattr(s, name) for s in scores.values()) for name in ("psnr", "ssim", "l1"))
    mean = Quality(psnr, ssim, l1)
    lines = [
        f"Method: {method_of(gaussians)}",
        f"Iteration: {'unknown' if step is None else step}",
        f"Views: {len(scores)} of {len(views.cameras)} (stride {stride})",
        f"PSNR: {mean.psnr:.4f}",
        f"SSIM: {mean.ssim:.6f}",
        f"L1: {mean.l1:.6f}",
        "",
        f"{'View':<6}{'PSNR':>9}{'SSIM':>10}{'L1':>10}",
        *(
            f"{index:03d}".ljust(6) + f"{s.psnr:9.4f}{s.ssim:10.6f}{s.l1:10.6f}"
            for index, s in scores.items()
        ),
    ]
    write_text(folder / PAIR_METRICS, "\n".join(lines) + "\n")
    return mean
