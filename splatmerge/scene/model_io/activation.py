"""Telling from a PLY's values whether its opacities and scales are activated, or logits and logs as usual."""

import math

import numpy as np
import scipy

OPACITY_SLACK = 1e-3  # quantised opacities may overshoot [0,1] by a rounding error
MIN_ROWS = 50  # fewer logits may all lie within [0,1] by chance
MIN_SPREAD = 0.25  # logits that all began at one value in [0,1] stay closer than this for a few steps
NEARLY_OPAQUE = 0.9  # and no trainer begins them this high
MAX_MEDIAN_LOGIT = 20  # float32's sigmoid has reached 1 by here, so training takes no logit much further
MIN_LEVELS = 10  # distinct values of a percentage or a byte; logits that stand for "opaque" have one or two
LIKELY_LEAD = 0.3  # that each other sign of sizes is worth, in the mean log of a size over its spacing
SMALL_LOG = 0.25  # logs from 0 to this would make every axis of every Gaussian about one unit long
MAX_OVERLAP = 10  # a typical Gaussian is within this factor of its distance from the next
SIZE_SPREAD = 2  # of a trained model's sizes, a tenth lie this factor above the median, and a tenth below


def all_fractions(values: np.ndarray) -> bool:
    """Whether there are enough `values` [N] to tell, and they all lie within [0,1]."""
    values = values[~np.isnan(values)]
    return len(values) >= MIN_ROWS and bool(values.min() >= 0 and values.max() <= 1)


def full_opacity(values: np.ndarray) -> int | None:
    """The value that means "opaque" among stored opacities [N]: 1, 100 or 255. None if they are logits."""
    values = values[~np.isnan(values)]
    if all_fractions(values):
        high = values.max() > NEARLY_OPAQUE and values.min() < 1  # all at 1 may be either
        return 1 if high or np.ptp(values) > MIN_SPREAD else None
    large = len(values) and values.min() >= 0 and np.median(values) > MAX_MEDIAN_LOGIT
    if large and len(np.unique(values)) >= MIN_LEVELS:
        return next((full for full in (100, 255) if values.max() <= full), None)
    return None


def are_sizes(scales: np.ndarray, means: np.ndarray, count: int, likely: bool) -> bool:
    """Whether `scales` [N,3] are sizes and not their logs, in a sample at `means` [N,3] of `count` rows.

    In a small unit logs are all positive too, so the two readings are held against the Gaussians' spacing.
    Sizes need a clear lead, unless something else in the file makes them `likely`.
    """
    usable = np.isfinite(scales).all(axis=1) & np.isfinite(means).all(axis=1) & scales.any(axis=1)
    if not usable.any() or scales[usable].min() < 0:
        return False
    places, firsts = np.unique(means[usable].astype(np.float64), axis=0, return_index=True)
    if len(places) < MIN_ROWS:
        return likely
    longest = scales[usable][firsts].max(axis=1).astype(np.float64)
    gaps = scipy.spatial.KDTree(places).query(places, k=2)[0][:, 1] * (len(scales) / count) ** (1 / 3)
    as_logs, as_sizes = longest - np.log(gaps), np.log(longest / gaps)  # each a log of size ÷ spacing
    lead = np.abs(as_logs).mean() - np.abs(as_sizes).mean()
    low, median, high = np.quantile(longest, (0.1, 0.5, 0.9))
    varied = SIZE_SPREAD * low < median < high / SIZE_SPREAD  # logs that crowd against zero would cross it
    small = median < SMALL_LOG
    if likely or varied:
        return bool((likely and small) or lead + LIKELY_LEAD * likely + LIKELY_LEAD * varied > 0)
    overlap = math.log(MAX_OVERLAP / 2 if small else MAX_OVERLAP)
    return bool(lead > 0 and abs(np.median(as_sizes)) < overlap < as_logs.mean())
