"""How far to reduce a model, and by which rule."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from splatmerge.options.option import check_values, option
from splatmerge.utils.errors import UserError

COUNT_OPTIONS = ("keep", "target_points", "max_psnr_drop", "min_psnr")  # each sets the final count
DEFAULT_KEEP = 0.1
MOST_ROUNDS = 5  # ten take longer to set up, and are no better
MOST_ROUNDS_SHARE = 0.5  # of the steps: the result needs the rest to settle

# A merge starts from a converged model and has few steps, so it learns faster than the reference recipe.
MERGE_DEFAULTS: dict[str, Any] = {
    "iterations": 5000,
    "lambda_dssim": 0.4,  # few Gaussians lose structure before they lose colour
    "rms_share": 0.5,  # wins back the PSNR that this costs; more of it would fit passers-by
    "position_lr_init": 1e-4,
    "feature_lr": 0.005,
    "opacity_lr": 0.05,
    "scaling_lr": 0.01,
    "rotation_lr": 0.002,
    "net_lr": 0.003,
    "adam_beta2": 0.99,
    "normal_iter": 0,
    "dist_iter": 0,
}


@dataclass(frozen=True)
class MergeOptions:
    """Merging."""

    keep: tuple[float, ...] | None = option(
        None,
        "share of the Gaussians to end with, as 0.1 (the default) or 10%; several give levels of detail, "
        "each with --iterations steps",
        metavar="F",
        percent=True,
        minimum=0,
        maximum=1,
    )
    max_psnr_drop: float | None = option(
        None,
        "search for the smallest model that loses at most this on the training views",
        metavar="DB",
        minimum=0,
    )
    target_points: int | tuple[int, ...] | None = option(
        None, "number of Gaussians to end with; several give levels of detail", metavar="N", minimum=1
    )
    strategy: str = option(
        "learned",
        "learn weights and decisions; merge in closed form; the same from one look at the model, "
        "as learned does with --iterations 0; only prune; or average random neighbours",
        choices=("learned", "closed_form", "instant", "prune", "legacy"),
        code=True,
    )
    merge_rounds: int = option(
        MOST_ROUNDS,
        "rounds on the way to a target, unless --merge_interval is given; by default 1 to 5, by the steps",
        minimum=1,
    )
    merge_interval: int | None = option(
        None, "steps in a round; without a target, rounds repeat until the last step", minimum=1
    )
    merge_points_num: int | None = option(
        None, "candidate pairs in a round; without a target, rounds repeat until the last step", minimum=1
    )
    merge_penalty: float = option(
        2e-8, "what one Gaussian adds to the loss when there is no target; higher merges more", minimum=0
    )
    densify_interval: int = option(0, "steps of densification after each round", minimum=0)
    optimize_interval: int = option(0, "steps of plain optimisation after each round", minimum=0)
    no_decision_mask: bool = option(False, "merge every chosen pair")
    merge_score: str = option(
        "removal",
        "rank Gaussians by the squared image change on deleting them, or by their squared opacity gradient",
        choices=("removal", "sensitivity"),
        code=True,
    )
    merge_neighbours: int = option(4, "nearest neighbours considered as partners", minimum=1, maximum=16)
    pairing_share: float = option(
        0.5,
        "share of the neighbours, the most alike, that a learned round to a target may pair; "
        "a Gaussian left alone is kept or dropped",
        minimum=0,
        maximum=1,
    )
    merge_weight_lr: float = option(0.03, "learning rate of the merge weights' logits", minimum=0)
    decision_lr: float = option(0.3, "learning rate of the merge-or-keep logits", minimum=0)
    position_lr_by_size: float = option(
        0.018,
        "added to a position's learning rate along each of the Gaussian's axes, times its width there",
        minimum=0,
    )

    min_psnr: float | None = option(
        None,
        "without photos, search for the smallest file that agrees with the input this well",
        metavar="DB",
        minimum=0,
        maximum=55,  # the input's own renders, in 8 bits, are not much closer
    )
    effort: float = option(
        1.0, "multiplies the default --iterations and --pack_iterations", minimum=0.01, maximum=100
    )
    merge_share: float = option(
        MOST_ROUNDS_SHARE,
        "share of the steps that the rounds to a target take; by default 0.2 to 0.5, by the steps",
        minimum=0,
        maximum=1,
    )
    pair_cost: str = option(
        "default",
        "what matches and ranks the pairs: our cost, or a function of yours",
        choices=("default",),
        code=True,
    )
    trace_pairs: int = option(
        0,
        "record the weights and decisions of this many pairs over each learned round, and plot them",
        minimum=0,
        maximum=10_000,
    )

    def __post_init__(self) -> None:
        if self.keep is not None and not isinstance(self.keep, str) and isinstance(self.keep, Iterable):
            object.__setattr__(self, "keep", tuple(self.keep))
        check_values(self, but="strategy")  # a program may add its own to the table
        if len(given := [f"--{name}" for name in COUNT_OPTIONS if getattr(self, name) is not None]) > 1:
            raise UserError(f"{given[0]} and {given[1]} each set the size: give one, not both.")
        if self.keep is not None:
            levels = {*self.keep}
            if not levels or min(levels) <= 0:
                raise UserError("--keep must be above 0: it is the share of the Gaussians that remains.")
            object.__setattr__(self, "keep", tuple(sorted(levels, reverse=True)))
        if isinstance(self.target_points, tuple):
            object.__setattr__(self, "target_points", tuple(sorted({*self.target_points}, reverse=True)))

    @property
    def targets(self) -> tuple[int, ...]:
        """The values of `target_points`, largest first."""
        given = self.target_points or ()
        return given if isinstance(given, tuple) else (given,)

    @property
    def level_count(self) -> int:
        return len(self.keep or self.targets) or 1
