"""Horovod's interface for Keras 2, and for Keras 3 on TensorFlow, PyTorch or JAX.

Use it as `import hvcore.keras as hvd`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ._backend import backend as _backend_module
from ._version import BACKEND as _BACKEND

if _BACKEND == "torch" and not TYPE_CHECKING:
    from ..torch import *  # noqa: F403
elif _BACKEND == "jax" and not TYPE_CHECKING:
    from ..jax import *  # noqa: F403
else:
    from ..tensorflow import *  # noqa: F403

from . import callbacks as callbacks
from ._broadcast import broadcast_global_variables as broadcast_global_variables
from ._collectives import allgather as allgather
from ._collectives import allreduce as allreduce
from ._collectives import broadcast as broadcast
from ._collectives import reducescatter as reducescatter
from ._optimizer import DistributedOptimizer as DistributedOptimizer  # type: ignore[assignment]
from ._optimizer import PartialDistributedOptimizer as PartialDistributedOptimizer
from ._optimizer import load_model as load_model

broadcast_variables = _backend_module.broadcast_variables
# `from . import elastic` would find the framework's module of that name, which is imported above.
elastic = import_module(".elastic", __name__)
