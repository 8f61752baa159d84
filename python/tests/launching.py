import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
HVRUN = Path(sys.executable).with_name("hvrun")
PYTHON = sys.executable


def run(*command, status=0, **options):
    try:
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=240, **options
        )
    except subprocess.TimeoutExpired as expired:
        # The exception's message leaves the output out.
        for output in filter(None, [expired.stdout, expired.stderr]):
            print(output.decode(errors="replace"))
        raise
    assert done.returncode == status, done.stdout + done.stderr
    return done


def hvrun(ranks, *command, **options):
    return run(HVRUN, "-np", ranks, *command, **options)


def await_true(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
