"""Grades and times inside a running job: on first use, and for `validate=` and `bench=`."""

from popcorn.bench._live.measuring import measure_call

__all__ = ["measure_call"]
