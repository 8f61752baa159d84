"""Runs jobs on a cluster of Ray whose two nodes have two CPUs and two imaginary GPUs each."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import rank_functions as ranks
from hosts import H0, H1, examples_in, start_on
from launching import await_true

# Even with usage statistics off, Ray would ask the metadata services of clouds unless it finds this
# file, and a head from `ray start` would report that they are off.
HOME = Path("/run/ray")
HOME.mkdir()
(HOME / "ray_bootstrap_config.yaml").write_text("{}")
os.environ.update(HOME=str(HOME), RAY_TMPDIR=str(HOME), RAY_USAGE_STATS_ENABLED="0")
os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")

import ray  # noqa: E402
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy  # noqa: E402

from hvcore import UsageError  # noqa: E402
from hvcore.ray import ElasticRayExecutor, RayExecutor, ray_logger  # noqa: E402
from hvcore.ray._groups import Attempts, remove_groups  # noqa: E402
from hvcore.run import RankError  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def cluster():
    node = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 80 << 20}
    head = ray.init("local", include_dashboard=False, _node_ip_address=H0, **node)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in node.items()]
    flags += [f"--address={head.address_info['gcs_address']}", f"--node-ip-address={H1}"]
    flags += ["--include-log-monitor=false", "--block"]
    second = start_on("h1", Path(sys.executable).with_name("ray"), "start", *flags)
    await_true(lambda: len(ray.nodes()) == 2)
    yield
    second.kill()
    second.wait()
    ray.shutdown()


@pytest.fixture(autouse=True)
def nothing_stays_reserved():
    yield
    await_true(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])
    assert groups_in_state("PENDING") == []


@contextmanager
def started(*arguments, settings=None, start=None, **options):
    executor = RayExecutor(settings or RayExecutor.create_settings(), *arguments, **options)
    try:
        executor.start(**start or {})
        yield executor
    finally:
        executor.shutdown()


def occupy(host, cpus):
    group = ray.util.placement_group([{"CPU": cpus, f"node:{host}": 0.001}])
    assert group.wait(60)
    return group


def groups_in_state(state):
    return [each for each in ray.util.placement_group_table().values() if each["state"] == state]


class Discovery:
    def __init__(self, **slots):
        self.slots = slots

    def find_available_hosts_and_slots(self):
        return self.slots


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_workers": 2}, "max_workers needs min_workers"),
        ({"min_workers": 0, "max_workers": 2}, "min_workers is 0"),
        ({"min_workers": 2, "max_workers": 1}, "the maximum is 1"),
        ({"min_workers": 1, "num_workers": 2}, "omit num_workers"),
        ({"min_workers": 1, "cooldown_range": [0, 5]}, "cooldown range"),
        ({"min_workers": 1, "override_discovery": False}, "needs settings.discovery"),
        ({"num_workers": 1.5}, "num_workers is 1.5"),
        ({"num_workers": 1, "cpus_per_worker": 0}, "cpus_per_worker is 0"),
        ({"num_workers": 1, "gpus_per_worker": 1}, "needs use_gpu"),
        ({"num_workers": 1, "use_gpu": True, "gpus_per_worker": 0}, "at least 1"),
        ({"num_workers": 1, "num_hosts": 1}, "exactly one"),
        ({}, "exactly one"),
        ({"num_workers": 1, "settings": RayExecutor.create_settings(nics={"a", "b"})}, "nics"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message), started(**options):
        pass


def test_a_job_that_does_not_fit():
    settings = RayExecutor.create_settings(placement_group_timeout_s=0.3)
    executor = RayExecutor(settings, num_hosts=3)
    with pytest.raises(TimeoutError, match="could not place 3 workers of 1 CPUs"):
        executor.start()
    with pytest.raises(UsageError, match="call start"):
        executor.run(ranks.describe)
    with pytest.raises(TimeoutError, match=r"needs 3 slots .* has 2"):
        RayExecutor(min_workers=3, use_gpu=True, gpus_per_worker=2, elastic_timeout=0.1).start()


def test_no_cpu_is_lost_with_a_group_that_ray_is_still_placing():
    """With Ray's own remove_placement_group, several of these groups would keep their CPUs."""
    for index in range(200):
        group = ray.util.placement_group([{"CPU": 0.01}])
        time.sleep(index * 1e-5)
        remove_groups([group])
    await_true(lambda: ray.available_resources()["CPU"] == 4)


