"""Finding VGG-16's weights: a file that the user names, one that is on the machine already, or a download."""

import logging
from pathlib import Path
from typing import Any

import torch

from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import progress_bar

REPOSITORY, FILE = "timm/vgg16.tv_in1k", "model.safetensors"  # on Hugging Face: torchvision's weights
TORCHVISION_FILE = "checkpoints/vgg16-397923af.pth"  # the same, where the reference's metrics.py leaves them
SIZE = "553 MB"
ANSWER_SECONDS = 5  # for the hub to answer at all: left to itself, its client retries for minutes


def stored_weights(named: str | None) -> Path | None:
    """The `named` file, or else one from an earlier download. This never uses the network."""
    if named:
        return Path(named).expanduser()
    from huggingface_hub import try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(REPOSITORY, FILE), str):
        return Path(cached)
    path = Path(torch.hub.get_dir(), TORCHVISION_FILE)
    return path if path.is_file() else None


def fetched_weights(named: str | None) -> Path:
    """As `stored_weights`, but downloaded if there are none."""
    return stored_weights(named) or _download()


def _download() -> Path:
    import huggingface_hub as hub

    verbosity = hub.logging.get_verbosity()
    hub.logging.set_verbosity(logging.CRITICAL)  # it writes to stderr, even under a library call
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(REPOSITORY, FILE), timeout=ANSWER_SECONDS)
        log.info(f"Downloading VGG-16's weights once: {SIZE}, from {REPOSITORY} on Hugging Face.")
        return Path(hub.hf_hub_download(REPOSITORY, FILE, tqdm_class=_bar))  # type: ignore[call-overload]
    except Exception as error:  # the client's HTTP libraries have error classes of their own
        raise UserError(
            f"VGG-16's weights could not be downloaded ({first_line(error)}). Fetch {FILE} of {REPOSITORY} "
            "from Hugging Face on another machine, and name it with --vgg_weights."
        ) from error
    finally:
        hub.logging.set_verbosity(verbosity)


def _bar(total: int | None = None, initial: int = 0, **_: Any) -> Any:
    bar = progress_bar("download", total or 0, unit="B", initial=initial)
    bar.unit_scale = True
    return bar


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
