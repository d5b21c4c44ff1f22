"""Choosing the compute device, and saying why a GPU cannot be used."""

import re
import subprocess
from functools import cache

import torch

from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

OLDEST_CAPABILITY = 7, 5  # Turing: the colour field's kernels use its matrix instructions
OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version; scripts/setup.sh chooses a torch by these
REINSTALL = 'install the PyTorch for this machine, as "The run is on the CPU" in docs/troubleshooting.md says'


def choose_device(name: str) -> torch.device:
    """The device for a --device value: auto, cpu, cuda or cuda:N. A GPU also becomes torch's current one."""
    if name == "auto":
        name = _best_device()
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if not torch.cuda.is_available():
        cause = "it finds no GPU (check nvidia-smi)" if torch.version.cuda else "it was built without CUDA"
        fault = gpu_fault(0) or f"PyTorch {torch.__version__} cannot use --device {name}: {cause}."
        raise UserError(f"{fault} --device cpu needs no GPU.")
    index = torch.cuda.current_device() if match[1] is None else int(match[1])
    if index >= torch.cuda.device_count():
        raise UserError(f"There is no {name}: the last GPU is cuda:{torch.cuda.device_count() - 1}.")
    require_gpu(index)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def gpu_bytes(device: torch.device) -> float:
    """The memory that this process may use on a GPU."""
    total = torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.get_per_process_memory_fraction(device) * total


def _best_device() -> str:
    """The current GPU, or else another that runs our kernels, or else the CPU."""
    if torch.cuda.is_available():
        for index in (torch.cuda.current_device(), *range(torch.cuda.device_count())):
            if gpu_fault(index) is None:
                return f"cuda:{index}"
    if fault := gpu_fault(0):
        _warn_once(f"{fault} Using the CPU, which is far slower.")
    return "cpu"


@cache
def _warn_once(text: str) -> None:
    log.warning(text)


def require_gpu(index: int) -> None:
    if fault := gpu_fault(index):
        raise UserError(f"{fault} --device cpu needs no GPU.")


def gpu_fault(index: int) -> str | None:
    """Why the kernels cannot run on this machine's GPU `index`. None if they can, or if it has no GPU."""
    if not torch.cuda.is_available():
        return _installation_fault()
    card = torch.cuda.get_device_name(index)
    if torch.version.hip:
        return f"The {card} runs under ROCm, and the kernels are for NVIDIA's CUDA."
    capability = torch.cuda.get_device_capability(index)
    if fault := _age_fault(card, capability):
        return fault
    # Machine code runs within its major version, and PTX on anything later.
    built = re.findall(r"(sm|compute)_(\d+)\d", " ".join(torch.cuda.get_arch_list()))
    if built and all(kind == "sm" and int(major) < capability[0] for kind, major in built):
        return f"The {card} is newer than PyTorch {torch.__version__} was built for: {REINSTALL}."
    return None


def _age_fault(card: str, capability: tuple[int, ...]) -> str | None:
    if capability >= OLDEST_CAPABILITY:
        return None
    found, needed = (".".join(map(str, version)) for version in (capability, OLDEST_CAPABILITY))
    return f"The {card} has compute capability {found}, and the kernels need {needed} (T4, RTX 20) or later."


def _installation_fault() -> str | None:
    """Why PyTorch does not see a card that the driver does."""
    found = re.match(r"(.+), (\d+)\.", _ask_driver("name,driver_version"))
    if found is None:
        return None
    card, driver = found[1], int(found[2])
    capability = re.match(r"(\d+)\.(\d+)", _ask_driver("compute_cap"))  # an old driver cannot say
    if capability and (fault := _age_fault(card, tuple(map(int, capability.groups())))):
        return fault
    if driver < (oldest := min(OLDEST_DRIVERS.values())):
        return f"The {card} has driver {driver}, and CUDA 12 needs {oldest} or later: update the driver."
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA. To use the {card}, {REINSTALL}."
    if driver < (needed := OLDEST_DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)):
        return (
            f"The {card} has driver {driver}, and PyTorch {torch.__version__}, built for CUDA "
            f"{torch.version.cuda}, needs {needed} or later. Update the driver, or {REINSTALL}."
        )
    return None


def _ask_driver(fields: str) -> str:
    """nvidia-smi's `fields` as one CSV line for each GPU; empty without a working driver."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True, timeout=20
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
