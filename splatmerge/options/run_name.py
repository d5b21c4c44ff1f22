"""Folder names that state a merge's settings, such as garden_ITER_3000_DI_0_OI_0_MI_100_MPN_50000."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from splatmerge.options.merge import COUNT_OPTIONS

ALWAYS = {
    "iterations": "ITER",
    "densify_interval": "DI",
    "optimize_interval": "OI",
    "merge_interval": "MI",
    "merge_points_num": "MPN",
}
SIZES = (*COUNT_OPTIONS, "max_bytes")  # named whenever they are set


def run_suffix(values: Mapping[str, Any], others: Iterable[str] = ()) -> str:
    """What follows a name, from the `values` of all of a merge's options. `others` are to be named too."""
    sizes = [name for name in SIZES if values.get(name) not in (None, ())]
    return suffix_of(values, [*ALWAYS, *sizes, *sorted(set(others) - set(SIZES))])


def suffix_of(values: Mapping[str, Any], names: Iterable[str]) -> str:
    return "".join(
        f"_{ALWAYS.get(name, name.upper())}_{_word(values[name])}" for name in dict.fromkeys(names)
    )


def tagged(values: Mapping[str, Any], given: Collection[str]) -> str:
    """The run folder under --tag_output. The steps, strategy, effort and seed are named if they are given."""
    named = {**values, "iterations": values["iterations"] if "iterations" in given else None}
    return values["model_path"] + run_suffix(named, {"strategy", "effort", "seed"}.intersection(given))


def _word(value: Any) -> str:
    if isinstance(value, tuple):
        return "-".join(map(_word, value))
    if isinstance(value, bool):
        return str(int(value))
    return "auto" if value is None else re.sub(r"[^\w.+-]", "-", str(value))
