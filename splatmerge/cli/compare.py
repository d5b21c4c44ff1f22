"""splatmerge compare: models scored against the first of them, or against photos."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from splatmerge.cli.crops import Crops
from splatmerge.evaluation.agreement import Reference, layers_of
from splatmerge.evaluation.lpips import lpips_for
from splatmerge.evaluation.quality import Quality, rendered_bytes
from splatmerge.options.parser import Configuration
from splatmerge.options.scoring import CompareOptions
from splatmerge.options.vgg import VggOptions
from splatmerge.pipeline.audiences import audience_for
from splatmerge.pipeline.models import Model, as_path, load
from splatmerge.pipeline.preparing import exposures_of, warn_of_seen_test_views, with_photos
from splatmerge.pipeline.resolving import resolve
from splatmerge.pipeline.scenes import Scene
from splatmerge.pipeline.scoring import in_each_viewer, shipped_quality
from splatmerge.pipeline.screen_filter import as_trained, drawn_beside, has_own_filter
from splatmerge.rendering import BLACK, WHITE
from splatmerge.rendering.viewers import REFERENCE, VIEWERS
from splatmerge.scene.camera_json import read_cameras_json
from splatmerge.scene.camera_placement import DISTANCES, orbit, upright
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.utils.atomic import claim
from splatmerge.utils.command import set_quiet, warnings_only
from splatmerge.utils.json_text import to_json

# In crops of an orbit. y points down, as COLMAP leaves it.
UPS = dict(zip("xyz", np.diag((1, -1, 1)), strict=True))


def compare(config: Configuration) -> None:
    photos = bool(config.values["source_path"])
    set_quiet(config.values["quiet"] or config.values["json"])
    options = config[CompareOptions]
    crops, sheet = Crops(options), as_path(options.crops) if options.crops else None
    with claim(sheet) if sheet else nullcontext():
        rows = list((_against_photos if photos else _against_input)(config, crops))
        if sheet:
            crops.write(sheet)
    if config.values["json"]:
        print(to_json(rows, indent=1))
        return
    measured = all(score["lpips"] is not None for row in rows for score in row["scores"].values())
    basis = "the photos" if photos else "the input, by view and background"
    hint = "" if measured or photos or config.values["lpips"] is not None else "; --lpips adds LPIPS"
    if (viewer := VIEWERS.get(config.values["viewer"], REFERENCE)) is not REFERENCE:
        basis += f", as {viewer.title} draws them"
    print(f"PSNR in dB / SSIM{' / LPIPS' * measured} against {basis}{hint}")
    cell = "{psnr:>8.2f} / {ssim:.3f}" + " / {lpips:.3f}" * measured
    columns = "".join(name.rjust(len(cell.format_map(score))) for name, score in rows[0]["scores"].items())
    key, label = ("unexposed_psnr", "no exposures") if photos else ("subject_psnr", "subject alone")
    further = {
        name: heading
        for name, heading in ((key, label), ("worst_viewer_psnr", "any viewer"))
        if _lowest(rows[0], name) is not None
    }
    columns += "".join(f"{heading:>15}" for heading in further.values())
    print(f"{'Gaussians':>10}{columns}{'bytes':>15}  model")
    for row in rows:
        cells = "".join(cell.format_map(score) for score in row["scores"].values())
        cells += "".join(
            " " * 15 if (psnr := _lowest(row, name)) is None else f"{psnr:>15.2f}" for name in further
        )
        print(f"{row['points']:>10,}{cells}{row['bytes']:>15,}  {row['model']}")


def _lowest(row: dict[str, Any], figure: str) -> float | None:
    return min((score[figure] for score in row["scores"].values() if score[figure] is not None), default=None)


def _row(path: str, model: Model, scores: dict[str, Quality]) -> dict[str, Any]:
    """One model's entry in the output. Its `scores` are by column."""
    columns = {name: asdict(score) for name, score in scores.items()}
    return {"model": path, "points": len(model), "bytes": model.provenance.size, "scores": columns}


