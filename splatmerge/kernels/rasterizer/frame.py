"""The GPU buffers for drawing one view, and the kernels that bin and blend. The structs are in frame.cuh."""

import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from splatmerge.kernels.loader import Module
from splatmerge.kernels.loader.module import Call
from splatmerge.kernels.rasterizer import interface
from splatmerge.kernels.rasterizer.interface import TILE, Colour, Pinhole, Rules, Settings, SurfelStyle
from splatmerge.utils.errors import UserError

CHUNK, ITEMS = 2048, 8  # list entries that one block sorts, in 18 KB of shared memory, ITEMS to a thread
COUNTER_STRIDE = 8  # ints between tile counters, so that each has a cache sector of its own
# So many tiles fill a large card twice over, and their lists are short. Smaller blocks then sort them, and
# their counters lie side by side, as few threads add to the same ones at once.
MANY_TILES, SHORT_CHUNK = 4096, 1024
# With many tiles and at most so many Gaussians to each, one for a pixel, those are large on the screen.
# A lane then blends two pixels, which share their loads. Small Gaussians would mostly miss the second.
SPARSE_ROWS = TILE * TILE
BLEND_THREADS = 64  # warps are independent, so small blocks free their place sooner
BIN_THREADS = 256
ALLOT_THREADS = 1024
LARGE_BLOCKS = 1024  # blocks that share the large rectangles: about one wave of a big card
MAX_ENTRIES = 2**31 - 2**16  # lists are indexed by int32, and a scan looks a little past their end
MIN_CAPACITY = 1 << 12  # list entries to start with, beside one for each Gaussian
HEADROOM = 1.3  # capacity over need when regrowing: views differ, and models grow

_CONVENTIONS = (
    *("TILE", "FOV_CLAMP", "MIN_COMPENSATION"),
    *("MIN_ALPHA", "MAX_ALPHA", "MIN_TRANSMITTANCE"),
    *("FILTER_SHARPNESS", "MAX_DEPTH_RATIO"),
)
DEFINES = {name: getattr(interface, name) for name in _CONVENTIONS} | {"SURFELS": False, "VIEWER": False}

VIEW, _CANVAS = struct.Struct("21f4ifif6f2i"), struct.Struct("3i5f")
_DEPTH, _RED = 6, 5  # the places of those floats in an Ellipse and in Moments

_binning = Module(
    Path(__file__).with_name("binning.cu"),
    defines=DEFINES | {"CHUNK": CHUNK, "ITEMS": ITEMS, "COUNTER_STRIDE": COUNTER_STRIDE},
)
_blend = Module(
    Path(__file__).with_name("blend.cu"),
    defines=DEFINES | {"BLEND_THREADS": BLEND_THREADS, "RAYS": 1},
)


