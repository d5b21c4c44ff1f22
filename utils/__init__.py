"""Small leaf helpers, one job per module."""

from splatmerge.aliases import adopt

adopt(__name__)
