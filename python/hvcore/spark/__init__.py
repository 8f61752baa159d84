"""Runs jobs on Spark's tasks, with the interface of horovod.spark but without its estimators."""

from .._cluster import needing_extra

with needing_extra("spark", module="pyspark"):
    from . import task
    from ._functions import run, run_elastic

__all__ = ["run", "run_elastic", "task"]
