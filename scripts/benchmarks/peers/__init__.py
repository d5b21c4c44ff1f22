"""Other rasterisers behind one interface, so that they can be timed on the same model and cameras.

None of them is a dependency: each is imported when it is first used.
"""

from importlib import import_module
from importlib.util import find_spec

from scripts.benchmarks.peers.base import Peer
from scripts.benchmarks.peers.faster_gs import FasterGS, FasterGSFused
from scripts.benchmarks.peers.gsplat import Gsplat
from scripts.benchmarks.peers.reference import Reference, SurfelReference
from splatmerge.rendering.inria import is_drop_in
from splatmerge.scene.primitives import GAUSSIAN, Primitive
from splatmerge.utils.log import log

PEERS: dict[str, type[Peer]] = {
    "Faster-GS": FasterGS,
    "FasterGSFused": FasterGSFused,
    "reference": Reference,
    "gsplat": Gsplat,
    "2DGS": SurfelReference,
}


def installed_peers(primitive: Primitive = GAUSSIAN) -> dict[str, type[Peer]]:
    """The peers that draw `primitive` and whose packages are installed, by name."""
    return {
        name: peer
        for name, peer in PEERS.items()
        if peer.primitive == primitive and all(map(_is_installed, peer.requires))
    }


def _is_installed(module: str) -> bool:
    if not find_spec(module):
        return False
    if drop_in := is_drop_in(import_module(module)):
        log.warning(
            f"{module} is splatmerge's drop-in, so it is not measured. Install the original for that."
        )
    return not drop_in
