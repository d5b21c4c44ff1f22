"""metrics.py: scoring the images under MODEL/test, into the reference's results.json and per_view.json."""

from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from splatmerge.evaluation import lpips
from splatmerge.evaluation.quality import ALL_MASKED, MASK_FOLDER, compare, is_blank, to_floats
from splatmerge.options.parser import Configuration
from splatmerge.options.pipeline import DeviceOptions
from splatmerge.options.scoring import MetricsOptions
from splatmerge.utils.atomic import replacing_files, write_text
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.json_text import to_json
from splatmerge.utils.log import log
from splatmerge.utils.progress import progress_bar

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")

PerView = dict[str, dict[str, float | None]]  # metric, then image name


def score_models(config: Configuration) -> None:
    """Score each model. One that cannot be scored does not hold up the others, but fails the command."""
    options, device = config[MetricsOptions], choose_device(config[DeviceOptions].device)
    if not options.model_paths:
        raise UserError("Name one or more model folders with -m.")
    problems, methods = [], {}
    for model in map(Path, options.model_paths):
        try:
            methods[model] = _find_images(model)
        except UserError as error:
            problems.append(str(error))
    distance = lpips.load_lpips(options.vgg_weights) if methods and not options.skip_lpips else None
    for model, images in methods.items():
        try:
            _write_results(model, {m.name: _score(m, names, distance, device) for m, names in images.items()})
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))


def _find_images(model: Path) -> dict[Path, list[str]]:
    """The image names in each folder like test/ours_30000 that has any."""
    if not model.is_dir():
        raise UserError(f"There is no model folder at {model}. Give the right one with -m.")
    found = {}
    for renders in sorted(model.glob("test/*/renders")):
        names, truths = _image_names(renders), _image_names(renders.with_name("gt"))
        if unpaired := sorted(names ^ truths):
            raise UserError(
                f"{unpaired[0]} is not in both renders/ and gt/ of {renders.parent}. Render them again."
            )
        if names:
            found[renders.parent] = sorted(names)
    if not found:
        raise UserError(
            f"{model} has no rendered test views to score. Render them first. Only a model that "
            "was trained or merged with --eval has test views."
        )
    return found


def _image_names(folder: Path) -> set[str]:
    paths = (path for path in folder.glob("*") if not path.name.startswith("."))
    return {path.name for path in paths if path.suffix.lower() in IMAGE_SUFFIXES}


@torch.no_grad()
def _score(method: Path, names: list[str], distance: lpips.Lpips | None, device: torch.device) -> PerView:
    scores: PerView = {"SSIM": {}, "PSNR": {}, "LPIPS": {}}
    with progress_bar(method.name, len(names), unit="view") as bar:
        for name in names:
            image, target, mask = _read_view(method, name, device)
            if not is_blank(mask):
                scores["PSNR"][name], scores["SSIM"][name], _ = compare(image, target, mask).tolist()
                scores["LPIPS"][name] = distance(image, target, mask) if distance else None
            bar.update()
    if not scores["PSNR"]:
        raise UserError(f"{method}: {ALL_MASKED}")
    return scores


def _read_view(method: Path, name: str, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    """The render and the photo [3,H,W], and the mask [H,W] if there is one."""
    image, target = (_read_image(method / side / name, device) for side in ("renders", "gt"))
    path = method / MASK_FOLDER / name
    mask = _read_image(path, device).amax(0) > 0 if path.is_file() else None
    if image.shape != target.shape or (mask is not None and mask.shape != image.shape[1:]):
        raise UserError(f"The files called {name} under {method} differ in size. Render them again.")
    return image, target, mask


def _read_image(path: Path, device: torch.device) -> Tensor:
    try:
        with Image.open(path) as image:
            pixels = np.array(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read {path}: {error}. Render them again.") from error
    return to_floats(torch.from_numpy(pixels).to(device))


def _mean(scores: dict[str, float | None]) -> float | None:
    known = [score for score in scores.values() if score is not None]
    return fmean(known) if len(known) == len(scores) else None


def _write_results(model: Path, per_view: dict[str, PerView]) -> None:
    results = {
        method: {metric: _mean(views) for metric, views in scores.items()}
        for method, scores in per_view.items()
    }
    for method, means in results.items():
        distance = "null" if means["LPIPS"] is None else f"{means['LPIPS']:.4f} ({lpips.CONVENTION})"
        log.info(f"{model} {method}: PSNR {means['PSNR']:.3f}  SSIM {means['SSIM']:.4f}  LPIPS {distance}")
    with replacing_files(model) as new:
        write_text(new / "per_view.json", to_json(per_view, indent=1) + "\n")
        write_text(new / "results.json", to_json(results, indent=1) + "\n")
