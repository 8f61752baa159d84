"""The collectives and queries, where Horovod also has them."""

from .._horovod import *  # noqa: F403
from ._differentiable import *  # noqa: F403
from ._handles import *  # noqa: F403
