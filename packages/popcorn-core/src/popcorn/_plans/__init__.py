"""Tuning for a workload: note its calls, measure every candidate on them, and pin the winners."""

from popcorn._plans.plan import Plan
from popcorn._plans.tuning import tune
from popcorn._plans.workload import record

__all__ = ["Plan", "record", "tune"]
