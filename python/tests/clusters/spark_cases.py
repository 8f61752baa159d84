"""Runs jobs on a cluster of Spark, whose two hosts have room for two tasks each."""

import io
import json
import os
import re
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pyspark
import pytest
import rank_functions as ranks
from hosts import H0, H1, examples_in
from launching import await_true
from pyspark.sql import SparkSession

import hvcore.spark
from hvcore.run import RankError
from hvcore.spark._link import Link
from hvcore.spark._tasks import Tasks

# Spark's master and workers run inside the driver's JVM, which saves starting three more. The
# workers start the executors through this script, which moves the second to the other host.
JAVA = f"""#!/bin/sh
case "$*" in *" --executor-id 1 "*)
  exec ip netns exec h1 unshare --uts sh -c 'hostname h1 && exec java "$@" --hostname {H1}' - "$@"
esac
exec java "$@"
"""
QUICK_JVM = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
# Java searches all jars for every class, so leaving out the large and unused ones saves time.
UNUSED_JARS = "hive|kubernetes|datanucleus|derby|breeze|spire|spark-(hive|kube|mllib|yarn|conn)"


def make_spark_home(home):
    """Leaves out the zipped pyspark, which every Python process would compile again."""
    installed = Path(pyspark.__file__).parent
    shutil.copytree(installed / "bin", home / "bin")
    (home / "jars").mkdir()
    for jar in (installed / "jars").iterdir():
        if not re.match(UNUSED_JARS, jar.name):
            (home / "jars" / jar.name).symlink_to(jar)
    (home / "bin/java").write_text(JAVA)
    (home / "bin/java").chmod(0o755)
    gpus = {"id": {"componentName": "spark.worker", "resourceName": "gpu"}, "addresses": ["4", "5"]}
    (home / "gpus.json").write_text(json.dumps([gpus]))


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    home = tmp_path_factory.mktemp("spark")
    make_spark_home(home)
    os.environ.update(SPARK_HOME=str(home), PYSPARK_PYTHON=sys.executable)
    os.environ["JAVA_TOOL_OPTIONS"] = f"{QUICK_JVM} -Djava.io.tmpdir={home}"
    settings = {
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.executorEnv.JAVA_HOME": str(home),
        "spark.worker.resourcesFile": str(home / "gpus.json"),
        "spark.worker.resource.gpu.amount": 2,
        "spark.executor.resource.gpu.amount": 2,
        "spark.task.resource.gpu.amount": 1,
        "spark.task.maxFailures": 2,
        "spark.sql.warehouse.dir": str(home / "warehouse"),
    }
    builder = SparkSession.builder.master("local-cluster[2,2,1024]").config(map=settings)
    with builder.getOrCreate() as session:
        yield session


@pytest.fixture
def nothing_is_left(spark):
    yield
    await_true(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())
    await_true(lambda: not any(map(is_rank, Path("/proc").glob("[0-9]*"))))


def is_rank(process):
    try:
        return b"hvcore.run._rank" in (process / "cmdline").read_bytes()
    except OSError:
        return False


def test_without_a_context():
    with pytest.raises(ValueError, match="no active SparkContext"):
        hvcore.spark.run(ranks.describe)


