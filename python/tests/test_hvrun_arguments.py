"""Parses horovodrun's command lines and MPI's hostfiles. These tests start no process."""

import math
import shlex
import socket

import pytest

from hvcore.run._arguments import parse, variables_of
from hvcore.run._hosts import parse_discovered
from hvcore.run._limits import Limits

ACCEPTED = """
-np 2, --num-proc 2, -cb, --check-build, --verbose, --disable-cache, --start-timeout 60,
--network-interface lo, --network-interfaces lo, --output-filename logs, -p 22, --ssh-port 22,
-i key, --ssh-identity-file key, --fusion-threshold-mb 8, --cycle-time-ms 0.5, --cache-capacity 0,
--hierarchical-allreduce, --no-hierarchical-allreduce, --hierarchical-allgather,
--no-hierarchical-allgather, --torus-allreduce, --no-torus-allreduce, --autotune, --no-autotune,
--min-np 1, --min-num-proc 1, --timeline-filename a.json, --timeline-mark-cycles,
--no-timeline-mark-cycles, --stall-check, --no-stall-check, --stall-check-warning-time-seconds 9,
--stall-check-shutdown-time-seconds 9, --mpi-threads-disable, --no-mpi-threads-disable,
--mpi-args=-v, --tcp, --binding-args=-v, --log-level DEBUG, --log-with-timestamp,
--log-without-timestamp, --log-hide-timestamp, --no-log-hide-timestamp, -prefix-timestamp,
--prefix-output-with-timestamp, -H a:2, --hosts a:2, -hostfile hosts, --hostfile hosts, --gloo,
--mpi, --host a:2, -Ha:2, -p22, -n 2, --num-p=2, --fusion 8, --no-torus, --verb, --max-np 4,
--max-num-proc 4, --reset-limit 0, --blacklist-cooldown-range 1 9,
--host-discovery-script ./find, --
"""
NOTED = """
--autotune-log-file a.csv, --autotune-warmup-samples 3, --autotune-steps-per-sample 9,
--autotune-bayes-opt-max-samples 9, --autotune-gaussian-process-noise 0.5, --elastic-timeout 9,
--gloo-timeout-seconds 90, --num-nccl-streams 2, --thread-affinity 1, --slots-per-host 2
"""
REJECTED = """
--config-file a.yaml, --jsrun, --network-interfaces=a,b
"""
# All of these are flags of hvrun too, or abbreviations of several.
COMMAND = ["train", "--log", "-np", "9", "--no", "--help", "--", "-v", "--host", ":"]


def flags_in(text):
    return [each.split() for each in text.strip().replace("\n", " ").split(", ")]


def error_of(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        parse(list(map(str, arguments)))
    assert exit_.value.code == 2
    return capsys.readouterr().err


@pytest.fixture
def hostfile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", None)  # No name may be looked up.
    (tmp_path / "hosts").write_text("a slots=2\n")
    return tmp_path / "hosts"


def test_every_flag_of_horovodrun_is_accepted_or_explained(hostfile, capsys):
    for flag in flags_in(ACCEPTED) + flags_in(NOTED):
        options = parse(["-np", "2", *flag, *COMMAND])
        assert options.check_build or (options.num_proc, options.command) == (2, COMMAND)
        assert (f"{flag[0]} has no effect" in capsys.readouterr().err) == (flag in flags_in(NOTED))
    for flag in flags_in(REJECTED):
        assert "is not supported: " in error_of(capsys, "-np", 2, *flag, *COMMAND)


def test_abbreviations_keep_their_meaning(capsys):
    options = parse(["-n", "3", "--fusion", "8", "--cycle=2", "--no-stall", "train"])
    assert options.num_proc == 3
    assert variables_of(options) == {
        "HVCORE_FUSION_THRESHOLD": "8M",
        "HVCORE_BACKGROUND_DELAY": "2ms",
        "HVCORE_STALL_WARNING": "0",
        "HVCORE_TIMEOUT": "0",
    }
    assert "could match" in error_of(capsys, "-np", 1, "--log", "INFO", "train")
    assert "--nproc" in error_of(capsys, "-np", 1, "--nproc", "2", "train")


def test_arguments_for_mpirun_may_look_like_flags():
    options = parse(shlex.split("-np 1 --mpi-args --verbose --binding-args '-bind-to core' train"))
    assert (options.mpi_args, options.binding_args) == ("--verbose", "-bind-to core")
    assert not options.verbose


def test_this_host_needs_no_mpirun():
    for flags in [
        "-H localhost:1,127.0.0.1:1",
        "-H [::1]:2",
        f"--gloo -H {socket.gethostname()}:2",
    ]:
        assert parse(f"-np 2 {flags} train".split()).hosts is None
    assert parse(["-np", "2", "-H", "ann@localhost:2", "train"]).hosts


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("\ufeffa slots=2 # first\r\n\r\n\tb:3\r\nc", "a:2 b:3 c:1"),
        ("a\tslots = 2\tmax_slots=8\nb max-slots=4\nc cpu=2\nd count=3", "a:2 b:4 c:2 d:3"),
        ("// x\na /* y\nz */\nb : 2 // 3\n# /*\nc\n# */", "a:1 b:2 c:1"),
        ("a\nb\na\na:2", "a:4 b:1"),
        ("a slots=0\nb\nc\n^b", "c:1"),
        ("ann@a:2\nb username=bob\nc:2 user=cy", "ann@a:2 bob@b:1 cy@c:2"),
        ("fe80::1 slots=2\n[::2]:3\nann@2001:db8::7", "fe80::1:2 ::2:3 ann@2001:db8::7:1"),
        ("007:2\n1e3\n10.0.0.1\nn-1.example.org.", "007:2 1e3:1 10.0.0.1:1 n-1.example.org.:1"),
    ],
)
def test_hostfiles(hostfile, text, wanted):
    hostfile.write_bytes(text.encode())
    hosts = parse(["-np", "1", "--hostfile", "hosts", "train"]).hosts
    assert " ".join(f"{host.login}:{host.slots}" for host in hosts) == wanted


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("b;reboot", "neither host:slots"),
        ("$(reboot)", "neither host:slots"),
        ("-oProxyCommand=x", "neither host:slots"),
        ("b user=-oProxyCommand", "no valid value for user="),
        ("node[1-3]", "neither host:slots"),
        ("[b]:2", "neither host:slots"),
        ("b 4", "because of '4'"),
        ("b slots=two", "no valid value for slots="),
        ("b:2 slots=3", "two values for slots"),
        ("b slots=3 max_slots=2", "more slots than max_slots"),
        ("b:2 binding=user:0,1", "use --binding-args"),
        ("+n0 slots=2", "by its name"),
        ("rank 0=b slot=1", "by its name"),
        ("ann@a", "another user"),
    ],
)
def test_a_bad_line_is_named(hostfile, capsys, line, wanted):
    hostfile.write_text(f"a /* x\n*/\n{line}\n")
    error = error_of(capsys, "-np", 1, "--hostfile", hostfile, "train")
    assert f"line 3, {line!r}" in error and wanted in error


