"""The device buffers of one view, and the kernels that bin and blend them. Layouts: frame.cuh."""

import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from submodules.kernels import Module
from submodules.rasterizer import interface
from submodules.rasterizer.interface import TILE, Colour, Pinhole, Settings
from utils.errors import UserError

CHUNK = 2048  # list entries that one block sorts: eight to a thread, 18 KB of shared memory
COUNTER_STRIDE = 8  # ints between tile counters, so that each has a cache sector of its own
BLEND_THREADS = 64  # warps are independent, so small blocks free their place sooner
BIN_THREADS = 256
ALLOT_THREADS = 1024
LARGE_BLOCKS = 1024  # blocks that share the large rectangles: about one wave of a big card
MAX_ENTRIES = 2**31 - 2**16  # lists are indexed by int32, and a scan looks a little past their end
HEADROOM = 1.3  # capacity over need when regrowing: views differ, and models grow

_CONVENTIONS = (
    *("TILE", "NEAR", "FOV_CLAMP", "DILATION", "MIN_COMPENSATION"),
    *("MIN_ALPHA", "MAX_ALPHA", "MIN_TRANSMITTANCE"),
)
DEFINES = {name: getattr(interface, name) for name in _CONVENTIONS}

_binning = Module(
    Path(__file__).with_name("binning.cu"),
    defines=DEFINES | {"CHUNK": CHUNK, "COUNTER_STRIDE": COUNTER_STRIDE},
)
_blend = Module(Path(__file__).with_name("blend.cu"), defines=DEFINES | {"BLEND_THREADS": BLEND_THREADS})


def blocks(count: int, per_block: int) -> int:
    return -(-count // per_block)


def pack_pointers(*tensors: Tensor | None) -> bytes:
    """A struct of device pointers. The caller keeps the tensors alive."""
    return struct.pack(f"{len(tensors)}Q", *(0 if t is None else t.data_ptr() for t in tensors))


def pack_view(camera: Pinhole, settings: Settings, sh_stored: int) -> bytes:
    """The kernels' View."""
    right, down, forward, _ = camera.world_to_camera.tolist()
    return struct.pack(
        "19f4i",
        *(*right[:3], *down[:3], *forward[:3], right[3], down[3], forward[3], *camera.centre.tolist()),
        *(camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height),
        *(settings.antialiased, min(sh_stored, (settings.sh_degree + 1) ** 2)),
    )


class Status(NamedTuple):
    """The device's counters since the last reset."""

    halted: int
    needed: int
    drawn: int
    rejected_rows: int


class Frame:
    """Room for `rows` Gaussians and `capacity` list entries.

    Nothing here waits for the device except `read_status`. A view that needs more entries halts the
    frame: from then on views come out empty, until the caller regrows it and draws them again.
    """

    def __init__(self, device: torch.device, rows: int, capacity: int) -> None:
        self.device, self.rows = device, rows
        self.status = torch.zeros(8, dtype=torch.int32, device=device)
        self.paints = torch.empty(rows, 4, dtype=torch.float32, device=device)
        self.radii = self._ints(rows)
        self._ellipses, self._rects, self._large = (
            self._ints(8 * rows),
            self._ints(2 * rows),
            self._ints(rows),
        )
        self.packed = pack_pointers(
            self.status, self._ellipses, self.paints, self._rects, self.radii, self._large
        )
        self._tile_room = 0
        self._allocate_lists(capacity)

    def _ints(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, device=self.device)

    def _allocate_lists(self, capacity: int) -> None:
        self.capacity = capacity = min(capacity, MAX_ENTRIES)
        self._keys = torch.empty(capacity, dtype=torch.int64, device=self.device)
        self._list_rows = self._ints(capacity)
        self._masks = torch.empty(capacity, dtype=torch.uint8, device=self.device)
        self._extra_chunks = self._ints(2 * (capacity // CHUNK + 1))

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

    def build_lists(self, camera: Pinhole, background: Colour) -> None:
        """Sort the projected Gaussians into their tiles."""
        columns = blocks(camera.width, TILE)
        tiles = columns * blocks(camera.height, TILE)
        if tiles > self._tile_room:
            self._tile_room = tiles
            self._counts = torch.zeros(tiles * COUNTER_STRIDE, dtype=torch.int32, device=self.device)
            self._cursors = self._ints(tiles * COUNTER_STRIDE)
            self._starts, self._order = self._ints(tiles + 1), self._ints(tiles)
        lists = pack_pointers(self._starts, self._order, self._list_rows, self._masks)
        canvas = struct.pack("3i3f", camera.width, camera.height, columns, *background)
        self._blend_arguments = (
            tiles * TILE * TILE // BLEND_THREADS,
            BLEND_THREADS,
            self.packed,
            lists,
            canvas,
        )

        large_blocks = min(LARGE_BLOCKS, blocks(self.rows, 64))
        grid = large_blocks + blocks(self.rows, BIN_THREADS)
        binning = (grid, BIN_THREADS, self.packed, self.rows, columns, large_blocks)
        _binning.launch("bin", *binning, self._counts, None)
        _binning.launch(
            *("allot", 1, ALLOT_THREADS, self.packed, lists, tiles, self.capacity),
            *(self._counts, self._cursors, self._extra_chunks),
        )
        _binning.launch("bin", *binning, self._cursors, self._keys)
        sorting = (tiles + self.capacity // CHUNK, BIN_THREADS, self.packed, lists, tiles, columns)
        _binning.launch("sort_chunks", *sorting, self._extra_chunks, self._keys)
        _binning.launch("merge_chunks", *sorting, self._extra_chunks, self._keys)

    def blend(self, image: Tensor, alpha: Tensor | None) -> None:
        """Write `image` [3,H,W] and `alpha` [H,W]."""
        _blend.launch("blend_forward", *self._blend_arguments, image, alpha)

    def blend_backward(self, image: Tensor, grad_image: Tensor, moments: Tensor, masses: Tensor) -> None:
        """Add each Gaussian's sums over pixels to `moments` [N,8] and `masses` [N]."""
        _blend.launch("blend_backward", *self._blend_arguments, image, grad_image, moments, masses)

    def add_scores(self, image: Tensor, scores: Tensor) -> None:
        """Add the view's scores to `scores` [N,2]."""
        _blend.launch("blend_scores", *self._blend_arguments, image, scores)
