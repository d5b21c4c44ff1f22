"""The run folder: its lock, logs, checkpoints, summary and report."""

from splatmerge.aliases import adopt

adopt(__name__)
