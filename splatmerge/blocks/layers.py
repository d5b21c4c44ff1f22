"""Drawing a scene that cannot be held at once: its parts are drawn apart, and laid over one another."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from splatmerge.blocks import blocked_scene as limits
from splatmerge.blocks.blocked_scene import BlockedScene
from splatmerge.blocks.cutting import Node, blocks_in
from splatmerge.evaluation.agreement import layers_of
from splatmerge.evaluation.quality import to_bytes
from splatmerge.evaluation.renders import over
from splatmerge.kernels.rasterizer.interface import Colour
from splatmerge.scene.cameras import Camera
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.pieces import concatenated
from splatmerge.scene.subject import Subject

VIEWS_AT_ONCE = 16  # each holds a layer for every level of the tree

Showing = Callable[[Gaussians], Gaussians]  # a model as some viewer draws it


def renders(
    blocked: BlockedScene,
    kind: str,
    cameras: Sequence[Camera],
    background: Colour,
    show: Showing | None = None,
) -> Iterator[Tensor]:
    """uint8 [H,W,3] of the blocks of that `kind`."""
    return (to_bytes(over(layer, background)) for layer in whole_layers(blocked, kind, cameras, show=show))


def whole_layers(
    blocked: BlockedScene,
    kind: str,
    cameras: Sequence[Camera],
    subject: Subject | None = None,
    show: Showing | None = None,
) -> Iterator[Tensor]:
    """Layers [4,H,W] of the blocks, or of their `subject` alone.

    Only Gaussians across a part's edge can be out of order.
    Unless told how to `show` them, results are drawn as their audience's figures are taken.
    """
    cut, audience = blocked.plan.cut, blocked.setup.audience
    show = show or (audience.shown if audience and kind != limits.INPUT else None)

    def fit(blocks: Sequence[int]) -> bool:
        return len(blocks) == 1 or sum(blocked.size(kind, block) for block in blocks) <= limits.HELD_ROWS

    def together(blocks: Sequence[int], views: Sequence[Camera]) -> list[Tensor]:
        parts = [blocked.load(kind, block) for block in blocks]
        model = blocked.drawn(kind, concatenated(parts, max(parts, key=lambda part: part.sh_degree)))
        return list(layers_of(show(model) if show else model)(views, subject))

    def layers(node: Node, views: Sequence[Camera]) -> list[Tensor]:
        if fit(blocks := blocks_in(node)):
            return together(blocks, views)
        axis, place, _, *sides = node
        pairs = zip(views, *(layers(side, views) for side in sides), strict=True)
        return [_over(low, high) if c.centre[axis] < place else _over(high, low) for c, low, high in pairs]

    for start in range(0, len(cameras), VIEWS_AT_ONCE):
        views = cameras[start : start + VIEWS_AT_ONCE]
        if cut.sky is None:
            drawn = layers(cut.tree, views)
        elif fit(blocked.blocks):
            drawn = together(blocked.blocks, views)
        else:
            drawn = list(map(_over, layers(cut.tree, views), together([cut.sky], views)))
        yield from drawn


def _over(front: Tensor, back: Tensor) -> Tensor:
    """Of two images [4,H,W] with premultiplied alpha."""
    return front + (1 - front[3]) * back
