"""Run the standard 13 scenes from a folder that holds Mip-NeRF 360, Tanks and Temples and Deep Blending.

It finds each scene however the archives were unpacked, and writes and runs OUTPUT/sweep.yaml.
Other flags go to the sweep.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from splatmerge.cli import run
from splatmerge.options.stored import read_yaml
from splatmerge.sweeps.sweep_file import PROTOCOLS
from splatmerge.utils.atomic import write_text
from splatmerge.utils.command import run_command
from splatmerge.utils.errors import UserError

PLACES = ("", "*/", "*/*/")  # under the folder: as deep as tandt_db/tandt/truck


def found_scenes(entries: Sequence[dict[str, Any]], data: Path, survey: bool) -> list[dict[str, Any]]:
    """The protocol's `entries` with their paths under `data`. All that is missing is reported at once."""
    scenes, problems = [], []
    for entry in entries:
        name, images = Path(entry["source_path"]).name, "images" if survey else entry.get("images", "images")
        found = [sparse.parent for place in PLACES for sparse in sorted(data.glob(f"{place}{name}/sparse"))]
        if not found:
            problems.append(f"There is no {name}/sparse.")
        elif len({path.resolve() for path in found}) > 1:
            problems.append(f"{name} is both {found[0]} and {found[-1]}.")
        elif not (found[0] / images).is_dir():
            problems.append(f"{found[0]} has no {images}.")
        else:
            scenes.append({"source_path": found[0].relative_to(data).as_posix(), "images": images})
    if problems:
        advice = "Mip-NeRF 360's flowers and treehill come in an archive of their own, 360_extra_scenes.zip."
        raise UserError("\n".join([f"{data} does not hold each of the 13 scenes once.", *problems, advice]))
    return scenes


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="the folder of the datasets")
    parser.add_argument("-o", "--output", type=Path, default=Path("output/standard_13"))
    parser.add_argument(
        "--survey",
        action="store_true",
        help="take full-size photos, reduced to 1600 px, as the 3DGS compression survey asks",
    )
    arguments, others = parser.parse_known_args(argv)
    file = arguments.output / "sweep.yaml"

    def write_sweep() -> None:
        protocol, data = read_yaml(PROTOCOLS / "standard_13.yaml"), arguments.data.expanduser().absolute()
        scenes = found_scenes(protocol["scenes"], data, arguments.survey)
        write_text(file, yaml.safe_dump(protocol | {"data": str(data), "scenes": scenes}, sort_keys=False))

    return run_command(write_sweep) or run("sweep", [str(file), "-o", str(arguments.output), *others])


if __name__ == "__main__":
    sys.exit(main())
