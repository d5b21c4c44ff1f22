"""Hatchling build hook: puts the launcher at the top of the wheel's one package."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddLauncher(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install must run the launcher in place, for it to find the checkout around it.
        if version != "editable":
            for path in Path(self.root, "src", "splatmerge").glob("*.py"):
                build_data["force_include"][str(path)] = path.name  # `sources` adds the prefix
