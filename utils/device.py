"""Choosing the compute device."""

import re

import torch

from splatmerge.utils.errors import UserError


def choose_device(name: str) -> torch.device:
    """The device for a --device value: auto, cpu, cuda or cuda:N. A GPU also becomes torch's current one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if not torch.cuda.is_available():
        cause = "it finds no GPU (check nvidia-smi)" if torch.version.cuda else "it was built without CUDA"
        raise UserError(
            f"PyTorch {torch.__version__} cannot use --device {name}: {cause}. --device cpu needs no GPU."
        )
    index = torch.cuda.current_device() if match[1] is None else int(match[1])
    if index >= torch.cuda.device_count():
        raise UserError(f"There is no {name}: the last GPU is cuda:{torch.cuda.device_count() - 1}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
