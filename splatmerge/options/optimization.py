"""The optimiser and densification, with the reference recipe's defaults."""

from dataclasses import dataclass

from splatmerge.options.option import option
from splatmerge.options.params import Params

SURFACE_LOSSES = ("lambda_normal", "lambda_dist", "depth_ratio")  # a merge takes them over from its input
MAX_RELATIVE_SCALE = 0.1  # the reference's
DEPTH_RATIO = "the depth of surfels, from the expected (0) to the median (1), which suits bounded scenes"


@dataclass(frozen=True)
class OptimizationOptions:
    """Optimisation."""

    iterations: int = option(
        30_000,
        "the last step; a merge counts from 0 again, and by default fits it to the views and the device",
        minimum=0,
    )
    position_lr_init: float = option(
        1.6e-4, "first learning rate of positions, times the scene's extent", minimum=0
    )
    position_lr_final: float = option(
        1.6e-6, "last learning rate of positions, times the scene's extent", minimum=0
    )
    position_lr_max_steps: int = option(30_000, "steps from the first position rate to the last", minimum=1)
    feature_lr: float = option(0.0025, "learning rate of colours", minimum=0)
    opacity_lr: float = option(0.025, "learning rate of opacity logits; 0.05 for surfels", minimum=0)
    scaling_lr: float = option(0.005, "learning rate of log scales", minimum=0)
    rotation_lr: float = option(0.001, "learning rate of quaternions", minimum=0)
    net_lr: float = option(
        0.01,
        "learning rate of a colour field's grid and MLP; surfels train at 0.02, their MLP at a 20th",
        minimum=0,
    )
    net_lr_step: tuple[int, ...] = option(
        (5000, 15_000, 25_000), "steps at which the field's learning rate falls to a third; none for surfels"
    )
    lambda_dssim: float = option(
        0.2,
        "weight of 1 - SSIM in the loss; L1 has the rest. A run that reduces takes 0.4, for surfels 0.2",
        minimum=0,
        maximum=1,
    )
    random_background: bool = option(False, "train over a new random background colour at each step")
    optimizer_type: str = option(
        "default", "sparse_adam updates only the Gaussians in view", choices=("default", "sparse_adam")
    )
    adam_beta2: float = option(
        0.999, "decay of Adam's second moments, for the Gaussians' own values", minimum=0.9, maximum=0.9999
    )
    percent_dense: float = option(
        0.01,
        "Gaussians larger than this share of the scene's extent are split, smaller ones cloned",
        minimum=0,
    )
    densification_interval: int = option(100, "steps between densifications", minimum=1)
    densify_from_iter: int = option(500, "densification starts after this step", minimum=0)
    densify_until_iter: int = option(15_000, "densification ends before this step", minimum=0)
    densify_grad_threshold: float = option(
        2e-4, "mean screen-space gradient at which a Gaussian is densified", minimum=0
    )
    opacity_reset_interval: int = option(3000, "steps between opacity resets", minimum=1)
    position_lr_delay_mult: float = option(0.01, "the reference does not use it either", ignored=True)
    exposure_lr_init: float = option(
        0.01, "first learning rate of exposures; unless given, a merge holds its input's still", minimum=0
    )
    exposure_lr_final: float = option(0.001, "learning rate of exposures at the last step", minimum=0)
    exposure_lr_delay_steps: int = option(0, "steps over which the exposures' rate is eased in", minimum=0)
    exposure_lr_delay_mult: float = option(0.0, "the share of that rate that it starts from", minimum=0)
    depth_l1_weight_init: float = option(
        1.0, "first weight of the L1 loss on --depths; unless given, a merge starts at the last", minimum=0
    )
    depth_l1_weight_final: float = option(0.01, "weight of that loss at the last step", minimum=0)
    loss: str = option(
        "l1_ssim",
        "the reference's loss, or a function of yours from a render and its photo to a scalar",
        choices=("l1_ssim",),
        code=True,
    )
    field_from_iter: int | None = option(
        None,
        "train harmonics until this step, then the field; by default 0, for surfels a third of --iterations",
        minimum=0,
    )
    opacity_cull: float = option(
        0.005,
        "densification drops what is less opaque than this; 0.05 for surfels",
        minimum=1e-6,
        maximum=0.99,
    )
    lambda_normal: float = option(
        0.0,
        "weight of the disagreement between surfels' normals and their depth's; 0.05 for surfels",
        minimum=0,
    )
    lambda_dist: float = option(0.0, "weight of the spread of surfels in depth along a ray", minimum=0)
    normal_iter: int = option(7000, "the normal loss starts after this step", minimum=0)
    dist_iter: int = option(3000, "the distortion loss starts after this step", minimum=0)
    depth_ratio: float = option(0.0, DEPTH_RATIO, minimum=0, maximum=1)
    scale_cull: float = option(
        MAX_RELATIVE_SCALE,
        "after the first opacity reset, densification drops what is larger than this share of the scene's "
        "extent; 0 drops none, and is the default for surfels",
        minimum=0,
    )
    rms_share: float = option(
        0.0,
        "share of L1's weight in the loss that goes to the root-mean-square error, which PSNR measures. "
        "A run that reduces takes 0.5, for surfels 0",
        minimum=0,
        maximum=1,
    )
    sh_rest_share: float | None = option(
        None,
        "learning rate of the higher SH bands, as a share of --feature_lr; by default 0.05 in the reference "
        "recipe and 0.2 in a merge",
        minimum=0,
    )
    perceptual: bool = option(
        False, "keep the grain of gravel, grass and leaves, for some PSNR and time; needs VGG-16's weights"
    )
    perceptual_weight: float = option(0.3, "weight of that term of the loss", minimum=0)
    perceptual_iterations: int | None = option(
        None,
        "the last steps, which have that term; the default depends on the device. Packing has it throughout",
        minimum=1,
    )
    regulariser: str = option(
        "none",
        "a function of yours from the Gaussians and the step to a scalar, which is added to the loss",
        choices=("none",),
        code=True,
    )
    densify: str = option(
        "default",
        "the recipe's rule for adding and dropping Gaussians, or a function of yours",
        choices=("default",),
        code=True,
    )
    params: Params = option(
        Params(),
        "a value for those of your functions that declare the keyword NAME; it may be repeated",
        metavar="NAME=VALUE",
    )

    @property
    def perceptual_steps(self) -> int:
        return (self.perceptual_iterations or 0) if self.perceptual else 0

    def sh_rest_lr(self, slowdown: float) -> float:
        """With the `slowdown` that holds unless a share is given."""
        return (
            self.feature_lr / slowdown if self.sh_rest_share is None else self.feature_lr * self.sh_rest_share
        )
