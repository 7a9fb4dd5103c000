"""Finds, without a GPU, what would break a Triton kernel on one: compile errors, memory limits and 32-bit overflow."""

from anymoe.check.report import Finding, Report
from anymoe.check.runner import run

__all__ = ["Finding", "Report", "run"]
