"""The one place where the user's options, the model's records and the recipes meet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from splatmerge.evaluation.vgg import read_vgg
from splatmerge.evaluation.vgg_file import fetched_weights
from splatmerge.options.field import FIELD_SHAPE
from splatmerge.options.functions import check_functions, functions_in
from splatmerge.options.merge import COUNT_OPTIONS, MERGE_DEFAULTS
from splatmerge.options.optimization import SURFACE_LOSSES
from splatmerge.options.parser import Command, group_of
from splatmerge.options.recipes import Source, perceptual_steps, schedule
from splatmerge.options.run import PhotoFreeOptions
from splatmerge.options.settings import Settings
from splatmerge.options.shipping import DEFAULT_FORMAT
from splatmerge.options.train import MERGE, NO_EVENTS, TO_SIZE_OPTIONS, TRAIN
from splatmerge.photo_free.teacher import has_own_camera, teacher_defaults
from splatmerge.pipeline.audiences import audience_of, check_viewer, default_viewer
from splatmerge.pipeline.models import provenance_of
from splatmerge.rendering.viewers import VIEWERS
from splatmerge.scene.cameras import Camera, pixel_count
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.primitives import GAUSSIAN, PRIMITIVES, Primitive
from splatmerge.training.growth import growth_steps
from splatmerge.training.loop import Setup
from splatmerge.training.perceptual import PerceptualTerm
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

Values = Mapping[str, Any]


def resolve(
    command: Command,
    given: Values,
    model: Gaussians | None,
    source: Source = Source.PHOTOS,
    kind: str | None = None,
) -> Settings:
    """Each option's value, from the last of these that has one:

    its default, the primitive's recipe, the recipe of a run that reduces, the `model`'s records, what is
    `given`. `kind` is that of the device that will do the work, if it is not the one that is given.
    What only the views can tell is filled in later, by `Settings.with_defaults`.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if "filter_variance" in given:
        given.setdefault("antialiasing", True)
    if given.get("max_bytes") and not given.get("export"):
        given["export"] = (DEFAULT_FORMAT,)
    primitive = _primitive(given, model)
    values = command.default_values | dict(primitive.recipe)
    values["viewer"] = default_viewer(given, primitive)
    if viewer := VIEWERS.get(given.get("viewer", "")):
        values["spz_axes"] = viewer.spz_axes
    grows = command is TRAIN and bool(given.keys() & {"target_points", "max_bytes"})
    if command is MERGE or grows or given.get("export"):
        kind = kind or choose_device(given.get("device", "auto")).type
        planned = schedule(kind, source, given, grows=grows, count=len(model or ()))
        values["pack_iterations"] = planned["pack_iterations"]
        if command is MERGE or grows:
            values |= {**MERGE_DEFAULTS, **primitive.reducing, **NO_EVENTS, **planned}
    if given.get("perceptual") and values["perceptual_iterations"] is None:  # the reference's recipe
        kind = kind or choose_device(given.get("device", "auto")).type
        values["perceptual_iterations"] = perceptual_steps(kind, source, (values | given)["iterations"])
    if command is MERGE and given.get("depths"):  # it goes on where training ended
        values["depth_l1_weight_init"] = given.get("depth_l1_weight_final", values["depth_l1_weight_final"])
    if source is not Source.PHOTOS:
        file, own_camera = provenance_of(model).file, model is not None and has_own_camera(model)
        values |= teacher_defaults(
            group_of(PhotoFreeOptions, given), file.folder if file else None, own_camera
        )
    if model is not None:
        values |= recorded(command, given, model)
    settings = Settings.of(command, values | given, given)
    if grows:
        _check_target(settings, model)
    for name in () if settings.optimization.perceptual else ("perceptual_weight", "perceptual_iterations"):
        if name in settings.values and settings.values[name] != command.options[name].default:
            log.warning(f"--{name} has no effect without --perceptual.")
    _check_together(settings, photos=source is Source.PHOTOS)
    _check_primitive(settings)
    check_viewer(settings)
    return settings


def fitted_to(settings: Settings, cameras: Sequence[Camera], count: int | None, kind: str) -> Settings:
    """`settings` with the steps and rounds that suit these photos and a result of `count` Gaussians."""
    planned = schedule(kind, Source.PHOTOS, settings.chosen, pixel_count(cameras) / count if count else 0)
    if (steps := planned["iterations"]) != settings.optimization.iterations:
        log.info(f"The photos have much detail for each Gaussian, so the merge takes {steps:,} steps.")
    return settings.with_defaults(planned)


def _primitive(given: Values, model: Gaussians | None) -> Primitive:
    own = GAUSSIAN if model is None else model.primitive
    return PRIMITIVES[given.get("primitive") or own.name]


def setup_of(settings: Settings) -> Setup:
    """How the loop draws and steps."""
    pipeline, options = settings.pipeline, settings.optimization
    own: dict[str, Any] = functions_in(options, options.params)
    setup = Setup(settings.scene.background, pipeline.seed, pipeline.rasterizer, settings.run.autograd, **own)
    return replace(setup, perceptual=_perceptual_term(settings), audience=audience_of(settings))


def _perceptual_term(settings: Settings) -> PerceptualTerm | None:
    if not settings.optimization.perceptual:
        return None
    network = read_vgg(fetched_weights(settings.vgg.vgg_weights))
    return PerceptualTerm(network, settings.optimization.perceptual_weight)


