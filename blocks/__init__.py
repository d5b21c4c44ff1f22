"""Cutting a large scene into blocks, and working on each."""

from splatmerge.aliases import adopt

adopt(__name__)
