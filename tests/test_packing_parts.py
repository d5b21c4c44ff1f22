"""The measures and choices behind a packed file."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from splatmerge.evaluation.renders import Renders
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.packing.curvature import MIN_RESIDUAL, measure
from splatmerge.packing.order import shortest_path
from splatmerge.packing.palette import BitPrice, EntryCosts, choose_palette
from splatmerge.packing.quantiser import with_sorted_axes
from splatmerge.packing.rounding import ATTRIBUTES
from splatmerge.rendering import render
from splatmerge.training.loop import Setup
from splatmerge.utils.geometry import covariance_matrices
from tests.scenes import random_gaussians, ring_cameras


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_sorted_axes_keep_the_shapes(seed):
    model = random_gaussians(50, seed, sh_degree=0)
    model.log_scales[:5, 1], model.quats[5:10] = model.log_scales[:5, 0], torch.tensor([0.0, 1, 0, -1])
    turned = with_sorted_axes(model)
    before, after = (covariance_matrices(g.log_scales.exp(), g.quats) for g in (model, turned))
    assert torch.allclose(before, after, atol=1e-6)
    assert (turned.log_scales.diff(dim=1) <= 0).all()
    assert (turned.quats[:, :1] >= turned.quats.abs() - 1e-6).all()


def test_curvature_predicts_the_squared_change_of_the_images(monkeypatch):
    monkeypatch.setattr("splatmerge.packing.curvature.PRIOR_VIEWS", 0)
    model, cameras = with_sorted_axes(random_gaussians(150, sh_degree=1, scale=0.07)), ring_cameras(4, 32, 28)
    model.log_scales.clamp_(max=-2.2)  # or a few large ones would decide the sums
    views = Renders(model, cameras * 4, torch.device("cpu"))
    curvature = measure(model, views, Setup(), OptimizationOptions(lambda_dssim=0))
    random = torch.Generator().manual_seed(0)
    for name, size in {
        "means": 0.01,
        "quats": 0.05,
        "log_scales": 0.1,
        "opacity": 0.2,
        "colour": 0.1,
    }.items():
        attribute, moved = ATTRIBUTES[name], model.copy()
        attribute.of(moved).add_(size * torch.randn(attribute.of(moved).shape, generator=random))
        moved = replace(moved, quats=normalize(moved.quats, dim=1))
        values, others = (attribute.activate(attribute.of(g))[:, None] for g in (model, moved))
        change = attribute.change(values, others, curvature.blur[:, None])
        predicted = float((change @ getattr(curvature, name) * change).sum())
        squares = [(render(c, moved).image - render(c, model).image).square().mean() for c in cameras]
        assert predicted == pytest.approx(float(sum(squares)) / 4 / (2 * MIN_RESIDUAL), rel=0.35), name


def test_unseen_gaussians_get_the_curvature_of_their_like():
    model = with_sorted_axes(random_gaussians(200, sh_degree=0, scale=0.07))
    model.means[100:], model.log_scales[100:] = -model.means[:100], model.log_scales[:100]
    model.means[100:, 2] += 3.5  # above the view
    views = Renders(model, ring_cameras(1, 32, 28), torch.device("cpu"))
    weights = measure(model, views, Setup(), OptimizationOptions()).sh[:, 0, 0]
    assert weights[100:].mean() > 0.1 * weights[:100].mean()


@settings(max_examples=5)
@given(st.integers(1, 400))
def test_a_path_visits_each_row_once_tier_by_tier(count):
    planes = torch.randint(256, (count, 2), generator=torch.Generator().manual_seed(count))
    tiers = 3 * torch.arange(count) // count
    order = shortest_path(planes, tiers, torch.arange(count))
    assert sorted(order.tolist()) == list(range(count))
    assert torch.equal(tiers[order], tiers)


def test_a_path_brings_like_rows_together():
    kinds = torch.randint(4, (128,), generator=torch.Generator().manual_seed(0))
    planes = torch.tensor([[3, 200], [90, 17], [41, 41], [250, 99]])[kinds]
    order = shortest_path(planes, torch.zeros_like(kinds), torch.arange(128))
    assert (kinds[order].diff() != 0).sum() <= 8


def test_a_palette_has_the_entries_and_bands_that_pay():
    random = torch.Generator().manual_seed(0)
    kinds, planted = torch.randint(6, (900,), generator=random), torch.randn(6, 8, 3, generator=random)
    planted[:, 3:] = 0
    metric = EntryCosts(torch.eye(9).expand(900, 9, 9))
    palette = choose_palette(metric, planted[kinds], BitPrice(1e-3, 0, 4000, 1, 0), random)
    assert palette.entries.shape == (6, 3, 3)
    assert torch.allclose(palette.entries[palette.labels], planted[kinds, :3], atol=0.02)
    assert choose_palette(metric, planted[kinds], BitPrice(100, 0, 4000, 1, 0), random) is None


def test_entries_that_lack_bands_are_chosen_as_if_those_were_zeros():
    random = torch.Generator().manual_seed(0)
    root, rest, entries = (torch.randn(s, generator=random) for s in ((200, 9, 9), (200, 8, 3), (12, 3, 3)))
    metric, charges = EntryCosts(root @ root.mT), torch.rand(12, generator=random)
    errors = torch.nn.functional.pad(entries, (0, 0, 0, 5)) - rest[:, None]
    costs = (metric.blocks[:, None] @ errors * errors).sum((2, 3)) + charges
    assert torch.equal(metric.nearest(metric.terms(rest), entries, charges), costs.argmin(1))
