"""Time each command and library call from start to exit, on small and large inputs, with peak memory.

A conversion stands beside splat-transform's, if that is on the path, and beside its floor: the time to read
the file and to compress as the output's format does. With the sizes small, tenth and large, the exit status
is 1 if ten times the input costs far more than ten times the work.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

# Nothing here loads torch: a child's peak memory is never reported as less than its parent's.
from scripts.benchmarks.cases import CASES, PEER, Case
from scripts.benchmarks.processes import Cost, Inputs, measured
from splatmerge.utils.atomic import write_text
from splatmerge.utils.command import run_command
from splatmerge.utils.errors import UserError

SHARES = {"small": 0.001, "tenth": 0.1, "large": 1.0}  # of --gaussians and --photos
MAX_GROWTH = 20  # for ten times the input: sorting and a full cache cost something, and a square costs 100
LEAST_WORK = 0.1  # seconds of processor time; start-up varies by nearly this much

Row = dict[str, Cost]  # ours, and perhaps the peer's and the floor


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    parser.add_argument("--list", action="store_true", help="print those cases' commands, and run none")
    parser.add_argument("--sizes", nargs="+", choices=SHARES, default=("small", "large"))
    parser.add_argument("--gaussians", type=int, default=1_000_000, help="in the large model")
    parser.add_argument("--photos", type=int, default=300, help="in the large generated scene")
    parser.add_argument("-m", "--model", type=Path, help="thin or tile this, in place of a generated one")
    parser.add_argument("-s", "--scene", type=Path, help="that model's scene, which is used at every size")
    parser.add_argument("--inputs", type=Path, help="a folder that keeps the inputs for the next run")
    parser.add_argument("--repeats", type=int, default=1, help="the quickest counts; 2 leave out compiling")
    parser.add_argument("--timeout", type=float, default=600, help="seconds, after which a run is ended")
    parser.add_argument("--alone", action="store_true", help=f"leave out {PEER} and the floor")
    parser.add_argument("--checkout", type=Path, help="time the splatmerge in this folder")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser


def growth(small: Cost, tenth: Cost, large: Cost) -> float:
    """How many times the processor time beyond start-up grows with ten times the input."""
    return (large.processor - small.processor) / max(tenth.processor - small.processor, LEAST_WORK)


def _row(case: Case, inputs: Inputs, options: argparse.Namespace) -> Row:
    commands = {"ours": case.command}
    if not options.alone:
        commands |= {"peer": case.peer if shutil.which(PEER) else (), "floor": case.floor}
    runs: dict[str, list[Cost]] = {name: [] for name, command in commands.items() if command}
    for _ in range(options.repeats):  # in turn, so that a busy spell falls on all alike
        with tempfile.TemporaryDirectory(dir=inputs.folder) as folder:
            for name, costs in runs.items():
                if not any(cost.timed_out for cost in costs):
                    arguments = inputs.filled(commands[name], Path(folder))
                    cost, text = measured(
                        arguments, options.timeout, None if name == "floor" else options.checkout
                    )
                    costs.append(replace(cost, wall=float(text)) if name == "floor" else cost)
                if runs["ours"][-1].timed_out:  # the floor needs our output
                    return {"ours": runs["ours"][-1]}
    return {name: min(costs) for name, costs in runs.items()}


def _line(name: str, size: str, row: Row) -> str:
    ours, peer, floor = row["ours"], row.get("peer"), row.get("floor")
    cells = [name, size, str(ours)]
    cells += [str(peer), f"{'>' * peer.timed_out}{peer.wall / ours.wall:.1f}"] if peer else ["", ""]
    cells += [f"{floor.wall:.2f}", f"{ours.wall / floor.wall:.1f}"] if floor else ["", ""]
    return f"| {' | '.join(cells)} |"


def _run(options: argparse.Namespace, folder: Path) -> int:
    cases = {name: case for name, case in CASES.items() if re.search(options.only, name)}
    if not cases:
        raise UserError(f"No case matches {options.only!r}. --list names them.")
    if options.list:
        print(*(f"{name}: {' '.join(case.command)}" for name, case in cases.items()), sep="\n")
        return 0
    print("Times are in seconds: on the wall, and in brackets of the processor. Memory is the peak.\n")
    print(f"| Case | Size | splatmerge | {PEER} | Its time ÷ ours | Floor | Ours ÷ floor |\n{'|---' * 7}|")
    results: dict[str, dict[str, Row]] = {}
    for name, case in cases.items():
        for size in options.sizes if case.has_input else options.sizes[:1]:
            gaussians, photos = (round(SHARES[size] * count) for count in (options.gaussians, options.photos))
            row = _row(case, Inputs(folder, gaussians, photos, options.model, options.scene), options)
            results.setdefault(name, {})[size] = row
            print(_line(name, size, row), flush=True)
            if options.json:
                write_text(options.json, json.dumps(results, indent=1, default=vars) + "\n")
    status = 0
    for name, rows in results.items():
        if rows.keys() == SHARES.keys():
            factor = growth(*(rows[size]["ours"] for size in SHARES))
            steep = factor > MAX_GROWTH or any(row["ours"].timed_out for row in rows.values())
            print(f"{name}: ten times the input costs {factor:.1f} times the work{', too much' * steep}.")
            status |= steep
    return status


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.inputs or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        return run_command(lambda: _run(options, folder))


if __name__ == "__main__":
    sys.exit(main())
