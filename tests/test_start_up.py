"""Help, `info` and conversions do not load the libraries that are slow to import."""

import subprocess
import sys

from splatmerge.scene.model_io import FORMATS, save_gaussians
from tests.scenes import random_gaussians

SLOW = {"torch", "numba", "scipy.special", "scipy.spatial", "matplotlib", "tqdm", "PIL.TiffImagePlugin"}
PROGRAM = """
import sys
from splatmerge.__main__ import main
for line in sys.argv[1:]:
    assert main(line.split()) == 0, line
print(*sys.modules)
"""


def loaded(folder, *lines):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *lines], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return SLOW & {*done.stdout.split()}


def test_only_a_palette_loads_a_slow_library(tmp_path):
    save_gaussians(random_gaussians(300, sh_degree=1), tmp_path / "model.ply")
    lines = ["export model.ply cut.ply --sphere 0 0 0 1000 --axes x,-y,-z --translate 1 2 3"]
    for name in [*(f"out.{suffix}" for suffix in FORMATS), "streamed/lod-meta.json"]:
        degree = 0 if name.endswith(("sog", "json")) else 1
        lines += [f"export model.ply {name} --sh_degree {degree}", f"info {name}"]
    assert loaded(tmp_path, *lines) == set()
    assert "torch" in loaded(tmp_path, "export model.ply palette.sog")
    assert loaded(tmp_path, "export palette.sog back.ply") == set()
