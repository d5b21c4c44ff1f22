"""What Babylon.js makes of the values in a SOG file, which it does not read exactly."""

import math

import torch
from torch import Tensor

from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io.sog_codes import ROTATION_TAG
from splatmerge.scene.model_io.sog_gaps import through_canvas

HALF_BYTE = 127.5  # it holds a value between -1 and 1 in a byte
WHOLE = 0.01  # a code that is worked out from a value in float32 lies this near a whole number


@torch.no_grad()
def misread_sog(model: Gaussians) -> tuple[Tensor, Tensor]:
    """The quaternions [N,4] and harmonics [N,K,3] that it draws, of a model that is as a SOG gave it."""
    if (base := _base_colours(model)) is None:
        return model.quats, model.sh
    quats = (HALF_BYTE * (_rotations(model.quats) + 1)).round() / HALF_BYTE - 1
    rest = (HALF_BYTE * (model.sh[:, 1:].clamp(-1, 1) + 1)).floor() / HALF_BYTE - 1
    return quats, torch.cat((base[:, None], rest), 1)


def _base_colours(model: Gaussians) -> Tensor | None:
    """[N,3], by codes that have been through a canvas. None if the colours are not, or no longer, a SOG's."""
    if model.sog_colours is None:
        return None
    codebook, used = (torch.tensor(part, device=model.device) for part in model.sog_colours)
    base, (values, order) = model.sh[:, 0].contiguous(), codebook[used].sort(stable=True)
    codes = used[order][torch.searchsorted(values, base).clamp(max=len(used) - 1)]
    alphas = (255 * model.opacity_logits.sigmoid()).round().long()
    return codebook[through_canvas(codes, alphas[:, None])] if codebook[codes].equal(base) else None


def _rotations(quats: Tensor) -> Tensor:
    """Likewise [N,4]. Their alpha names the largest component, which is left out.

    Those that have no whole codes stay: they were turned since, or the file left out another component.
    """
    largest = quats.abs().argmax(1, keepdim=True)
    exact = 255 * (quats * quats.gather(1, largest).sign() / math.sqrt(2) + 0.5).scatter(1, largest, 0)
    codes = through_canvas(exact.round().long(), ROTATION_TAG + largest)
    read = (math.sqrt(2) * (codes / 255 - 0.5)).scatter(1, largest, 0)
    read = read.scatter(1, largest, (1 - read.square().sum(1, keepdim=True)).clamp(min=0).sqrt())
    return read.where((exact - exact.round()).abs().amax(1, keepdim=True) < WHOLE, quats)
