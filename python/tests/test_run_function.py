"""Checks hvcore.run() on this host. The functions are local, so that they travel by value."""

import inspect
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from launching import HERE, PYTHON, is_running, run

import hvcore
from hvcore.run import RankError
from hvcore.run._call import Outcome, pickled_result
from hvcore.run._decision import Worker
from hvcore.run._job import Ending, Exit
from hvcore.run._layout import lay_out


@pytest.fixture(autouse=True)
def temporary_files_are_removed(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    yield
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("options", [{}, {"use_mpi": True}])
def test_results_come_by_rank(options, capsys):
    offset = 100

    def add(value, factor):
        import numpy

        comm = hvcore.Communicator()
        sys.stdout.write(f"rank {comm.rank} {sys.stdin.read()!r}\n")
        return comm.rank, int(comm.allreduce(numpy.array([value]))[0]) * factor + offset

    assert hvcore.run(add, [3], {"factor": 2}, 2, **options) == [(0, 112), (1, 112)]
    assert "<stdout>:rank 1 ''\n" in capsys.readouterr().out


def test_the_torch_example_trains(monkeypatch):
    monkeypatch.syspath_prepend(HERE / "clusters")
    monkeypatch.syspath_prepend(HERE.parent / "examples")
    import rank_functions

    rank_functions.check_training(hvcore.run(rank_functions.train, num_proc=2), sizes=[2])


def test_a_thread_can_pass_large_values_and_use_modules_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text("def twice(data): return data * 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    import helper

    handler = signal.getsignal(signal.SIGINT)
    data = os.urandom(20 << 20)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(hvcore.run, helper.twice, [data]).result(60) == [data * 2]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("options", [{}, {"use_mpi": True}])
def test_the_exception_of_the_rank_at_fault_arrives(options):
    def train():
        with hvcore.Communicator() as comm:
            if comm.rank == 0:
                comm.barrier()
        {}["no such key"]

    with pytest.raises(RuntimeError) as caught:
        hvcore.run(train, num_proc=2, **options)
    assert caught.value.rank == 1 and isinstance(caught.value.__cause__, KeyError)
    assert 'in train\n    {}["no such key"]' in str(caught.value)


def test_a_death_is_reported_in_place_of_the_errors_that_it_causes():
    def train():
        comm = hvcore.Communicator()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    with pytest.raises(RankError, match=r"rank 1 \(process \d+\) was killed by signal 9") as caught:
        hvcore.run(train, num_proc=2)
    assert caught.value.rank == 1


def test_what_cannot_travel_is_explained():
    class NeedsTwo(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail(make):
        raise make()

    for function, arguments, wanted in [
        (lambda: threading.Lock(), [], "returned a lock that cannot be pickled"),
        (lambda: NeedsTwo(1, 2), [], "result of rank 0 cannot be unpickled"),
        (fail, [lambda: ValueError("held", threading.Lock())], r"ValueError: \('held'"),
        (fail, [lambda: NeedsTwo(1, 2)], "NeedsTwo: 1 and 2"),
        (sys.exit, [0], "status 0 before the function returned"),
    ]:
        with pytest.raises(RankError, match=wanted):
            hvcore.run(function, arguments)
    with pytest.raises(hvcore.UsageError, match=r"cannot be pickled.*lock"):
        hvcore.run(print, [threading.Lock()])


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"hosts": "a", "hostfile": "/dev/null"}, "hostfile"),
        ({"use_gloo": True, "use_mpi": True}, "only one"),
        ({"hosts": "-oProxyCommand=x"}, "neither host:slots"),
        ({"hosts": ["a"]}, "must be text"),
        ({"hosts": "a:1", "num_proc": 2}, "only 1 slots"),
        ({"num_proc": 0}, "not a positive"),
        ({"cooldown_range": [1]}, "two numbers"),
    ],
)
def test_bad_arguments_raise_value_error(options, wanted):
    with pytest.raises(ValueError, match=wanted):
        hvcore.run(print, **options)


def test_survivors_return_their_results():
    def train():
        return os.environ["RANK"] if os.environ["RANK"] != "0" else os._exit(1)

    with pytest.warns(DeprecationWarning, match="use num_proc"):
        assert hvcore.run(train, np=3, min_num_proc=2) == ["1", "2"]


def test_only_the_ranks_that_stayed_have_results():
    def exit_of(number, *history):
        worker = Worker(number, lay_out(["a"])[0], job_hosts=("a",) if number else ())
        return Exit(worker, 0, "", list(history), Outcome(pickled_result(number)))

    exits = [exit_of(0, "member 0 1", "left"), exit_of(1), exit_of(2, "member 0 1", "finished")]
    assert Ending(exits=exits).results(needs_all=False) == [2]


def test_a_failure_that_the_job_has_survived_is_not_blamed():
    def train():
        from hvcore import _horovod as hvd
        from hvcore._horovod import elastic

        @elastic.run
        def steps(state):
            hvd.allgather_object(0)
            if hvd.size() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if hvd.rank() == 1:
                raise KeyError("survived")
            hvd.allgather_object(0)

        hvd.init()
        steps(elastic.ObjectState())

    with pytest.raises(RankError, match=r"(?s)^rank 0 .* signal 9.*gone on.*survived") as caught:
        hvcore.run(train, num_proc=2, min_num_proc=1)
    assert caught.value.rank == 0 and caught.value.__cause__ is None


def test_an_interrupt_ends_the_ranks(tmp_path):
    def wait(caller, file):
        file.write_text(str(os.getpid()))
        os.kill(caller, signal.SIGINT)
        time.sleep(600)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        hvcore.run(wait, [os.getpid(), tmp_path / "pid"])
    signal.signal(signal.SIGINT, previous)
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_the_package_is_still_a_package():
    assert list(inspect.signature(hvcore.run).parameters)[:3] == ["func", "args", "kwargs"]
    assert hvcore.run.main(["--check-build"]) == 0
    assert run(PYTHON, "-m", "hvcore.run", "-np", 1, "echo", "hi").stdout == "[0]<stdout>:hi\n"


def test_in_a_notebook(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    for name in ["IPYTHONDIR", "JUPYTER_RUNTIME_DIR"]:
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel()
    client = manager.blocking_client()
    printed = []

    def execute(code):
        def collect(message):
            printed.append(message["content"].get("text", ""))

        return client.execute_interactive(code, output_hook=collect, timeout=60)["content"]

    try:
        client.wait_for_ready(60)
        execute("import hvcore\ndef divide(x):\n    print('dividing')\n    return 6 // x")
        assert execute("print(hvcore.run(divide, [2], num_proc=2))")["status"] == "ok"
        assert "[1]<stdout>:dividing\n" in "".join(printed) and "[3, 3]\n" in "".join(printed)
        assert "in divide\n    return 6 // x" in execute("hvcore.run(divide, [0])")["evalue"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
