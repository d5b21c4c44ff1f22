"""Pictures inside a page: a view under a slider, and its errors."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from PIL import Image

MAX_SIDE = 1280  # wider than the page shows them
SMALL_SIDE, THUMBNAIL_SIDE = 400, 160  # of the pictures that stand three in a row, and of the buttons
JPEG_QUALITY = 88  # at which its artefacts are fainter than a merge's
SMALL_QUALITY = 75  # for pictures that nobody compares closely
FULL_ERROR = 0.2  # where the error map's scale ends; the same in every report, so that they can be compared
ERROR_COLOURS = ((0, 0, 0), (70, 20, 120), (200, 55, 90), (250, 150, 30), (255, 255, 190))


@dataclass(frozen=True)
class Comparison:
    """One scored view as uint8 [H,W,3]: what it should look like, and as each model renders it."""

    title: str
    note: str
    target: np.ndarray  # the photo, or without photos the input's render
    before: np.ndarray | None  # with photos, the input's render if it was kept
    after: np.ndarray
    in_worst_viewer: np.ndarray | None = None  # `after`, for a file that is meant for several


def error_map(image: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The mean absolute difference over the channels, in ERROR_COLOURS. All are uint8 [H,W,3]."""
    stops = np.linspace(0, 3 * 255 * FULL_ERROR, len(ERROR_COLOURS))
    sums = np.arange(3 * 255 + 1)
    table = np.stack([np.interp(sums, stops, channel) for channel in zip(*ERROR_COLOURS, strict=True)], 1)
    red, green, blue = np.abs(image.astype(np.int16) - target).transpose(2, 0, 1)
    return table.round().astype(np.uint8).take(red + green + blue, axis=0)


def data_uri(pixels: np.ndarray, side: int = MAX_SIDE, quality: int = JPEG_QUALITY) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "JPEG", quality=quality, subsampling=0 if quality >= JPEG_QUALITY else 2, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _image(pixels: np.ndarray, kind: str, alt: str, side: int = MAX_SIDE) -> str:
    uri = data_uri(pixels, side, JPEG_QUALITY if side == MAX_SIDE else SMALL_QUALITY)
    return f'<img class="{kind}" alt="{escape(alt)}" draggable="false" src="{uri}">'


def slider(view: Comparison, has_photos: bool) -> str:
    """The view with a divider between before and after. The photo stands in for a `before` that is gone."""
    left = "Photo" if has_photos and view.before is None else "Before"
    before = _image(view.target if view.before is None else view.before, left.lower(), left)
    other = "" if view.in_worst_viewer is None else _image(view.in_worst_viewer, "other", "After")
    height, width, _ = view.after.shape
    return (
        f'<figure class="view" style="--aspect: {width / height:.4f}">'
        f'<div class="pair">{_image(view.after, "after", "After")}{other}'
        f'<div class="left">{before}</div><b>{left}</b><b>After</b>'
        '<div class="divider" role="slider" tabindex="0" aria-valuemin="0" aria-valuemax="100" '
        f'aria-valuenow="50" aria-label="Divider between {left.lower()} and after"></div></div>'
        f'<figcaption class="note">{escape(view.title)}: {escape(view.note)}</figcaption></figure>'
    )


def buttons(views: Sequence[Comparison]) -> str:
    """One for each view, which shows it."""
    return "".join(
        f'<button type="button" data-show="{number}">{_image(view.after, "thumbnail", "", THUMBNAIL_SIDE)}'
        f"{escape(view.title)}</button>"
        for number, view in enumerate(views)
    )


def error_maps(view: Comparison, has_photos: bool) -> str:
    pictures = [("target", "the photo", view.target)] if has_photos else []
    if view.before is not None:
        pictures.append(("error", "error before", error_map(view.before, view.target)))
    pictures.append(("error", "error after", error_map(view.after, view.target)))
    figures = "".join(
        f"<figure>{_image(pixels, kind, text, SMALL_SIDE)}"
        f'<figcaption class="note">{escape(view.title)}: {text}</figcaption></figure>'
        for kind, text, pixels in pictures
    )
    return f'<div class="errors three">{figures}</div>'
