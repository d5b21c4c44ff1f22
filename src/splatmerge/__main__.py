"""The `splatmerge` command, which runs the same scripts as a checkout does."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

# Each command's module has `main(argv) -> int`.
COMMANDS = {
    "train": ("train", "train a model from posed photos"),
    "merge": ("train_merge", "make a trained model smaller"),
    "render": ("render", "render a model's views"),
    "rerender": ("render_from_checkpoint", "render and score a run's test views in one go"),
    "metrics": ("metrics", "score rendered views against the photos"),
    "export": ("export", "convert a model to another file format"),
    "view": ("view", "look at a model in a browser"),
    "sweep": ("scripts.sweep", "run a batch of experiments"),
    "demo": ("scripts.demo", "run the whole job on a generated scene"),
}


def _scripts_folder() -> Path:
    """A wheel has the scripts beside this file. An editable install runs it from the checkout's src/."""
    here = Path(__file__).resolve().parent
    return here if (here / "utils").is_dir() else here.parents[1]


def _version() -> str:
    try:
        return importlib.metadata.version("splatmerge")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _parser(folder: Path) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="splatmerge",
        description="Make trained 3D Gaussian Splatting scenes smaller by learned merging.",
        epilog="`splatmerge COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"splatmerge {_version()}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, (module, summary) in COMMANDS.items():
        if folder.joinpath(*module.split(".")).with_suffix(".py").is_file():
            commands.add_parser(name, help=summary)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    folder = _scripts_folder()
    command = _parser(folder).parse_args(arguments[:1] or ["--help"]).command
    # First, so that `scene` and `utils` are ours even when the command is run inside another 3DGS fork.
    sys.path.insert(0, str(folder))
    sys.argv = [f"splatmerge {command}", *arguments[1:]]  # usage lines take their name from here
    return importlib.import_module(COMMANDS[command][0]).main(arguments[1:])


if __name__ == "__main__":
    sys.exit(main())
