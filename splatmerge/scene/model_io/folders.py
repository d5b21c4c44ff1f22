"""Finding a model's file in its folder, and the folder from the file."""

import json
import re
from pathlib import Path

from splatmerge.scene.model_io import foreign
from splatmerge.scene.model_io.limits import MAX_HEADER_BYTES
from splatmerge.utils.errors import UserError

_SAVED_FOLDER = re.compile(r"iteration_(\d+)")
_CHECKPOINT = re.compile(r"chkpnt(\d+)\.pth|ckpt_(\d+)(?:_rank0)?\.pt|step-(\d+)\.ckpt")
_CHECKPOINT_FOLDERS = (".", "ckpts", "nerfstudio_models")  # ours and the reference's, gsplat's, nerfstudio's
SUMMARY = "summary.json"


def saved_iteration(file: Path) -> int | None:
    """The N of the folder iteration_N that holds `file`, or None."""
    found = _SAVED_FOLDER.fullmatch(file.parent.name)
    return int(found[1]) if found else None


def _saved_models(folder: Path) -> dict[int, Path]:
    files = [
        *folder.glob("iteration_*/point_cloud.ply"),
        *folder.glob("point_cloud/iteration_*/point_cloud.ply"),
    ]
    return {iteration: file for file in files if (iteration := saved_iteration(file)) is not None}


def _checkpoints(folder: Path) -> dict[int, Path]:
    files = (file for name in _CHECKPOINT_FOLDERS for file in (folder / name).glob("*"))
    return {
        int("".join(found.groups(""))): file for file in files if (found := _CHECKPOINT.fullmatch(file.name))
    }


def find_model_file(folder: Path, iteration: int) -> Path:
    """An iteration's PLY, or else its checkpoint. −1 is the highest PLY, or else the newest checkpoint."""
    saved, checkpoints = _saved_models(folder), _checkpoints(folder)
    files = checkpoints | saved
    if files and iteration == -1:
        return files[max(saved or checkpoints)]
    if iteration in files:
        return files[iteration]
    if files:
        present = ", ".join(map(str, sorted(files)))
        raise UserError(f"{folder} has no model of iteration {iteration}. Choose one of {present}.")
    for name in ("point_cloud.ply", "lod-meta.json", "meta.json"):  # the last two are SOG's
        if (folder / name).is_file():
            return folder / name
    if any(folder.glob("point_cloud/iteration_*/point_cloud*.npz")):
        raise foreign.packed_compact()
    raise UserError(
        f"{folder} holds no model: neither point_cloud/iteration_N/point_cloud.ply nor a checkpoint. "
        "Give a training run's output folder, or the model file itself."
    )


def run_levels(folder: Path) -> list[tuple[int, int]]:
    """The iteration and Gaussian count of each level of detail of a run, finest first; usually empty."""
    try:
        levels = json.loads((folder / SUMMARY).read_bytes())["levels"]
        return [(saved_iteration(Path(level["model"])) or 0, int(level["points"])) for level in levels]
    except (OSError, ValueError, LookupError, TypeError):  # no summary, or another program's
        return []


def find_model_folder(file: Path) -> Path | None:
    """The folder with cfg_args or cameras.json that `file` belongs to."""
    for place in (file, file.resolve()):  # as given first, since the file alone may be a link
        candidates = [place.parent]
        if saved_iteration(place) is not None and place.parent.parent.name == "point_cloud":
            candidates.insert(0, place.parents[2])
        for folder in candidates:
            if (folder / "cfg_args").is_file() or (folder / "cameras.json").is_file():
                return folder
    return None


def search_file(path: Path, pattern: str) -> str | None:
    """The first group of `pattern` where it first matches in a settings file; None without file or match."""
    if not path.is_file():
        return None
    with path.open(encoding="utf-8", errors="replace") as file:
        found = re.search(pattern, file.read(MAX_HEADER_BYTES), re.MULTILINE)
    return found[1] if found else None


def kernel_size(path: Path) -> str | None:
    """The screen filter's px² in the cfg_args of a model's folder, as Mip-Splatting and its forks save it."""
    folder = find_model_folder(path)
    return search_file(folder / "cfg_args", r"\bkernel_size=([^,)]+)") if folder else None


def nest_run_folder(path: Path) -> Path | None:
    """The folder to look for a field in; None if NeST would not have given a file this name."""
    if path.name != "point_cloud.ply" and path.suffix != ".pth":
        return None
    saved = (
        place for place in (path.absolute(), path.resolve()) if place.parent.parent.name == "point_cloud"
    )
    return next((place.parents[2] for place in saved), path.parent)
