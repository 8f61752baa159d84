"""Makes a Keras optimizer data-parallel."""

from typing import Any

import keras

from .. import _core
from .._errors import UsageError
from .._horovod.ops import Average
from .._horovod.world import ProcessSet, global_process_set
from ..tensorflow import Compression
from ..tensorflow._training import GradientReduction


def DistributedOptimizer(
    optimizer: keras.optimizers.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: _core.Compression = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
) -> keras.optimizers.Optimizer:
    """Makes `optimizer` reduce the gradients over all ranks before it applies them, and returns it.

    A saved model holds the plain optimizer. `name`, the devices and the groups are ignored.
    """
    if keras.backend.backend() != "tensorflow":
        raise UsageError(f"Keras runs on {keras.backend.backend()}; hvcore.keras needs tensorflow")
    if backward_passes_per_step != 1:
        raise UsageError("to accumulate, give the optimizer Keras's gradient_accumulation_steps")
    reduce = GradientReduction(
        compression, sparse_as_dense, op, gradient_predivide_factor, process_set
    )
    scales_loss = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if keras.config.dtype_policy().name == "mixed_float16" and not scales_loss:
        # Otherwise compile() would wrap the distributed optimizer in a LossScaleOptimizer. That
        # would see the gradients before their reduction, and ranks would skip different steps.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    plain = type(optimizer)

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        return plain.apply(self, reduce(grads), trainable_variables)

    members = {"apply": apply, "__module__": plain.__module__}
    optimizer.__class__ = type(plain.__name__, (plain,), members)
    return optimizer
