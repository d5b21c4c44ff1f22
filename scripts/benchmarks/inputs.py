"""Make one of the inputs that cases.py names, and those that it is made from."""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from splatmerge.cli import run
from splatmerge.cli.demo.synthetic import write_demo_scene
from splatmerge.scene.gaussians import MAX_SH_DEGREE, SH_C0, Gaussians
from splatmerge.scene.model_io import load_gaussians, save_gaussians

LEAST_GAUSSIANS, LEAST_PHOTOS = 200, 2
SCENE_PHOTOS = 24  # of the scene that runs use; only the scene `photos` grows with the size
TRACED, ENLARGED = (128, 96), 8  # ray tracing is slow, so photos are traced small and enlarged to 1024×768
GRAIN = 6  # levels of noise, with which an enlarged photo's JPEG is about as long as a real one
SURFACE_POINTS = 50_000  # that the generated Gaussians lie around
SURFACE_AREA = 100.0  # of the demo's yard, as far as its cameras see it
BAND_SPREAD = 0.05  # of the higher SH coefficients, as in trained models


@dataclass(frozen=True)
class Maker:
    folder: Path
    gaussians: int
    photos: int
    model: Path | None
    scene: Path | None

    def path(self, name: str) -> Path:
        """The input of this name, which is made if it is not there."""
        path = self.folder / name
        if name == "scene" and self.scene:
            return self.scene
        if path.exists():
            return path
        if name in ("scene", "photos"):
            with _whole(path) as folder:
                _write_scene(folder, SCENE_PHOTOS if name == "scene" else max(self.photos, LEAST_PHOTOS))
        elif name == "run":
            with _whole(path) as folder:
                (saved := folder / "point_cloud/iteration_1").mkdir(parents=True)
                (saved / "point_cloud.ply").hardlink_to(self.path("sh3/model.ply"))
        elif name == "rendered":
            with _whole(path) as folder:
                scene = ["-s", str(self.path("photos") if self.scene is None else self.scene), "--eval"]
                where = ["-m", str(self.path("run")), "--output_dir", str(folder)]
                if run("render", [*scene, *where, "--skip_train"]):
                    raise SystemExit(1)
        elif name == "sh3/model.ply":
            save_gaussians(self._model(), path)
        else:
            degree = int(name.partition("/")[0].removeprefix("sh"))
            save_gaussians(load_gaussians(self.path("sh3/model.ply")).with_sh_degree(degree), path, clip=True)
        return path

    def _model(self) -> Gaussians:
        """A model of SH degree 3. The bands that a given one lacks are noise, as zeros would cost nothing."""
        torch.manual_seed(0)
        count = max(self.gaussians, LEAST_GAUSSIANS)
        model = _resized(load_gaussians(self.model), count) if self.model else self._generated(count)
        missing = (MAX_SH_DEGREE + 1) ** 2 - model.sh.shape[1]
        return replace(model, sh=torch.cat((model.sh, BAND_SPREAD * torch.randn(count, missing, 3)), dim=1))

    def _generated(self, count: int) -> Gaussians:
        """Gaussians of random shapes that cover the demo's surfaces, with those surfaces' colours."""
        write_demo_scene(self.folder / "surfaces", SCENE_PHOTOS, (4, 3), points=SURFACE_POINTS)
        points = np.loadtxt(self.folder / "surfaces/sparse/0/points3D.txt", np.float32, usecols=range(1, 7))
        means, colours = torch.from_numpy(points)[torch.randint(len(points), (count,))].split(3, dim=1)
        return Gaussians(
            means + torch.randn(count, 3) * (SURFACE_AREA / SURFACE_POINTS) ** 0.5 / 2,
            torch.randn(count, 3) / 2 + float(np.log(SURFACE_AREA / count) / 2),
            torch.randn(count, 4),
            2 * torch.randn(count),
            ((colours / 255 - 0.5) / SH_C0 + BAND_SPREAD * torch.randn(count, 3))[:, None],
        )


@contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """Yield a folder that takes the name `path` once it is filled."""
    partial = path.with_name(f"{path.name}.unfinished")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.rename(path)


def _resized(model: Gaussians, count: int) -> Gaussians:
    """`count` evenly spaced rows of as many copies of the model, side by side, as that takes."""
    rows = torch.arange(count) * (len(model) * -(-count // len(model))) // count
    chosen, width = model.select(rows % len(model)), model.means[:, 0].std() * 4
    return replace(chosen, means=chosen.means + (rows // len(model))[:, None] * torch.tensor([width, 0, 0]))


def _write_scene(folder: Path, photos: int) -> None:
    """The demo's scene, with grainy JPEG photos. The loader scales the cameras to their size."""
    write_demo_scene(folder, photos, TRACED)
    size = (ENLARGED * TRACED[0], ENLARGED * TRACED[1])
    grain = np.random.default_rng(0).normal(0, GRAIN, (size[1], size[0], 1)).astype(np.int16)
    for path in sorted((folder / "images").iterdir()):
        with Image.open(path) as image:
            pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path.with_suffix(".jpg"), quality=90)
        path.unlink()
    listing = folder / "sparse/0/images.txt"
    listing.write_text(listing.read_text().replace(".png", ".jpg"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("folder", Path), ("name", str), ("gaussians", int), ("photos", int)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--scene", type=Path)
    options = vars(parser.parse_args())
    name = options.pop("name")
    Maker(**options).path(name)


if __name__ == "__main__":
    main()
