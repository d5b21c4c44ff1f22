"""A VGG-16 that is a few channels wide and random, and the real one if this machine has it."""

import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import save_file

from splatmerge.evaluation.vgg import BLOCKS
from splatmerge.evaluation.vgg_file import FILE, REPOSITORY

WIDTH = 8


def narrow_weights():
    random, tensors, channels = torch.Generator().manual_seed(0), {}, 3
    for place in (place for block in BLOCKS for place in block):
        weights = torch.randn(WIDTH, channels, 3, 3, generator=random)
        tensors[f"features.{place}.weight"] = weights * (2 / (9 * channels)) ** 0.5
        tensors[f"features.{place}.bias"] = 0.1 * torch.rand(WIDTH, generator=random)
        channels = WIDTH
    return tensors


def write_narrow_vgg(folder):
    save_file(narrow_weights(), path := folder / "vgg.safetensors")
    return path


def real_vgg():
    path = try_to_load_from_cache(REPOSITORY, FILE, cache_dir=os.environ["SPLATMERGE_TEST_HUB"])
    if not isinstance(path, str):
        pytest.skip(f"needs {REPOSITORY} in the Hugging Face cache: any run with --lpips puts it there")
    return Path(path)
