"""Jobs that admit newcomers and let ranks leave."""

import json
import subprocess

import pytest
from growing import ON_HOSTS, run_growing_job
from launching import PYTHON, run

IMPORTS = {"torch": "torch._dynamo", "tensorflow": "tensorflow keras"}


def assert_finished(outcomes, names, *lines):
    for name in names:
        assert (outcomes[name].status, outcomes[name].events[-1]) == (0, "finished")
        assert set(lines) <= set(outcomes[name].output.splitlines())


def assert_left(outcome, event="left"):
    assert (outcome.status, outcome.events[-1], outcome.output) == (0, event, "")


@pytest.mark.parametrize("kind", ["plain", "own"])
def test_ranks_come_and_go_without_a_rollback(kind, tmp_path):
    plan = "0+b,3+c,5-a,7~b"
    job = run_growing_job(tmp_path, "growth.py", plan, kind, first="a", newcomers="bc")
    assert_finished(job, "c", "ranks c sizes 122233221111", "repeated 0")
    assert_left(job["a"])
    assert_left(job["b"])


def test_process_sets_and_callbacks_follow_the_ranks(tmp_path):
    arguments = "2+d,5-a,7!b", "sets", "callback"
    job = run_growing_job(tmp_path, "growth.py", *arguments, first="abc", newcomers="d")
    resets = "reset to 4", "reset to 3", "reset to 2"
    assert_finished(job, "cd", "ranks cd sizes 333444222222", "repeated 1", *resets)
    assert "pair [0] ['c']" in job["c"].output
    assert "pair [0] None" in job["d"].output


def test_bad_newcomers_do_no_harm(tmp_path):
    job = run_growing_job(tmp_path, "growth.py", "1+x,3+y,6+z", first="ab", newcomers="xyz")
    assert_finished(job, "ab", "ranks ab sizes 222222222222", "repeated 0")
    assert [job[name].status for name in "xyz"] == [1, -9, 1]
    assert "MismatchError" in job["x"].output and "'bias'" in job["x"].output
    assert "hvd.elastic.is_newcomer()" in job["z"].output


def test_a_job_below_its_minimum_waits_for_a_newcomer(tmp_path):
    options = {"first": "ab", "newcomers": "c", "HVCORE_MIN_SIZE": "2"}
    job = run_growing_job(tmp_path, "growth.py", "4!b", "replace", **options)
    assert_finished(job, "ac", "ranks ac sizes 222222222222")
    assert "repeated 1" in job["a"].output


def test_a_newcomer_that_stops_does_no_harm(tmp_path):
    options = {"first": "ab", "newcomers": "s", "HVCORE_ADMISSION_TIMEOUT": "1"}
    job = run_growing_job(tmp_path, "growth.py", "1+s", **options)
    assert_finished(job, "ab", "ranks ab sizes 222222222222", "repeated 0")
    assert "an admission has failed" in job["a"].output


def test_a_newcomer_that_is_too_late_ends_quietly(tmp_path):
    job = run_growing_job(tmp_path, "growth.py", "", "late", first="a", newcomers="b")
    assert_finished(job, "a", "ranks a sizes 111111111111")
    assert_left(job["b"], "late")


def test_an_admission_needs_one_extra_copy(tmp_path):
    job = run_growing_job(tmp_path, "state_memory.py", first="a", newcomers="b")
    assert_finished(job, "ab", "extra copies 1 of 1")


def test_the_limit_on_recoveries(tmp_path):
    job = run_growing_job(tmp_path, "growth.py", "2!c,7!b", first="abc", HVCORE_MAX_RESETS="1")
    assert job["a"].status == 1 and "member 0 2" in job["a"].events
    assert "not going on: HVCORE_MAX_RESETS is 1" in job["a"].output


def test_leaving_needs_a_job_that_can_grow():
    program = "from hvcore._horovod import elastic, init; init(); elastic.request_leave()"
    assert "HVCORE_GROWTH" in run(PYTHON, "-c", program, status=1).stderr


def test_a_communicator_grows(tmp_path):
    job = run_growing_job(tmp_path, "membership.py", first="a", newcomers="b")
    assert_finished(job, "b", "[1, 1, 2, 2, 1, 1] 0 1 False")
    assert_left(job["a"])


@pytest.mark.parametrize("framework", IMPORTS)
def test_a_framework_grows_from_one_rank(framework, tmp_path):
    program = f"{framework}_growth.py"
    job = run_growing_job(tmp_path, program, first="a", newcomers="b", imports=IMPORTS[framework])
    assert_finished(job, "ab", "finished on 2")


def test_fashion_mnist_goes_from_two_ranks_to_four_to_three_on_two_hosts(tmp_path):
    if subprocess.run([ON_HOSTS, "true"], check=False).returncode == 77:
        pytest.skip("no network namespaces")
    job = run_growing_job(
        tmp_path,
        "fashion_mnist_growth.py",
        first="ab",
        newcomers="cd",
        hosts={"a": "h0", "b": "h0", "c": "h1", "d": "h1"},
        imports=IMPORTS["torch"],
    )
    assert_finished(job, "acd")
    assert_left(job["b"])
    reports = [json.loads(job[name].output.splitlines()[-1]) for name in "acd"]
    assert [each.pop("local_size") for each in reports] == [1, 2, 2]
    assert reports[0] == reports[1] == reports[2]
    assert (reports[0]["sizes"], reports[0]["visits"]) == ([2, 4, 3], [1, 1])
    assert reports[0]["accuracy"] > 0.8
