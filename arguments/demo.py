"""Where the demo works."""

from dataclasses import dataclass

from arguments.option import option


@dataclass(frozen=True)
class DemoOptions:
    """Demo."""

    output: str = option(
        "output/demo", "the folder for the scene, both models and the picture", short="-o", metavar="DIR"
    )
