"""VGG-16's weights, and whether LPIPS is measured with them."""

from dataclasses import dataclass

from splatmerge.options.option import option

WEIGHTS_HELP = "VGG-16's weights as .safetensors or .pth, in place of the download from Hugging Face"


@dataclass(frozen=True)
class VggOptions:
    """LPIPS, and the network that it shares with --perceptual."""

    lpips: bool | None = option(
        None, "measure LPIPS; by default a CPU does so only with --perceptual, or to compare with photos"
    )
    vgg_weights: str | None = option(None, WEIGHTS_HELP, metavar="FILE")
