"""Fetch the PlayCanvas engine, in which a test opens our web formats. Without npm, that test is skipped."""

import shutil
import subprocess
from pathlib import Path

VERSION = "2.24.3"
FOLDER = Path(__file__).resolve().parents[1] / ".venv" / f"playcanvas-{VERSION}"
ENGINE = FOLDER / "node_modules" / "playcanvas" / "build" / "playcanvas.min.mjs"

if __name__ == "__main__" and not ENGINE.is_file():
    if npm := shutil.which("npm"):
        flags = ["--prefix", str(FOLDER), "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run([npm, "install", *flags, f"playcanvas@{VERSION}"])
    if not ENGINE.is_file():
        print("Without npm's playcanvas package, the test of .sog and .glb files in a browser is skipped.")
