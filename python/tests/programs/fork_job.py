"""Runs a program in several processes, which share the import of a slow framework.

usage: fork_job.py PROCESSES MODULES PROGRAM [ARGUMENT...]

PROCESSES is a JSON list of each one's variables, which include its NAME and may include its
TEST_HOST. A process writes to NAME.output, and its exit status goes to NAME.status.
"""

import ctypes
import importlib
import json
import os
import runpy
import signal
import sys
from pathlib import Path

_, processes, modules, *sys.argv = sys.argv
for module in modules.split():
    importlib.import_module(module)


def run_and_exit(variables):
    signal.alarm(200)
    os.environ.update(variables)
    output = os.open(f"{variables['NAME']}.output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if "TEST_HOST" in variables:
        with Path("/run/netns", variables["TEST_HOST"]).open() as host:
            assert ctypes.CDLL(None).setns(host.fileno(), 0) == 0
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


names = {}
for variables in json.loads(processes):
    pid = os.fork()
    if pid == 0:
        run_and_exit(variables)
    names[pid] = variables["NAME"]
while names:
    pid, status = os.wait()
    Path(f"{names.pop(pid)}.status").write_text(str(os.waitstatus_to_exitcode(status)))
