"""A plan of the place from above, with the views that trained and scored the result marked on it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from splatmerge.evaluation.agreement import LOW_PART
from splatmerge.kernels.rasterizer.interface import NEAR
from splatmerge.runs.report.pictures import SMALL_QUALITY, data_uri
from splatmerge.scene.camera_placement import ScaledCamera
from splatmerge.scene.cameras import Camera, evenly, rigid_pose

SIDE = 900  # pixels
LEAST_ASPECT = 0.4  # of the picture's height to its width
DISTANCE = 8.0  # times the plan's width: nearly a true plan, which still shows the walls' faces
STRAYS = 0.01  # of the Gaussians may lie beyond each edge
FAR_EYES = 0.1  # and so many of the training views
MARGIN = 0.06  # of the width
CONE = math.tan(math.radians(40))  # what lies this near to straight above or below an eye is ceiling or floor
LEAST_POINTS = 2  # of the sample within such a cone
CUT_HEIGHT = 0.65  # of a room's: below lamps and lintels, so that doors show as gaps
TURNS = np.radians(np.arange(0, 90, 1.0))  # that are tried, to bring walls parallel to the page
STRIPS = 256  # across the place, each about as wide as a wall
MOST_MARKS = 1500  # of training views; more would hide the place
SPREAD = 6.0  # dB that the scale spans at least, so that views which are alike look alike
SCORE_COLOURS = ((215, 40, 40), (250, 200, 60), (40, 130, 220))  # from the worst view to the best


@dataclass(frozen=True)
class Overhead:
    """The view from above. Its near plane leaves out the sky, and `indoors` the ceiling."""

    camera: Camera
    width: float  # that SIDE pixels span, in the model's units
    indoors: bool

    def place(self, point: np.ndarray) -> np.ndarray:
        """The pixel [2] of the spot that lies straight below or above a point [3]."""
        camera = self.camera
        axes = camera.world_to_camera[:2, :3] / np.linalg.norm(camera.world_to_camera[0, :3])
        return (camera.cx, camera.cy) + axes @ (point - camera.centre) * SIDE / self.width


def _ceiling_cut(points: np.ndarray, eyes: np.ndarray) -> float | None:
    """The height to cut at, if most `eyes` [V,3] are between a floor and a ceiling. Heights are column 2."""
    cuts = []
    for eye in eyes:
        rises = points[:, 2] - eye[2]
        within = rises[np.linalg.norm(points[:, :2] - eye[:2], axis=1) < CONE * np.abs(rises)]
        above, below = within[within > 0], within[within < 0]
        if min(len(above), len(below)) >= LEAST_POINTS:
            cuts.append(eye[2] + CUT_HEIGHT * np.median(above) + (1 - CUT_HEIGHT) * np.median(below))
    return float(np.median(cuts)) if 2 * len(cuts) > len(eyes) else None


def _bounds(points: np.ndarray, share: float) -> np.ndarray:
    return np.quantile(points, (share, 1 - share), axis=0)


def _page_axes(points: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Rows [3,3] to the right, to the top of the page and up, along which the `points` line up best."""
    first = np.cross(np.eye(3)[np.abs(up).argmin()], up)
    first /= np.linalg.norm(first)
    rights = np.cos(TURNS)[:, None] * first + np.sin(TURNS)[:, None] * np.cross(up, first)
    tops = np.cross(up, rights)
    offsets = points - np.median(points, axis=0)
    reach = np.quantile(np.linalg.norm(np.cross(offsets, up), axis=1), 1 - STRAYS)

    def crowding(axis: np.ndarray) -> float:  # a wall that is square to the axis fills one strip
        return float(np.square(np.histogram(offsets @ axis, STRIPS, (-reach, reach))[0]).sum())

    best = max(range(len(TURNS)), key=lambda turn: crowding(rights[turn]) + crowding(tops[turn]))
    right = max(rights[best], tops[best], key=lambda axis: np.ptp(_bounds(offsets @ axis, STRAYS)))
    return np.stack((right, np.cross(up, right), up))


