"""Score reduced models against their input, on orbit views that no reducer is given."""

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from splatmerge.evaluation.quality import evaluate
from splatmerge.evaluation.renders import Renders
from splatmerge.gaussian_renderer import BLACK, WHITE
from splatmerge.scene.camera_placement import look_at, with_near_plane
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import load_gaussians
from splatmerge.submodules.rasterizer import Colour
from splatmerge.utils.command import run_command
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError

FIELD_OF_VIEW = 50.0
ELEVATIONS = (0.0, 30.0, 0.0, -30.0)  # degrees, taken in turn
BOX_SHARE = 0.001  # of the Gaussians may lie beyond each face of the box that the orbit frames
DISTANCES = {"whole": 1.0, "close": 0.5}  # times the distance at which that box fills the view


def orbit(gaussians: Gaussians, axis: int, views: int, size: int, distance: float) -> list[Camera]:
    """Cameras that circle the model's bounding box about a coordinate axis."""
    low, high = np.quantile(gaussians.means.cpu().double().numpy(), (BOX_SHARE, 1 - BOX_SHARE), axis=0)
    centre = (low + high) / 2
    radius = distance * float(np.linalg.norm(high - low)) / 2 / math.sin(math.radians(FIELD_OF_VIEW) / 2)
    if not radius:
        raise UserError("The input's Gaussians all lie in one place, so there is nothing to orbit.")
    cameras = []
    for index in range(views):
        around, up = 2 * math.pi * index / views, math.radians(ELEVATIONS[index % len(ELEVATIONS)])
        direction = (math.sin(up), math.cos(up) * math.cos(around), math.cos(up) * math.sin(around))
        camera = look_at(centre + radius * np.roll(direction, axis), centre, size, FIELD_OF_VIEW)
        cameras.append(with_near_plane(camera, radius))
    return cameras


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="the model before reduction")
    parser.add_argument("models", type=Path, nargs="+", help="files or run folders, in the input's frame")
    parser.add_argument("--axis", choices=("x", "y", "z"), default="y", help="the orbit's axis")
    parser.add_argument("--views", type=int, default=16)
    parser.add_argument("--size", type=int, default=400, help="side of the square images")
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    return parser


def _print_table(options: argparse.Namespace) -> None:
    if min(options.views, options.size) < 1:
        raise UserError("--views and --size must be at least 1.")
    device = choose_device(options.device)
    teacher, axis = load_gaussians(options.input).to(device), "xyz".index(options.axis)
    columns: dict[str, tuple[Renders, Colour]] = {}
    for name, distance in DISTANCES.items():
        views = Renders(teacher, orbit(teacher, axis, options.views, options.size, distance), device)
        columns |= {f"{name}, black": (views, BLACK), f"{name}, white": (views, WHITE)}
    print("PSNR in dB / SSIM against the input, by view and background")
    print(f"{'Gaussians':>10}" + "".join(f"{name:>16}" for name in columns) + "  model")
    for path in options.models:
        model = replace(load_gaussians(path).to(device), antialiased=teacher.antialiased)
        scores = (evaluate(model, views, background) for views, background in columns.values())
        print(f"{len(model):>10,}" + "".join(f"{s.psnr:>8.2f} / {s.ssim:.3f}" for s in scores) + f"  {path}")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    return run_command(lambda: _print_table(options))


if __name__ == "__main__":
    sys.exit(main())
