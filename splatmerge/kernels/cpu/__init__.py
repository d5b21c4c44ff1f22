"""Kernels for CPUs, compiled by Numba. Import them on demand: Numba is slow to load.

They compute on sixteen rows or pixels at once (lanes.py), and run on as many threads as torch uses
(threads.py). Every sum is taken in a fixed order, so that no result depends on the number of threads.
"""
