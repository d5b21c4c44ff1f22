"""Fitting a model to a format's quantisation and to a byte budget."""

from splatmerge.aliases import adopt

adopt(__name__)
