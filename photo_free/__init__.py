"""Views for a model that has no photos."""

from splatmerge.aliases import adopt

adopt(__name__)
