"""LPIPS as the reference 3DGS code reports it, from the optional torchmetrics package."""

import pickle
from collections.abc import Callable

import torch
from torch import Tensor

from splatmerge.utils.log import log

CONVENTION = "VGG, on images in [0, 1] as in the reference 3DGS code"
MIN_SIDE = 16  # VGG halves the image four times before its last tap
NOT_INSTALLED = "LPIPS is null: it needs the lpips extra (torchmetrics, and a torchvision that fits torch)."


def load_lpips(device: torch.device) -> Callable[[Tensor, Tensor], Tensor] | None:
    """A function from two images [3,H,W] in [0,1] to a scalar; or None, after one line that says why."""
    try:
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
    except (ImportError, RuntimeError):  # the latter from a torchvision built for another torch
        log.warning(NOT_INSTALLED)
        return None
    try:
        # The network expects [-1, 1]. The reference feeds it [0, 1], and published 3DGS tables rest on that.
        metric = LearnedPerceptualImagePatchSimilarity(net_type="vgg", normalize=False)
    except ImportError:
        log.warning(NOT_INSTALLED)
        return None
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        log.warning(
            f"LPIPS is null: torchvision's VGG16 weights could not be loaded ({cause}). "
            f"Copy vgg16-397923af.pth into {torch.hub.get_dir()}/checkpoints."
        )
        return None
    metric = metric.to(device)

    def distance(image: Tensor, target: Tensor) -> Tensor:
        metric.reset()
        metric.update(image[None], target[None])
        return metric.compute()

    return distance
