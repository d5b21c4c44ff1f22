"""A model's comments in the formats that keep them as a list of strings: SOG and glTF."""

import re
from collections.abc import Sequence
from dataclasses import replace

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import ply_header
from splatmerge.scene.model_io.ply_container import Header
from splatmerge.submodules.rasterizer.interface import DILATION

_LONE_SURROGATE = re.compile(
    r"[\ud800-\udc7f\udd00-\udfff]"
)  # the others stand for bytes that were not UTF-8


def _variance(comments: Sequence[str]) -> float | None:
    return ply_header.stated_variance(Header("<", [], list(comments)))


def to_comments(gaussians: Gaussians) -> tuple[str, ...]:
    """The comments of a PLY. The filter's width is left out if it is the one that viewers have."""
    return tuple(comment for comment in ply_header.comments_of(gaussians) if _variance([comment]) != DILATION)


def with_comments(gaussians: Gaussians, comments: Sequence[str]) -> Gaussians:
    """The model with the metadata and filter width that `to_comments` or another tool wrote."""
    metadata = Metadata(tuple(comment for comment in comments if _variance([comment]) is None))
    return replace(gaussians, metadata=metadata, filter_variance=_variance(comments) or DILATION)


def parse_comments(value: object) -> tuple[str, ...]:
    """The strings in a JSON list, without the lone surrogates that JSON can spell and no file can hold."""
    texts = [text for text in value if isinstance(text, str)] if isinstance(value, list) else []
    return tuple(_LONE_SURROGATE.sub("\ufffd", text) for text in texts)
