"""Randomness as a function of the seed and the step, so that a run can stop and go on anywhere."""

import zlib

import numpy as np
import torch


def derive(seed: int, purpose: str, step: int) -> int:
    """An independent 32-bit seed."""
    return int(
        np.random.SeedSequence([seed % 2**64, zlib.crc32(purpose.encode()), step]).generate_state(1)[0]
    )


def generator(seed: int, purpose: str, step: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive(seed, purpose, step))
