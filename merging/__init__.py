"""Reducing a model: scores, pairs, merged Gaussians, decisions, rounds and schedules."""

from splatmerge.aliases import adopt

adopt(__name__)
