"""render.py and render_from_checkpoint.py: a model's views as PNG files."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from splatmerge.arguments.model import ModelOptions
from splatmerge.arguments.parser import Configuration
from splatmerge.arguments.pipeline import PipelineOptions
from splatmerge.arguments.render import RenderOptions
from splatmerge.arguments.rerender import RerenderOptions
from splatmerge.commands.input_model import (
    INHERITED,
    as_configured,
    stored_options,
    with_model_settings,
)
from splatmerge.evaluation.quality import rendered_bytes, target_bytes
from splatmerge.runs.view_pairs import write_png, write_strided
from splatmerge.scene.camera_json import read_cameras_json
from splatmerge.scene.cameras import Camera, Views
from splatmerge.scene.gaussians import Gaussians, method_of
from splatmerge.scene.model_io import LoadedModel, load_model, to_dataset_frame
from splatmerge.scene.views import Split, open_dataset
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import progress_bar

# Where and how the model was trained (device, rasteriser, depths) does not bind its rendering.
STORED = (*INHERITED, "source_path", "eval", "train_test_exp")
WRITERS = 4  # encoding a PNG takes far longer than rendering it on a GPU


def render_model(config: Configuration) -> None:
    """Render the scene's splits, or the cameras of a file."""
    options, path = config[RenderOptions], config[ModelOptions].model_path
    if not path:
        raise UserError("Name the model with -m: a model folder, or a model file.")
    device = choose_device(config[PipelineOptions].device)
    cameras = read_cameras_json(Path(options.cameras)) if options.cameras else None
    model = load_model(Path(path), options.iteration)
    config = _with_stored(config, model)
    if cameras is None:
        _render_splits(model, config, device)
    else:
        folder = Path(options.output_dir or _home(model) / "cameras" / _method(model) / "renders")
        if config[ModelOptions].ignore_principal_point and "ignore_principal_point" in config.given:
            cameras = [camera.centred() for camera in cameras]
        _write_renders(folder, cameras, as_configured(model.gaussians, config).to(device), config)


def rerender(config: Configuration) -> None:
    """Render every few test views beside their photos, and score them."""
    options = config[RerenderOptions]
    path = options.checkpoint_dir or config[ModelOptions].model_path
    if not path:
        raise UserError("Name the run folder with --checkpoint_dir.")
    device = choose_device(config[PipelineOptions].device)
    model = load_model(Path(path), options.iteration)
    method = method_of(model.gaussians)
    if options.method not in (None, method):
        raise UserError(f"{model.path} has method {method}, not {options.method}. Leave out --method.")
    config = _with_stored(config, model)
    split, scene = _open_split(config, device), config[ModelOptions]
    if not split.test.cameras:
        raise UserError(
            "There are no test views: the model was trained without --eval. Add --eval here to render the "
            "views that it would have held out."
        )
    gaussians = as_configured(to_dataset_frame(model, Path(scene.source_path)).gaussians, config).to(device)
    root = Path(path) if Path(path).is_dir() else _home(model)
    folder = Path(options.output_dir or root / f"rerender_stride_{options.stride}")
    mean = write_strided(folder, gaussians, split.test, options.stride, config, model.iteration)
    log.info(
        f"Rendered {model.path} (method {method}) to {folder}\n"
        f"PSNR {mean.psnr:.3f}  SSIM {mean.ssim:.4f}  L1 {mean.l1:.5f}"
    )


def _with_stored(config: Configuration, model: LoadedModel) -> Configuration:
    stored = stored_options(model)
    return with_model_settings(config, model, {name: stored[name] for name in STORED if name in stored})


def _home(model: LoadedModel) -> Path:
    return model.folder or model.path.parent


def _method(model: LoadedModel) -> str:
    return f"ours_{model.iteration or 0}"


def _render_splits(model: LoadedModel, config: Configuration, device: torch.device) -> None:
    options, scene, given = config[RenderOptions], config[ModelOptions], Path(config[ModelOptions].model_path)
    split = _open_split(config, device)
    if not split.test.cameras and not options.skip_test:
        problem = (
            "There are no test views for metrics.py to score: a model has them if it is trained with --eval."
        )
        if options.skip_train:
            raise UserError(f"{problem} Leave out --skip_train to render the training views.")
        log.warning(problem)
    gaussians = as_configured(to_dataset_frame(model, Path(scene.source_path)).gaussians, config).to(device)
    root = Path(options.output_dir or (given if given.is_dir() else _home(model)))
    wanted = (("train", split.train, options.skip_train), ("test", split.test, options.skip_test))
    for name, views, skipped in wanted:
        if views.cameras and not skipped:
            folder = root / name / _method(model)
            _write_renders(folder / "renders", views.cameras, gaussians, config)
            _write_images(folder / "gt", _targets(views, scene), len(views.cameras))
            for side in ("renders", "gt"):
                _remove_surplus(folder / side, len(views.cameras))


def _open_split(config: Configuration, device: torch.device) -> Split:
    scene = config[ModelOptions]
    if "source_path" not in config.given and not (scene.source_path and Path(scene.source_path).exists()):
        recorded = (
            f"The model's scene, {scene.source_path}, is not here."
            if scene.source_path
            else "The model does not record its scene."
        )
        raise UserError(f"{recorded} Name it with -s, or render without it: render.py --cameras FILE.json.")
    # Each photo is used once, so none is kept on the GPU.
    dataset = open_dataset(config.with_values(data_device="cpu"), device)
    return Split(dataset.train, dataset.test).as_seen_with(scene)


def _targets(views: Views, scene: ModelOptions) -> Iterator[Tensor]:
    return (target_bytes(views.image(index), scene.background) for index in range(len(views.cameras)))


def _write_renders(
    folder: Path, cameras: Sequence[Camera], gaussians: Gaussians, config: Configuration
) -> None:
    background, rasterizer = config[ModelOptions].background, config[PipelineOptions].rasterizer
    _write_images(
        folder, (rendered_bytes(c, gaussians, background, rasterizer) for c in cameras), len(cameras)
    )
    log.info(f"Rendered {len(cameras)} views to {folder}")


def _write_images(folder: Path, images: Iterable[Tensor], count: int) -> None:
    """Write uint8 images [H,W,3] as 00000.png and so on."""
    waiting: deque[Future] = deque()
    with ThreadPoolExecutor(WRITERS) as pool, progress_bar(folder.name, count, unit="view") as bar:
        for index, pixels in enumerate(images):
            waiting.append(pool.submit(write_png, folder / f"{index:05d}.png", pixels.cpu()))
            if len(waiting) > WRITERS:
                waiting.popleft().result()
            bar.update()
        for write in waiting:
            write.result()


def _remove_surplus(folder: Path, count: int) -> None:
    """Images left from a larger split would be scored with these."""
    for path in folder.glob("*.png"):
        if re.fullmatch("[0-9]{5,}", path.stem) and int(path.stem) >= count:
            path.unlink()
