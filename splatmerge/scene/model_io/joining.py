"""Joining models that share their coordinates, though not their bands, filters or origins."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from splatmerge.scene.cameras import Origin
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.primitives import GAUSSIAN
from splatmerge.utils.arrays import low_median
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

MAX_ROUNDING = 0.125  # of the width of a model's median Gaussian: the most that float32 may move it


def join(models: Sequence[Pieces], names: Sequence[str]) -> Pieces:
    """The rows of all in order, with the highest SH degree, and the screen filter that most rows have."""
    if len(models) == 1:
        return models[0]
    for model, name in zip(models, names, strict=True):
        if model.like.field is not None:
            raise UserError(f"{name} has a colour field. Bake it first, as splatmerge export does.")
    if len({model.like.primitive.name for model in models}) > 1:
        log.warning("The surfels are joined as thin Gaussians, which look a little different.")
        models = [model.map(lambda piece: piece.with_primitive(GAUSSIAN)) for model in models]
    antialiased, variance = _filter(models, names)
    like = replace(
        models[0].like.with_sh_degree(max(model.like.sh_degree for model in models)),
        antialiased=antialiased,
        filter_variance=variance,
        origin=_origin(models, names),
        metadata=_metadata([model.like.metadata for model in models]),
    )
    return Pieces.chain([(model.rows, partial(Pieces.of, model)) for model in models], like)


def _filter(models: Sequence[Pieces], names: Sequence[str]) -> tuple[bool, float]:
    own = [(model.like.antialiased, model.like.dilation) for model in models]
    rows: Counter[tuple[bool, float]] = Counter()
    for kind, model in zip(own, models, strict=True):
        rows[kind] += model.rows
    (common, _), *_ = rows.most_common(1)
    if others := [name for name, kind in zip(names, own, strict=True) if kind != common]:
        log.warning(
            f"A file has one screen filter, here {'antialiased' if common[0] else 'plain'} at {common[1]:g} "
            f"px², so the small Gaussians of {' and '.join(others)} will look different. To convert a model "
            "first, shrink it with --filter_variance or --no_antialiasing."
        )
    return common


def _origin(models: Sequence[Pieces], names: Sequence[str]) -> Origin:
    """That of the model with the finest Gaussians. Refuses another that float32 cannot hold from there."""
    widths = [np.exp(low_median(np.median(model.sample().log_scales, axis=1))) for model in models]
    finest = int(np.argmin(np.nan_to_num(widths, nan=np.inf)))
    origin = models[finest].like.origin
    for model, name, width in zip(models, names, widths, strict=True):
        distance = np.abs(np.subtract(model.like.origin, origin)).max()
        if np.spacing(np.float32(distance)) / 2 > MAX_ROUNDING * width:
            raise UserError(
                f"{name} lies {distance:,.0f} from {names[finest]}, too far for one model to hold both "
                "sharply. If they belong together, move one with export --translate."
            )
    return origin


def _metadata(own: Sequence[Metadata]) -> Metadata:
    """What all of them state."""
    comments = tuple(comment for comment in own[0].comments if all(comment in one.comments for one in own))
    tables = tuple(table for table in own[0].tables if all(table in one.tables for one in own))
    common = Metadata(comments, tables, all(one.plain for one in own), all(one.unnamed_axes for one in own))
    if lost := dict.fromkeys(name for one in own for name in one.names() if name not in common.names()):
        log.warning(f"Dropped what not all of the models state: {', '.join(lost)}.")
    return common
