"""The work of export.py. What needs torch is imported only when it is needed: see utils/arrays.py."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from splatmerge.options.export import ExportOptions
from splatmerge.options.parser import Configuration
from splatmerge.options.publishing import PlacingOptions, PublishingOptions
from splatmerge.options.shipping import ShippingOptions, TidyOptions
from splatmerge.publishing.targets import target_of
from splatmerge.scene.cameras import Camera, Origin
from splatmerge.scene.gaussians import Piece
from splatmerge.scene.model_io.formats import Format, find_format
from splatmerge.scene.model_io.joining import join
from splatmerge.scene.model_io.leaves import claim_model
from splatmerge.scene.model_io.load import open_model
from splatmerge.scene.model_io.model import LoadedModel
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.quantise import salvaging
from splatmerge.scene.model_io.transform import axes_matrix, transform_pieces
from splatmerge.scene.placement import Placement
from splatmerge.scene.primitives import PRIMITIVES
from splatmerge.scene.tidy import tidied_pieces
from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_input
from splatmerge.utils.log import log


def export(config: Configuration) -> None:
    """Read models and write them again, as one. The cheap checks come before the reading."""
    options = config[ExportOptions]
    sources, target = [*map(Path, options.source)], target_of(Path(options.target), config[PublishingOptions])
    entry, axes = find_format(target.suffix), axes_matrix(options.axes)
    # A change of primitive trains the model, and the rows of another would lack these.
    keep = entry.keeps_tables and not options.primitive and len(sources) == 1
    reading = partial(open_model, level=options.level, hints=config.hints, keep_columns=keep)
    note_input(*sources)
    with claim_model(target.path, options.overwrite), salvaging(), ExitStack() as stack:
        models = [stack.enter_context(reading(source, options.iteration)) for source in sources]
        pieces = join([_converted(model, entry, config) for model in models], options.source)
        pieces = transform_pieces(pieces, axes)
        capture = partial(_capture, models[0], options, axes, pieces.like.origin)
        placement = target.place(config[PlacingOptions], pieces, capture)
        placement.warn_of_losses(pieces.like)
        saved = target.save(
            placement.of_pieces(pieces), clip=options.clip, **config[ShippingOptions].versions
        )
    log.info(f"Wrote {saved.gaussians:,} Gaussians to {target.path} ({saved.size:,} bytes).")


def _converted(model: LoadedModel, entry: Format, config: Configuration) -> Pieces:
    """One input, tidied, with the marks, the primitive and the colours that it is to be written with."""
    options = config[ExportOptions]
    if model.level_counts:
        counts = ", ".join(f"{level} has {count:,}" for level, count in enumerate(model.level_counts))
        log.info(f"Taking level {model.level} from {model.path}. --level chooses: {counts} Gaussians.")
    pieces = tidied_pieces(model.pieces, config[TidyOptions])
    if config.given & {"antialiasing", "filter_variance"}:
        pieces = pieces.map(lambda piece: _marked(piece, options))
    primitive = entry.primitive_for(PRIMITIVES[options.primitive or pieces.like.primitive.name])
    if pieces.like.field is not None or primitive != pieces.like.primitive:
        from splatmerge.cli.export_baking import baked

        pieces = Pieces.of(baked(model.with_pieces(pieces).whole(), options, primitive))
    degree = options.sh_degree
    return pieces if degree is None else pieces.map(lambda piece: piece.with_sh_degree(degree))


def _capture(model: LoadedModel, options: ExportOptions, axes: np.ndarray, origin: Origin) -> list[Camera]:
    """The model's cameras after a change of `axes` [4,4], counting from `origin`; none if it mirrors."""
    from splatmerge.publishing.capture import recorded_cameras

    if np.linalg.det(axes) < 0:
        return []
    motion = Placement(axes).between(model.gaussians.origin, origin)
    return [
        camera.moved(motion)
        for camera in recorded_cameras(model.gaussians.in_torch(), options.cameras, model.folder)
    ]


def _marked(model: Piece, options: ExportOptions) -> Piece:
    """The model with the screen filter that the user says it was trained for."""
    antialiased = options.antialiasing or options.filter_variance is not None
    if antialiased and model.primitive.flat:
        raise UserError("Surfels have a screen filter of their own. Leave out --antialiasing.")
    variance = options.filter_variance or model.filter_variance
    metadata = replace(model.metadata, plain=not antialiased)
    return replace(model, antialiased=antialiased, filter_variance=variance, metadata=metadata)
