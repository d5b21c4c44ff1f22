"""report.html: one page, with no other files, that shows what a merge did."""

from training.report.report import BEFORE_VIEWS, REPORT, Report

__all__ = ["BEFORE_VIEWS", "REPORT", "Report"]
