"""The one way to score a model, and the check that a model fits its photos."""

from splatmerge.aliases import adopt

adopt(__name__)
