"""The command lines that scripts/timings.py times.

A word that starts with IN/ names an input that inputs.py makes, and one with OUT/ lies in an empty folder.
"""

import sys
from dataclasses import dataclass

from splatmerge.cli import COMMANDS

PEER = "splat-transform"
DEGREES = ("sh0", "sh3")
# Each format's file name, and the flags that make the peer write the version that we do; None if it has none.
FORMATS: dict[str, tuple[str, str | None]] = {
    "ply": ("model.ply", ""),
    "compressed.ply": ("model.compressed.ply", ""),
    "spz": ("model.spz", "--spz-version 3"),
    "sog": ("model.sog", "--sog-version 2"),
    "glb": ("model.glb", ""),
    "splat": ("model.splat", None),
    "streamed": ("streamed/lod-meta.json", "--sog-version 2 --tag-lod 0"),
}
# Runs take few steps: scripts/benchmark.py times the step, and these cases time all that is around it.
FEW = "--iterations 10"
PHOTOS = "-s IN/scene -r 4 --eval"
MERGE = f"merge {PHOTOS} -m OUT/run --start_checkpoint IN/sh3/model.ply --allow_mismatch {FEW}"

Words = tuple[str, ...]


@dataclass(frozen=True)
class Case:
    command: Words
    peer: Words = ()  # the same job by splat-transform
    floor: Words = ()  # the least that the job takes; it may read `command`'s output, and prints its seconds

    @property
    def has_input(self) -> bool:
        return any(word.startswith("IN/") for word in self.command)


def _ours(line: str) -> Words:
    return (sys.executable, "-m", "splatmerge", *line.split())


def _peer(line: str) -> Words:
    return (PEER, "-g", "cpu", "--quiet", *line.split())


def _conversion(degree: str, source: str, target: str) -> Case:
    given, (name, flags) = f"IN/{degree}/{FORMATS[source][0]}", FORMATS[target]
    return Case(
        _ours(f"export {given} OUT/{name}"),
        () if flags is None else _peer(f"{given} {flags} OUT/peer/{name}"),
        (sys.executable, "-m", "scripts.benchmarks.bare_bytes", given, f"OUT/{name}"),
    )


def _library(code: str) -> Case:
    """`code` in a new interpreter, with `model` loaded and the paths `scene` and `out`."""
    start = "import sys, splatmerge as s; _, file, scene, out = sys.argv; model = s.load(file); "
    return Case((sys.executable, "-c", start + code, "IN/sh3/model.ply", "IN/scene", "OUT/model"))


_DATA = "s.load_scene(scene, resolution=4, eval=True)"
_ALL_PHOTOS = (
    "import sys, splatmerge; views = splatmerge.load_scene(sys.argv[1]).train; "
    "[views.image(index) for index in range(len(views.cameras))]"
)

CASES = {
    "help": Case(_ours("--help"), (PEER, "--help")),
    **{f"help {name}": Case(_ours(f"{name} --help")) for name in COMMANDS},
    **{f"info {kind}": Case(_ours(f"info IN/sh3/{name}")) for kind, (name, _) in FORMATS.items()},
    **{f"write {kind} {degree}": _conversion(degree, "ply", kind) for degree in DEGREES for kind in FORMATS},
    **{
        f"read {kind} {degree}": _conversion(degree, kind, "ply")
        for degree in DEGREES
        for kind in FORMATS
        if kind != "ply" and (kind, degree) != ("splat", "sh3")
    },
    "tileset": Case(_ours("export IN/sh3/model.ply OUT/tiles/tileset.json --geo 0 0 0")),
    "compare": Case(_ours("compare IN/sh3/model.ply IN/sh3/model.spz")),
    "render": Case(_ours(f"render -m IN/run {PHOTOS} --skip_train --output_dir OUT/images")),
    "metrics": Case(_ours("metrics -m IN/rendered --skip_lpips")),
    "photos": Case((sys.executable, "-c", _ALL_PHOTOS, "IN/photos")),
    "shrink": Case(_ours("shrink IN/sh3/model.ply OUT/model.sog --keep 0.1 --iterations 0")),
    "report": Case(_ours("shrink IN/sh3/model.ply OUT/model.sog --keep 0.1 --iterations 0 --report")),
    "train": Case(_ours(f"train {PHOTOS} -m OUT/run --start_checkpoint IN/sh3/model.ply {FEW}")),
    "merge": Case(_ours(MERGE)),
    "blocks": Case(_ours(f"{MERGE} --blocks 4")),
    "field": Case(_ours(f"{MERGE} --method add --fit_field --fit_iterations 10")),
    "surfels": Case(_ours(f"{MERGE} --primitive surfel")),
    "library load": _library("pass"),
    "library save": _library("s.save(model, out + '.spz')"),
    "library tensors": _library("s.from_tensors(**s.to_tensors(model))"),
    "library tidy": _library("s.tidy(model, drop_floaters=True)"),
    "library place": _library("s.place(model, upright=True)"),
    "library join": _library("s.join(model, model)"),
    "library render": _library(f"s.render(model, {_DATA}.test.cameras[0])"),
    "library evaluate": _library(f"s.evaluate(model, {_DATA})"),
    "library train": _library(f"s.train({_DATA}, model, iterations=10)"),
    "library merge": _library("s.merge(model, keep=0.1, iterations=0)"),
    "library pack": _library("s.pack(model, format='sog', pack_iterations=0)"),
}
