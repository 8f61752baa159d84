"""Runs a collective eagerly, or adds it to a graph so that it blocks no other operation.

TensorFlow may run independent operations in any order, on few threads. An operation that blocked
its thread could wait for a rank that is blocked in another one, which would be a deadlock. So a
collective is three operations. The first starts it. The second waits for it by dequeuing from a
queue, which occupies no thread. The third fetches the result. The first and third call Python, and
are declared stateless, because otherwise tf.function would run all collectives in the order of the
program.
"""

import itertools
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from .._errors import Error
from .._request import Request

Start = Callable[[list[tf.Tensor], str], Request[Any]]
"""Starts a call on eager CPU tensors, under a name. Its result is one tensor or several."""


def _results_of(request: Request[Any]) -> list[tf.Tensor]:
    found = request.wait()
    return [found] if tf.is_tensor(found) else [tf.convert_to_tensor(each) for each in found]


class _GraphCollective:
    """One collective in a graph.

    Each run of the graph gets a number, its ticket, which is put in the queue `finished` when that
    run's call has finished.
    """

    def __init__(self, start: Start, name: str, types: Sequence[tf.DType]) -> None:
        self._start = start
        self._name = name
        self._types = types
        self._tickets = itertools.count()
        self._requests: dict[int, Request[Any]] = {}
        with tf.init_scope(), tf.device("/CPU:0"):
            self.finished = tf.queue.FIFOQueue(1 << 20, [tf.int64], shapes=[()])

    def begin(self, _: object, *arrays: Any) -> tuple[np.int32, np.int64]:
        """Starts the call. Returns the number of tickets to dequeue, and this run's ticket."""
        with tf.device("/CPU:0"):
            inputs = [tf.constant(a, dtype) for a, dtype in zip(arrays, self._types, strict=True)]
        ticket = next(self._tickets)
        request = self._requests[ticket] = self._start(inputs, self._name)
        threading.Thread(target=self._watch, args=[ticket, request], daemon=True).start()
        return np.int32(1), np.int64(ticket)

    def _watch(self, ticket: int, request: Request[Any]) -> None:
        with suppress(Error):  # end() raises the error.
            request.wait()
        self.finished.enqueue(ticket)

    def end(self, ticket: int, dequeued: Sequence[int]) -> list[Any]:
        """Returns the number of further tickets to dequeue, followed by the call's results.

        An earlier run that failed in another operation has left its ticket in the queue. This run
        has then dequeued that ticket, so it blocks here for its call and dequeues once more.
        """
        request = self._requests.pop(int(ticket))
        self._requests.pop(int(dequeued[0]), None)
        is_behind = dequeued[0] < ticket
        return [np.int32(is_behind), *(each.numpy() for each in _results_of(request))]


def _name_in_graph(collective: str) -> str:
    """Returns a name that is equal on all ranks, however often each has traced the function."""
    graph = tf.compat.v1.get_default_graph()
    function = re.sub(r"_\d+", "", getattr(graph, "name", ""))
    return f"{function}/{graph.unique_name(collective)}"


def run(
    collective: str,
    name: str | None,
    start: Start,
    inputs: Sequence[tf.Tensor],
    results: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    """Returns the results of the collective that `start` starts, which `results` describes."""
    label = f"{collective}.{name}" if name else ""
    with tf.device("/CPU:0"):
        if tf.executing_eagerly():
            return _results_of(start([tf.identity(each) for each in inputs], label))
        node = _GraphCollective(
            start, label or _name_in_graph(collective), [each.dtype for each in inputs]
        )
        # Data dependencies put each Python operation between two operations on the queue, which
        # are stateful. So TensorFlow cannot fold, merge or prune the Python operations, and it
        # orders each run of the graph after the previous one.
        arguments = [node.finished.size(), *inputs]
        one, ticket = tf.numpy_function(node.begin, arguments, [tf.int32, tf.int64], False)
        dequeued = node.finished.dequeue_many(tf.ensure_shape(one, []))
        types = [tf.int32, *(each.dtype for each in results)]
        more, *outputs = tf.nest.flatten(
            tf.numpy_function(node.end, [ticket, dequeued], types, False)
        )
        node.finished.dequeue_many(tf.ensure_shape(more, []))
        return [tf.ensure_shape(o, spec.shape) for o, spec in zip(outputs, results, strict=True)]
