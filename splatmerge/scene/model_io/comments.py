"""The comments in model files: those that say how to draw the model, and the user's own.

A PLY has them in its header. SOG and glTF keep the same texts in a JSON list.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from splatmerge.kernels.rasterizer.interface import DILATION
from splatmerge.scene.gaussians import MIP_VARIANCE, Gaussians
from splatmerge.scene.model_io.limits import FormatError
from splatmerge.scene.model_io.origin import user_positions
from splatmerge.scene.primitives import GAUSSIAN, Primitive, marked

MIP_MARK = "SplatRenderMode: mip"  # Brush's comment for an antialiased model, which PlayCanvas reads too
PLAIN_MARK = "SplatRenderMode: default"  # and for one that is not
MIN_VARIANCE = 1e-3  # px²; stands for no filter, with which a flat Gaussian could not be inverted

_VARIANCE, _FIELD = "splatmerge filter_variance", "splatmerge colour_field"
_FIELD_MARK = re.compile(rf"{_FIELD} ngp_([0-9]{{1,18}})\.pth ([0-9a-f]{{8}})")
_DEGREE = re.compile(r"(SH degree: *)\d+", re.IGNORECASE)  # Brush's
_BOUND = re.compile(r"((min|max)([xyz]) +)([-+]?[0-9]+\.?[0-9]*)")  # XGRIDS's
# JSON can spell these, and no other file holds them. Those left out stand for bytes that were not UTF-8.
_LONE_SURROGATE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")


class FieldMark(NamedTuple):
    """A PLY comment which says that the file's colours only preview a colour field, and names that."""

    step: int
    checksum: str  # of the field's parameters

    @property
    def field_file(self) -> str:
        return f"ngp_{self.step}.pth"

    @property
    def comment(self) -> str:
        return f"{_FIELD} {self.field_file} {self.checksum}"


def find_field_mark(comments: Sequence[str]) -> FieldMark | None:
    found = next(filter(None, map(_FIELD_MARK.fullmatch, comments)), None)
    return FieldMark(int(found[1]), found[2]) if found else None


def _words(comment: str) -> list[str]:
    return re.split(r"[\s:=]+", comment.lower())


def marked_primitive(comments: Sequence[str]) -> Primitive:
    """The primitive that the last SplatRenderMode comment names; Gaussians if none does."""
    modes = [words[-1] for words in map(_words, comments) if words[0] == "splatrendermode"]
    return marked(modes[-1] if modes else None)


def _says_antialiased(comment: str) -> bool | None:
    """Whether a comment says that the model is antialiased; None if it is about something else."""
    match _words(comment):
        case ["splatrendermode", mode] if marked(mode).mark:
            return False
        case ["splatrendermode", "mip"] | ["antialiased" | "postshot.anti_aliasing", "1" | "true"]:
            return True
        case ["splatrendermode", "default"] | ["antialiased" | "postshot.anti_aliasing", "0" | "false"]:
            return False
    return None


def antialiasing_mark(comments: Sequence[str]) -> bool | None:
    """Whether the last of Brush's or Postshot's comments says "antialiased"; None if there is none."""
    marks = [mark for mark in map(_says_antialiased, comments) if mark is not None]
    return marks[-1] if marks else None


def filter_variance(comments: Sequence[str]) -> float:
    """The screen filter's variance in px²: as stated, or as the last antialiasing comment implies."""
    variance = DILATION
    for comment in comments:
        if _says_antialiased(comment):
            variance = MIP_VARIANCE if comment.lower().endswith("mip") else DILATION
    stated = stated_variance(comments)
    return variance if stated is None else stated


def stated_variance(comments: Sequence[str]) -> float | None:
    comment = next((comment for comment in comments if comment.startswith(_VARIANCE)), None)
    return None if comment is None else checked_variance(comment.removeprefix(_VARIANCE))


def checked_variance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return max(float(text), MIN_VARIANCE)
    except ValueError:
        pass
    raise FormatError(f"has a screen filter of {text.strip()!r} px², which is no width. Export it again.")


def is_users_own(comment: str) -> bool:
    """Whether a comment is kept in `Metadata`, rather than read into another field of the model."""
    ours = comment.startswith((_VARIANCE, _FIELD))
    return bool(comment) and not ours and _says_antialiased(comment) is None


def comments_of(gaussians: Gaussians[Any]) -> list[str]:
    """The comments to write, except MIP_MARK. Any that state the SH degree or the bounds are updated."""
    comments = []
    for comment in gaussians.metadata.comments:
        if degree := _DEGREE.fullmatch(comment):
            comment = f"{degree[1]}{gaussians.sh_degree}"
        elif bound := _BOUND.fullmatch(comment):
            sign = 1 if bound[2] == "max" else -1
            reach = float((sign * user_positions(gaussians)[:, "xyz".index(bound[3])]).max())
            if round(reach, len(bound[4].partition(".")[2])) > sign * float(bound[4]):
                comment = f"{bound[1]}{sign * reach:.7f}"
        comments.append(comment)
    if gaussians.antialiased:
        comments.append(variance_comment(gaussians.filter_variance))
    if mark := gaussians.primitive.mark:
        comments.append(f"SplatRenderMode: {mark}")
    return comments


def ply_comments(gaussians: Gaussians[Any]) -> list[str]:
    """Like `comments_of`, with PLAIN_MARK where it is known to hold: a PLY with no mark may be either."""
    plain = gaussians.metadata.plain and not (gaussians.antialiased or gaussians.primitive.mark)
    return comments_of(gaussians) + [PLAIN_MARK] * plain


def variance_comment(variance: float) -> str:
    return f"{_VARIANCE} {variance:g}"


def users_comments(gaussians: Gaussians[Any]) -> tuple[str, ...]:
    """Like `comments_of`, without the comments that state the screen filter and the primitive."""
    return tuple(comments_of(replace(gaussians, antialiased=False, primitive=GAUSSIAN)))


def parse_comments(value: object, antialiased: bool) -> tuple[tuple[str, ...], float]:
    """Split a JSON list of comments into the user's own and the screen filter's variance in px².

    If no comment states the variance, an antialiased model gets the one that PlayCanvas draws it with.
    """
    texts = [text for text in value if isinstance(text, str)] if isinstance(value, list) else []
    comments = tuple(_LONE_SURROGATE.sub("\ufffd", text) for text in texts if stated_variance([text]) is None)
    return comments, stated_variance(texts) or (MIP_VARIANCE if antialiased else DILATION)
