"""Surfels on a CPU. Numba lists the fragments, a surfel in a pixel, and PyTorch blends them.

The gradients are autograd's, so they owe nothing to the formulas in the kernel twin, surfel_blend.cu. Only
the scores, which a merge takes from hundreds of views, are worked out without it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from splatmerge.kernels.cpu.compiler import compiled
from splatmerge.kernels.hashgrid.nest import sample
from splatmerge.kernels.rasterizer.discs import (
    ALONG_U,
    ALONG_V,
    CENTRE,
    DEPTH,
    FILTER_CENTRE,
    GATE,
    OPACITY,
    RISE,
    TILT,
    Discs,
    cull,
    project,
)
from splatmerge.kernels.rasterizer.interface import (
    FILTER_SHARPNESS,
    MAX_ALPHA,
    MAX_DEPTH_RATIO,
    MIN_TRANSMITTANCE,
    Maps,
    Pinhole,
    Raster,
    Settings,
    Splats,
    SurfelStyle,
    Texture,
)
from splatmerge.utils.threads import ahead

BAND_PIXELS = 1 << 13  # blended at once: a pixel can have a hundred fragments, each of some hundred bytes
DISC_BITS = 0xFFFFFFFF  # of a fragment's key: those below its pixel


def rasterize(splats: Splats, camera: Pinhole, settings: Settings, texture: Texture | None = None) -> Raster:
    """Render one view."""
    discs = project(splats, camera, settings)

    def blend(lines: range) -> Tensor:
        band = _Band(discs, camera, settings, lines)
        image = band.image() if texture is None else band.textured(texture, splats.means)
        return torch.cat((image, band.maps()))

    bands = list(_bands(camera))
    if len(bands) > 1 and torch.is_grad_enabled():  # the backward pass blends each band again
        parts = [checkpoint(blend, lines, use_reentrant=False) for lines in bands]
    else:
        parts = [blend(lines) for lines in bands]
    planes = torch.cat(parts, dim=1).unflatten(1, (camera.height, camera.width))
    maps = Maps(planes[-Maps.PLANES :])
    return Raster(planes[: -Maps.PLANES], maps.alpha, discs.radii, maps)


@torch.no_grad()
def add_scores(
    scores: Tensor, splats: Splats, camera: Pinhole, settings: Settings, mask: Tensor | None = None
) -> None:
    """Add this view's sensitivity and removal error to `scores` [N,2]."""
    discs, style = project(replace(splats, gates=None), camera, settings), settings.surfels
    assert style is not None
    kept = np.ones((camera.height, camera.width), bool) if mask is None else mask.numpy()

    def of_band(lines: range) -> tuple[Tensor, Tensor]:
        here, keys, alphas = _in_depth_order(discs, camera, style, lines, kept[lines.start : lines.stop])
        colours = discs.colours.T[here].double().contiguous().numpy()
        behind = np.tile(np.array(settings.background, float), (len(lines) * camera.width, 1))
        return here, torch.from_numpy(_walk_back(keys, alphas, colours, behind))

    for here, sums in ahead(of_band, _bands(camera)):
        sums[:, 0] *= discs.table[OPACITY, here].square()
        scores.index_add_(0, discs.rows[here], sums.to(scores))


def visible_rows(splats: Splats, camera: Pinhole, settings: Settings) -> Tensor:
    """The rows [V] that reach the image, in row order."""
    assert settings.surfels is not None
    return cull(splats, camera, settings.surfels)[2].nonzero()[:, 0]


