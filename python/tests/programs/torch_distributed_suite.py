"""Runs the tests of torch.distributed that ship in PyTorch's wheel. It starts the ranks itself.

Many of those tests run only on a backend named gloo, so hvcore can take that name. Other arguments
go to unittest, such as -k PATTERN. The results go to the standard output.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist

# Maps a reason to the tests that Gloo passes and hvcore does not.
EXCLUDED = {
    "It wants the backend's name in DDP's log, where PyTorch writes 'custom' for any plugin.": [
        "test_ddp_logging_data_cpu",
    ],
    "It wants the words of Gloo's error for a timeout.": [
        "test_barrier_timeout_full_group",
        "test_barrier_timeout_group",
        "test_monitored_barrier_failure_order",
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_rank_0_timeout",
        "test_monitored_barrier_gloo_subgroup",
        "test_monitored_barrier_wait_all_ranks",
    ],
    "It counts Gloo's profiler events. The same test without a profiler is not excluded.": [
        f"test_{call}_{profiler}_profiler"
        for call in ("isend", "send_recv", "send_recv_any_source", "send_recv_with_tag")
        for profiler in ("autograd", "torch")
    ],
}


def register_as_gloo(backend):
    dist.Backend._ensure_backend_registered(backend)
    plugin = dist.Backend._plugins[backend.upper()]
    dist.Backend.register_backend("gloo", plugin.creator_fn, plugin.extended_api, devices=["cpu"])


def import_suite(name, ranks, directory):
    """Imports the suite, which reads its settings at that moment."""
    for folder in ("barrier", "test_dir"):
        Path(directory, folder).mkdir()
    os.environ.update(BACKEND=name, WORLD_SIZE=str(ranks), TEMP_DIR=directory)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    common = importlib.import_module("torch.testing._internal.common_distributed")
    for feature in ("ddp", "subgroup", "plugin"):
        common.DistTestCases.backend_feature[feature].add(name)
    return importlib.import_module("torch.testing._internal.distributed.distributed_test")


def tests_of(suite, backend):
    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # A forked rank need not import PyTorch again, which would take most of the time.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def test_the_chosen_backend_is_in_use(self):
            in_use = dist.group.WORLD._get_backend(torch.device("cpu"))
            self.assertEqual(isinstance(in_use, dist.ProcessGroupGloo), backend == "gloo")

    if backend != "gloo":
        # Otherwise the tests of the collectives would also look for Gloo's profiler events.
        suite.PROFILING_SUPPORTED_BACKENDS.remove("gloo")
        for reason, names in EXCLUDED.items():
            for name in names:
                setattr(Tests, name, unittest.skip(f"Excluded. {reason}")(getattr(Tests, name)))
    return Tests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["hvcore", "gloo"], default="hvcore")
    parser.add_argument("--as-gloo", action="store_true", help="register it under the name gloo")
    parser.add_argument("--ranks", type=int, default=4, help="a few tests need 4, and others 8")
    arguments, for_unittest = parser.parse_known_args()

    torch.set_num_threads(1)
    if arguments.as_gloo:
        register_as_gloo(arguments.backend)
    name = "gloo" if arguments.as_gloo else arguments.backend
    with tempfile.TemporaryDirectory() as directory:
        global Tests  # unittest looks for the tests in this module.
        Tests = tests_of(import_suite(name, arguments.ranks, directory), arguments.backend)
        runner = unittest.TextTestRunner(sys.stdout, descriptions=False, verbosity=2)
        unittest.main(argv=[sys.argv[0], *for_unittest], testRunner=runner)


if __name__ == "__main__":
    main()
