"""Reproduce the tables of docs/results.md that have photos. All runs of a scene start from one input model.

Each row is a command with its defaults and the flags that the row names. Finished runs are kept.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

INPUT = "train"
WITHOUT_PHOTOS = "merge --place_cameras"  # it is scored on the test photos afterwards
ROWS = (
    "merge",
    "merge --perceptual",
    "train --target_points 110000",
    "merge --keep 1",
    "merge --lambda_dssim 0.2 --rms_share 0",
    *(f"merge --strategy {strategy}" for strategy in ("closed_form", "prune", "legacy")),
    "merge --keep 0.03",
    *(f"merge --keep 0.03 --strategy {strategy}" for strategy in ("closed_form", "prune")),
    *(
        f"merge --keep 0.03 {part}"
        for part in ("--merge_weight_lr 0", "--no_decision_mask", "--pairing_share 0")
    ),
    "merge --blocks 4",
    "merge --primitive surfel",
    "merge --fit_field --method cat",
    WITHOUT_PHOTOS,
)


def _splatmerge(*arguments: object) -> str:
    command = [sys.executable, "-m", "splatmerge", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(scene: Path, row: str, output: Path, passed_on: Sequence[str]) -> str:
    """Run a row unless it has finished, and return its line of the table."""
    folder, model = (output / scene.name / re.sub(r"[ -]+", "_", name) for name in (row, INPUT))
    flags: list[object] = ["-m", folder, "--resume", "--quiet", *passed_on]
    flags += ["--start_checkpoint", model] * row.startswith("merge")
    flags += ["-s", scene, "--eval"] * (row != WITHOUT_PHOTOS)
    if not (folder / "summary.json").exists():
        _splatmerge(*row.split(), *flags)
    summary = json.loads((folder / "summary.json").read_bytes())
    figures: dict[str, Any] = summary["after"]
    if row == WITHOUT_PHOTOS:
        compared = json.loads(_splatmerge("compare", model, folder, "-s", scene, "--json"))
        figures |= compared[-1]["scores"]["test views"]
    cells = "{points:,} | {bytes:,} | {psnr:.2f} | {ssim:.4f}".format_map(figures)
    lpips = "" if figures.get("lpips") is None else f"{figures['lpips']:.3f}"
    return f"| {scene.name} | `{row}` | {cells} | {lpips} | {summary['steps']:,} | {summary['seconds']:.1f} |"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other flag is passed on to every run.", allow_abbrev=False
    )
    parser.add_argument("scenes", nargs="+", type=Path, help="dataset folders, with distinct names")
    parser.add_argument("--output", type=Path, default=Path("output"), help="gets a folder for each scene")
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run, besides the input")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; with several, times mean nothing")
    options, passed_on = parser.parse_known_args(argv)
    print("| Scene | Command | Gaussians | Bytes | PSNR | SSIM | LPIPS | Steps | Seconds |")
    print("|---|---|" + "--:|" * 7)
    with ThreadPoolExecutor(options.jobs) as pool:
        for rows in ([INPUT], [row for row in ROWS if re.search(options.only, row)]):
            runs = [
                pool.submit(measure, scene, row, options.output, passed_on)
                for scene, row in product(options.scenes, rows)
            ]
            for run in runs:
                print(run.result(), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
