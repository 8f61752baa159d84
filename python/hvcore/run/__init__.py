"""The launcher hvrun, which starts the ranks of any program, and `hvcore.run(function)`."""

import sys
from types import ModuleType

from ._call import RankError
from ._command_line import main
from ._function import run

__all__ = ["RankError", "main", "run"]


class _CallableModule(ModuleType):
    """Lets `hvcore.run` be both this package and its function run()."""

    __call__ = staticmethod(run)
    __wrapped__ = staticmethod(run)  # inspect.signature() and notebooks follow this.


sys.modules[__name__].__class__ = _CallableModule
