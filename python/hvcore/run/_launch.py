"""Sets up and runs a job whose ranks hvrun starts itself, on this host or through ssh."""

import argparse
import os
import shlex
import signal
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from . import _environment, _growth, _output
from ._call import OUTCOME_FILE, OUTCOME_VARIABLE
from ._decision import Worker
from ._discovery import Discovery
from ._driver import Driver
from ._fixed_driver import FixedDriver
from ._hosts import Host, fill
from ._job import TERMINATING_SIGNALS, Ending, Exit, Job, Process
from ._layout import lay_out
from ._local import LocalProcess
from ._process_groups import ProcessGroups
from ._ssh import RemoteProcess, Ssh
from ._task import Task

_FORWARDED_SIGNALS = [*TERMINATING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2]
_LOOPBACK = "127.0.0.1"

# These are seconds. A shorter HVCORE_TIMEOUT lowers the first, but not below the second.
_LINK_TIMEOUT = 30.0
_SHORTEST_LINK_TIMEOUT = 4.0
_START_TIMEOUT = 300.0


class _Unstarted:
    """Stands for a newcomer whose command could not be started."""

    def send_signal(self, number: signal.Signals) -> None:
        pass

    def ask_to_leave(self) -> None:
        pass


class Launch:
    """One run of a job. If there is a `call`, it is each rank's input, and each has an outcome."""

    def __init__(
        self,
        options: argparse.Namespace,
        variables: dict[str, str],
        console: _output.Console,
        call: bytes | None = None,
    ) -> None:
        self._options = options
        self._variables = variables
        self._console = console
        self._call = call
        self._files = {OUTCOME_VARIABLE: OUTCOME_FILE} if call else {}
        if options.limits:
            self._files |= _growth.FILES
        elif call and options.min_np:  # The reports tell which failures the job has survived.
            self._files[_growth.STATUS_VARIABLE] = _growth.STATUS_FILE
        self._hosts: dict[str, Host] = {}  # This has every host that the job has ever had.
        self._environment: dict[str, str] = {}
        self._cleanup = ExitStack()
        self._ssh = _ssh_settings(options, dict(os.environ) | variables)

    def run(self, forwards_signals: bool) -> Ending:
        """Runs the job, and waits for all its output. Raises OSError or DiscoveryError."""
        with self._cleanup as cleanup:
            cleanup.callback(self._console.finish)
            directory = Path(tempfile.mkdtemp(prefix="hvrun.")) if self._files else None
            self._groups = cleanup.enter_context(closing(ProcessGroups(directory)))
            self._job = self._elastic_job() if self._options.limits else self._fixed_job()
            if forwards_signals:
                self._forward_signals()
            if self._options.verbose:
                command = shlex.join(self._options.command)
                self._console.say(f"starting {self._options.num_proc} ranks of: {command}")
            return self._job.run()

    def _fixed_job(self) -> Job:
        options = self._options
        hosts = fill(options.hosts or [Host("localhost", options.num_proc)], options.num_proc)
        self._hosts = {host.name: host for host in hosts}
        places = lay_out([host.name for host in hosts for _ in range(host.slots)])
        max_losses = options.num_proc - (options.min_np or options.num_proc)
        if options.reset_limit is not None:
            max_losses = min(max_losses, options.reset_limit)
        return Job(FixedDriver(places, max_losses), self._start, self._console.say)

    def _elastic_job(self) -> Job:
        options = self._options
        script = options.host_discovery_script
        driver = Driver(options.limits, hosts_are_fixed=not script)
        job = Job(driver, self._start, self._console.say)

        def set_hosts(hosts: list[Host]) -> None:
            self._hosts.update({host.name: host for host in hosts})
            driver.set_hosts({host.name: host.slots for host in hosts})

        if not script:
            set_hosts(options.hosts or [Host("localhost", options.num_proc)])
            return job
        discovery = Discovery(script, options.slots_per_host or 1, self._groups)
        self._cleanup.callback(discovery.close)
        set_hosts(discovery.find_hosts())
        discovery.follow(lambda hosts: job.call_soon(lambda: set_hosts(hosts)), self._console.say)
        return job

    def _forward_signals(self) -> None:
        for number in _FORWARDED_SIGNALS:
            # An ignored signal stays ignored, such as SIGHUP under nohup.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda got, _: self._job.forward(signal.Signals(got)))
        # Once only the output is left, a signal may end hvrun while that waits for a slow reader.
        for number in TERMINATING_SIGNALS:
            self._cleanup.callback(signal.signal, number, signal.SIG_DFL)

    def _start(self, worker: Worker) -> Process:
        host = self._hosts[worker.place.host_name]
        is_first = worker.place.rank == 0 and not worker.is_newcomer
        if is_first:
            self._first_host = host
            self._environment = self._job_environment(host)
        addresses = [self._hosts[name].address_from(host) for name in worker.job_hosts]
        own = _environment.rank_variables(worker.place) | _growth.newcomer_variables(addresses)
        if worker.is_newcomer and self._needs_other_address(host):
            own["MASTER_ADDR"] = self._first_host.address_from(host)
        try:
            return self._start_process(worker, host, own, reads_input=is_first)
        except OSError as error:
            if not worker.is_newcomer:
                raise
            self._job.exited(Exit(worker, 127, f"could not be started ({error})"))
            return _Unstarted()

    def _needs_other_address(self, host: Host) -> bool:
        """Returns whether hvrun has chosen a MASTER_ADDR that is of no use on `host`."""
        address = self._environment["MASTER_ADDR"]
        return address == _LOOPBACK != os.environ.get("MASTER_ADDR") and not host.is_local

    def _start_process(
        self, worker: Worker, host: Host, own: dict[str, str], reads_input: bool
    ) -> Process:
        """Leaves nothing running or open if it raises."""
        with ExitStack() as on_error:
            copies = {}
            if directory := self._options.output_filename:
                for stream in ["stdout", "stderr"]:
                    copy = _output.open_copy(
                        directory, worker.number, self._options.num_proc, stream
                    )
                    copies[stream] = on_error.enter_context(copy)
            task = Task(
                worker=worker,
                command=self._options.command,
                environment=self._environment | own,
                files=self._files,
                input=self._call or (None if reads_input else b""),
                groups=self._groups,
                console=self._console,
                job=self._job,
                copies=copies,
            )
            process = LocalProcess(task) if host.is_local else RemoteProcess(task, host, self._ssh)
            on_error.pop_all()
        return process

    def _job_environment(self, first: Host) -> dict[str, str]:
        """Returns what the environments of all ranks share, if rank 0 runs on `first`."""
        options = self._options
        others = [host for host in self._hosts.values() if not host.is_local]
        spans_hosts = bool(others or options.host_discovery_script)
        variables = self._variables | {"HVCORE_JOB": _environment.new_job_name()}
        if options.limits:
            variables |= _growth.growth_variables(options.limits, spans_hosts)
            if "HVCORE_RANK" not in os.environ and os.environ.get("HVCORE_GROWTH") == "host":
                variables["HVCORE_GROWTH"], spans_hosts = "host", False
        uses_network = spans_hosts and (len(self._hosts) > 1 or bool(options.limits))
        address = first.address_from(others[0]) if uses_network and others else _LOOPBACK
        environment = _environment.job_environment(address, variables)
        if uses_network and not environment.get("HVCORE_RENDEZVOUS_DIR"):
            environment = _environment.network_variables(environment["MASTER_ADDR"]) | environment
        environment.setdefault("PYTHONUNBUFFERED", "1")
        return environment


def _ssh_settings(options: argparse.Namespace, environment: dict[str, str]) -> Ssh:
    timeout = _environment.seconds_in(environment.get("HVCORE_TIMEOUT", "")) or _LINK_TIMEOUT
    start_timeout = _environment.seconds_in(environment.get("HVCORE_START_TIMEOUT", ""))
    return Ssh(
        port=options.ssh_port,
        identity_file=options.ssh_identity_file,
        link_timeout=max(min(timeout, _LINK_TIMEOUT), _SHORTEST_LINK_TIMEOUT),
        start_timeout=start_timeout or _START_TIMEOUT,
    )
