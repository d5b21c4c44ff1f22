"""Score the test views that render.py wrote: PSNR, SSIM and LPIPS."""

import sys
from collections.abc import Sequence

from arguments.metrics import MetricsOptions
from arguments.parser import Command, Configuration
from arguments.pipeline import DeviceOptions

COMMAND = Command("metrics", __doc__, (MetricsOptions, DeviceOptions))


def _work(config: Configuration) -> None:
    from training.image_scores import score_models  # here, so that --help does not wait for torch

    score_models(config)


def main(argv: Sequence[str] | None = None) -> int:
    return COMMAND.run(argv, _work)


if __name__ == "__main__":
    sys.exit(main())