def test_a_hostfile_must_be_text_with_a_host(hostfile, capsys):
    for content, wanted in [("a\n".encode("utf-16"), "UTF-8"), (b"# a\n", "no host")]:
        hostfile.write_bytes(content)
        assert wanted in error_of(capsys, "-np", 1, "--hostfile", hostfile, "train")


@pytest.mark.parametrize(
    ("flags", "variables", "uses_mpirun"),
    [
        ("", {}, True),
        ("--ssh", {}, False),
        ("--gloo", {}, True),
        ("--min-np 1", {}, False),
        ("--max-np 2", {}, False),
        ("", {"PATH": "/no/mpirun"}, False),
    ],
)
def test_who_starts_ranks_on_other_hosts(monkeypatch, flags, variables, uses_mpirun):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert parse(f"-np 2 -H 127.0.0.2:2 {flags} train".split()).mpi == uses_mpirun


def test_the_limits_of_an_elastic_job(monkeypatch, capsys):
    def limits(flags):
        return parse(f"-np 2 {flags} train".split()).limits

    assert limits("--min-np 1") is None
    assert limits("--host-discovery-script find") == Limits(2, 2, None, 600)
    flags = "--min-np 1 --max-np 4 --elastic-timeout 9 --reset-limit 0 --blacklist 1.5 9"
    assert limits(flags) == Limits(2, 1, 4, 9, 0, (1.5, 9))
    assert limits("--max-np 2 --elastic-timeout 0").timeout == math.inf
    monkeypatch.setenv("HOROVOD_ELASTIC_TIMEOUT", "2min")
    assert limits("--max-np 2").timeout == 120
    for flags, wanted in [
        ("--max-np 1", "--max-np is 1, but -np is 2"),
        ("--reset-limit -1", "not a whole number"),
        ("--max-np 2 --elastic-timeout soon", "not a number of seconds"),
        ("--blacklist-cooldown-range 0.5 9", "from 1 to 3600"),
        ("--blacklist-cooldown-range 9 1", "the lower one first"),
        ("--host-discovery-script find -H a:2", "replaces -H"),
    ]:
        assert wanted in error_of(capsys, "-np", 2, *flags.split(), "train")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("", ""),
        ("\n a:2 \r\n\r\n\tb\r\na:2\nb:3", "a:2 b:3"),
        ("a : 2  # spot\n# none\nb slots=4\nc:0\nann@d", "a:2 b:4 ann@d:3"),
        ("10.0.0.1:1\n[fe80::1]:2", "10.0.0.1:1 fe80::1:2"),
    ],
)
def test_discovered_hosts(text, wanted):
    assert " ".join(f"{host.login}:{host.slots}" for host in parse_discovered(text, 3)) == wanted


@pytest.mark.parametrize(
    "line",
    [
        *["-oProxyCommand=x", "$(reboot)", "'b'", "b;c", "b:-1", "b:two", "b:2,c:2", "b 2"],
        *["No resources found", "b:50051", "a:3", "\x1b[32mb"],
    ],
)
def test_a_bad_discovered_line_is_quoted(line):
    with pytest.raises(ValueError) as error:
        parse_discovered(f"a:2\n\n{line}\n", 1)
    assert f"line 3, {line!r}" in str(error.value)
