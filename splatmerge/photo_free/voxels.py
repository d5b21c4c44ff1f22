"""A model as a grid of optical density, through which rays find its surfaces and its free space.

The grid's planes lie closest where the Gaussians do, so it resolves walls and ground and still reaches the
sky. Lengths are in core radii about the model's centre. It all runs on the CPU, so every device agrees.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatmerge.scene.camera_placement import Layout
from splatmerge.scene.gaussians import Gaussians
from splatmerge.utils.geometry import quats_to_matrices
from splatmerge.utils.threads import ahead

MOST_ROWS = 1_000_000  # of a larger model, a sample fills the grid as well
SIDES = (32, 160)  # cells along each axis; within these, CELLS_EACH to a Gaussian
CELLS_EACH = 16
FAR = 4.0  # times the body's radius: what lies further is brought in to here, and looks the same from inside
EVEN_SHARE = 0.5  # of the planes are spread whether there are Gaussians or not
PLANE_POINTS, PLANE_SPREAD = 8192, 2.0  # the rest follow points this many sizes around the Gaussians' centres
POINTS_PER_FACE = 6  # sampled from a Gaussian for each face of a cell that it could hide; fewer leave holes
MOST_POINTS = 1_500_000  # beyond the one that each Gaussian has
PATCH = 4  # cells on a side of a patch, the unit in which surface is counted as seen
BATCH_RAYS = 16_384  # for one thread: some milliseconds of work
NOTHING = -1  # the cell of a ray that meets no surface


class Voxels:
    """Cells that hold how much the Gaussians in them hide, and how large those are."""

    def __init__(
        self,
        gaussians: Gaussians,
        layout: Layout,
        rng: np.random.Generator,
        aims: Tensor | None = None,
        crowds: np.ndarray | None = None,
    ) -> None:
        """Only the `aims` (bool [N]) count as surface to be seen. The others just stand in the way.

        If the Gaussians are a sample, `crowds` [N] tells how many each stands for.
        """
        aimed = np.ones(len(gaussians), bool) if aims is None else aims.cpu().numpy()
        groups = [group for group in (np.flatnonzero(aimed), np.flatnonzero(~aimed)) if len(group)]
        strides = [-(-len(group) * len(groups) // MOST_ROWS) for group in groups]
        sample = np.concatenate([group[::step] for group, step in zip(groups, strides, strict=True)])
        self.aims = aimed[sample]  # [N]
        stride = np.where(self.aims, strides[0], strides[-1]) * (1 if crowds is None else crowds[sample])
        means, log_scales, quats, logits = (
            values.detach()[torch.from_numpy(sample)].cpu().float()
            for values in (gaussians.means, gaussians.log_scales, gaussians.quats, gaussians.opacity_logits)
        )
        means = (means - means.new_tensor(layout.centre)) / layout.core
        reach = FAR * layout.body / layout.core
        pull = (reach / means.norm(dim=1, keepdim=True)).clamp(max=1)
        scales = (log_scales - math.log(layout.core)).exp().mul(pull).clamp(1e-9, reach)
        self.centres = (means * pull).numpy()  # [N,3]
        self.sizes = (scales * scales.roll(1, 1)).amax(1).sqrt().numpy()  # [N] across the widest face
        self.opacities = logits.sigmoid().numpy()  # [N]
        self.side = PATCH * round(np.clip((CELLS_EACH * len(means)) ** (1 / 3), *SIDES) / PATCH)
        some = rng.integers(len(means), size=PLANE_POINTS)
        spread = PLANE_SPREAD * self.sizes[some, None] * rng.normal(size=(PLANE_POINTS, 3))
        self._planes = _planes(self.centres[some] + spread, 2 * reach, self.side)
        x, y, z = np.diff(self._planes).astype(np.float32)
        volumes = (x[:, None, None] * y[:, None] * z).ravel()
        x, y, z = ((self._planes[:, 1:] + self._planes[:, :-1]) ** 2 / 4).astype(np.float32)
        self.ranges = np.sqrt(x[:, None, None] + y[:, None] + z).ravel()  # [side³] from the centre
        homes = self._cells(self.centres)
        self.cell_sizes = np.cbrt(volumes[homes])  # [N] of the cell that holds each centre

        areas = 2 * math.pi * stride * self.opacities * self.sizes**2
        more = np.minimum(POINTS_PER_FACE * areas / self.cell_sizes**2, self.side**2)
        counts = 1 + (more * MOST_POINTS / max(more.sum(), MOST_POINTS)).astype(int)
        rows = np.repeat(np.arange(len(means)), counts)
        axes = (quats_to_matrices(normalize(quats, dim=1)) * scales[:, None]).numpy()
        steps = np.einsum("pij,pj->pi", axes[rows], rng.standard_normal((len(rows), 3), np.float32))
        cells = self._cells(self.centres[rows] + steps)
        hidden, logs = (
            np.bincount(cells, (values / counts)[rows], len(volumes))
            for values in (areas, areas * np.log(self.sizes))
        )
        self._density = (hidden / volumes).astype(np.float32)
        self.log_sizes = logs / np.maximum(hidden, 1e-300)  # [side³] the mean, weighted by area
        # [(side / PATCH)³] the aims in each patch
        self.counts = np.bincount(
            self.patches(cells), (self.aims * self.opacities / counts)[rows], (self.side // PATCH) ** 3
        )

    def _cells(self, points: np.ndarray) -> np.ndarray:
        x, y, z = (planes[1:-1].searchsorted(at) for planes, at in zip(self._planes, points.T, strict=True))
        return (x * self.side + y) * self.side + z

    def patches(self, cells: np.ndarray) -> np.ndarray:
        """The index of the patch that holds each of the `cells`."""
        x, y, z = (index // PATCH for index in np.unravel_index(cells, (self.side,) * 3))
        return np.ravel_multi_index((x, y, z), (self.side // PATCH,) * 3)

    def cast(
        self, starts: np.ndarray, ways: np.ndarray, limits: np.ndarray | float = math.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where rays from `starts` [...,3] along unit `ways` [...,3] meet a surface: cells and distances.

        A ray that meets none within its limit gives NOTHING and infinity. The arguments broadcast.
        """
        from splatmerge.kernels.cpu.rays import march_rays  # on demand: Numba is slow to load

        shape = np.broadcast_shapes(starts.shape, ways.shape)
        rays = np.empty((*shape[:-1], 7))
        rays[..., :3], rays[..., 3:6], rays[..., 6] = starts, ways, limits
        cells, distances = np.full(shape[:-1], NOTHING), np.full(shape[:-1], math.inf)
        flat = rays.reshape(-1, 7), cells.ravel(), distances.ravel()

        def march(first: int) -> None:
            march_rays(self._planes, self._density, *(part[first : first + BATCH_RAYS] for part in flat))

        list(ahead(march, range(0, cells.size, BATCH_RAYS)))
        return cells, distances


def _planes(points: np.ndarray, reach: float, side: int) -> np.ndarray:
    """The planes [3,side+1] between cells along each axis, out to ±`reach`, for a sample `points` [P,3]."""
    even = np.linspace(0, 1, 16 * side)
    marks = np.sinh(math.asinh(reach) * (2 * even - 1))
    planes = []
    for values in np.sort(points.T):
        shares = EVEN_SHARE * even + (1 - EVEN_SHARE) * values.searchsorted(marks) / len(values)
        planes.append(np.interp(np.linspace(shares[0], shares[-1], side + 1), shares, marks))
    return np.stack(planes)
