"""The placed views of one block, with the parts of each in which other blocks stand in front of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatmerge.blocks.store import Store
from splatmerge.scene.camera_json import camera_entries, cameras_of
from splatmerge.scene.cameras import Camera, Views
from splatmerge.scene.views import Selection

VIEWS = "views"  # the folder of the store
SCENE = f"{VIEWS}/scene"  # the record of the whole, which is written last
TILES = 16  # on a side of a view: each is hidden or not as a whole


class Sights(NamedTuple):
    """Cameras that see a block."""

    cameras: list[Camera]
    weights: np.ndarray  # [V] what an error in each counts, in units that all blocks share
    clear: np.ndarray  # bool [V,TILES,TILES] where no other block is in the way

    def thinned(self, most: int) -> "Sights":
        """Up to `most` of them, evenly spaced, which together weigh about as much as all."""
        total, count = len(self.cameras), min(most, len(self.cameras))
        kept = np.arange(count) * total // count
        return Sights([self.cameras[i] for i in kept], self.weights[kept] * total / count, self.clear[kept])

    def over(self, views: Views, device: torch.device) -> "Unhidden":
        """`views` from these cameras, at any size, with what is hidden masked."""
        clear = torch.from_numpy(self.clear).to(device)
        return Unhidden(views, range(len(views.cameras)), views.cameras, clear)


@dataclass(frozen=True)
class Unhidden(Selection):
    clear: Tensor  # as in Sights

    def mask(self, index: int) -> Tensor:
        return pixel_mask(self.clear[index], self.cameras[index])


def pixel_mask(tiles: Tensor, camera: Camera) -> Tensor:
    """Bool [H,W] from bool [TILES,TILES]."""
    size = (camera.height, camera.width)
    return torch.nn.functional.interpolate(tiles[None, None].float(), size, mode="nearest-exact")[0, 0].bool()


def tile_rays(cameras: Sequence[Camera]) -> np.ndarray:
    """Unit rays [V,TILES,TILES,3] through the middles of the tiles of rigid `cameras`."""
    middles = (np.indices((TILES, TILES))[::-1].transpose(1, 2, 0) + 0.5) / TILES
    lenses = np.array([((c.width, c.height), (c.cx, c.cy), (c.fx, c.fy)) for c in cameras])[:, :, None, None]
    across = (middles * lenses[:, 0] - lenses[:, 1]) / lenses[:, 2]
    turns = np.stack([camera.world_to_camera[:3, :3] for camera in cameras])
    rays = np.concatenate((across, np.ones_like(across[..., :1])), 3) @ turns[:, None]
    return rays / np.linalg.norm(rays, axis=3, keepdims=True)


def put_sights(store: Store, kind: str, block: int, sights: Sights) -> None:
    """`kind` is train or test."""
    tiles = np.packbits(sights.clear).tobytes().hex()
    record = {"cameras": camera_entries(sights.cameras), "weights": sights.weights.tolist(), "clear": tiles}
    store.note(f"{VIEWS}/{kind}_{block}", record)


def sights_of(store: Store, kind: str, block: int) -> Sights:
    record = store.record(f"{VIEWS}/{kind}_{block}")
    assert record is not None, "the views have not been placed"
    clear = np.unpackbits(np.frombuffer(bytes.fromhex(record["clear"]), np.uint8)).view(bool)
    return Sights(
        cameras_of(record["cameras"], VIEWS), np.array(record["weights"]), clear.reshape(-1, TILES, TILES)
    )


def scene_cameras(store: Store, kind: str) -> list[Camera]:
    """The whole scene's test cameras, or a sample of its training cameras."""
    return cameras_of((store.record(SCENE) or {})[kind], VIEWS)
