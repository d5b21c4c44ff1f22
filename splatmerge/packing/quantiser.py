"""Turning a model into a file's codes: its tiers, palette and row order, at a price in loss per bit."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatmerge.packing.containers import Coded, Container
from splatmerge.packing.curvature import Curvature
from splatmerge.packing.palette import BitPrice, EntryCosts, Palette, choose_palette
from splatmerge.packing.rounding import ATTRIBUTES, Rounder, tiers_of
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.geometry import multiply_quats

DOUBLING_BITS = 4.7  # that a Gaussian sheds when the price doubles: ½ a channel, less those at their limits
MAX_TRIALS = 10  # files encoded in one search for a price
MAX_DOUBLINGS = 6.0  # of the price from one trial to the next
FINEST_DOUBLING = 0.05  # prices this close that give sizes far apart lie on the two sides of one step
OVERSHOOT_COST = 3  # a byte too many drops Gaussians, which harms this much more than a byte left unused
MAX_UNUSED = 0.035  # of the size: the promise is 95%, and training moves the size a little
_HALF = 0.5**0.5
# A quarter turn about the third axis exchanges the other two.
_EXCHANGES = {(0, 1): (_HALF, 0, 0, _HALF), (1, 2): (_HALF, _HALF, 0, 0)}


def with_sorted_axes(gaussians: Gaussians) -> Gaussians:
    """The same shapes, with scales from largest to smallest and unit quaternions in which w is largest.

    A shape can be stored in 24 ways. Always choosing one saves the 4.6 bits that would name the way.
    """
    log_scales, quats = gaussians.log_scales.clone(), normalize(gaussians.quats, dim=1)
    for first, second in [(0, 1)] if gaussians.primitive.flat else [(0, 1), (1, 2), (0, 1)]:
        pair = log_scales[:, [first, second]]
        turned = multiply_quats(quats, quats.new_tensor(_EXCHANGES[first, second]))
        quats = turned.where(pair[:, :1] < pair[:, 1:], quats)
        log_scales[:, first], log_scales[:, second] = pair.amax(1), pair.amin(1)
    # A half turn about one of its own axes leaves an ellipsoid as it is, and moves that component to w.
    quats = multiply_quats(quats, torch.eye(4, device=quats.device)[quats.abs().argmax(1)])
    return replace(gaussians, log_scales=log_scales, quats=quats * quats[:, :1].sign())


def removal_losses(gaussians: Gaussians, curvature: Curvature) -> Tensor:
    """The loss [N] of dropping each Gaussian alone."""
    return curvature.opacity[:, 0, 0] * gaussians.opacity_logits.sigmoid().square()


class Quantiser:
    """Holds the codes of `gaussians`. It changes them in place, and follows them as they are trained."""

    def __init__(
        self, gaussians: Gaussians, curvature: Curvature, container: Container, random: torch.Generator
    ) -> None:
        self.gaussians, self.container, self.random = gaussians, container, random
        self.rounders = {
            name: Rounder(name, container.codings[name], gaussians, curvature) for name in ATTRIBUTES
        }
        self.tiers = tiers_of(self.rounders, container.band)
        self.order = self.tiers.argsort(stable=True)
        self.metric = EntryCosts(curvature.sh)
        self.palette: Palette | None = None
        self.removal_losses = removal_losses(gaussians, curvature)
        self.price = 0.0

    def set_price(self, price: float, names: Collection[str] = ATTRIBUTES) -> None:
        self.price = price
        for name in names:
            self.rounders[name].set_price(price, self.tiers)

    def choose_palette(self, price: float, spare_bytes: float = 0) -> None:
        """Set `palette`, given the `price` of a file without one that leaves `spare_bytes` unused."""
        doubling_bits = DOUBLING_BITS * len(self.tiers)
        bit_price = BitPrice(price, 8 * spare_bytes, doubling_bits, *self.container.palette_costs)
        self.palette = choose_palette(self.metric, self.gaussians.sh[:, 1:], bit_price, self.random)

    @property
    def sh_degree(self) -> int:
        """The SH degree that the file will have."""
        return math.isqrt(self.palette.entries.shape[1] + 1) - 1 if self.palette else 0

    def assign_labels(self, rows: Tensor) -> None:
        """Give these rows the palette's nearest entries, or no higher bands if there is no palette."""
        if palette := self.palette:
            terms = self.metric.terms(self.gaussians.sh[rows, 1:], rows)
            palette.labels[rows] = self.metric.nearest(terms, palette.entries, self.price * palette.bits)
        self.apply_palette(rows)

    def apply_palette(self, rows: Tensor) -> None:
        """Set these rows' higher bands to their entries, and their base colours to make up for the change."""
        sh = self.gaussians.sh[rows]
        rest = torch.zeros_like(sh[:, 1:])
        if palette := self.palette:
            rest[:, : palette.entries.shape[1]] = palette.entries[palette.labels[rows]]
        base = sh[:, :1] - self.metric.base_response[rows] @ (rest - sh[:, 1:])
        self.gaussians.sh[rows] = torch.cat((base, rest), 1)

    def coded(self) -> Coded:
        """The codes, in the order of the rows."""
        codes, palette = {name: rounder.codes for name, rounder in self.rounders.items()}, self.palette
        if palette is None:
            return Coded(codes, torch.zeros_like(self.tiers), self.tiers.new_zeros(1, 0, 3), 0.0)
        step, most = self.container.entry_step(palette.step, float(palette.entries.abs().max()))
        return Coded(codes, palette.labels, (palette.entries / step).round().clamp(-most, most).long(), step)

    def reorder(self) -> None:
        self.order = self.container.order(self.coded(), self.tiers)

    def to_bytes(self, count: int | None = None) -> bytes:
        """The file, with only `count` Gaussians if that is given."""
        return self.container.to_bytes(self.coded().select(self.written_rows(count)))

    def written_rows(self, count: int | None = None) -> Tensor:
        """The rows of that file, in its order. To leave `count`, those of the last tier go first."""
        order = self.order
        if count is not None:
            ranked = self.removal_losses[order].argsort(descending=True)
            order = order[ranked[self.tiers[order][ranked].argsort(stable=True)][:count].sort().values]
        return order

    def fit(self, size: float, tolerance: float, names: Collection[str] = ATTRIBUTES) -> int:
        """Set the price of the named attributes for a file of about `size` bytes, and give its bytes."""

        def size_at(doublings: float) -> int:
            self.set_price(2**doublings, names)
            return len(self.to_bytes())

        # Doubling the price widens a step by √2, which saves half a bit in each channel.
        slope = len(self.tiers) * sum(len(self.rounders[name].eye) for name in names) / 16
        sizes = _search(size_at, math.log2(self.price), slope, size, tolerance)

        def harm(doublings: float) -> tuple[bool, float]:
            excess = sizes[doublings] / size - 1
            return excess < -MAX_UNUSED, max(OVERSHOOT_COST * excess, -excess)

        if 2 ** (best := min(sizes, key=harm)) != self.price:
            self.set_price(2**best, names)
        return sizes[best]


def _search(
    size_at: Callable[[float], int], place: float, slope: float, size: float, tolerance: float
) -> dict[float, int]:
    """File sizes at each log₂ price tried, from `place` towards `size`. They fall at most `slope` a unit."""
    sizes: dict[float, int] = {}
    low, high = -math.inf, math.inf
    for _ in range(MAX_TRIALS):
        found = sizes[place] = size_at(place)
        low, high = (place, high) if found > size else (low, place)
        if abs(found - size) <= tolerance * size or high - low < FINEST_DOUBLING:
            break
        if math.isfinite(high - low):
            share = (sizes[low] - size) / (sizes[low] - sizes[high])
            place = low + (high - low) * min(0.75, max(0.25, share))
        else:  # bolder each time, for a size that has stopped following
            move = 1.2 ** len(sizes) ** 1.5 * (found - size) / slope
            place += min(MAX_DOUBLINGS, max(-MAX_DOUBLINGS, move))
    return sizes
