"""Where a model's colours come from."""

from dataclasses import dataclass

from splatmerge.arguments.option import option
from splatmerge.utils.errors import UserError

METHODS = ("sh", "baseline", "add", "cat")
FIELD_SHAPE = ("method", "max_hashmap", "hybrid_levels", "cat_coarse2fine")  # fixed once a field exists


@dataclass(frozen=True)
class FieldOptions:
    """Colour model."""

    method: str = option(
        "sh",
        "sh stores harmonics with each Gaussian; baseline looks colour up in a hash grid and an MLP; add and "
        "cat also give each Gaussian features. A loaded model keeps its own unless this is given",
        choices=METHODS,
    )
    max_hashmap: int = option(19, "log2 of the most rows in one level of the grid", minimum=3, maximum=24)
    hybrid_levels: int = option(
        3,
        "how many of the grid's 16 levels, from the coarsest, cat's features replace",
        minimum=0,
        maximum=16,
    )
    cat_coarse2fine: bool = option(
        False, "open cat's levels one by one over the first 6000 steps of training"
    )
    fit_field: bool = option(
        False, "first fit a new colour field to the input model's shapes, in place of any colours that it has"
    )
    fit_iterations: int = option(3000, "steps of --fit_field", minimum=1)

    def __post_init__(self) -> None:
        if self.fit_field and self.cat_coarse2fine:
            raise UserError("--fit_field fits all levels at once. Leave out --cat_coarse2fine.")
