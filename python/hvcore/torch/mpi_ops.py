"""Exports the collectives and the queries again, for scripts that import them from `mpi_ops`."""

from .._horovod import *  # noqa: F403
from ._async_movement import *  # noqa: F403
from ._async_reductions import *  # noqa: F403
from ._compression import Compression as Compression
from ._differentiable import *  # noqa: F403
from ._handles import *  # noqa: F403
