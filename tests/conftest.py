import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from splatmerge.kernels.rasterizer import cuda, frame
from tests.emulator import emulated

# Fixtures such as kernel_device hold no state that one example could pass to the next.
settings.register_profile(
    "splatmerge",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("splatmerge")

# A shell starts a background job with Ctrl-C ignored, and the tests that send one need it obeyed.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test downloads VGG-16, or finds it by chance. Those that want it look in the machine's own cache.
HUB_CACHE = os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME", "~/.cache/huggingface"), "hub")
os.environ.setdefault("SPLATMERGE_TEST_HUB", str(Path(HUB_CACHE).expanduser()))
NOWHERE = str(Path(__file__).with_name("no-cache"))
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=NOWHERE, TORCH_HOME=NOWHERE)

# A worker takes a whole file at a time, and one of these at the end would leave the others idle.
SLOW_FILES = "kernels blocks sweep_runs resume photo_free shrink surfel_runs field_runs loop viewer packaging"


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(SLOW_FILES.split())}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def _kernel_device(name):
    if name == "emulated":
        with emulated():
            yield torch.device("cpu")
    elif torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["emulated", "cuda"])
def kernel_device(request):
    """A device whose tensors go to the CUDA kernels: the CPU under the emulator, then a GPU."""
    yield from _kernel_device(request.param)


@pytest.fixture(params=["emulated", "cuda", "numba"])
def step_device(request):
    """A device with a fused step, which `fused_stepper` gives: a `kernel_device`, or the CPU as it is."""
    yield from [torch.device("cpu")] if request.param == "numba" else _kernel_device(request.param)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real captures and models, which are not part of the repository."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SPLATMERGE_TEST_DATA") or default)
    if not folder.is_dir():
        pytest.skip("needs real captures: set SPLATMERGE_TEST_DATA to their folder")
    return folder


@pytest.fixture(params=["few tiles", "many tiles"])
def tiling(request, monkeypatch):
    """Runs a test again with the kernels' variants for large images."""
    if request.param == "many tiles":
        monkeypatch.setattr(frame, "MANY_TILES", 1)
        monkeypatch.setattr(frame, "SPARSE_ROWS", 10**6)
    cuda.spare_frames.clear()
    yield
    cuda.spare_frames.clear()