@pytest.mark.usefixtures("nothing_is_left")
class TestOnTheCluster:
    @pytest.mark.parametrize(
        ("function", "options", "message"),
        [
            ("run", {"num_proc": 0}, "num_proc is 0"),
            ("run", {"use_mpi": True}, "cannot use MPI"),
            ("run", {"start_timeout": -1}, "positive number of seconds"),
            ("run", {"data": [1, 2]}, "DataFrame or an RDD, not list"),
            ("run", {"args": [threading.Lock()]}, "cannot be pickled"),
            ("run_elastic", {"num_proc": 2, "min_num_proc": 3}, "the minimum is 3"),
            ("run_elastic", {"num_proc": 2, "max_num_proc": 1}, "the maximum is 1"),
        ],
    )
    def test_bad_arguments(self, function, options, message):
        with pytest.raises(ValueError, match=message):
            getattr(hvcore.spark, function)(ranks.describe, **options)

    def test_a_job_on_two_hosts(self):
        def work(greeting, *, to):
            from hvcore.spark.task import get_available_devices

            print(greeting, to, os.environ["SEED"])
            print("a warning", file=sys.stderr)
            return *ranks.describe(), *get_available_devices()

        out, err = io.StringIO(), io.StringIO()
        options = {"env": {"SEED": 7, "HVCORE_SIZE": 1}, "stdout": out, "stderr": err}
        results = hvcore.spark.run(work, ["hello"], {"to": "all"}, 4, nics={"eth0"}, **options)
        hosts, numbers, local_ranks, addresses, gpus = zip(*results, strict=True)
        assert (numbers, local_ranks) == ((0, 1, 2, 3), (0, 1, 0, 1))
        assert set(zip(hosts, addresses, strict=True)) == {("h0", H0), ("h1", H1)}
        assert sorted(gpus[:2]) == sorted(gpus[2:]) == ["4", "5"]
        lines = sorted(out.getvalue().splitlines())
        assert lines == [f"[{rank}]<stdout>:hello all 7" for rank in range(4)]
        assert "[3]<stderr>:a warning\n" in err.getvalue()

    def test_a_task_with_another_key_is_turned_away(self, spark):
        served = []
        with closing(Tasks(spark.sparkContext, lambda _, *hello: served.append(hello))) as tasks:
            for key, is_known in [(b"another", False), (tasks.key, True)]:
                with closing(Link(socket.create_connection(tasks.address))) as link:
                    assert link.authenticate(key, is_driver=False) == is_known
                    link.send(key, None)
                    assert list(link) == []
        assert served == [(tasks.key, None)]

    def test_training(self):
        ranks.check_training(hvcore.spark.run(ranks.train, num_proc=2), sizes=[2])

    def test_an_exception(self):
        with pytest.raises(RankError, match=r"(?s)rank 1.*in raise_an_error.*no such") as caught:
            hvcore.spark.run(ranks.fail_on_rank_1, [ranks.raise_an_error], num_proc=2)
        assert isinstance(caught.value.__cause__, KeyError)

    def test_a_task_that_is_lost_before_the_ranks_meet(self):
        def work():
            if os.environ["RANK"] == "1":
                os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()

        with pytest.raises(RankError, match=r"rank 1 on 10.0.0.\d was lost with its task"):
            hvcore.spark.run(work, num_proc=2)

    def test_a_missing_interpreter(self):
        with pytest.raises(RankError, match=r"could not be started .*/no/python"):
            hvcore.spark.run(ranks.describe, num_proc=1, executable="/no/python")

    def test_a_job_that_does_not_fit(self):
        with pytest.raises(TimeoutError, match=r"only \d of 5 tasks"):
            hvcore.spark.run(ranks.describe, num_proc=5, start_timeout=1)

    def test_data_that_cannot_be_computed(self, spark):
        data = spark.sparkContext.parallelize([0], 1).map(lambda row: 1 / row)
        with pytest.raises(RankError, match="ZeroDivisionError"):
            hvcore.spark.run(len, data=data)

    def test_the_examples_in_the_manual(self):
        names = {}
        first, from_a_data_frame = examples_in("python-spark.md")[:2]
        exec(first, names)
        assert names["results"] == [3.0, 3.0]
        exec(from_a_data_frame, names)
        assert names["weights"][0] == pytest.approx([3, 1], abs=1e-3)
        assert (names["weights"][0] == names["weights"][1]).all()

    def test_an_empty_data_frame_still_gives_all_ranks(self, spark):
        assert hvcore.spark.run(len, num_proc=2, data=spark.range(5).where("1 = 0")) == [0, 0]

    def test_a_job_does_not_wait_for_a_task_that_has_ended_well(self):
        def after_step(_):
            if ranks.hvd.rank() == 1:
                ranks.elastic.request_leave()

        with pytest.raises(RankError, match=r"needs 2 slots and has 1$"):
            hvcore.spark.run_elastic(ranks.step_until, [lambda _: False, after_step], num_proc=2)

    @pytest.mark.parametrize("delay", [0, 1])
    def test_ranks_that_stop_early_may_return_at_any_time(self, delay):
        def work():
            with pytest.raises(KeyError):
                ranks.step_until(lambda _: False, lambda _: ranks.raise_an_error())
            time.sleep(delay * ranks.hvd.rank())
            return ranks.hvd.rank()

        assert hvcore.spark.run_elastic(work, num_proc=2) == [0, 1]

    def test_a_new_attempt_replaces_a_killed_rank(self):
        def after_step(state):
            if state.sizes == [2] and state.step == 3 and ranks.hvd.rank() == 1:
                ranks.die()

        def work():
            sizes = ranks.step_until(lambda sizes: sizes[1:] and sizes[-1] == 2, after_step)
            return sizes, ranks.hvd.rank()

        err = io.StringIO()
        results = hvcore.spark.run_elastic(work, num_proc=2, min_num_proc=1, stderr=err)
        sizes = results[0][0]  # The new attempt may join before the survivor makes a step.
        assert sizes in ([2, 1, 2], [2, 2])
        assert results == [(sizes, 0), (sizes, 1)]
        assert re.search("rank 1 .* killed by signal 9 .* the others go on", err.getvalue())


def test_the_listener_survives_an_error_and_drops_a_silent_peer(spark, monkeypatch):
    errors = [OSError("too many open files")]

    def link_or_fail(connected):
        if errors:
            connected.close()
            raise errors.pop()
        return Link(connected)

    monkeypatch.setattr("hvcore.spark._tasks.Link", link_or_fail)
    monkeypatch.setattr("hvcore.spark._link._AUTHENTICATION_TIMEOUT", 0.1)
    with (
        pytest.warns(UserWarning, match="too many open files"),
        closing(Tasks(spark.sparkContext, print)) as tasks,
        socket.create_connection(tasks.address, 30),
        socket.create_connection(tasks.address, 30) as silent,
        silent.makefile("rb") as received,
    ):
        assert b"CHALLENGE" in received.read()  # This returns once the driver has hung up.
