"""render.py and render_from_checkpoint.py: a model's views as PNG files."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from PIL import Image
from torch import Tensor

from splatmerge.cli.video import cameras_without_scene, write_flight
from splatmerge.evaluation.quality import MASK_FOLDER, rendered_bytes, target_bytes, to_bytes
from splatmerge.evaluation.surface import surface_maps
from splatmerge.options.parser import Configuration
from splatmerge.options.settings import Settings
from splatmerge.options.viewing import RenderOptions, RerenderOptions
from splatmerge.pipeline.audiences import audience_of, shown_by
from splatmerge.pipeline.colours import as_configured
from splatmerge.pipeline.models import as_path, model_of, stored_options
from splatmerge.pipeline.preparing import with_photos
from splatmerge.pipeline.resolving import resolve
from splatmerge.pipeline.scenes import Scene
from splatmerge.pipeline.task import Task
from splatmerge.runs.view_pairs import write_png, write_strided
from splatmerge.scene.camera_json import CAMERAS, read_cameras_json
from splatmerge.scene.cameras import Camera, Views, mask_of
from splatmerge.scene.gaussians import Gaussians, method_of
from splatmerge.scene.model_io import FORMATS, LoadedModel, load_model
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.utils.atomic import atomic_write, claim, replacing_files
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import progress_bar
from splatmerge.utils.video import video_library

SCENE_RECORDS = ("source_path", "eval", "train_test_exp")  # of a model's folder: which views are its own
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt")
MODEL_SUFFIXES = (*(f".{suffix}" for suffix in FORMATS), *CHECKPOINT_SUFFIXES)
MAPS = "vis"  # beside renders/
NUMBERED = 5 * "[0-9]" + ".png"
WRITERS = 4  # encoding a PNG takes far longer than rendering it on a GPU


def render_model(config: Configuration) -> None:
    """Render the scene's splits, or the cameras of a file."""
    options, path = config[RenderOptions], config.values["model_path"]
    if not path:
        raise UserError("Name the model with -m: a model folder, or a model file.")
    device = choose_device(config.values["device"])
    file = load_model(as_path(path), options.iteration, hints=config.hints)
    if options.maps and not file.gaussians.primitive.flat:
        raise UserError(f"--maps is for surfels, and {file.path} holds 3D Gaussians, which have no surface.")
    if options.video:
        _render_video(config, file, as_path(options.video))
        return
    if not options.cameras:
        task = in_its_scene(config, file)
        _render_splits(task, options, Path(options.output_dir or _home(file, path)), file)
        return
    model = model_of(file)
    settings = resolve(config.command, config.chosen, model)
    cameras = read_cameras_json(Path(options.cameras), lambda: user_positions(model))
    cameras = [camera.relative_to(model.origin) for camera in cameras]
    if config.chosen.get("ignore_principal_point"):
        cameras = [camera.centred() for camera in cameras]
    folder = Path(options.output_dir or _home(file) / "cameras" / method_folder(file, settings))
    inner = "" if options.output_dir else "renders"
    gaussians = _as_drawn(model, settings, model).to(device)
    with replacing_files(folder, [] if options.output_dir else [f"{inner}/{NUMBERED}"]) as new:
        _write_renders(new / inner, cameras, gaussians, settings)
        if options.maps:
            _write_maps(new / MAPS, cameras, gaussians, settings)
    _log_renders(folder, inner, len(cameras), options)


def _render_video(config: Configuration, file: LoadedModel, target: Path) -> None:
    """Through the cameras of --cameras, of the scene, of the model's folder, or else placed ones."""
    options, recorded = config[RenderOptions], stored_options(file).get("source_path")
    video_library()
    with claim(target):
        if not options.cameras and (config.values["source_path"] or (recorded and Path(recorded).exists())):
            task = in_its_scene(config, file)
            gaussians, cameras, settings = task.gaussians, task.split.train.cameras, task.settings
        else:
            model, own = model_of(file), file.folder and file.folder / CAMERAS
            settings = resolve(config.command, config.chosen, model)
            gaussians = _as_drawn(model, settings, model).to(choose_device(settings.pipeline.device))
            listed = as_path(options.cameras) if options.cameras else own if own and own.is_file() else None
            cameras = cameras_without_scene(gaussians, listed)
        write_flight(target, gaussians, cameras, settings, options.video_seconds)


def rerender(config: Configuration) -> None:
    """Render every few test views beside their photos, and score them."""
    options = config[RerenderOptions]
    path = options.checkpoint_dir or config.values["model_path"]
    if not path:
        raise UserError("Name the run folder with --checkpoint_dir.")
    file = load_model(as_path(path), options.iteration, hints=config.hints)
    method = method_of(file.gaussians)
    if options.method not in (None, method):
        raise UserError(f"{file.path} has method {method}, not {options.method}. Leave out --method.")
    task = in_its_scene(config, file)
    if not task.split.test.cameras:
        raise UserError(
            "There are no test views: the model was trained without --eval. Add --eval here to render the "
            "views that it would have held out."
        )
    name = f"rerender_stride_{options.stride}{_own_name(file)}{_viewer_name(task.settings)}"
    folder, views = Path(options.output_dir or _home(file, path) / name), task.split.test
    with replacing_files(folder) as new:
        mean = write_strided(new, task.gaussians, views, options.stride, task.settings, file.iteration)
    log.info(
        f"Rendered {file.path} (method {method}) to {folder}\n"
        f"PSNR {mean.psnr:.3f}  SSIM {mean.ssim:.4f}  L1 {mean.l1:.5f}"
    )


