"""Checking that a model and a scene belong together, and finding out how the model was trained."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from splatmerge.evaluation.quality import evaluate, kept, psnr, target_bytes, to_floats
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.rendering import BLACK, WHITE
from splatmerge.scene.cameras import Views, camera_extent, mask_of, pixel_count
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.views import Moved, centred, sample_views
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

TRIAL_VIEWS = 4  # a wrong setting shows in every view, so a few suffice
CHANGE_MARGIN_DB = 0.05  # what a change of setting must gain; less is rounding, and the record stands
CENTRED_PIXELS = 0.01  # a principal point this near the middle makes no difference
FLAT_MARGIN_DB = 2.0  # a model of the scene beats one flat colour by far more than this
GOOD_DB = 25.0  # enough whatever a flat colour scores, as on nearly empty photos
NUDGE = 0.005  # of the cameras' extent: a few pixels, which a model that lines up does not bear

SETTINGS = {
    "white_background": ("a black background", "a white background"),
    "antialiasing": ("no antialiasing", "antialiasing"),
    "ignore_principal_point": ("the true principal point", "a centred principal point"),
}


class Mismatch(UserError):
    """The model does not look like the photos. `finding` is the message without its advice."""

    finding: str


def find_settings(
    gaussians: Gaussians,
    train: Views,
    values: Mapping[str, Any],
    fixed: Collection[str],
    hint: str = "",
    apply: bool = True,
    unreduced: Callable[[], Views | None] = lambda: None,
) -> dict[str, bool]:
    """Try each of SETTINGS that is not `fixed` on a few training views. Returns the `values` to change.

    Raises Mismatch if even the best does not look like the photos; `hint` is added to that message.
    With `apply` false, a better setting is only warned of, and not returned.
    Smaller photos than a model's own favour antialiasing, so that must also win on any `unreduced` ones.
    """
    views, start = sample_views(train, TRIAL_VIEWS), {name: bool(values[name]) for name in SETTINGS}
    open_names = [name for name in SETTINGS if name not in fixed]
    if "ignore_principal_point" in open_names and not _off_centre(train):
        open_names.remove("ignore_principal_point")
    trials = []
    for count in range(len(open_names) + 1):
        for names in itertools.combinations(open_names, count):
            changes = {name: not start[name] for name in names}
            trials.append((_trial_psnr(gaussians, views, start | changes), changes))
    score, changes = max(trials, key=_merit)
    if (
        changes.get("antialiasing")
        and (larger := unreduced())
        and pixel_count(larger.cameras) > pixel_count(train.cameras)
    ):
        larger, best = sample_views(larger, TRIAL_VIEWS), start | changes
        gain = _trial_psnr(gaussians, larger, best) - _trial_psnr(
            gaussians, larger, best | {"antialiasing": False}
        )
        if gain < CHANGE_MARGIN_DB:
            score, changes = max((trial for trial in trials if "antialiasing" not in trial[1]), key=_merit)
    flat = _flat_psnr(views, _background(start | changes))
    if score < min(flat + FLAT_MARGIN_DB, GOOD_DB):
        named = [*SETTINGS, "scene_transform"] if values["scene_transform"] else SETTINGS
        raise _mismatch(score, flat, [name for name in named if name in fixed], hint)
    if changes:
        found = " and ".join(SETTINGS[name][value] for name, value in changes.items())
        if not apply:
            flags = " ".join(f"--{'' if value else 'no_'}{name}" for name, value in changes.items())
            log.warning(
                f"The model fits the training views better with {found} ({score:.2f} dB against "
                f"{trials[0][0]:.2f} dB), and a merge scores it so. To draw it so, add {flags}."
            )
            return {}
        flags = ", ".join(f"--{name} or --no_{name}" for name in changes)
        log.info(
            f"The model fits the training views best with {found} ({score:.2f} dB against "
            f"{trials[0][0]:.2f} dB), so the run uses that. To decide yourself, give {flags}."
        )
        if changes.get("antialiasing"):
            log.info("If LichtFeld or Mip-Splatting trained the model, add --filter_variance 0.1.")
    return changes


class Fit(NamedTuple):
    """A model on a few training views, drawn in the way that suits them best."""

    gaussians: Gaussians
    views: Views
    background: Colour
    psnr: float
    lead: float  # in dB, over one flat colour

    @classmethod
    def best(cls, gaussians: Gaussians, train: Views) -> "Fit":
        views, fits = sample_views(train, TRIAL_VIEWS), []
        filters = (False,) if gaussians.primitive.flat else (False, True)
        for background, antialiased in itertools.product((BLACK, WHITE), filters):
            model = replace(gaussians, antialiased=antialiased)
            score = evaluate(model, views, background).psnr
            fits.append(cls(model, views, background, score, score - _flat_psnr(views, background)))
        return max(fits, key=lambda fit: fit.psnr)

    def lines_up(self) -> bool:
        """Whether the model looks like the photos, and no more so with the cameras shifted or spread a bit.

        Cameras that are nearly right can beat a flat colour too, and would understate the model's quality.
        """
        shifts = [np.outer(axis, (0, 0, 0, camera_extent(self.views.cameras))) for axis in np.eye(3)]
        nudges = (np.eye(3, 4) + sign * NUDGE * way for way in (*shifts, np.eye(3, 4)) for sign in (1, -1))
        scores = (evaluate(self.gaussians, Moved.by(n, self.views), self.background).psnr for n in nudges)
        return self.lead >= FLAT_MARGIN_DB and all(score < self.psnr + CHANGE_MARGIN_DB for score in scores)


def _merit(trial: tuple[float, dict[str, bool]]) -> float:
    return trial[0] - CHANGE_MARGIN_DB * len(trial[1])


def _off_centre(views: Views) -> bool:
    return any(max(abs(c.cx - c.width / 2), abs(c.cy - c.height / 2)) > CENTRED_PIXELS for c in views.cameras)


def _background(values: Mapping[str, bool]) -> Colour:
    return WHITE if values["white_background"] else BLACK


def _trial_psnr(gaussians: Gaussians, views: Views, values: Mapping[str, bool]) -> float:
    views = centred(views) if values["ignore_principal_point"] else views
    return evaluate(replace(gaussians, antialiased=values["antialiasing"]), views, _background(values)).psnr


def _flat_psnr(views: Views, background: Colour) -> float:
    """The PSNR of painting each view in its own mean colour, which any fitting model beats."""
    indices = range(len(views.cameras))
    targets = (kept(to_floats(target_bytes(views.image(i), background)), mask_of(views, i)) for i in indices)
    return float(torch.stack([psnr(target.mean(1, keepdim=True), target) for target in targets]).nanmean())


def _mismatch(score: float, flat: float, given: Collection[str], hint: str) -> Mismatch:
    finding = (
        f"The model does not look like the photos: it scores {score:.1f} dB on training views, where one "
        f"flat colour scores {flat:.1f} dB."
    )
    causes = [
        "-s is another scene, or another reconstruction of this one: each COLMAP run has its own frame",
        "the model was moved, turned or scaled by its trainer (nerfstudio, gsplat), an editor or a converter",
        "the model was cropped, or trained with other masks than this scene's (see --masks)",
    ]
    if given:
        causes.append(f"the value given for {' or '.join(given)}, by you or by the model's files, is wrong")
    listed = "".join(f"\n  - {cause}" for cause in causes)
    hint = hint or "To merge without photos, on the model's own renders, leave out -s."
    error = Mismatch(
        f"{finding} Likely causes:{listed}\n{hint}\nTo merge all the same, add --allow_mismatch."
    )
    error.finding = finding
    return error
