"""What Keras's adapter needs from TensorFlow. `_on_torch` and `_on_jax` have the same names."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from .. import tensorflow as framework
from ..tensorflow import Compression, broadcast_variables
from ..tensorflow._training import reduce_gradients
from ..tensorflow._variables import is_variable, local_key, unwrapped
from ..tensorflow.compression import as_compressor as check_compression
from ..tensorflow.elastic import run

__all__ = [
    "Compression", "broadcast_variables", "check_compression", "framework", "is_variable",
    "reduce_gradients", "run",
]  # fmt: skip

key = local_key
outside_graph = tf.init_scope
is_eager = tf.executing_eagerly
without_autograph = tf.autograph.experimental.do_not_convert


def new_variable(shape: Any, dtype: Any) -> tf.Variable:
    """Returns a variable of zeros that outlives the graph that is being traced."""
    with tf.init_scope():
        return tf.Variable(tf.zeros(shape, dtype), trainable=False)


def zeros_like(variable: Any) -> tf.Tensor:
    return tf.zeros(variable.shape, variable.dtype)


def to_tensor(value: Any) -> Any:
    return value  # The collectives convert it, and keep IndexedSlices sparse.


def to_dense(value: Any) -> tf.Tensor:
    return tf.convert_to_tensor(value)


def snapshot(variable: Any) -> Any:
    """Returns the present value, which later updates do not change."""
    return tf.identity(unwrapped(variable))


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """Returns a copy of a tensor, a variable or a Python value."""
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


def scaled(gradient: Any, factor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(tf.convert_to_tensor(factor, dtype_hint=tf.float64), gradient.dtype)


def one_or_nan(gradients: list[Any]) -> tf.Tensor:
    """Returns 1 if all gradients are finite, and otherwise NaN."""
    values = [each.values if isinstance(each, tf.IndexedSlices) else each for each in gradients]
    is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in values])
    return tf.where(is_finite, 1.0, np.nan)


def cond(condition: Any, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    tf.cond(condition, if_true, if_false)


def checked(value: Any, condition: Any, message: str) -> Any:
    """Returns `value` in a graph that fails before any use of it if `condition` is false."""
    with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
        return tf.identity(value)


def build_before_first_step(model: Any, then: Callable[[], object]) -> None:
    """Makes the `fit` that has begun create the model's variables and call `then` before a step.

    Callbacks do not see the data, so this intercepts the first call of the training function.
    """
    if model.run_eagerly:
        return
    train_function = model.train_function

    def first_call(iterator: Any) -> Any:
        model.train_function = train_function
        if isinstance(iterator, tf.data.Iterator):
            batch = tf.nest.map_structure(
                lambda spec: None if isinstance(spec, tf.OptionalSpec) else spec,
                iterator.element_spec,
            )
            # Tracing creates and initializes the variables, and runs nothing.
            tf.function(lambda data: model.train_step(data)).get_concrete_function(batch)
            then()
        return train_function(iterator)

    model.train_function = first_call
