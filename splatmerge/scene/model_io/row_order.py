"""Which of a model's rows outlast a step that drops or sorts them, as the writers of files do."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import other_columns
from splatmerge.scene.model_io.formats import find_format
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.model_io.save import writable
from splatmerge.scene.model_io.tables import records
from splatmerge.utils.arrays import Array
from splatmerge.utils.log import muted


def numbered(gaussians: Gaussians[Array], rows: slice) -> Gaussians[Array]:
    """The model with `rows` as its one other column, which goes wherever each row does."""
    numbers = np.arange(rows.start, rows.stop, rows.step, dtype="<i4")
    return other_columns.attached(gaussians, records(row=numbers))


def numbers_of(gaussians: Gaussians[Array]) -> np.ndarray:
    """The numbers [N] that `numbered` gave."""
    return other_columns.rows_of(gaussians)["row"]


def with_sources(change: Callable[[Gaussians], Gaussians], model: Gaussians) -> tuple[Gaussians, Tensor]:
    """`change(model)`, which may drop and reorder rows, and the row [N'] that each of its own was."""
    changed = change(numbered(model, slice(0, len(model), 1)))
    return other_columns.detached(changed), torch.from_numpy(numbers_of(changed))


def numbered_pieces(pieces: Pieces) -> Pieces:
    """`numbered` by their places in the whole, for pieces that have all their stored rows."""
    like = numbered(pieces.like, slice(0, 0, 1))
    return replace(pieces, like=like, read=lambda rows: numbered(pieces.read(rows), rows))


def written_rows(model: Gaussians | Pieces, suffix: str) -> Tensor:
    """The model's rows [N'] in the order in which `encode` stores them, less those that it leaves out."""
    entry = find_format(suffix)
    with muted():  # the writer says it all
        pieces = writable(numbered_pieces(Pieces.of(model)), entry, entry.name)
        if entry.sort_keys is None:
            return torch.from_numpy(np.concatenate(list(pieces.each(numbers_of))))
        keys = entry.sort_keys(pieces)
        tables = pieces.in_order(lambda piece: records(key=keys(piece), row=numbers_of(piece)))
        return torch.from_numpy(np.concatenate([table["row"] for table in tables]))
