"""Data-parallel training with TensorFlow: broadcasts variables, and reduces gradients."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from .. import _core
from .._errors import UsageError
from .._horovod.ops import Average
from .._horovod.world import ProcessSet, global_process_set
from ._collectives import Compression, broadcast, grouped_allreduce


def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Gives TensorFlow or Keras variables the values that they have on rank `root_rank`."""
    for each in variables:
        each.assign(broadcast(each, root_rank, process_set=process_set))


class GradientReduction:
    """Reduces a list of gradients, of which some may be None, in one call."""

    def __init__(
        self,
        compression: _core.Compression,
        sparse_as_dense: bool,
        op: int,
        predivide: float,
        process_set: ProcessSet,
    ) -> None:
        if predivide != 1 and (op != Average or not predivide > 0):
            raise UsageError("gradient_predivide_factor must be positive, and needs op=Average")
        self._sparse_as_dense = sparse_as_dense
        self._process_set = process_set
        self._options: dict[str, Any] = {
            "compression": compression,
            "op": op,
            "prescale_factor": 1 / predivide,
            "postscale_factor": predivide,
        }

    def __call__(self, gradients: Sequence[Any]) -> list[Any]:
        if self._process_set.included() is False or self._process_set.size() == 1:
            return list(gradients)
        present = [each for each in gradients if each is not None]
        if self._sparse_as_dense:
            present = [tf.convert_to_tensor(each) for each in present]
        reduced = iter(grouped_allreduce(present, process_set=self._process_set, **self._options))
        return [None if each is None else next(reduced) for each in gradients]


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that `gradient` returns the reduction over all ranks.

    All gradients are reduced in one call, on the CPU. The devices and the groups are ignored.
    """

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: _core.Compression = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self._tape = gradtape
        self._reduce = GradientReduction(
            compression, sparse_as_dense, op, gradient_predivide_factor, process_set
        )

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._tape.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the tape's gradients, reduced over all ranks. Every rank must call this."""
        own = self._tape.gradient(target, sources, *args, **kwargs)
        return tf.nest.pack_sequence_as(own, self._reduce(tf.nest.flatten(own)))
