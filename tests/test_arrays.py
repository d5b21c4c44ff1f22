"""Code that takes NumPy's arrays and torch's tensors alike gives the same values for both."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from splatmerge.scene.metadata import Metadata
from splatmerge.scene.model_io import Pieces, encode, ply, quantise, transform_gaussians
from splatmerge.scene.primitives import GAUSSIAN, SURFEL
from splatmerge.utils.arrays import stable_order
from tests.scenes import random_gaussians

TURN = np.column_stack((2 * Rotation.from_rotvec((0.3, -1, 2)).as_matrix(), (1, 2, 3)))
CHANGES = {
    "turned": lambda model: transform_gaussians(model, TURN),
    "mirrored": lambda model: transform_gaussians(model, np.diag([1, -1, 1, 1])),
    "flat": lambda model: model.with_primitive(SURFEL),
    "thin": lambda model: model.with_primitive(SURFEL).with_primitive(GAUSSIAN),
    "padded": lambda model: model.with_sh_degree(3),
    "rebased": lambda model: model.rebased((1.0, 2.0, 3.0)),
    "ready": quantise.ready_to_round,
}


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("name", CHANGES)
def test_both_libraries_change_a_model_alike(name, device):
    model = random_gaussians(50, sh_degree=2).to(device)
    tensors, arrays = CHANGES[name](model), CHANGES[name](model.in_numpy())
    assert tensors.device.type == device and isinstance(arrays.means, np.ndarray)
    torch.testing.assert_close(arrays.in_torch().tensors(), tensors.to("cpu").tensors())


@given(st.lists(st.integers(-5, 5) | st.integers(-(2**62), 2**62), max_size=300))
def test_the_quick_order_is_the_stable_one(keys):
    for table in (np.array(keys, np.int64), np.array(keys, np.float64)):
        assert np.array_equal(stable_order(table), table.argsort(kind="stable"))


@given(st.lists(st.tuples(*[st.integers(-2, 2)] * 4).filter(any), min_size=1, max_size=20))
def test_the_first_largest_component_is_dropped_and_restored(rows):
    quats = np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True)
    largest, others = quantise.drop_largest(quats)
    assert np.array_equal(largest, np.abs(quats).argmax(axis=1))
    assert np.allclose(np.abs((quantise.restore_largest(largest, others) * quats).sum(axis=1)), 1)


@pytest.mark.parametrize(("kept", "comments"), [(120, ()), (110, ()), (9, ()), (120, ("maxx 0.1",))])
def test_a_ply_is_right_whatever_header_was_guessed(kept, comments):
    model = replace(random_gaussians(120, sh_degree=1), metadata=Metadata(comments))
    model.means[:, 0] = torch.arange(120)
    pieces, file = Pieces.of(model).map(lambda piece: piece.select(piece.means[:, 0] < kept)), io.BytesIO()
    ply.write(pieces, file)
    header, _, rows = file.getvalue().partition(b"end_header\n")
    assert f"vertex {kept}\n".encode() in header and (b"maxx 119.0" in header) == bool(comments)
    assert rows == encode(replace(pieces.joined(), metadata=Metadata()), "ply").partition(b"end_header\n")[2]
    assert file.tell() == len(file.getvalue()) and len(rows) == kept * 4 * 26
