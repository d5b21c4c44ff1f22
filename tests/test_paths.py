"""The kernels that order coded rows, against their twin."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splatmerge.kernels.paths import LONGEST_RUN, plain_walk, walk
from splatmerge.packing.order import LATER


def three_runs(length, channels, seed):
    """With whole bits, so that sums are exact and ties are common."""

    def drawn(end, *shape):
        return torch.randint(end, shape, generator=torch.Generator().manual_seed(seed))

    tiers = drawn(2, 3, length)
    return drawn(256, 3, length, channels).byte(), tiers, drawn(9, 2, channels, 256).float(), LATER * tiers


@given(st.integers(1, 40), st.integers(1, 5), st.integers(0, 99))
def test_on_the_cpu(length, channels, seed):
    given = three_runs(length, channels, seed)
    assert torch.equal(walk(*given), plain_walk(*given))


@settings(max_examples=12)
@given(st.integers(1, 100), st.integers(1, 13), st.integers(0, 99))
def test_the_kernel(kernel_device, length, channels, seed):
    given = three_runs(length, channels, seed)
    assert torch.equal(walk(*(each.to(kernel_device) for each in given)).cpu(), plain_walk(*given))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU: the emulator would take minutes")
def test_the_longest_run_on_cuda():
    given = three_runs(LONGEST_RUN, 13, 0)
    assert torch.equal(walk(*(each.cuda() for each in given)).cpu(), plain_walk(*given))
