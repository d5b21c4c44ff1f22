"""The places where models differ most from the first of them, enlarged side by side in one picture."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn.functional import avg_pool2d

from splatmerge.evaluation.quality import kept, psnr, to_floats

SIDE_SHARE = 4  # by default a crop is a quarter of its view's shorter side
SHIFTS = 8  # places that are tried within a crop's length
LEAST_SHOWN = 256  # pixels; smaller crops are enlarged by a whole factor, unsmoothed
GAP, LINE, FONT_SIZE = 4, 20, 15  # pixels
MARK = (255, 40, 40)


class Column(NamedTuple):
    title: str
    note: str  # a second line
    image: Callable[[int], Tensor]  # uint8 [H,W,3] of the view with this index


class Place(NamedTuple):
    error: float
    view: int
    top: int
    left: int
    side: int

    def cut(self, pixels: Tensor) -> Tensor:
        """From an image or a mask [H,W,...]."""
        return pixels[self.top : self.top + self.side, self.left : self.left + self.side]


Masks = Callable[[int], Tensor | None]  # bool [H,W] of the pixels that count in a view, if not all do


def worst_places(
    models: Sequence[Column], views: int, masks: Masks, count: int, side: int | None
) -> list[Place]:
    """Up to `count` squares by their squared difference from the first model. No two overlap.

    A view gives a second one only once every view has given one.
    """
    ranked: list[tuple[int, Place]] = []
    for view in range(views):
        first, *others = (to_floats(model.image(view)) for model in models)
        errors = torch.stack([(other - first).square().mean(0) for other in others]).mean(0)
        errors = errors if (mask := masks(view)) is None else errors * mask
        ranked += enumerate(_places_in(errors, view, count if views < count else 1, side))
    return [place for _, place in sorted(ranked, key=lambda pair: (pair[0], -pair[1].error))[:count]]


def _places_in(errors: Tensor, view: int, count: int, side: int | None) -> Iterator[Place]:
    """From squared `errors` [H,W], worst first."""
    side = min(side or max(1, min(errors.shape) // SIDE_SHARE), *errors.shape)
    step = max(1, side // SHIFTS)
    means, reach = avg_pool2d(errors[None], side, step)[0].cpu(), (side - 1) // step
    for _ in range(count):
        y, x = divmod(int(means.argmax()), means.shape[1])
        if means[y, x] < 0:
            return
        yield Place(float(means[y, x]), view, y * step, x * step, side)
        means[max(0, y - reach) : y + reach + 1, max(0, x - reach) : x + reach + 1] = -1


def crop_sheet(
    columns: Sequence[Column], places: Sequence[Place], names: Sequence[str], masks: Masks
) -> Image.Image:
    """A row for each place: where it is in the view of that name, and its crop in each of the `columns`.

    Under each crop stands its PSNR against the first column's.
    """
    largest = max(place.side for place in places)
    shown = largest * -(-LEAST_SHOWN // largest)
    across, down = shown + GAP, shown + LINE + GAP
    sheet = Image.new("RGB", ((len(columns) + 1) * across - GAP, 2 * LINE + len(places) * down), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(FONT_SIZE)

    def write(text: str, column: int, y: int) -> None:
        line = " ".join(text.encode(errors="replace").decode().split())
        while font.getlength(line) > shown:  # the end of a path says most
            line = "..." + line[4:]
        pen.text((column * across + shown / 2, y + LINE / 2), line, "black", font, "mm")

    for index, column in enumerate(columns, start=1):
        write(column.title, index, 0)
        write(column.note, index, LINE)
    for row, place in enumerate(places):
        y, images = 2 * LINE + row * down, [column.image(place.view).cpu() for column in columns]
        whole = _marked(images[0], place, shown)
        sheet.paste(whole, ((shown - whole.width) // 2, y + (shown - whole.height) // 2))
        write(names[place.view], 0, y + shown)
        mask = None if (own := masks(place.view)) is None else place.cut(own.cpu())
        crops = [place.cut(image) for image in images]
        for index, crop in enumerate(crops, start=1):
            enlarged = Image.fromarray(crop.numpy()).resize((shown, shown), Image.Resampling.NEAREST)
            sheet.paste(enlarged, (index * across, y))
            if index > 1:
                score = psnr(kept(to_floats(crop), mask), kept(to_floats(crops[0]), mask))
                write(f"{score:.1f} dB", index, y + shown)
    return sheet


def _marked(pixels: Tensor, place: Place, longest: int) -> Image.Image:
    """The whole view at this size, with a frame around the place."""
    image = Image.fromarray(pixels.numpy())
    scale = longest / max(image.size)
    image = image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height))))
    box = (place.left, place.top, place.left + place.side, place.top + place.side)
    ImageDraw.Draw(image).rectangle([scale * edge for edge in box], outline=MARK, width=2)
    return image
