"""Kernels that project stored Gaussians and update them with Adam. training/fused_step.py runs them."""

from pathlib import Path

from splatmerge.kernels import adam
from splatmerge.kernels.loader import Module
from splatmerge.kernels.rasterizer.frame import DEFINES

ROW_THREADS = 128
ROWS_PER_BLOCK = 256  # a view touches under half of the rows, so about one pass of the block's threads
DECISION_THREADS = 256
DECISION_BLOCKS = 1024  # at most: each ends in atomics on the same three totals

# Bounds on the logit of the lesser parent's weight. Below, even a far larger partner has faded out;
# above, the greater parent's share of the covariance would be lost to rounding.
MIN_WEIGHT_LOGIT, MAX_WEIGHT_LOGIT = -18.0, 6.0
MIN_SQUARED_AREA = 1e-12  # of a merged Gaussian, relative to its start: rounding must not take it to zero

MOMENTUM_DECAY, SQUARE_DECAY = 0.9, 0.99  # for decisions, which live for a few hundred steps
MAX_LOGIT = 20.0  # a decision this certain cannot get more so in float32
MAX_SHIFT = 1.0  # a Newton step on a sum of sigmoids is safe up to about their width
TINY = 1e-6  # keeps that step defined when every decision is certain

row_kernels = Module(
    Path(__file__).with_name("rows.cu"),
    defines=DEFINES
    | adam.DEFINES
    | {"THREADS": ROW_THREADS, "ROWS_PER_BLOCK": ROWS_PER_BLOCK, "DEPTHS": False, "REGULARISED": False}
    | {"MIN_WEIGHT_LOGIT": MIN_WEIGHT_LOGIT, "MAX_WEIGHT_LOGIT": MAX_WEIGHT_LOGIT},
)
decision_kernels = Module(
    Path(__file__).with_name("decisions.cu"),
    defines={"TILE": DEFINES["TILE"], "THREADS": DECISION_THREADS}
    | {"MOMENTUM_DECAY": MOMENTUM_DECAY, "SQUARE_DECAY": SQUARE_DECAY}
    | {"MAX_LOGIT": MAX_LOGIT, "MAX_SHIFT": MAX_SHIFT, "TINY": TINY},
)
