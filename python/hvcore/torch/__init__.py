"""Horovod's interface for PyTorch: `import hvcore.torch as hvd`."""

from .._horovod import *  # noqa: F403
from . import compression as compression
from . import elastic as elastic
from . import functions as functions
from . import mpi_ops as mpi_ops
from . import optimizer as optimizer
from . import sync_batch_norm as sync_batch_norm
from ._async_movement import *  # noqa: F403
from ._async_reductions import *  # noqa: F403
from ._compression import Compression as Compression
from ._differentiable import *  # noqa: F403
from ._handles import *  # noqa: F403
from ._optimizer import DistributedOptimizer as DistributedOptimizer
from ._sync_batch_norm import SyncBatchNorm as SyncBatchNorm
from .functions import broadcast_optimizer_state as broadcast_optimizer_state
from .functions import broadcast_parameters as broadcast_parameters
