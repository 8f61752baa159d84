"""Runs a collective eagerly, or puts it in a graph such that it holds up no other operation.

TensorFlow may run independent operations in any order, on few threads. One that blocked its thread
could wait for a rank that is blocked in another. So a collective is three operations: one starts
it, a dequeue, which takes no thread, waits for it, and one fetches the result. The two Python ones
count as stateless, or tf.function would chain them all in the order of the program.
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
"""Takes eager tensors on the CPU and a name. Its request yields a tensor, or a sequence."""


def _results_of(request: Request[Any]) -> list[tf.Tensor]:
    found = request.wait()
    return [found] if tf.is_tensor(found) else [tf.convert_to_tensor(each) for each in found]


class _Site:
    """One collective in a graph."""

    def __init__(self, start: Start, name: str, types: Sequence[tf.DType]) -> None:
        self._start = start
        self._name = name
        self._types = types
        self._tickets = itertools.count()
        self._requests: dict[int, Request[Any]] = {}
        with tf.init_scope(), tf.device("/CPU:0"):
            self.finished = tf.queue.FIFOQueue(1 << 20, [tf.int64], shapes=[()])

    def begin(self, _: object, *arrays: Any) -> tuple[np.int32, np.int64]:
        """Returns how many tickets to dequeue, and its own."""
        with tf.device("/CPU:0"):
            inputs = [tf.constant(a, dtype) for a, dtype in zip(arrays, self._types, strict=True)]
        ticket = next(self._tickets)
        request = self._requests[ticket] = self._start(inputs, self._name)
        threading.Thread(target=self._watch, args=[ticket, request], daemon=True).start()
        return np.int32(1), np.int64(ticket)

    def _watch(self, ticket: int, request: Request[Any]) -> None:
        with suppress(Error):  # end() raises it.
            request.wait()
        self.finished.enqueue(ticket)

    def end(self, ticket: int, dequeued: Sequence[int]) -> list[Any]:
        """Returns how many more tickets to dequeue, and the results.

        A run that failed elsewhere has left its ticket behind. Then this blocks, for once.
        """
        request = self._requests.pop(int(ticket))
        self._requests.pop(int(dequeued[0]), None)
        is_behind = dequeued[0] < ticket
        return [np.int32(is_behind), *(each.numpy() for each in _results_of(request))]


def _name_in_graph(collective: str) -> str:
    """The same on every rank, however often each has traced the function."""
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
    label = f"{collective}.{name}" if name else ""
    with tf.device("/CPU:0"):
        if tf.executing_eagerly():
            return _results_of(start([tf.identity(each) for each in inputs], label))
        site = _Site(start, label or _name_in_graph(collective), [each.dtype for each in inputs])
        # Both Python operations lie between operations on the queue, by their data. So they are
        # not folded, merged or pruned, and each run of the graph follows the last.
        arguments = [site.finished.size(), *inputs]
        one, ticket = tf.numpy_function(site.begin, arguments, [tf.int32, tf.int64], False)
        dequeued = site.finished.dequeue_many(tf.ensure_shape(one, []))
        types = [tf.int32, *(each.dtype for each in results)]
        more, *outputs = tf.nest.flatten(
            tf.numpy_function(site.end, [ticket, dequeued], types, False)
        )
        site.finished.dequeue_many(tf.ensure_shape(more, []))
        return [tf.ensure_shape(o, spec.shape) for o, spec in zip(outputs, results, strict=True)]