@pytest.mark.parametrize(
    "history",
    [
        # Each entry is a time, and the state and the count of attempts that Ray shows then.
        [(0, "PENDING", 2), (0.5, "PENDING", 3), (0.51, "PREPARED", 3), (0.52, "CREATED", 3)],
        [(0, "PENDING", 2), (0.5, "PENDING", 3), (1, "PREPARED", 3), (1.01, "CREATED", 3)],
        [(0, "PENDING", 2), (0.9, "PENDING", 2), (1, "PENDING", 3), (1.11, "PENDING", 3)],
        [(0, "PENDING", 0), (0.1, "PENDING", 1), (0.9, "PENDING", 1), (1, "CREATED", 2)],
    ],
)
def test_an_attempt_in_progress_is_no_refusal(history):
    attempts, answers = Attempts(), []
    for now, state, count in history:
        # Ray goes on showing the outcome of the previous attempt.
        stats = {"scheduling_state": "NO_RESOURCES", "scheduling_attempt": count}
        answers.append(attempts.have_answer({"state": state, "stats": stats}, now))
    assert answers == [False, False, False, True]


@pytest.mark.parametrize("size", [{"num_workers": 1}, {"min_workers": 1}])
def test_a_second_shutdown_finishes_an_interrupted_one(size):
    executor = RayExecutor(**size)
    executor.start()
    with (
        mock.patch("ray.util.remove_placement_group", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt) as _kept_as_in_a_notebook,
    ):
        executor.shutdown()
    executor.shutdown()
    assert groups_in_state("CREATED") == []


def test_a_static_job_on_two_hosts():
    class Counter:
        def __init__(self, start, step):
            ranks.hvd.init()
            self.value, self.step = start, step

        def advance(self):
            self.value += ranks.total(self.step)
            return self.value

    def own_gpu_is_at_local_rank(_):
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return len(visible) == 2 and [int(visible[ranks.hvd.local_rank()])] == ray.get_gpu_ids()

    start = {"executable_cls": Counter, "executable_args": [100], "executable_kwargs": {"step": 2}}
    start["extra_env_vars"] = {"SEED": 7, "HVCORE_SIZE": 1}
    with started(num_hosts=2, num_workers_per_host=2, use_gpu=True, start=start) as executor:
        hosts, numbers, local_ranks, addresses = zip(*executor.run(ranks.describe), strict=True)
        assert (numbers, local_ranks) == ((0, 1, 2, 3), (0, 1, 0, 1))
        assert set(zip(hosts, addresses, strict=True)) == {("h0", H0), ("h1", H1)}
        assert executor.execute(own_gpu_is_at_local_rank) == [True] * 4
        assert executor.execute(Counter.advance) == [108] * 4
        assert executor.execute_single(lambda each: (each.value, os.environ["SEED"])) == (108, "7")
        assert ray.get(executor.run_remote(ranks.total, kwargs={"value": 3})) == [12] * 4
        with pytest.warns(UserWarning, match="no effect"):
            ray_logger.log({})
        with pytest.raises(UsageError, match="started already"):
            executor.start()

        # The workers outlive an error that holds none of them up.
        with pytest.raises(KeyError, match="in raise_an_error"):
            executor.run(ranks.raise_an_error)
        assert executor.run(ranks.total, [5]) == [20] * 4

        with pytest.raises(KeyError, match=r"(?s)<rank 1>.*in raise_an_error.*no such layer"):
            executor.run(ranks.fail_on_rank_1, [ranks.raise_an_error])
        with pytest.raises(UsageError, match="had failed on rank 1"):
            executor.run(ranks.total)


def test_the_example_in_the_manual_then_training_and_then_a_killed_worker():
    example, last_line, _ = examples_in("python-ray.md")[0].partition("executor.shutdown()")
    names = {}
    exec(example.replace("ray.init()", ""), names)
    assert names["results"] == [3.0, 3.0]
    ranks.check_training(names["executor"].run(ranks.train), sizes=[2])
    with pytest.raises(ray.exceptions.RayActorError):
        names["executor"].run(ranks.fail_on_rank_1, [ranks.die])
    with pytest.raises(UsageError, match="rank 1 was lost"):
        names["executor"].run(ranks.total)
    exec(last_line, names)


def test_in_a_placement_group_a_failure_ends_the_wait_for_any_rank():
    @ray.remote(num_cpus=1)
    def driver():
        executor = RayExecutor(num_workers=2)
        executor.start()
        groups = executor.run(lambda: ray.util.get_current_placement_group().id)
        results = executor.run_remote(ranks.fail_on_rank_1, [ranks.raise_an_error])
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(results[0])
        with pytest.raises(KeyError):
            ray.get(results[1])
        return groups

    group = ray.util.placement_group([{"CPU": 1}] * 4)
    placed = driver.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
    assert ray.get(placed.remote()) == [group.id] * 2
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)


def test_elastic_training_survives_a_killed_worker():
    with started(min_workers=1, cpus_per_worker=2) as executor:  # Each host gets one.
        ranks.check_training(executor.run(ranks.train, [1]), sizes=[2, 1])


def test_an_elastic_executor_holds_its_slots_from_start_to_shutdown():
    with started(min_workers=1, max_workers=2):
        placed = [each["bundles_to_node_id"][0] for each in groups_in_state("CREATED")]
        assert placed == [placed[0]] * 2  # It fills one node before it takes another.
    with started(min_workers=1, max_workers=6):
        # These are what the autoscaler would add nodes for.
        assert [each["bundles"] for each in groups_in_state("PENDING")] == [{0: {"CPU": 1}}] * 2


