"""A COLMAP scene: choosing its model, and finding its photos, masks and points."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from splatmerge.scene.datasets import colmap_binary, colmap_text
from splatmerge.scene.datasets.capture import Capture, Points, Shot, split_by_name, without_repeats
from splatmerge.scene.datasets.finder import Finder, normalise
from splatmerge.scene.datasets.seeds import read_ply_points
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

MASK_FOLDER = "masks"
_READERS = {".bin": colmap_binary, ".txt": colmap_text}


def find_models(sparse: Path) -> list[Path]:
    """The images.bin or images.txt of each model in the numbered or named subfolders, then in `sparse`."""
    if not sparse.is_dir():
        return []
    models = []
    for folder in (*sorted(entry for entry in sparse.iterdir() if entry.is_dir()), sparse):
        for suffix in _READERS:
            if all((folder / f"{part}{suffix}").is_file() for part in ("cameras", "images")):
                models.append(folder / f"images{suffix}")
                break
    return models


def read_colmap(source: Path, models: Sequence[Path], images: str) -> Capture:
    """Read the first of the `models` that registers the most photos."""
    registered = {model: _READERS[model.suffix].read_images(model) for model in models}
    model = max(models, key=lambda model: len(registered[model]))
    if len(models) > 1:
        sizes = ", ".join(f"{other.parent.relative_to(source)}: {len(registered[other])}" for other in models)
        log.warning("Using %s, the COLMAP model with the most photos (%s).", model.parent, sizes)
    records = registered[model]
    cameras_file = model.with_stem("cameras")
    lenses = _READERS[model.suffix].read_cameras(cameras_file)
    for record in records:
        if record.camera_id not in lenses:
            raise UserError(
                f"{model} gives {record.name!r} camera {record.camera_id}, which {cameras_file} lacks. "
                "Take both files from one reconstruction."
            )
    names = [normalise(record.name) for record in records]
    finder = Finder(source / images)
    relative = _below_photo_folder(names, finder)
    photos, masks = finder.find_all(relative), _find_masks(source / MASK_FOLDER, relative)
    shots = [
        Shot(name, record.world_to_camera, lenses[record.camera_id], photo, mask)
        for name, record, photo, mask in zip(names, records, photos, masks, strict=True)
    ]
    return Capture(split_by_name(without_repeats(shots, model)), source / images, _points_reader(model))


def _below_photo_folder(names: Sequence[str], finder: Finder) -> Sequence[str]:
    """Drop a first folder that all names share, as in images/a.jpg, if no photo is found with it."""
    first_parts = {name.partition("/")[:2] for name in names}
    if len(first_parts) == 1 and "/" in names[0] and not any(map(finder.find, names)):
        return [name.partition("/")[2] for name in names]
    return names


def _find_masks(folder: Path, names: Sequence[str]) -> list[Path | None]:
    """The mask of a.jpg is a.jpg.png, as in COLMAP, or an image named a."""
    masks = Finder(folder).find_all(names)
    if folder.is_dir() and not any(masks):
        log.warning("No file in %s is used: the mask of %r would be %r.", folder, names[0], f"{names[0]}.png")
    return masks


def _points_reader(model: Path) -> Callable[[], Points] | None:
    # The PLY comes first, as in the reference, where people put denser seeds in its place.
    readers = {".ply": read_ply_points, **{suffix: form.read_points for suffix, form in _READERS.items()}}
    for suffix in (".ply", model.suffix, *_READERS):
        path = model.with_name(f"points3D{suffix}")
        if path.is_file():
            return partial(readers[suffix], path)
    return None
