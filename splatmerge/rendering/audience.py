"""The viewers that a file is made for: the form that suits them, and which of them draws each step."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from splatmerge.kernels.rasterizer.interface import DILATION
from splatmerge.options.pipeline import ANY_VIEWER
from splatmerge.rendering.viewers import REFERENCE, VIEWERS, Viewer
from splatmerge.scene.antialiasing import widened
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import MIP_VARIANCE, Gaussians, Look
from splatmerge.scene.model_io.formats import find_format

# The mix for any viewer: each one's weight among those that open the file.
SHARES = {"playcanvas": 1.0, "supersplat": 1.0, "spark": 1.0, "babylon": 1.0, "cesium": 1.0}
# The weight of the reference rasteriser beside those. Web viewers skip or shrink huge Gaussians beside the
# image, and without it a model learns to keep such, which veil it in trainers and desktop viewers.
REFERENCE_SHARE = 1.0
# So many of its steps are drawn as on a finer screen, by a factor between these two. A filter shrinks with
# the pixels, so a model that leans on one shows needles and gaps to whoever zooms in.
ZOOMED_SHARE, ZOOMS = 0.2, (1.0, 3.0)


@dataclass(frozen=True)
class Audience:
    """Who will open a file."""

    name: str  # of one web viewer, or ANY_VIEWER
    suffix: str  # the file's format
    version: int | None = None  # of that format
    streamed: bool = False  # the file is one of the chunks of a streamed model
    variance: float | None = None  # px², for a converted model to record as its own filter's
    photos: bool = True  # the model learns from photos, and not from renders of itself

    @property
    def is_mixed(self) -> bool:
        return self.name == ANY_VIEWER

    @property
    def viewers(self) -> list[Viewer]:
        """Those that are meant and that open the file."""
        meant = (VIEWERS[name] for name in (SHARES if self.is_mixed else [self.name]))
        readers = (one for one in meant if one.reads(self.suffix, self.version))
        return [one for one in readers if self.suffix in one.streams or not self.streamed]

    def shown(self, model: Gaussians) -> Gaussians:
        """`model` as its figures are taken: as the one viewer draws it, or for a mix, as we do."""
        return (REFERENCE if self.is_mixed else VIEWERS[self.name]).shown(model, self.suffix)

    def look(self, model: Gaussians, seed: int) -> Look | None:
        """How to draw `model` once in training, by a choice that follows from `seed`."""
        if not _is_ordinary(model):
            return None
        if not self.is_mixed:
            return VIEWERS[self.name].look_for(self.suffix, model.antialiased)
        chance, viewers, (least, most) = random.Random(seed), self.viewers, ZOOMS
        (viewer,) = chance.choices(
            [*viewers, REFERENCE], [*(SHARES[v.name] for v in viewers), REFERENCE_SHARE]
        )
        look = viewer.look_for(self.suffix, model.antialiased)
        if look and chance.random() < ZOOMED_SHARE:
            return zoomed(look, least * (most / least) ** chance.random())
        return look

    def marked(self, model: Gaussians) -> Gaussians:
        """`model` with the mark that its file will have: antialiased, wherever the format can say so.

        Viewers differ far less on such a file: those that heed the mark then blur little, as the others do.
        But a plain model that learns from its own renders stays plain, if a viewer then draws it as those
        are drawn. Its thin parts look thicker from afar, which a marked file can match at one distance only.
        """
        entry = find_format(self.suffix)
        if not _is_ordinary(model) or model.antialiased == entry.marks_antialiasing:
            return model
        if not (self.photos or model.antialiased) and any(one.filters_as_reference for one in self.viewers):
            return model
        variance = self.variance or (MIP_VARIANCE if entry.keeps_comments else DILATION)  # as it is read back
        return replace(model, antialiased=entry.marks_antialiasing, filter_variance=variance)

    def prepare(self, model: Gaussians, cameras: Sequence[Camera]) -> None:
        """Give `model` its mark, in place, and shapes that suit the mark as `cameras` see them.

        This is for a model that will be trained. It is only a guess, and holds for one size on the screen.
        """
        marked = self.marked(model)
        if marked.antialiased > model.antialiased:
            model.log_scales, model.opacity_logits = widened(model, cameras)
        model.antialiased, model.filter_variance = marked.antialiased, marked.filter_variance


def _is_ordinary(model: Gaussians) -> bool:
    """Surfels and colour fields are drawn in their own way, until they are converted."""
    return not (model.primitive.flat or model.field)


def zoomed(look: Look, factor: float) -> Look:
    """The look of an image that is drawn `factor` times as large, and of which we keep a sample of pixels."""
    rules = look.rules._replace(min_variance=look.rules.min_variance / factor**2)
    return Look(look.variance / factor**2, look.antialiased, rules)