def blocks(count: int, per_block: int) -> int:
    return -(-count // per_block)


def pack_pointers(*tensors: Tensor | None) -> bytes:
    """A struct of device pointers. The caller keeps the tensors alive."""
    return struct.pack(f"{len(tensors)}Q", *(0 if t is None else t.data_ptr() for t in tensors))


def pack_view(camera: Pinhole, settings: Settings, sh_stored: int) -> bytes:
    """The bytes of the kernels' View struct. `sh_stored` is the number of SH coefficients in a row."""
    right, down, forward, _ = camera.world_to_camera.tolist()
    return VIEW.pack(
        *(*right[:3], *down[:3], *forward[:3], right[3], down[3], forward[3], *camera.centre.tolist()),
        *(camera.fx, camera.fy, camera.cx, camera.cy, settings.dilation, camera.near),
        *(camera.width, camera.height, settings.antialiased, min(sh_stored, (settings.sh_degree + 1) ** 2)),
        *(settings.surfels or (0, 0, 0)),
        *(_rule_values(settings.rules, camera) if settings.rules else (0,) * 8),
    )


def _rule_values(rules: Rules, camera: Pinhole) -> tuple[float, ...]:
    """The fields of the kernels' Rules struct."""
    limits = rules.min_variance, rules.max_variance(camera), rules.margin, rules.max_colour
    return rules.cutoff, rules.drop, *limits, rules.by_distance, rules.clamps_base


class _Blending(NamedTuple):
    """The bound launches of blend.cu."""

    forward: Call
    backward: Call
    scores: Call


class Status(NamedTuple):
    """The device's counters since the last reset."""

    halted: int
    needed: int
    drawn: int
    rejected_rows: int


class Frame:
    """Buffers for `rows` Gaussians, and for `capacity` entries in all the tiles' lists of Gaussians.

    Nothing here waits for the device except `read_status`. A view that needs more entries halts the
    frame: from then on views come out empty, until the caller regrows it and draws them again.
    """

    SUMS = 8  # floats in a row's Moments
    DISC_WORDS = 0
    surfels: SurfelStyle | None = None

    def __init__(self, device: torch.device, rows: int, capacity: int) -> None:
        self.device, self.rows = device, rows
        self.status = torch.zeros(8, dtype=torch.int32, device=device)
        self.paints = torch.empty(rows, 4, dtype=torch.float32, device=device)
        self.radii, self._large = self._ints(rows), self._ints(rows)
        self._ellipses, self._rects = self._ints(8 * rows), self._ints(2 * rows)
        self._discs = self._ints(self.DISC_WORDS * rows)
        self.packed = pack_pointers(
            self.status, self._ellipses, self.paints, self._rects, self.radii, self._large, self._discs
        )
        self._allocate_lists(capacity)

    def kernels(self, module: Module, viewer: bool = False) -> Module:
        """A file that includes primitive.cuh, compiled for this frame's primitive, and for any `Rules`."""
        return module.variant(SURFELS=self.surfels is not None, VIEWER=viewer)

    def _ints(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, device=self.device)

    def _allocate_lists(self, capacity: int) -> None:
        self.capacity = capacity = min(capacity, MAX_ENTRIES)
        self._size = (0, 0)  # of the image that the launches are bound for
        self._keys = torch.empty(capacity, dtype=torch.int64, device=self.device)
        self._list_rows = self._ints(capacity)
        self._masks = torch.empty(capacity, dtype=torch.uint8, device=self.device)
        self._extra_chunks = self._ints(2 * (capacity // SHORT_CHUNK + 1))

    def read_status(self) -> Status:
        return Status(*self.status.tolist()[:4])

    def reset(self, status: Status) -> None:
        """Clear the counters, and regrow the lists if `status` says that they overflowed."""
        if status.halted:
            if status.needed > MAX_ENTRIES:
                raise UserError(
                    "One view has over 2 billion overlaps of a Gaussian and a tile. Use smaller images (-r)."
                )
            self._allocate_lists(int(status.needed * HEADROOM))
        self.status.zero_()

    def _bind(self, width: int, height: int) -> None:
        """Prepare the launches for one image size."""
        self._size, self._columns = (width, height), blocks(width, TILE)
        columns, tiles = self._columns, self._columns * blocks(height, TILE)
        chunk, stride = (SHORT_CHUNK, 1) if tiles >= MANY_TILES else (CHUNK, COUNTER_STRIDE)
        counts, cursors = self._ints(tiles * stride).zero_(), self._ints(tiles * stride)
        self._tiles = self._ints(4 * tiles)
        lists = pack_pointers(self._tiles, self._list_rows, self._masks)
        module = _binning.variant(CHUNK=chunk, COUNTER_STRIDE=stride)

        def by_chunks(kernel: str, count: int) -> Call:
            """For the first `count` tiles, whose lists are the longest."""
            grid, arguments = count + self.capacity // chunk, (self.packed, lists, count, self._extra_chunks)
            return module.bind(kernel, grid, chunk // ITEMS, *arguments, self._keys)

        large_blocks = min(LARGE_BLOCKS, blocks(self.rows, 64))
        grid = large_blocks + blocks(self.rows, BIN_THREADS)
        binning = (grid, BIN_THREADS, self.packed, self.rows, columns, large_blocks)
        allotting = (1, ALLOT_THREADS, self.packed, lists, tiles, columns, self.capacity)
        self._list_calls = (
            module.bind("bin", *binning, counts, None),
            module.bind("allot", *allotting, counts, cursors, self._extra_chunks),
            module.bind("bin", *binning, cursors, self._keys),
            by_chunks("sort_chunks", tiles),
            # Lists that are one entry short of a chunk share their place in the order with longer ones.
            by_chunks("merge_chunks", min(tiles, self.capacity // (chunk - 1))),
        )
        self._bind_blending(tiles, lists)

    def _bind_blending(self, tiles: int, lists: bytes) -> None:
        rays = 2 if tiles >= MANY_TILES and self.rows <= SPARSE_ROWS * tiles else 1
        leading = (tiles * TILE * TILE // (rays * BLEND_THREADS), BLEND_THREADS, self.packed, lists)
        # The canvas and the images change with every view; `paints` only holds their places.
        blending: tuple = (*leading, bytes(_CANVAS.size))
        paints = self.paints

        @cache
        def bound(viewer: bool) -> _Blending:
            module = _blend.variant(VIEWER=viewer, RAYS=rays)
            return _Blending(
                module.bind("blend_forward", *blending, paints, None),
                module.bind("blend_backward", *blending, paints, None, None, None),
                module.bind("blend_scores", *blending, paints, None, None),
            )

        self._bound = bound

    @property
    def _blending(self) -> _Blending:
        return self._bound(self._rules is not None)

    def _pack_canvas(self, background: Colour) -> bytes:
        falloff = (self._rules.edge, self._rules.drop) if self._rules else (0, 0)
        return _CANVAS.pack(*self._size, self._columns, *background, *falloff)

    def build_lists(self, camera: Pinhole, background: Colour, rules: Rules | None = None) -> None:
        """Sort the Gaussians into their tiles. They must have been projected by the same `rules`."""
        if self._size != (camera.width, camera.height):
            self._bind(camera.width, camera.height)
        self._rules = rules
        self._canvas = self._pack_canvas(background)
        for call in self._list_calls:
            call()

    # The tensors below are float32, contiguous and on the frame's device.

    def blend(self, image: Tensor, alpha: Tensor | None) -> None:
        """Write `image` [3,H,W] and `alpha` [H,W]."""
        self._blending.forward(canvas=self._canvas, image=image, alpha=pack_pointers(alpha))

    def blend_backward(self, image: Tensor, grad_image: Tensor, moments: Tensor, masses: Tensor) -> None:
        """Add each Gaussian's sums over pixels to `moments` [N,SUMS] and `masses` [N]."""
        self._blending.backward(
            canvas=self._canvas, image=image, grad_image=grad_image, moments=moments, masses=masses
        )

    def depth_pass(
        self, gradient_of: Callable[[Tensor], Tensor], moments: Tensor, masses: Tensor, grad_depths: Tensor
    ) -> None:
        """Render inverse depth [H,W], and backpropagate the gradient that `gradient_of` gives for it.

        It borrows the red channel, so this must come before the colours' `blend_backward`. Writes the
        gradient by each z to `grad_depths` [N], where only the rows that the view touches make sense.
        The view must be sorted by depth.
        """
        width, height = self._size
        canvas, red = self._pack_canvas((0, 0, 0)), self.paints[:, 0].clone()
        inverses = self._ellipses.view(torch.float32).view(self.rows, -1)[:, _DEPTH].reciprocal()
        image, grad_image = red.new_zeros(2, 3, height, width).unbind()
        self.paints[:, 0] = inverses
        self._blending.forward(canvas=canvas, image=image, alpha=pack_pointers(None))
        grad_image[0] = gradient_of(image[0])
        self._blending.backward(
            canvas=canvas, image=image, grad_image=grad_image, moments=moments, masses=masses
        )
        torch.mul(moments[:, _RED], inverses.square_().neg_(), out=grad_depths)
        self.paints[:, 0], moments[:, _RED] = red, 0

    def add_scores(self, image: Tensor, scores: Tensor, mask: Tensor | None = None) -> None:
        """Add the view's scores, over the pixels that the bool `mask` [H,W] keeps, to `scores` [N,2]."""
        self._blending.scores(canvas=self._canvas, image=image, scores=scores, mask=pack_pointers(mask))
