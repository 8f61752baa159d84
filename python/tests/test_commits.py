"""The commits of an elastic state, in memory and on disk."""

import os
import struct
import zlib

import pytest
from launching import HERE, PYTHON, hvrun

import hvcore
from hvcore import _horovod as hvd
from hvcore.common.elastic import ObjectState

PROGRAM = PYTHON, HERE / "programs/commits.py"


@pytest.fixture
def world():
    hvd.init()
    yield
    hvd.shutdown()


def files_in(directory):
    return sorted(each.name for each in directory.iterdir())


@pytest.mark.parametrize(("scenario", "commit"), [("newest", 2), ("own_sync", 1)])
def test_survivors_resume_from_the_newest_commit_that_can_be_synced(scenario, commit):
    done = hvrun(3, "--min-np", "2", *PROGRAM, scenario)
    assert done.stdout.count(f"resumed from ({commit}, {commit})") == 2


def test_a_sync_needs_one_extra_copy():
    done = hvrun(2, PYTHON, HERE / "programs/state_memory.py")
    assert done.stdout.count("extra copies 1 of 1") == 2


def test_a_stall_is_survived_unless_it_recurs():
    environment = os.environ | {"HVCORE_TIMEOUT": "2"}
    assert hvrun(2, *PROGRAM, "stall", env=environment).stdout.count("attempts [2, 2]") == 2
    done = hvrun(2, *PROGRAM, "stall", "always", env=environment, status=1)
    assert "attempts [2, 2]" in done.stdout and "without progress" in done.stderr


def test_a_job_resumes_from_disk_with_any_number_of_ranks(tmp_path):
    hvrun(1, *PROGRAM, "disk", cwd=tmp_path)
    assert hvrun(2, *PROGRAM, "disk", cwd=tmp_path).stdout.count("at 6 6 {6.0}") == 2
    assert files_in(tmp_path / "commits") == ["commit-5.hvc", "commit-6.hvc"]

    newest = tmp_path / "commits/commit-6.hvc"
    data = newest.read_bytes()
    assert data.startswith(b"HVCOMMIT" + struct.pack("=QQ", 1, 6))
    assert data.endswith(struct.pack("=I", zlib.crc32(data[:-4])))
    newest.write_bytes(data[:-1])
    done = hvrun(1, *PROGRAM, "disk", cwd=tmp_path)
    assert "at 8 8 {8.0}" in done.stdout and "is damaged" in done.stderr

    done = hvrun(2, *PROGRAM, "disk", "bias", cwd=tmp_path, status=1)
    assert done.stderr.count("'bias' is present in this program, but missing in commit 8") == 2


def test_the_interval_holds_commits_back_until_a_flush(world, tmp_path):
    state = ObjectState(step=0)
    state.write_commits_to(tmp_path, disk_interval=3600, keep_on_disk=5)
    state.sync()
    for _ in range(3):
        state.commit()
    assert files_in(tmp_path) == ["commit-1.hvc"]
    state.flush()
    assert files_in(tmp_path) == ["commit-1.hvc", "commit-3.hvc"]


def test_a_commit_of_a_cpp_program_is_refused(world, tmp_path):
    contents = b"HVCOMMIT" + struct.pack("=QQQ4sQi", 1, 7, 4, b"step", 4, 0)
    (tmp_path / "commit-7.hvc").write_bytes(contents + struct.pack("=I", zlib.crc32(contents)))
    state = ObjectState(step=0)
    state.write_commits_to(tmp_path)
    with pytest.raises(hvcore.UsageError, match="not written by a Python program"):
        state.sync()


def test_bad_uses_of_the_disk(world, tmp_path):
    state = ObjectState(step=0)
    for option in [{"keep_on_disk": 0}, {"disk_interval": -1}]:
        with pytest.raises(hvcore.UsageError, match=next(iter(option))):
            state.write_commits_to(tmp_path, **option)
    with pytest.raises(hvcore.UsageError, match="cannot be kept on disk"):
        ObjectState(lambda values: values).write_commits_to(tmp_path)
    (tmp_path / "file").touch()
    state.write_commits_to(tmp_path / "file/commits")
    with pytest.raises(hvcore.ResourceError, match="cannot write a commit"):
        state.sync()
    state.write_commits_to(tmp_path)
    state.sync()
    with pytest.raises(hvcore.UsageError, match="before the first sync"):
        state.write_commits_to(tmp_path)
