"""Measurements of splatmerge, alone and beside other implementations."""
