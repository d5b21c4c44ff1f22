"""VGG-16's convolutions, whose features LPIPS and the perceptual term of the loss compare."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d

from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_input

BLOCKS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # by their places in torchvision's model
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours, from 0 to 1


@dataclass(frozen=True)
class Vgg:
    """The network, with its weights held still."""

    blocks: list[list[tuple[Tensor, Tensor]]]  # each convolution's weights [O,I,3,3] and biases [O]
    colours: Tensor  # [2,3,1,1]: MEAN and DEVIATION

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "Vgg":
        blocks = [
            [(w.to(device, dtype, memory_format=torch.channels_last), b.to(device, dtype)) for w, b in block]
            for block in self.blocks
        ]
        return Vgg(blocks, self.colours.to(device))

    def features(self, image: Tensor) -> Iterator[Tensor]:
        """Each block's output [1,C,H/2ⁱ,W/2ⁱ] for an image [3,H,W] in [0, 1], computed only if asked for."""
        mean, deviation = self.colours
        values = ((image - mean) / deviation)[None]
        values = values.to(self.blocks[0][0][0].dtype).contiguous(memory_format=torch.channels_last)
        for number, block in enumerate(self.blocks):
            values = max_pool2d(values, 2) if number else values
            for weights, biases in block:
                values = conv2d(values, weights, biases, padding=1).relu_()
            yield values


def read_vgg(path: Path) -> Vgg:
    """From a .safetensors or .pth file with torchvision's names. Only the convolutions need be in it."""
    if not path.is_file():
        raise UserError(f"There is no file of VGG-16's weights at {path}.")
    note_input(path)
    tensors, blocks, channels = _tensors(path), [], 3
    for places in BLOCKS:
        block = []
        for place in places:
            weights, biases = (tensors.get(f"features.{place}.{name}") for name in ("weight", "bias"))
            if weights is None or biases is None or weights.shape != (*biases.shape, channels, 3, 3):
                raise UserError(
                    f"{path} is not VGG-16 as torchvision names it: features.{place} is missing or of "
                    "another shape. VGG-19 and the variant with batch normalisation will not do."
                )
            block.append((weights.to(torch.float32, copy=True), biases.to(torch.float32, copy=True)))
            channels = len(biases)
        blocks.append(block)
    return Vgg(blocks, torch.tensor((MEAN, DEVIATION))[..., None, None])


def _tensors(path: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = file.keys()
                return {name: file.get_tensor(name) for name in names if name.startswith("features.")}
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise UserError(
            f"{path} is damaged, or is not a .safetensors or .pth file of plain weights. Fetch it again."
        ) from error
    items = stored.items() if isinstance(stored, Mapping) else ()
    return {name: value for name, value in items if isinstance(value, Tensor)}
