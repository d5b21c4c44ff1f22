"""What a model's file says about itself, beside the Gaussians."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Table:
    """A PLY element that is not about single Gaussians, such as the camera of a model made from one photo."""

    name: str
    properties: tuple[tuple[str, str], ...]  # the name and NumPy type code of each column
    data: bytes  # the rows, little-endian

    @property
    def rows(self) -> np.ndarray:
        """The rows as a read-only structured array."""
        return np.frombuffer(self.data, [(name, "<" + code) for name, code in self.properties])


@dataclass(frozen=True)
class Metadata:
    """Statements that stay true when Gaussians are merged or trained. Some are tied to the coordinates."""

    comments: tuple[str, ...] = ()  # such as a georeference; without those that other fields stand for
    up: tuple[float, float, float] | None = None  # the direction against gravity
    tables: tuple[Table, ...] = ()

    def __bool__(self) -> bool:
        return self != Metadata()

    def table(self, name: str) -> Table | None:
        return next((table for table in self.tables if table.name == name), None)

    def names(self) -> list[str]:
        """Each statement, as a warning names it."""
        return [
            *(f"the comment {comment!r}" for comment in self.comments),
            *(["the vertical axis"] if self.up else []),
            *(f"the element {table.name!r}" for table in self.tables),
        ]
