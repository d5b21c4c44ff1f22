"""Where blocks and their results wait: in a folder that jobs share, or in memory for the library."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.json_text import to_json

Record = dict[str, Any]


class Store:
    """Bytes by name. Rows are float32, after one number that gives their SH degree."""

    def __init__(self) -> None:
        self._held: dict[str, bytearray] = {}

    def read(self, name: str) -> memoryview | None:
        return memoryview(self._held[name]) if name in self._held else None

    def write(self, name: str, data: bytes) -> None:
        """All of it or nothing."""
        self._held[name] = bytearray(data)

    def append(self, name: str, data: bytes) -> None:
        self._held[name] += data

    def discard(self, name: str) -> None:
        self._held.pop(name, None)

    def record(self, name: str) -> Record | None:
        data = self.read(f"{name}.json")
        return None if data is None else json.loads(bytes(data))

    def note(self, name: str, record: Record) -> None:
        self.write(f"{name}.json", to_json(record).encode())

    def put(self, name: str, gaussians: Gaussians) -> None:
        self.write(name, np.float32(gaussians.sh_degree).tobytes() + table_of(gaussians).tobytes())

    def get(self, name: str, like: Gaussians, device: torch.device) -> Gaussians:
        """The rows of `name`, with the frame and the marks of `like`."""
        values = np.frombuffer(self.read(name) or b"", np.float32)
        like = like.map(lambda value: value[:0]).with_sh_degree(int(values[0]))
        widths = [math.prod(value.shape[1:]) for value in like.tensors().values()]
        columns = iter(torch.from_numpy(values[1:]).to(device).view(-1, sum(widths)).split(widths, 1))
        return like.map(
            lambda value: (
                next(columns).reshape(-1, *value.shape[1:]).clone(memory_format=torch.contiguous_format)
            )
        )


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> memoryview | None:
        path = self.folder / name
        return np.fromfile(path, np.uint8).data if path.is_file() else None

    def write(self, name: str, data: bytes) -> None:
        with atomic_write(self.folder / name) as file:
            file.write(data)

    def append(self, name: str, data: bytes) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(data)

    def discard(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)


def table_of(gaussians: Gaussians) -> np.ndarray:
    """[N,C] as a store holds them."""
    columns = [value if value.ndim > 1 else value[:, None] for value in gaussians.tensors().values()]
    return torch.cat([column.flatten(1) for column in columns], 1).cpu().numpy()