def _bands(camera: Pinhole) -> Iterator[range]:
    height = max(1, BAND_PIXELS // camera.width)
    return (range(top, min(top + height, camera.height)) for top in range(0, camera.height, height))


class _Band:
    """The F fragments in some lines of the image, by pixel and then nearest first. P = the band's pixels."""

    def __init__(self, discs: Discs, camera: Pinhole, settings: Settings, lines: range) -> None:
        style = settings.surfels
        assert style is not None
        self.source, self.camera, self.background = discs, camera, settings.background
        self.size = len(lines) * camera.width
        self.pixels, self.discs, self.on_plane = _fragments(discs, camera, style, lines)
        table = discs.table.index_select(1, self.discs).unbind()
        self.x = (self.pixels % camera.width).to(table[0])
        self.y = (self.pixels // camera.width + lines.start).to(table[0])
        dx, dy = self.x - table[CENTRE], self.y - table[CENTRE + 1]
        q = 1 + table[TILT] * dx + table[TILT + 1] * dy
        ratio = 1 / (q.where(self.on_plane, torch.inf) if style.centre_depth else q)
        u, v = ((table[i] * dx + table[i + 1] * dy) * ratio for i in (ALONG_U, ALONG_V))
        self.depths = table[DEPTH] + table[RISE] * u.detach() + table[RISE + 1] * v.detach()
        self.depths = (table[DEPTH] * ratio).where(self.on_plane, self.depths)
        u, v = u.where(self.on_plane, 0), v.where(self.on_plane, 0)  # else their squares could overflow
        blur = (self.x - table[FILTER_CENTRE]).square() + (self.y - table[FILTER_CENTRE + 1]).square()
        falloff = (-0.5 * torch.where(self.on_plane, u * u + v * v, FILTER_SHARPNESS * blur)).exp()
        strength = table[OPACITY] * (1 + style.sharpening) * falloff / (1 + style.sharpening * falloff)
        self.alphas = table[GATE] * strength - (table[GATE] * (strength - MAX_ALPHA).relu()).detach()

        # A line of a matrix for each pixel, in which its fragments stand from the second column on.
        counts = self.pixels.bincount(minlength=self.size)
        width = int(counts.max()) + 1
        starts = width * torch.arange(self.size) - (counts.cumsum(0) - counts)
        places = torch.arange(len(self.pixels)) + starts[self.pixels]
        passing = self.alphas.new_ones(self.size * width).scatter(0, places + 1, 1 - self.alphas)
        through = passing.view(self.size, width).cumprod(1)
        self.clear, self.transmittance = through[:, -1], through.flatten().index_select(0, places)
        self.weights = self.alphas * self.transmittance

    def _sum(self, values: Tensor) -> Tensor:
        """Each pixel's weighted sum [C,P] of `values` [C,F]."""
        return values.new_zeros(len(values), self.size).index_add(1, self.pixels, values * self.weights)

    def image(self) -> Tensor:
        """The band's colours [3,P], over the background."""
        background = self.clear * self.clear.new_tensor(self.background)[:, None]
        return self._sum(self.source.colours.index_select(1, self.discs)) + background

    def textured(self, texture: Texture, means: Tensor) -> Tensor:
        """The band's blended texture values [C,P], over zeros."""
        camera, lookup, rows = self.camera, texture.lookup, self.source.rows[self.discs]
        x, y = (self.x + (0.5 - camera.cx)) / camera.fx, (self.y + (0.5 - camera.cy)) / camera.fy
        rays = torch.stack((x, y, torch.ones_like(x)), dim=1) @ x.new_tensor(camera.world_to_camera[:3, :3])
        met = x.new_tensor(camera.centre) + self.depths[:, None] * rays
        points = met.where(self.on_plane[:, None], means.index_select(0, rows))
        own = None if texture.features is None else texture.features.index_select(0, rows)
        return self._sum(sample(lookup, texture.grid, points, own).T)

    def maps(self) -> Tensor:
        """The band's part [8,P] of `Maps.sums`."""
        depths, nearness = self.depths, self.camera.near / self.depths
        values = torch.stack((torch.ones_like(depths), depths, nearness, nearness.square()))
        sums, normals = self._sum(values), self._sum(self.source.normals.index_select(1, self.discs))
        lit = ((self.transmittance > 0.5) & (self.weights > 0)).nonzero()[:, 0]
        last = lit[self.pixels[lit].diff(append=lit.new_tensor([-1])) != 0]
        median = depths.new_zeros(self.size).scatter(0, self.pixels[last], depths[last])
        return torch.cat((sums[:2], normals, median[None], sums[2:]))


def _fragments(discs: Discs, camera: Pinhole, style: SurfelStyle, lines: range) -> tuple[Tensor, ...]:
    """Each fragment's pixel within the band, its disc, and whether the plane prevails over the filter."""
    here, keys, _ = _in_depth_order(discs, camera, style, lines, np.ones((len(lines), camera.width), bool))
    ordered = torch.from_numpy(np.sort(keys))
    return ordered >> 32, here[(ordered & DISC_BITS) >> 1], (ordered & 1).bool()


def _in_depth_order(
    discs: Discs, camera: Pinhole, style: SurfelStyle, lines: range, kept: np.ndarray
) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """The discs [M] that reach these lines, and what `_walk` finds of them in the `kept` [H,W] pixels."""
    low, high = torch.tensor([[0, lines.start] * 2, [camera.width, lines.stop] * 2])
    here = ((discs.boxes[:, 1] < lines.stop) & (discs.boxes[:, 3] > lines.start)).nonzero()[:, 0]
    table = torch.cat((discs.table.detach()[:, here], discs.reach[None, here])).T.double().contiguous()
    boxes, clear = discs.boxes[here].clamp(low, high), kept.astype(float)
    rules = (float(camera.near), bool(style.centre_depth), float(style.sharpening))
    keys, alphas = _walk(table.numpy(), boxes.numpy(), lines.start, clear, *rules)
    return here, keys, alphas


@compiled(nogil=True)
def _walk(
    table: np.ndarray,
    boxes: np.ndarray,
    top: int,
    clear: np.ndarray,
    near: float,
    centre_depth: bool,
    sharpening: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The fragments as bits [F] (pixel, disc, on the plane) and α [F]. `table` [M,16] ends with the reach."""
    keys, alphas = [], []
    for index in range(len(table)):
        disc = table[index]
        for y in range(boxes[index, 1], boxes[index, 3]):
            for x in range(boxes[index, 0], boxes[index, 2]):
                if clear[y - top, x] < MIN_TRANSMITTANCE:
                    continue
                dx, dy = x - disc[CENTRE], y - disc[CENTRE + 1]
                q = 1 + disc[TILT] * dx + disc[TILT + 1] * dy
                u = disc[ALONG_U] * dx + disc[ALONG_U + 1] * dy
                v = disc[ALONG_V] * dx + disc[ALONG_V + 1] * dy
                dx, dy = x - disc[FILTER_CENTRE], y - disc[FILTER_CENTRE + 1]
                plane, blur = (u * u + v * v) / (q * q), FILTER_SHARPNESS * (dx * dx + dy * dy)
                on_plane = plane <= blur
                distance = plane if on_plane else blur
                q = 1.0 if centre_depth and not on_plane else q
                if distance < disc[-1] and q * MAX_DEPTH_RATIO > 1 and disc[DEPTH] >= near * q:
                    strength = disc[OPACITY] * (1 + sharpening) / (math.exp(distance / 2) + sharpening)
                    alpha = disc[GATE] * min(strength, MAX_ALPHA)
                    clear[y - top, x] *= 1 - alpha
                    if clear[y - top, x] >= MIN_TRANSMITTANCE:
                        keys.append(((y - top) * clear.shape[1] + x) << 32 | index << 1 | on_plane)
                        alphas.append(alpha)
    return np.array(keys, np.int64), np.array(alphas, np.float64)


@compiled(nogil=True)
def _walk_back(keys: np.ndarray, alphas: np.ndarray, colours: np.ndarray, behind: np.ndarray) -> np.ndarray:
    """Each disc's sums [M,2] of (∂(r+g+b)/∂α)² and Σ (α · ∂channel/∂α)², over the fragments of `_walk`.

    `colours` [M,3] are the discs'. `behind` [P,3] starts as the background, and gathers each pixel's colour.
    """
    clear, before, sums = np.ones(len(behind)), np.empty(len(keys)), np.zeros((len(colours), 2))
    for index in range(len(keys)):
        before[index] = clear[keys[index] >> 32]
        clear[keys[index] >> 32] *= 1 - alphas[index]
    for index in range(len(keys) - 1, -1, -1):
        pixel, disc, alpha = keys[index] >> 32, (keys[index] & DISC_BITS) >> 1, alphas[index]
        total = squares = 0.0
        for channel in range(3):
            contrast = colours[disc, channel] - behind[pixel, channel]
            behind[pixel, channel] += alpha * contrast
            total, squares = total + contrast, squares + contrast**2
        sums[disc, 0] += (before[index] * total) ** 2
        sums[disc, 1] += (before[index] * alpha) ** 2 * squares
    return sums