def overhead(
    points: np.ndarray, scored: Sequence[Camera], trained: Sequence[Camera], up: np.ndarray
) -> Overhead:
    """The view that holds the cameras, and the model of whose centres `points` [P,3] are a sample."""
    axes = _page_axes(points, up)
    local, eyes = points @ axes.T, np.stack([camera.centre for camera in scored]) @ axes.T
    corners = [_bounds(local, STRAYS), _bounds(eyes, 0)]
    if trained:
        corners.append(_bounds(np.stack([camera.centre for camera in trained]) @ axes.T, FAR_EYES / 2))
    low, high = _bounds(np.vstack(corners), 0)
    margin = 2 * MARGIN * np.linalg.norm(high - low)
    across, down = (high - low)[:2] + margin
    width = max(across, down)
    ceiling = _ceiling_cut(local, eyes)
    cut = high[2] + margin if ceiling is None else ceiling
    ground = min(float(np.median(local[:, 2])), cut)
    distance = DISTANCE * width + cut - ground
    position = np.append((low + high)[:2] / 2, ground + distance) @ axes
    pose = rigid_pose(axes * ((1,), (-1,), (-1,)), position)
    pose[:3] *= NEAR / (DISTANCE * width)
    size = [round(SIDE * max(length / width, LEAST_ASPECT)) for length in (across, down)]
    focal = SIDE * distance / width
    camera = ScaledCamera("plan", size[0], size[1], focal, focal, size[0] / 2, size[1] / 2, pose)
    return Overhead(camera, width, ceiling is not None)


def _posed(view: Overhead, camera: Camera) -> tuple[str, str]:
    """SVG transforms to the camera's spot, and then to its heading with the length that shows from above."""
    (x, y), ahead = view.place(camera.centre), camera.world_to_camera[2, :3]
    dx, dy = view.place(camera.centre + ahead / np.linalg.norm(ahead) * view.width / SIDE) - (x, y)
    heading = f"rotate({math.degrees(math.atan2(dy, dx)):.0f}) scale({math.hypot(dx, dy):.1f})"
    return f"translate({x:.0f} {y:.0f})", heading


def _colour(share: float) -> str:
    stops = np.linspace(0, 1, len(SCORE_COLOURS))
    return f"rgb{tuple(round(np.interp(share, stops, c)) for c in zip(*SCORE_COLOURS, strict=True))}"


def plan_figure(
    view: Overhead,
    picture: np.ndarray,
    trained: Sequence[Camera],
    scored: Sequence[Camera],
    psnrs: np.ndarray,
    labels: Mapping[int, str],
    sampled: bool,
) -> str:
    """HTML of the `picture` [H,W,3] from above, with a mark for each view.

    The `scored` ones are coloured by their `psnrs` [V]. Those that the page shows have `labels`, by index.
    The `trained` ones may be only a `sampled` part of all.
    """
    marks = [
        '<g class="trained" transform="{}"><path d="M0 0H9" transform="{}"/><circle r="2.2"/></g>'.format(
            *_posed(view, camera)
        )
        for camera in evenly(trained, MOST_MARKS)
    ]
    low, high = psnrs.min(), max(psnrs.max(), psnrs.min() + SPREAD)
    worst = psnrs.argsort()[: -(-len(psnrs) // LOW_PART)]
    for index in sorted(range(len(scored)), key=lambda i: (i in labels, -psnrs[i])):  # the last lie on top
        spot, heading = _posed(view, scored[index])
        label = escape(labels.get(index, ""))
        marks.append(
            f'<g class="scored{" low" * (index in worst)}" transform="{spot}" '
            f'fill="{_colour((psnrs[index] - low) / (high - low))}"><title>{psnrs[index]:.1f} dB</title>'
            f'<g class="mark"><path d="M0 0L28 -12V12Z" transform="{heading}"/>'
            f'<circle r="{12 if label else 7}"/><text y="5">{label}</text></g></g>'
        )
    which = "some of the" if sampled else f"the {len(trained):,}"
    width, height = view.camera.width, view.camera.height
    scale = ", ".join(f"rgb{colour}" for colour in SCORE_COLOURS)
    return (
        f'<figure id="plan" style="--aspect: {width / height:.4f}">'
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="Plan, with the views">'
        f'<image width="{width}" height="{height}" href="{data_uri(picture, quality=SMALL_QUALITY)}"/>'
        f'{"".join(marks)}</svg><figcaption class="note">'
        f"From above{', with the ceiling cut away' * view.indoors}. "
        + f"Small dots are {which} training views. "
        * bool(trained)
        + f"Large dots are the {len(scored)} views that were scored, from {low:.0f} "
        f'<span class="scale" style="background: linear-gradient(to right, {scale})"></span> '
        f"{high:.0f} dB. The worst twentieth have a black ring, and those with a label are pictured above."
        "</figcaption></figure>"
    )
