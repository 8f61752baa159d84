"""Batch normalization over the batches of all ranks. Importing this module imports `tf.keras`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import save_context

from .._errors import UsageError
from .._horovod.ops import Sum
from .._horovod.world import stays_alone
from ._collectives import grouped_allreduce

__all__ = ["SyncBatchNormalization"]

_IS_KERAS_2 = issubclass(tf.keras.layers.Layer, tf.Module)


def _sum_over_ranks(*tensors: tf.Tensor) -> list[tf.Tensor]:
    # Keras numbers its layers by what a rank has built before, so their names may differ by rank.
    return grouped_allreduce(tensors, op=Sum, name="hvcore.batch_norm", ignore_name_scope=True)


def _moments_over_ranks(
    inputs: tf.Tensor, axes: Sequence[int], mask: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the mean and the variance of all ranks' inputs, with `axes` kept as dimensions of 1.

    The variance is summed around the mean in a second pass, so that a large mean cannot cancel it.
    """

    def own_sum(values: tf.Tensor) -> tf.Tensor:
        if mask is not None:
            values = tf.where(tf.cast(mask, tf.bool)[..., None], values, tf.zeros_like(values))
        return tf.reduce_sum(values, axes, keepdims=True)

    if mask is None:
        own_count = tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes))
    else:
        own_count = own_sum(tf.ones_like(inputs, tf.int64))
    total, count = _sum_over_ranks(own_sum(inputs), own_count)
    count = tf.cast(tf.maximum(count, 1), inputs.dtype)
    mean = total / count
    # Without a mask, Keras's own layer stops this gradient too. It affects higher derivatives.
    center = tf.stop_gradient(mean) if mask is None else mean
    [squares] = _sum_over_ranks(own_sum(tf.square(inputs - center)))
    return mean, squares / count


@tf.keras.utils.register_keras_serializable("hvcore")
class SyncBatchNormalization(tf.keras.layers.BatchNormalization):
    """Keras's `BatchNormalization`, with the statistics of all ranks' batches while it trains.

    The batches may differ in size, and may be empty. Every rank must call its layers of this class
    in the same order. The keyword arguments are those of `BatchNormalization`.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused:
            raise UsageError("SyncBatchNormalization cannot be fused; pass fused=False")
        if kwargs.get("virtual_batch_size") is not None:
            raise UsageError("SyncBatchNormalization does not take virtual_batch_size")
        if _IS_KERAS_2:
            kwargs["fused"] = False
        elif tf.keras.backend.backend() != "tensorflow":
            raise UsageError("SyncBatchNormalization needs KERAS_BACKEND=tensorflow")
        super().__init__(**kwargs)
        self.supports_jit = False

    def _moments(self, inputs: tf.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A SavedModel cannot hold a collective. Keras makes the layer anew when it loads one.
        if save_context.in_save_context() or stays_alone():
            return super()._moments(inputs, *args, **kwargs)
        moments = self._moments_for_keras_2 if _IS_KERAS_2 else self._moments_for_keras_3
        return moments(inputs, *args, **kwargs)

    def _moments_for_keras_2(
        self, inputs: tf.Tensor, reduction_axes: Sequence[int], keep_dims: bool, mask: Any = None
    ) -> list[tf.Tensor]:
        moments = _moments_over_ranks(inputs, reduction_axes, mask)
        return [each if keep_dims else tf.squeeze(each, reduction_axes) for each in moments]

    def _moments_for_keras_3(self, inputs: tf.Tensor, mask: Any) -> list[tf.Tensor]:
        return self._moments_for_keras_2(inputs, self._reduction_axes, False, mask)
