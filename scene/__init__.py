"""The reference 3DGS code's `Scene` and `GaussianModel` over splatmerge, for scripts written for a fork."""

import random
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from scene.cameras import Camera, cameras_of
from scene.gaussian_model import GaussianModel
from splatmerge.options.model import ModelOptions
from splatmerge.options.stored import CFG_ARGS_KEYS, read_stored
from splatmerge.scene.camera_json import CAMERAS, write_cameras_json
from splatmerge.scene.datasets import Dataset, load_dataset
from splatmerge.scene.exposures import read_exposures, with_exposures, write_exposures
from splatmerge.scene.model_io import load_model, to_dataset_frame
from splatmerge.scene.views import Split
from utils.graphics_utils import BasicPointCloud

__all__ = ["GaussianModel", "Scene"]

# How the reference reads a scene, where splatmerge has a choice.
AS_THE_REFERENCE = {"ignore_principal_point": True, "ignore_split_files": True, "masks": "none"}
OUR_RUNS_ONLY = {"ignore_unlisted_masks": False, "depth_unit": 0.0, "scene_transform": ()}
CPU = torch.device("cpu")


class Scene:
    """Reads the cameras and photos of `args.source_path`, and fills `gaussians`.

    They come from `args.model_path` if there is a `load_iteration` (−1: the highest), or else from the
    scene's seed points. Each of `resolution_scales` divides the photos' size further.
    """

    def __init__(
        self,
        args: Namespace,
        gaussians: GaussianModel,
        load_iteration: int | None = None,
        shuffle: bool = True,
        resolution_scales: Sequence[float] = (1.0,),
    ) -> None:
        self.model_path, self.gaussians = args.model_path, gaussians
        file = load_model(Path(args.model_path), load_iteration) if load_iteration else None
        options = _reading_options(args, file.folder if file else None)
        dataset = _open(options)
        self.cameras_extent = dataset.extent
        self.loaded_iter = None if file is None else file.iteration or 0
        if file:
            gaussians.from_splatmerge(to_dataset_frame(file, Path(options.source_path)).gaussians)
            gaussians.spatial_lr_scale = dataset.extent
        else:
            points, colours = (values.numpy() for values in dataset.seed_points())
            seeds = BasicPointCloud(points, colours, np.zeros_like(points))
            gaussians.create_from_pcd(seeds, spatial_lr_scale=dataset.extent)
            gaussians.origin = dataset.origin
            write_cameras_json(Path(args.model_path, CAMERAS), _split(dataset, options).user_cameras)

        self.train_cameras: dict[float, list[Camera]] = {}
        self.test_cameras: dict[float, list[Camera]] = {}
        for scale in resolution_scales:
            width = round(dataset.train.cameras[0].width / scale)
            scaled = dataset if scale == 1 else _open(replace(options, resolution=width))
            scaled.train.preload()
            scaled.test.preload()
            split = _split(scaled, options).relative_to(gaussians.origin)
            if options.train_test_exp:  # test views stay whole, as scripts cut them in two themselves
                split = replace(
                    with_exposures(split, read_exposures(file) if file else None, CPU), test=split.test
                )
            gaussians.set_exposures(
                split.exposures or {view.name: torch.eye(3, 4) for view in split.train.cameras}
            )
            for cameras, views in ((self.train_cameras, split.train), (self.test_cameras, split.test)):
                cameras[scale] = cameras_of(views, options.background, options.data_device)
        if shuffle:
            seed = random.random()  # for one order at every scale
            for shuffled in (*self.train_cameras.values(), *self.test_cameras.values()):
                random.Random(seed).shuffle(shuffled)

    def save(self, iteration: int) -> None:
        folder, model = Path(self.model_path), self.gaussians
        model.save_ply(folder / "point_cloud" / f"iteration_{iteration}" / "point_cloud.ply")
        write_exposures(folder, {name: model.get_exposure_from_name(name) for name in model.exposure_mapping})

    def getTrainCameras(self, scale: float = 1.0) -> list[Camera]:
        return self.train_cameras[scale]

    def getTestCameras(self, scale: float = 1.0) -> list[Camera]:
        return self.test_cameras[scale]


def _reading_options(args: Namespace, model_folder: Path | None) -> ModelOptions:
    """A run of splatmerge records how it read its scene, and its model fits only the same cameras."""
    stored = read_stored(model_folder) if model_folder else {}
    values = {name: stored.get(name, default) for name, default in (AS_THE_REFERENCE | OUR_RUNS_ONLY).items()}
    # Not `masks`, which is a folder in many forks.
    names = (*CFG_ARGS_KEYS, "ignore_principal_point", "ignore_split_files")
    return ModelOptions(**values | {name: getattr(args, name) for name in names if hasattr(args, name)})


def _open(options: ModelOptions) -> Dataset:
    return load_dataset(
        Path(options.source_path),
        images=options.images,
        resolution=options.resolution,
        hold_out=options.eval,
        device=CPU,
        masks=options.masks,
        ignore_split_files=options.ignore_split_files,
        ignore_unlisted_masks=options.ignore_unlisted_masks,
        depths=options.depths,
        depth_unit=options.depth_unit,
    )


def _split(dataset: Dataset, options: ModelOptions) -> Split:
    return Split(dataset.train, dataset.test).moved(options.scene_transform).with_options(options)
