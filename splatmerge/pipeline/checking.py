"""A job's model tried on its training photos: in the scene's coordinates, and failing that in gsplat's."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path

from splatmerge.evaluation.input_check import Fit, Mismatch, find_settings
from splatmerge.options.settings import Settings
from splatmerge.pipeline.models import Provenance
from splatmerge.pipeline.scenes import Scene
from splatmerge.pipeline.screen_filter import records_filter
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.primitives import PRIMITIVES
from splatmerge.utils.command import warnings_only
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

# Gives what to draw, and the training views as the settings read them.
Trial = Callable[[Settings], tuple[Gaussians, Views]]


def checked_settings(
    trial: Trial, data: Scene, settings: Settings, provenance: Provenance, strict: bool, apply: bool = True
) -> Settings:
    """`settings` with the frame and, if they `apply`, the ways of drawing with which the model fits best.

    A model that does not look like the photos is a UserError if `strict`, and otherwise a warning.
    """

    def fitted(settings: Settings) -> Settings:
        model, views = trial(settings)
        fixed = fixed_options(settings, provenance, model)
        hint = provenance.file.frame_hint if provenance.file else ""
        larger = partial(_unreduced_views, data, settings, provenance, model)
        return settings.with_defaults(
            find_settings(model, views, settings.values, fixed, hint, apply, larger)
        )

    try:
        try:
            return fitted(settings)
        except Mismatch:
            if not (moved := _in_other_frame(trial, data, settings)):
                raise
            settings = moved
        return fitted(settings)
    except Mismatch as mismatch:
        if strict:
            raise
        log.warning(mismatch.finding)
        return settings


def fixed_options(settings: Settings, provenance: Provenance, model: Gaussians) -> frozenset[str]:
    """The options that no trial on the photos may change."""
    known = records_filter(model, provenance) or PRIMITIVES[settings.colours.primitive].flat
    return settings.given | provenance.certain | ({"antialiasing"} if known else set())


def _in_other_frame(trial: Trial, data: Scene, settings: Settings) -> Settings | None:
    """`settings` with a `scene_transform` under which the model lines up with the photos, if one is known."""
    if settings.chosen.get("scene_transform"):
        return None
    frames = [tuple(frame.flatten().tolist()) for frame in data.gsplat_frames(settings)]
    others = [f for f in ((), *frames) if f != settings.scene.scene_transform]
    candidates = (settings.changed(scene_transform=frame) for frame in others)
    found = max(((Fit.best(*trial(c)), c) for c in candidates), key=lambda pair: pair[0].lead, default=None)
    if found is None or not found[0].lines_up():
        return None
    if (best := found[1]).scene.scene_transform:
        log.info(
            "The model is in the coordinates that gsplat's trainer gives this scene (normalize_world_space). "
            "The cameras are moved there, so results stay in the model's coordinates."
        )
    else:
        log.info("The model is in the scene's own coordinates, so its recorded scene_transform is not used.")
    return best


def _unreduced_views(
    data: Scene, settings: Settings, provenance: Provenance, model: Gaussians
) -> Views | None:
    """The training photos at the size that the model records, or else the default; None if that is in use."""
    options = settings.command.options
    own = {name: provenance.settings.get(name, options[name].default) for name in ("images", "resolution")}
    if not Path(settings.scene.source_path, str(own["images"])).is_dir():
        del own["images"]
    if all(settings.values[name] == value for name, value in own.items()):
        return None
    with suppress(UserError), warnings_only():  # a copy, so that `data` keeps the photos that it has decoded
        return copy(data).split(settings.changed(**own), model.device).relative_to(model.origin).train
    return None
