"""run() and run_elastic(), which check their arguments and start a job."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, TypeVar

from pyspark import RDD, SparkContext

from .._cluster import check_counts
from .._cluster.variables import user_variables
from .._errors import UsageError
from ..run._call import pack_call
from ..run._environment import seconds_in
from ..run._function import unless_renamed
from ..run._limits import Limits
from ..run._output import Console, text_writer
from ._launch import Launch
from ._rows import call_with_rows

Result = TypeVar("Result")


def run(
    fn: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, object] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | os.PathLike[str] | None = None,
    *,
    data: Any = None,
) -> list[Result]:
    """Calls `fn(*args, **kwargs)` on `num_proc` ranks, and returns the results by rank.

    Each rank runs in a task of Spark. If `data` is a DataFrame or an RDD, each rank gets the list
    of the rows in one partition, before `args`. docs/python-spark.md describes the parameters.
    Raises RankError if the job fails, and TimeoutError if Spark does not start all tasks in time.
    """
    check_counts(num_proc=num_proc)
    if use_mpi:
        raise UsageError("Spark starts the ranks, so they cannot use MPI; leave out use_mpi")
    call = pack_call(fn if data is None else functools.partial(call_with_rows, fn), args, kwargs)
    variables = ({"HOROVOD_CONTROLLER": "gloo"} if use_gloo else {}) | user_variables(env, nics)
    console = _console(stdout, stderr, prefix_output_with_timestamp)
    rdd = _empty_partitions(num_proc) if data is None else _partitions_of(data, num_proc)
    return Launch(rdd, None, variables, console, bool(verbose)).results(
        call,
        executable=None if executable is None else os.fspath(executable),
        passes_rows=data is not None,
        start_timeout=_seconds(start_timeout, "HOROVOD_SPARK_START_TIMEOUT"),
    )


def run_elastic(
    fn: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, object] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Does what run() does in an elastic job, and returns the results of its final ranks.

    It submits `max_num_proc` tasks, and begins once `num_proc` of them run. A rank that fails
    fails its task, and Spark's next attempt at that task joins the job.
    """
    min_num_proc = unless_renamed(min_np, "min_np", min_num_proc, "min_num_proc")
    max_num_proc = unless_renamed(max_np, "max_np", max_num_proc, "max_num_proc")
    check_counts(num_proc=num_proc, min_num_proc=min_num_proc, max_num_proc=max_num_proc)
    call = pack_call(fn, args, kwargs)
    if num_proc is None:
        num_proc = max(_active_context().defaultParallelism, min_num_proc or 1)
        num_proc = min(num_proc, max_num_proc or num_proc)
    timeout = _seconds(elastic_timeout, "HOROVOD_ELASTIC_TIMEOUT")
    maximum = max_num_proc or num_proc
    limits = Limits(num_proc, min_num_proc or num_proc, maximum, timeout, reset_limit)
    variables = user_variables(env, nics)
    console = _console(stdout, stderr, prefix_output_with_timestamp)
    return Launch(_empty_partitions(maximum), limits, variables, console, bool(verbose)).results(
        call,
        executable=None,
        passes_rows=False,
        start_timeout=_seconds(start_timeout, "HOROVOD_SPARK_START_TIMEOUT"),
    )


def _active_context() -> SparkContext:
    if SparkContext._active_spark_context is None:
        raise UsageError(
            "there is no active SparkContext; make a SparkSession first, and not one of Spark "
            "Connect, which cannot run such tasks"
        )
    return SparkContext._active_spark_context


def _empty_partitions(count: int | None) -> "RDD[Any]":
    context = _active_context()
    return context.parallelize([], count or context.defaultParallelism)


def _partitions_of(data: Any, count: int | None) -> "RDD[Any]":
    """Returns the rows of a DataFrame or an RDD, in `count` partitions if that is given."""
    _active_context()
    rdd = getattr(data, "rdd", data)
    if not isinstance(rdd, RDD):
        raise UsageError(f"data must be a DataFrame or an RDD, not {type(data).__name__}")
    if count not in (None, rdd.getNumPartitions()) and rdd is not data:
        rdd = data.repartition(count).rdd  # This is faster and more even than an RDD's method.
    if count not in (None, rdd.getNumPartitions()):  # Spark may optimize an empty DataFrame away.
        rdd = rdd.repartition(count)
    if rdd.getNumPartitions() == 0:
        raise UsageError("data has no partitions")
    return rdd


def _console(stdout: IO[str] | None, stderr: IO[str] | None, timestamps: bool) -> Console:
    return Console(timestamps, text_writer(stdout or sys.stdout, stderr or sys.stderr))


def _seconds(given: float | None, variable: str) -> float:
    """Returns a time limit, which is the one `given`, that of the variable, or ten minutes."""
    text = os.environ.get(variable) or "600"
    seconds = seconds_in(text) if given is None else given
    if seconds is None or not seconds > 0:
        what = f"{variable} is {text!r}" if given is None else f"a timeout is {given}"
        raise UsageError(f"{what}, but must be a positive number of seconds")
    return min(seconds, threading.TIMEOUT_MAX)
