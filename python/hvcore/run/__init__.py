"""hvrun: starts the ranks of any program."""

import sys

from . import _local, _mpirun
from ._arguments import parse, variables_of
from ._build import describe_build


def main(arguments: list[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    if options.check_build:
        print(describe_build())
        return 0
    variables = variables_of(options)
    try:
        if options.hosts or options.mpi:
            _mpirun.hand_over(options, variables)
        return _local.run(options, variables)
    except OSError as error:
        print(f"hvrun: {error.filename}: {error.strerror}", file=sys.stderr)
        return 127
