"""Every option once, as typed dataclasses with help. Nothing here imports torch."""

from splatmerge.aliases import adopt

adopt(__name__)
