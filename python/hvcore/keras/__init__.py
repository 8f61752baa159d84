"""Horovod's interface for Keras 3 on TensorFlow: `import hvcore.keras as hvd`."""

from ..tensorflow import *  # noqa: F403
from . import callbacks as callbacks
from ._optimizer import DistributedOptimizer as DistributedOptimizer
