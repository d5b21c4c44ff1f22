"""Cards, drivers and systems other than the tested one, as mocks."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
from numba.core import caching
from packaging.requirements import Requirement

from splatmerge.kernels.cpu.compiler import compiled
from splatmerge.kernels.loader.driver import device_target
from splatmerge.options.sweep import SweepOptions
from splatmerge.utils import device
from splatmerge.utils.errors import UserError
from splatmerge.workers.local import VISIBLE, local_slots

ROOT = Path(__file__).resolve().parents[1]
V100, P40, A100 = ("Tesla V100", (7, 0)), ("Tesla P40", (6, 1)), ("NVIDIA A100", (8, 0))
CUDA_13, CUDA_12 = "torch==2.13.0", "torch==2.10.0"

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the mocks are shell scripts")


def write_program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def write_nvidia_smi(folder, driver, card=A100):
    name, (major, minor) = card
    cases = f'*name*) echo "{name}, {driver}";; *compute_cap) echo {major}.{minor};; *) echo {driver};;'
    write_program(folder / "nvidia-smi", f'case "$1" in {cases} esac' if driver else "exit 9")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes torch see `cards`. The real nvidia-smi is out of reach."""
    device._warn_once.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(VISIBLE, raising=False)

    def having(*cards, cuda="12.8", hip=None):
        for name, answer in {
            "is_available": lambda: bool(cards),
            "device_count": lambda: len(cards),
            "current_device": lambda: 0,
            "set_device": lambda index: None,
            "get_device_name": lambda index: cards[index][0],
            "get_device_capability": lambda index: cards[index][1],
            "get_arch_list": lambda: ["sm_70", "sm_75", "sm_80", "sm_90"],
        }.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)

    return having


def assert_cpu_because(words, caplog):
    assert device.choose_device("auto") == device.choose_device("auto") == torch.device("cpu")
    assert local_slots(SweepOptions()) == [{}]
    assert caplog.text.count(words) == 1 and "Using the CPU" in caplog.text
    with pytest.raises(UserError, match=words):
        device.choose_device("cuda")


@pytest.mark.parametrize(
    ("card", "build", "words"),
    [
        (V100, {}, "V100 has compute capability 7.0"),
        (P40, {}, "P40 has compute capability 6.1"),
        (("Radeon RX 7900", (11, 0)), {"cuda": None, "hip": "6.4"}, "ROCm"),
        (("RTX 5090", (12, 0)), {}, "5090 is newer than PyTorch"),
    ],
)
def test_a_card_that_cannot_run_the_kernels_is_named_and_left_alone(machine, caplog, card, build, words):
    machine(card, card, **build)
    assert_cpu_because(words, caplog)
    for use in (lambda: device_target(0), lambda: local_slots(SweepOptions(gpus=(1,)))):
        with pytest.raises(UserError, match=words):
            use()


@pytest.mark.parametrize(
    ("driver", "card", "cuda", "words"),
    [
        ("550.54.15", A100, "13.0", "has driver 550, and PyTorch"),
        ("470.82.01", A100, "13.0", "CUDA 12 needs 525"),
        ("581.15", A100, None, "built without CUDA. To use the NVIDIA A100"),
        ("550.54.15", V100, "13.0", "compute capability 7.0"),  # no other torch would help
    ],
)
def test_a_card_that_torch_cannot_see_gets_the_reason(machine, tmp_path, caplog, driver, card, cuda, words):
    machine(cuda=cuda)
    write_nvidia_smi(tmp_path, driver, card)
    assert_cpu_because(words, caplog)


@pytest.mark.parametrize("driver", ["absent", "", "580.95.05"], ids=["no driver", "broken", "card hidden"])
def test_no_card_is_no_fault(machine, tmp_path, caplog, driver):
    machine(cuda="13.0")
    if driver != "absent":
        write_nvidia_smi(tmp_path, driver)
    assert device.choose_device("auto") == torch.device("cpu") and not caplog.text


def test_an_old_card_does_not_hide_a_good_one(machine, caplog):
    machine(P40, ("Tesla T4", (7, 5)), ("NVIDIA L4", (8, 9)))
    assert device.choose_device("auto") == torch.device("cuda", 1) and not caplog.text
    assert local_slots(SweepOptions()) == [{VISIBLE: "1"}, {VISIBLE: "2"}]


def test_numba_runs_with_nowhere_to_cache(monkeypatch):
    def doubled(value):
        return 2 * value

    def read_only(_locator):
        raise PermissionError

    assert compiled()(doubled).stats.cache_path
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", read_only)
    function = compiled()(doubled)
    assert function.stats.cache_path is None and function(4) == 8


@pytest.mark.parametrize(
    ("system", "driver", "cuda", "first", "beside"),
    [
        ("linux-gnu", "580.95.05", "13", CUDA_13, "cuda-bindings==13.*"),
        ("linux-gnu", "550.54.15", "12", CUDA_12, "cuda-bindings==12.*"),
        ("linux-gnu", "", "", CUDA_13, "nvidia-cuda-nvrtc>=13"),
        ("msys", "581.15", "13", f"/whl/cu130 {CUDA_13}", "cuda-bindings==13.*"),
        ("msys", "566.36", "12", f"/whl/cu128 {CUDA_12}", "cuda-bindings==12.*"),
        ("msys", "", "", CUDA_13, ""),
    ],
)
def test_set_up_installs_what_the_driver_runs(tmp_path, system, driver, cuda, first, beside):
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/setup.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    write_nvidia_smi(tmp_path, driver)
    programs = ".venv/Scripts" if system == "msys" else ".venv/bin"
    write_program(
        tmp_path / "python",
        f"""case "$*" in
            "-m venv .venv") mkdir -p {programs} && cp "$0" {programs}/python ;;
            *"pip show"*) exit 1 ;;
            *"pip install"*) shift 4; echo "$*" >>installed ;;
            *version.py*) printf "2.x {cuda}" ;;
        esac""",
    )
    path = f"{tmp_path}:{os.environ['PATH']}"
    environment = {"PATH": path, "PYTHON": str(tmp_path / "python"), "OSTYPE": system}
    subprocess.run(["bash", tmp_path / "scripts" / "setup.sh", "dev"], env=environment, check=True)
    torch_line, rest = (tmp_path / "installed").read_text().splitlines()
    assert torch_line.endswith(first) and ("--index-url" in torch_line) == ("/whl/" in first)
    assert rest.split() == ["torch==2.x", *beside.split(), "--editable", ".[dev]"]


def test_the_dependencies_allow_cuda_12_and_windows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needs = {need.name: need for need in map(Requirement, project["dependencies"])}
    assert CUDA_12.partition("==")[2] in needs["torch"].specifier
    assert needs["cuda-bindings"].marker.evaluate({"sys_platform": "win32"})
    assert not needs["cuda-bindings"].marker.evaluate({"sys_platform": "darwin"})  # it has no wheel there
