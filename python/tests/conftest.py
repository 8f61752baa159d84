import os
import signal

import pytest

pytest.register_assert_rewrite("torch_optimizer_support")

# The tests in ranks/ are collective; test_on_ranks.py runs them on every rank of a job.
collect_ignore = [] if "HVCORE_RANK" in os.environ else ["ranks"]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every rank would compile its framework again.
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, hvrun would ignore it as well.
os.environ.setdefault("HVCORE_TIMEOUT", "60")
os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
os.environ.update(OMPI_MCA_btl="^tcp", OMPI_MCA_oob_tcp_if_include="lo")