def in_its_scene(config: Configuration, file: LoadedModel) -> Task:
    """The model as it is to be drawn, with the scene of -s or else the one that its folder records."""
    stored = stored_options(file)
    config = config.with_stored({name: stored[name] for name in SCENE_RECORDS if name in stored}, _home(file))
    source = config.values["source_path"]
    if not source or ("source_path" not in config.given and not Path(source).exists()):
        recorded = (
            f"The model's scene, {source}, is not here." if source else "The model does not record its scene."
        )
        raise UserError(f"{recorded} Name it with -s, or render without it by --cameras FILE.json.")
    # Each photo is used once, so none is kept on the GPU.
    given = config.chosen | {"source_path": source, "eval": config.values["eval"], "data_device": "cpu"}
    model = model_of(file)
    task = with_photos(config.command, given, model, Scene(), config.values.get("detect_settings", False))
    task.gaussians = _as_drawn(task.gaussians, task.settings, model)
    return task


def _as_drawn(gaussians: Gaussians, settings: Settings, loaded: Gaussians) -> Gaussians:
    return shown_by(settings.pipeline.viewer, as_configured(gaussians, settings), loaded)


def method_folder(file: LoadedModel, settings: Settings) -> str:
    """The name under test/ and train/ of a model's renders, and so of its scores."""
    return f"ours_{file.iteration or 0}{_own_name(file)}{_viewer_name(settings)}"


def _viewer_name(settings: Settings) -> str:
    return "" if audience_of(settings) is None else f"_{settings.pipeline.viewer}"


def _own_name(file: LoadedModel) -> str:
    """A suffix for the model's output folders: its file's name, if other models lie beside it."""
    if file.iteration is not None and (
        file.path.name == "point_cloud.ply" or file.path.suffix in CHECKPOINT_SUFFIXES
    ):
        return ""
    others = (
        p for p in file.path.parent.iterdir() if p.suffix.lower() in MODEL_SUFFIXES or p.name == "point_cloud"
    )
    return f"_{file.path.name}" if set(others) - {file.path, *file.parts} else ""


def _home(file: LoadedModel, given: str | None = None) -> Path:
    return as_path(given) if given and as_path(given).is_dir() else file.folder or file.path.parent


def _render_splits(task: Task, options: RenderOptions, root: Path, file: LoadedModel) -> None:
    split, background = task.split, task.settings.scene.background
    if not split.test.cameras and not options.skip_test:
        problem = "There are no test views to score: a model has them if it is trained with --eval."
        if options.skip_train:
            raise UserError(f"{problem} Leave out --skip_train to render the training views.")
        log.warning(problem)
    wanted = (("train", split.train, options.skip_train), ("test", split.test, options.skip_test))
    for name, views, skipped in wanted:
        if views.cameras and not skipped:
            folder, count = root / name / method_folder(file, task.settings), len(views.cameras)
            # Old images would be scored with these. renders/ is filled last, so half a set is never scored.
            old = [f"{side}/{NUMBERED}" for side in ("gt", MASK_FOLDER, "renders")]
            with replacing_files(folder, old) as new:
                _write_renders(new / "renders", views.cameras, task.gaussians, task.settings)
                photos = (target_bytes(views.image(index), background) for index in range(count))
                _write_images(new / "gt", photos, count, "gt")
                _write_masks(new / MASK_FOLDER, views)
                if options.maps:
                    _write_maps(new / MAPS, views.cameras, task.gaussians, task.settings)
            _log_renders(folder, "renders", count, options)


def _write_renders(folder: Path, cameras: Sequence[Camera], gaussians: Gaussians, settings: Settings) -> None:
    background, rasterizer = settings.scene.background, settings.pipeline.rasterizer
    renders = (rendered_bytes(camera, gaussians, background, rasterizer) for camera in cameras)
    _write_images(folder, renders, len(cameras), "renders")


def _log_renders(folder: Path, inner: str, count: int, options: RenderOptions) -> None:
    log.info(f"Rendered {count} views to {folder / inner}")
    if options.maps:
        log.info(f"Wrote their depths and normals to {folder / MAPS}")


def _write_maps(folder: Path, cameras: Sequence[Camera], surfels: Gaussians, settings: Settings) -> None:
    """Depths as floats and the world's normals as colours, under 2DGS's names."""
    for index, camera in enumerate(cameras):
        maps = surface_maps(surfels, camera, settings.optimization.depth_ratio).cpu()
        with atomic_write(folder / f"depth_{index:05d}.tiff") as file:
            Image.fromarray(maps[..., 1].numpy()).save(file, "TIFF")
        write_png(folder / f"normal_{index:05d}.png", to_bytes(maps[..., 2:].permute(2, 0, 1) / 2 + 0.5))


def _write_masks(folder: Path, views: Views) -> None:
    """The masks that metrics.py is to score with."""
    for index in range(len(views.cameras)):
        if (mask := mask_of(views, index)) is not None:
            write_png(folder / f"{index:05d}.png", mask)


def _write_images(folder: Path, images: Iterable[Tensor], count: int, name: str) -> None:
    """Write uint8 images [H,W,3] as 00000.png and so on."""
    waiting: deque[Future] = deque()
    with ThreadPoolExecutor(WRITERS) as pool, progress_bar(name, count, unit="view") as bar:
        for index, pixels in enumerate(images):
            waiting.append(pool.submit(write_png, folder / f"{index:05d}.png", pixels.cpu()))
            if len(waiting) > WRITERS:
                waiting.popleft().result()
            bar.update()
        for write in waiting:
            write.result()
