"""The KD-tree's kernels, for a GPU and for a CPU, against SciPy and brute force."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import spatial

from splatmerge.kernels.kdtree import KDTree, morton_order, nearest_neighbours

KINDS = ["clusters", "outliers", "duplicates", "one point", "lattice", "line"]


def cloud(kind, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    centres, spreads = torch.randn(20, 3, generator=generator), torch.rand(20, 1, generator=generator) ** 3
    cluster = torch.randint(20, (count,), generator=generator)
    points = centres[cluster] + spreads[cluster] * torch.randn(count, 3, generator=generator)
    if kind == "outliers":
        points[::1000] *= 1e6
    elif kind == "duplicates":
        points[: count // 3] = points[count - count // 3 :]
    elif kind == "one point":
        points[::3] = centres[0]
    elif kind == "lattice":
        points = points.round()
    elif kind == "line":
        points[:, :2] = 1
    return points


def check(result, points, k, queries=None):
    """The distances are SciPy's, and the indices are distinct points at those distances."""
    distances, indices = (tensor.cpu() for tensor in result)
    own = queries is None
    queries = points if own else queries
    k = min(k, len(points) - own)
    assert (distances.dtype, indices.dtype) == (torch.float32, torch.int64)
    assert distances.shape == indices.shape == (len(queries), k)
    expected = spatial.KDTree(points.numpy()).query(queries.numpy(), range(1, k + own + 1))[0][:, own:]
    torch.testing.assert_close(distances.double(), torch.from_numpy(expected) ** 2, rtol=1e-6, atol=0)
    torch.testing.assert_close(
        distances, (points[indices] - queries[:, None]).square().sum(2), rtol=1e-6, atol=0
    )
    assert (indices >= 0).all()
    assert (indices.sort().values.diff() > 0).all()
    assert (distances.diff() >= 0).all()
    assert not own or (indices != torch.arange(len(points))[:, None]).all()


small_cases = given(st.sampled_from(KINDS), st.integers(1, 300), st.integers(1, 40), st.integers(0, 99))


def check_small_case(device, kind, count, k, seed):
    points, queries = cloud(kind, count, seed), cloud(kind, 37, seed + 1)
    check(nearest_neighbours(points.to(device), k), points, k)
    check(KDTree(points.to(device)).query(queries.to(device), k), points, k, queries)


@settings(max_examples=60)
@small_cases
@example("lattice", 17, 16, 0)
@example("one point", 256, 33, 0)
def test_kernels_are_exact(step_device, kind, count, k, seed):
    check_small_case(step_device, kind, count, k, seed)


@pytest.mark.parametrize("kind", KINDS)
def test_deep_trees_are_exact_and_repeatable(step_device, kind):
    points = cloud(kind, 20_011 if step_device.type == "cuda" else 5003)
    result = nearest_neighbours(points.to(step_device), 8)
    check(result, points, 8)
    assert torch.equal(result[1], nearest_neighbours(points.to(step_device), 8)[1])


def test_distances_that_overflow_still_name_points(step_device):
    points = torch.tensor([[3e38, 0, 0], [-3e38, 0, 0], [0, 0, 0]]).repeat(7, 1).to(step_device)
    distances, indices = nearest_neighbours(points, 20)
    assert distances[:, 6:].isinf().all()
    assert indices[0].sort().values.tolist() == list(range(1, 21))


def test_empty_results():
    assert nearest_neighbours(torch.zeros(0, 3), 3)[1].shape == (0, 0)
    assert KDTree(torch.zeros(0, 3)).query(torch.zeros(4, 3), 3)[0].shape == (4, 0)
    assert KDTree(torch.zeros(5, 3)).query(torch.zeros(0, 3), 3)[0].shape == (0, 3)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_points_are_refused(kernel_device, bad):
    points = cloud("clusters", 50).to(kernel_device)
    tree = KDTree(points)
    points[7, 1] = bad
    with pytest.raises(ValueError, match="points must be finite"):
        nearest_neighbours(points, 3)
    with pytest.raises(ValueError, match="queries must be finite"):
        tree.query(points, 3)


@given(st.sampled_from(KINDS), st.integers(0, 300))
def test_morton_order_is_a_permutation(kind, count):
    assert torch.equal(morton_order(cloud(kind, count)).sort().values, torch.arange(count))


@pytest.mark.parametrize("kind", ["clusters", "outliers", "line"])
def test_morton_order_keeps_neighbours_together(kernel_device, kind):
    points = cloud(kind, 70_000)
    steps = points[morton_order(points.to(kernel_device)).cpu()].diff(dim=0).norm(dim=1)
    nearest = spatial.KDTree(points.numpy()).query(points[::10].numpy(), [2])[0]
    assert steps.median() < 3 * torch.from_numpy(nearest).median()
