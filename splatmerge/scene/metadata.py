"""The comments and extra tables in a model's file, which are carried along with its Gaussians."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

_VERTICAL = re.compile(r"(vertical axis: *)(.*)", re.IGNORECASE)
_UP = {"z": (0.0, 0.0, 1.0), "y": (0.0, -1.0, 0.0)}  # as nerfstudio and Brush mean them
# Comments have no standard, so one with any of these words is taken to describe the coordinates.
_ABOUT_COORDINATES = re.compile(
    r"offset|shift|scale|origin(?!al)|cent(er|re)|transl|transform(?!\s+v?\d)|rotat|matrix|pose|camera|ax[ie]s|"
    r"coord|bound|bbox|(min|max)_?[xyz]|geo(?!metry)|epsg|crs|srs|wkt|wgs|utm|ecef|gps|datum|proj(?!ect\b)|"
    r"(?<![a-z])(lat|lon|lng|alt|up|units?|frame)(?![a-z])|itude|north|east|heading|elevation|handed",
    re.IGNORECASE,
)
# The PLY elements written by SHARP, which makes a model from one photo.
CAMERA_TABLES = ("extrinsic", "intrinsic", "image_size", "frame", "disparity", "color_space", "version")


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

    @property
    def values(self) -> np.ndarray:
        """All numbers [R·C], row by row, as doubles."""
        return np.array(self.rows.tolist(), np.float64).ravel()

    def with_values(self, values: np.ndarray) -> "Table":
        rows = self.rows.copy()
        for (name, _), column in zip(self.properties, values.reshape(len(rows), -1).T, strict=True):
            with np.errstate(invalid="ignore"):  # a damaged file's NaN stays nonsense in any type
                rows[name] = column
        return replace(self, data=rows.tobytes())


@dataclass(frozen=True)
class Metadata:
    """A file's comments and tables that survive merging and training. They are in the user's frame."""

    comments: tuple[str, ...] = ()  # such as a georeference; not those that Gaussians has a field for
    tables: tuple[Table, ...] = ()
    plain: bool = field(default=False, compare=False)  # known to be trained without antialiasing
    # It is from an SPZ file that does not name its axes, which may be a PLY's or Niantic's.
    unnamed_axes: bool = field(default=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self.comments or self.tables)

    @property
    def up(self) -> tuple[float, float, float] | None:
        """The direction against gravity, if a comment names it."""
        named = [found[2].lower() for found in map(_VERTICAL.fullmatch, self.comments) if found]
        return _UP.get(named[-1]) if named else None

    def table(self, name: str) -> Table | None:
        return next((table for table in self.tables if table.name == name), None)

    def names(self) -> list[str]:
        """A phrase for each comment and table, for use in a warning."""
        comments = [f"the comment {comment!r}" for comment in self.comments]
        return comments + [f"the element {table.name!r}" for table in self.tables]

    def transformed(self, similarity: np.ndarray) -> tuple["Metadata", "Metadata"]:
        """The metadata that holds after p → similarity·[p,1] ([4,4]), and that which had to be dropped."""
        scale = float(np.cbrt(np.linalg.det(similarity[:3, :3])))  # negative for a mirroring
        comments = [(old, _turned_comment(old, similarity[:3, :3] / abs(scale))) for old in self.comments]
        tables = [(old, _moved_table(old, similarity, scale)) for old in self.tables]
        unturned = np.allclose(similarity[:3, :3] / abs(scale), np.eye(3))
        return (
            Metadata(
                tuple(new for _, new in comments if new),
                tuple(new for _, new in tables if new),
                self.plain,
                self.unnamed_axes and unturned,
            ),
            Metadata(tuple(c for c, new in comments if not new), tuple(t for t, new in tables if not new)),
        )


def _turned_comment(comment: str, turn: np.ndarray) -> str | None:
    vertical = _VERTICAL.fullmatch(comment)
    if vertical is None:
        return None if _ABOUT_COORDINATES.search(comment) else comment
    if np.allclose(turn, np.eye(3)):
        return comment
    if up := _UP.get(vertical[2].lower()):
        return next((vertical[1] + name for name, axis in _UP.items() if np.allclose(turn @ up, axis)), None)
    return None


def pose_matrix(values: np.ndarray) -> np.ndarray:
    """World to camera [4,4], from SHARP's "extrinsic". Its early 12 values have the rotation transposed."""
    pose = np.vstack((values.reshape(-1, 4)[:3], (0, 0, 0, 1)))
    if len(values) == 12:
        pose[:3, :3] = pose[:3, :3].T.copy()
    return pose


def _moved_table(table: Table, similarity: np.ndarray, scale: float) -> Table | None:
    if table.name == "extrinsic":  # no camera sees a mirrored world
        if scale < 0 or (count := len(table.values)) not in (12, 16):
            return None
        pose = np.diag([scale, scale, scale, 1]) @ pose_matrix(table.values) @ np.linalg.inv(similarity)
        return table.with_values(pose_matrix(pose.ravel()[:count]).ravel()[:count])  # it is its own inverse
    if table.name == "disparity":
        return table.with_values(table.values / abs(scale))
    return table if table.name in CAMERA_TABLES else None