def _against_photos(config: Configuration, crops: Crops) -> Iterator[dict[str, Any]]:
    """The first model is drawn as a merge would, and the others by any marks. All see the same photos."""
    options, scene, exposures = config[CompareOptions], Scene(), None
    given = {name: value for name, value in config.chosen.items() if name != "sh_degree"}
    vgg, lpips = replace(config[VggOptions], lpips=config.values["lpips"] is not False), None  # on a CPU too
    for index, path in enumerate((options.input, *options.models)):
        model = load(path, device="cpu", yaml=config.nest_yaml)
        if exposures and not exposures_of(model.provenance):  # a shipped file holds none
            model.provenance = replace(model.provenance, exposures=exposures)
        marks = (
            {"antialiasing": model.antialiased} if index and has_own_filter(model, model.provenance) else {}
        )
        task = with_photos(
            config.command, given if "filter_variance" in given else marks | given, model, scene
        )
        if index == 0:
            warn_of_seen_test_views(task.provenance.saw_test_views, task.settings)
            exposures = task.split.exposures
            crops.add_photos(task.split.scored, task.settings)
            lpips = lpips_for(vgg, task.gaussians.device, test_photos=True)
        given |= {name: task.settings.values[name] for name in ("images", "resolution", "train_test_exp")}
        audience = audience_for(model, config.values["viewer"])
        score = shipped_quality(task.gaussians, task.split, task.settings, audience, lpips)
        drawn = audience.shown(task.gaussians) if audience else task.gaussians
        crops.add_model(path, model.provenance.size, drawn, task.split.scored.cameras, task.settings)
        yield _row(path, model, {f"{task.split.scored_name} views": score})


def _against_input(config: Configuration, crops: Crops) -> Iterator[dict[str, Any]]:
    options, device = config[CompareOptions], config.values["device"]
    loaded = load(options.input, device=device, yaml=config.nest_yaml)
    settings = resolve(config.command, config.chosen, loaded)
    first = as_trained(loaded, loaded.provenance, settings)
    if options.cameras:
        given = read_cameras_json(Path(options.cameras), lambda: user_positions(first))
        cameras = {"cameras": [camera.relative_to(first.origin) for camera in given]}
    else:
        axis = "xyz".index(options.axis)
        cameras = {name: orbit(first, axis, options.views, options.size, d) for name, d in DISTANCES.items()}
    views = {name: Reference.of(first, own) for name, own in cameras.items()}
    vgg, rasterizer = config[VggOptions], config.values["rasterizer"]
    with nullcontext() if vgg.lpips else warnings_only():  # the table's heading says how to ask for it
        lpips = lpips_for(vgg, first.device, test_photos=False)
    shown = [camera for own in cameras.values() for camera in own]
    if not options.cameras:
        shown = [upright(camera, UPS[options.axis]) for camera in shown]
    crops.add_model(options.input, loaded.provenance.size, first, shown, settings)
    for path in options.models:
        model = load(path, device=device, yaml=config.nest_yaml)
        marked = drawn_beside(model.rebased(first.origin), model.provenance, first, settings)
        audience = audience_for(model, config.values["viewer"])
        drawn = audience.shown(marked) if audience else marked
        scores = {}
        for (name, own), (shade, background) in product(views.items(), (("black", BLACK), ("white", WHITE))):
            score = own.agreement(layers_of(drawn, rasterizer), background)
            renders = (
                rendered_bytes(camera, drawn, background, rasterizer) for camera in own.counted.cameras
            )
            distance = lpips.mean(renders, own.counted, background) if lpips else None
            score = replace(score, lpips=distance)
            scores[f"{name}, {shade}"] = in_each_viewer(score, marked, audience, own.counted, background)
        crops.add_model(path, model.provenance.size, drawn, shown, settings)
        yield _row(path, model, scores)