def test_a_dropped_executor_frees_its_slots():
    RayExecutor(min_workers=4).start()
    await_true(lambda: groups_in_state("CREATED") == [])


def test_a_job_that_cannot_start_does_not_keep_its_slots_from_others():
    first = occupy(H0, 2)
    executor = RayExecutor(min_workers=3, elastic_timeout=60)
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(executor.start)
        await_true(lambda: len(groups_in_state("CREATED")) == 3)
        second = occupy(H1, 1)
        ray.util.remove_placement_group(first)
        starting.result()
    executor.shutdown()
    ray.util.remove_placement_group(second)


def test_an_elastic_job_takes_a_busy_slot_once_it_is_free():
    busy = [occupy(H0, 1), occupy(H1, 1), occupy(H1, 1)]
    with pytest.raises(TimeoutError, match=r"needs 2 slots .* has 1 .* hosts have 4"):
        RayExecutor(min_workers=2, elastic_timeout=0.1).start()

    def work():
        if "HVCORE_JOB_HOSTS" in os.environ:
            Path("/run/newcomer").touch()
        sizes = ranks.step_until(lambda sizes: sizes[-1] == 2, ranks.log_sizes)
        return sizes, ray.util.get_node_ip_address()

    def free_a_slot(_):
        """Waits for the newcomer's actor, and so would hang if it held the job up."""
        ray.util.remove_placement_group(busy[-1])
        await_true(lambda: Path("/run/newcomer").exists())

    with started(min_workers=1) as executor:
        assert executor.run(work, callbacks=[free_a_slot]) == [([1, 2], H0), ([1, 2], H1)]
    for group in busy:
        ray.util.remove_placement_group(group)


def test_the_slot_of_a_failed_rank_is_freed_and_replaced_on_another_node(capsys):
    busy = occupy(H1, 2)

    def work():
        def after_step(state):
            if state.sizes == [2] and ranks.hvd.rank() == 1:
                ranks.raise_an_error()
            ranks.log_sizes(state)

        ranks.step_until(lambda sizes: sizes[1:] and sizes[-1] == 2, after_step)
        return ray.util.get_node_ip_address()

    def free_the_other_node(logged):
        has_freed = ray.available_resources().get("CPU") == 1
        if logged["sizes"] == [2, 1] and has_freed and len(groups_in_state("PENDING")) == 2:
            ray.util.remove_placement_group(busy)

    with started(min_workers=1, max_workers=2) as executor:
        assert executor.run(work, callbacks=[free_the_other_node])[-1] == H1
    assert "in raise_an_error" in capsys.readouterr().err


def test_a_callback_can_end_the_job():
    arguments = [lambda _: False, ranks.log_sizes]
    with started(min_workers=1, max_workers=1) as executor:
        with pytest.raises(KeyError):
            executor.run(ranks.step_until, arguments, callbacks=[lambda _: ranks.raise_an_error()])

        def shut_down(_):
            executor.shutdown()
            assert groups_in_state("CREATED") == []

        with pytest.raises(RankError, match="shut down while the job was running"):
            executor.run(ranks.step_until, arguments, callbacks=[shut_down])


def test_an_elastic_job_follows_the_discovery():
    settings = RayExecutor.create_settings()
    discovery = settings.discovery = Discovery(h0=1, gone=4)

    def change_slots(logged):
        if logged["sizes"] == [1]:
            discovery.slots = {H0: 1, H1: 1_000_000}  # The node has room for two.
        elif logged["sizes"][-1] == 3:
            discovery.slots = {H1: 2}

    def work(greeting):
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert [int(gpus[int(os.environ["LOCAL_RANK"])])] == ray.get_gpu_ids()
        sizes = ranks.step_until(lambda sizes: sizes[-2:] == [3, 2], ranks.log_sizes)
        return greeting, sizes[0], ray.util.get_node_ip_address(), ranks.hvd.rank()

    options = {"min_workers": 1, "use_gpu": True, "override_discovery": False}
    start = {"executable_cls": str, "executable_args": ["hello"]}
    with (
        pytest.warns(UserWarning, match="'gone' is not a live node"),
        started(settings=settings, start=start, **options) as executor,
    ):
        with pytest.raises(UsageError, match="has no run_remote"):
            executor.run_remote(print)
        results = executor.execute(work, callbacks=[change_slots])
    assert results == [("hello", 1, H1, 0), ("hello", 1, H1, 1)]


def test_an_exception_under_the_older_elastic_executor():
    executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(max_num_proc=1))
    executor.start()
    stored = ray.put(ranks.raise_an_error)
    with pytest.raises(RankError, match=r"(?s)in raise_an_error.*no such layer") as caught:
        executor.run(lambda: ray.get(stored)())
    assert isinstance(caught.value.__cause__, KeyError)
