"""Hatchling build hook: puts src/splatmerge's own files at the top of the wheel's one package."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ASK_COMMIT = "from splatmerge.utils.version import commit; print(commit() or '', end='')"


class AddLauncher(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # the package stays in place, and finds the checkout around it
            return
        for path in Path(self.root, "src", "splatmerge").iterdir():
            if not (path.is_symlink() or path.name == "__pycache__" or Path(self.root, path.name).is_dir()):
                build_data["force_include"][str(path)] = path.name  # `sources` adds the prefix
        self._folder = tempfile.TemporaryDirectory()
        source = Path(self.root, "src")
        if commit := subprocess.check_output([sys.executable, "-Ec", ASK_COMMIT], cwd=source):
            Path(self._folder.name, "COMMIT").write_bytes(commit)
            build_data["force_include"][str(Path(self._folder.name, "COMMIT"))] = "COMMIT"
