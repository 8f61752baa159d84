"""Horovod's interface for TensorFlow 2: `import hvcore.tensorflow as hvd`."""

from .._horovod import *  # noqa: F403
from ._collectives import *  # noqa: F403
from ._training import DistributedGradientTape as DistributedGradientTape
from ._training import broadcast_variables as broadcast_variables