def recorded(command: Command, given: Values, model: Gaussians) -> dict[str, Any]:
    """The values that the model and its folder give."""
    provenance, options = provenance_of(model), command.options
    file = provenance.file
    source = (file.folder or file.path) if file else None
    primitive = _primitive(given, model)
    names = provenance.settings.keys() - {n for n in SURFACE_LOSSES if n not in options or not primitive.flat}
    values = {name: options[name].convert(provenance.settings[name], source) for name in names}
    scene = Path(given.get("source_path") or "")
    photos = (scene.parent if scene.is_file() else scene) / values.get("images", "")
    if not (given.get("source_path") and photos.is_dir()):
        values.pop("images", None)  # another copy of the scene, or none
    values |= {"primitive": primitive.name, "antialiasing": model.antialiased}
    if model.field is None and not (file and (file.colourless or file.field_mark)):
        values["sh_degree"] = model.sh_degree
    return values | _colour_model(command, given, model, str(file.path) if file else "The model")


def _colour_model(command: Command, given: Values, model: Gaussians, name: str) -> dict[str, Any]:
    """The options that describe the model's colours. Refuses given ones that contradict them."""
    field, refit = model.field, given.get("fit_field")
    own = {key: getattr(field.config, key) for key in FIELD_SHAPE} if field else {"method": "sh"}
    own["primitive"] = model.primitive.name if field else _primitive(given, model).name
    if given.get("max_bytes"):
        return {"method": "sh"}  # a field is baked first
    if refit:
        own = own | {"cat_coarse2fine": False} if field else {"method": "baseline"}
    if given.get("method", own["method"]) == "sh":
        if refit:
            raise UserError("--fit_field fits a field, not harmonics. Give --method baseline, add or cat.")
    elif command is TRAIN and not field and _primitive(given, model).field_type.start_share:
        return own  # the recipe itself goes from harmonics to a field
    elif not refit and (key := next((key for key in own if given.get(key, own[key]) != own[key]), None)):
        raise UserError(
            f"{name} has {key} {own[key]}, not {given[key]}. Leave out --{key}, or add --fit_field to "
            "replace its colours by a new field."
        )
    return own


def _check_primitive(settings: Settings) -> None:
    colours, optimization = settings.colours, settings.optimization
    primitive = PRIMITIVES[colours.primitive]
    if primitive.flat and (settings.pipeline.antialiasing or settings.pipeline.rasterizer != "native"):
        raise UserError(
            "Surfels have a screen filter and a rasteriser of their own. "
            "Leave out --rasterizer and --antialiasing, or for an antialiased input add --no_antialiasing."
        )
    if not primitive.flat and (optimization.lambda_normal or optimization.lambda_dist):
        raise UserError("--lambda_normal and --lambda_dist are for surfels. Add --primitive surfel.")
    if colours.method != "sh":
        primitive.field_type.Config(**colours.shape)  # refuses now what it would when the field starts


def check_early(command: Command, given: Values, photos: bool) -> None:
    """Refuse what can be refused before any model or photo is read, and fetch what the steps will need."""
    settings = Settings.of(command, {**command.default_values, **given}, given)
    _check_together(settings, photos)
    _perceptual_term(settings)


def _check_together(settings: Settings, photos: bool) -> None:
    chosen = [name for name in vars(settings.photo_free) if settings.chosen.get(name)]
    if photos and chosen and settings.merges:  # render and compare have a --cameras of their own
        raise UserError(f"--{chosen[0]} is for merging without photos. Leave out either it or -s.")
    if not photos and settings.merge.max_psnr_drop is not None:
        raise UserError(
            "--max_psnr_drop needs photos (-s), as the input agrees perfectly with its own renders. "
            "Give --min_psnr, the agreement to keep."
        )
    if not photos and settings.scene.depths:
        raise UserError("--depths names a folder of the scene. Name the scene with -s.")
    if photos and settings.merge.min_psnr is not None:
        raise UserError(
            "--min_psnr is agreement with the input, without photos. With -s, give --max_psnr_drop."
        )
    for name in TO_SIZE_OPTIONS if settings.command is TRAIN and not settings.trains_to_size else ():
        if settings.values[name] != TRAIN.options[name].default:
            raise UserError(
                f"--{name} goes with --target_points or --max_bytes. For the recipe, give --iterations."
            )
    _check_budget(settings)
    check_functions(settings.values)


def _check_target(settings: Settings, model: Gaussians | None) -> None:
    if model is not None:
        raise UserError(
            "Training to a size starts from the scene's seed points. To bring a model to a size, merge it: "
            "train_merge.py takes the same flags."
        )
    if settings.merge.level_count > 1:
        raise UserError("Training ends at one size. For levels of detail, merge its result with several.")
    if settings.colours.method != "sh":
        raise UserError(
            "Training to a size gives harmonics. Leave out --method, and fit a field to the result with "
            "train.py --start_checkpoint and --fit_field."
        )
    if settings.pipeline.rasterizer != "native":
        raise UserError("Training to a size merges with gates, which only the native --rasterizer has.")
    growth_steps(settings.optimization)


def _check_budget(settings: Settings) -> None:
    if settings.shipping.max_bytes is None:
        return
    if sizes := [name for name in COUNT_OPTIONS if settings.values.get(name) is not None]:
        raise UserError(f"--max_bytes and --{sizes[0]} each set the size: give one, not both.")
    if len(set(settings.merge_run.export)) > 1:
        raise UserError("--max_bytes chooses the count for one format. Give only one to --export.")
    if settings.colours.method != "sh" or settings.colours.fit_field:
        raise UserError(
            "A shipped file cannot hold a colour field. Leave out --method and --fit_field, or --max_bytes."
        )
