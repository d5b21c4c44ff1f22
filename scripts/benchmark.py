"""Time a step, a render, a scoring pass, the KD-tree and a whole merge, beside any installed peers."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from scripts.benchmarks.measure import resized_views
from scripts.benchmarks.neighbours import neighbour_times
from scripts.benchmarks.steps import by_kernel, compare
from scripts.benchmarks.whole_merge import merge_command, scaling
from splatmerge.scene.datasets import load_dataset
from splatmerge.scene.model_io import load_gaussians
from splatmerge.utils.atomic import write_text
from splatmerge.utils.command import run_command
from splatmerge.utils.device import choose_device

STAGES = ("merge", "steps", "peers", "kdtree", "scaling", "kernels")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-s", "--source_path", type=Path, required=True, help="the scene")
    parser.add_argument("-m", "--model_path", type=Path, required=True, help="a model of it")
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=STAGES,
        default=STAGES,
        help="steps also covers the merged model, if made",
    )
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=(512, 1600), help="sides of the square images"
    )
    parser.add_argument("--views", type=int, default=40, help="views to time steps and renders on")
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser


def _measurements(options: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    device = choose_device(options.device)
    yield "device", torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    views = load_dataset(options.source_path, hold_out=True, device=device).train
    models = [load_gaussians(options.model_path).to(device)]
    if "merge" in options.stages:
        with tempfile.TemporaryDirectory() as folder:
            yield "merge", merge_command(options.source_path, options.model_path, Path(folder), device)
            models.append(load_gaussians(Path(folder)).to(device))
    for model in models if {"steps", "peers"} & {*options.stages} else ():
        for size in options.sizes:
            held = resized_views(views, options.views, size, size)
            yield f"{len(model):,} Gaussians at {size}²", compare(model, held, "peers" in options.stages)
    if "kdtree" in options.stages:
        yield f"KD-tree of {len(models[0]):,} points", neighbour_times(models[0].means)
    if "scaling" in options.stages:
        yield "scaling", scaling(models[0], views)
    # Last: the profiler stays attached and slows every launch, which would cost the peers more than us.
    for model in models if "kernels" in options.stages and device.type == "cuda" else ():
        for size in options.sizes:
            held = resized_views(views, options.views, size, size)
            yield f"Kernels of {len(model):,} Gaussians at {size}²", by_kernel(model, held)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{name} ({_text(v)})" if isinstance(v, dict) else f"{name} {_text(v)}"
            for name, v in value.items()
        )
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _run(options: argparse.Namespace) -> int:
    results = {}
    for title, figures in _measurements(options):
        results[title] = figures
        parts = figures.items() if isinstance(figures, dict) else [("name", figures)]
        print(title, *(f"  {name}: {_text(part)}" for name, part in parts), sep="\n", flush=True)
        if options.json:
            write_text(options.json, json.dumps(results, indent=1) + "\n")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    return run_command(lambda: _run(options))


if __name__ == "__main__":
    sys.exit(main())
