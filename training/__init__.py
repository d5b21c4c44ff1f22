"""The step, the loop and its plans."""

from splatmerge.aliases import adopt

adopt(__name__)
