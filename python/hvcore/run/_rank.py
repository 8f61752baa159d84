"""The program of a rank of hvcore.run(), and the command that starts it."""

import os
import pickle
import site
import sys
from pathlib import Path

from ._call import OUTCOME_VARIABLE, evaluate

# The caller's import path comes first in the input, since hvcore itself may lie on it.
_PROGRAM = f"""
import pickle, sys
first, last = pickle.load(sys.stdin.buffer)
sys.path[:] = dict.fromkeys(first + sys.path + last)
from {__name__} import main
main()
"""


def command_and_input(call: bytes, executable: str | None) -> tuple[list[str], bytes]:
    """Returns the command of a rank that makes `call`, and the standard input that it needs."""
    path = [str(Path(entry).absolute()) for entry in sys.path if isinstance(entry, str)]
    if executable in (None, sys.executable):
        paths: tuple[list[str], list[str]] = (path, [])
    else:
        # Another interpreter has its own libraries, and needs only the user's modules.
        own = [sys.prefix, sys.base_prefix, site.getuserbase()]
        paths = ([], [entry for entry in path if not any(map(Path(entry).is_relative_to, own))])
    return [executable or sys.executable, "-c", _PROGRAM], pickle.dumps(paths) + call


def main() -> None:
    destination = Path(os.environ.pop(OUTCOME_VARIABLE))
    outcome = evaluate(sys.stdin.buffer.read())
    if outcome.has_failed:
        print(outcome.traceback, file=sys.stderr)
    unfinished = destination.with_name(f"{destination.name}.part")
    with unfinished.open("wb") as file:
        pickle.dump(outcome, file)
    unfinished.rename(destination)
    sys.exit(1 if outcome.has_failed else 0)
