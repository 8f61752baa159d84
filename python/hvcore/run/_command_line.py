"""The command hvrun."""

import os
import signal
import sys

from .._errors import UsageError
from ._arguments import parse, variables_of
from ._build import describe_build
from ._discovery import DiscoveryError
from ._launch import Launch
from ._mpirun import mpirun_command
from ._output import Console


def main(arguments: list[str] | None = None) -> int:
    """Runs hvrun with `arguments`, or with the command line, and returns its exit status."""
    options = parse(sys.argv[1:] if arguments is None else arguments)
    if options.check_build:
        print(describe_build())
        return 0
    variables = variables_of(options)
    console = Console(options.prefix_output_with_timestamp)
    try:
        if options.mpi:
            command, environment = mpirun_command(options, variables)
            os.execve(command[0], command, environment)
        ending = Launch(options, variables, console).run(forwards_signals=True)
    except OSError as error:
        console.say(f"{error.filename}: {error.strerror}")
        return 127
    except (DiscoveryError, UsageError) as error:
        console.say(str(error))
        return 1
    except KeyboardInterrupt:  # No rank has started yet.
        return 128 + signal.SIGINT
    for report in ending.reports:
        console.say(report)
    return ending.status
