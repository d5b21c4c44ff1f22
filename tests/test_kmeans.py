"""Weighted k-means."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splatmerge.utils.kmeans import kmeans

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=10)
@given(count=st.integers(1, 30), width=st.sampled_from([1, 3, 45]), seed=st.integers(0, 999))
def test_it_ends_with_nearest_centres_that_are_weighted_means(device, count, width, seed):
    generator = torch.Generator().manual_seed(seed)
    points = (100 + torch.randn(200, width, generator=generator)).to(device)
    weights = torch.rand(200, generator=generator).to(device) ** 4
    centres, labels = kmeans(points, count, weights, iterations=200)
    distances = (points[:, None] - centres).square().sum(2)
    assert (distances[range(200), labels] <= distances.amin(1) + 1e-4).all()
    shares = torch.nn.functional.one_hot(labels, count).T * weights
    assert torch.allclose(centres, shares @ points / shares.sum(1, keepdim=True), atol=1e-3)


def test_centres_that_start_equal_spread_out():
    points = torch.cat((torch.zeros(1000), torch.arange(1.0, 8)))[:, None]
    centres, labels = kmeans(points, 8)
    assert torch.equal(centres[labels], points)


def test_weightless_points_and_more_centres_than_points():
    points = torch.arange(6.0)[:, None]
    assert kmeans(points, 2, torch.zeros(6))[0].isfinite().all()
    centres, labels = kmeans(points, 10)
    assert torch.equal(centres[labels], points)
