"""Cameras, datasets, Gaussians and the files that hold them."""

from splatmerge.aliases import adopt

adopt(__name__)
