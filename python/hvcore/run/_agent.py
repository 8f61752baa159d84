"""Writes the agent, a shell script that runs one worker on another host, and reads its messages.

The agent is a shell script so that the other hosts need no Python. It travels through ssh's
standard input, so neither the environment nor the command is on any command line, and the user's
login shell never interprets them. Requests follow on that input, one to a line. When the input
ends or falls silent, the agent kills the worker and all its descendants, and removes its files.

The agent's messages are lines among the worker's output, which begin with a random mark.
"""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from ._call import OUTCOME_FILE
from ._environment import is_forwarded_by_ssh
from ._growth import LEAVE_FILE, STATUS_FILE
from ._task import Task

# Every login shell, even csh and fish, reads this command in the same way.
REMOTE_COMMAND = (
    """exec sh -c 'read -r size && eval "$(dd bs=$size count=1 iflag=fullblock status=none)"'"""
    " hvrun-agent"
)

# The shell's variables have a prefix that keeps them apart from the user's. Descriptor 3 has the
# requests, 4 is the standard error, and 5 leads to the worker's standard input.
_AGENT = rf"""
tell() {{
  printf '\001%s %s\n' "$hv_mark" "$*"
}}

signal_worker() {{
  read -r hv_pid <"$hv_dir/pid" && {{ kill -s "$1" -- "-$hv_pid" || kill -s "$1" "$hv_pid"; }}
}}

# A descendant that has left the worker's process group still has the mark in its environment.
kill_worker() {{
  signal_worker KILL
  rm -f "$hv_dir/pid"
  for hv_round in 1 2 3 4 5; do
    hv_pids=$(grep -lsF "HVRUN_$hv_mark=" /proc/[0-9]*/environ | cut -d / -f 3)
    [ -n "$hv_pids" ] || break
    kill -s KILL $hv_pids
  done
}}

# sshd has given the agent a process group of its own.
clean_up() {{
  kill_worker
  rm -rf "$hv_dir"
  kill -s KILL 0
}}

# sshd may take hours to notice a broken link, so the agent expects a request every second.
watch_for_silence() {{
  hv_silent=0
  trap hv_silent=0 URG
  while [ $hv_silent -le 4 ]; do
    sleep "$hv_quarter_of_timeout"
    hv_silent=$((hv_silent + 1))
  done
  clean_up
}}

follow_status() {{
  tail -n +1 -f "$hv_dir/{STATUS_FILE}" | while read -r hv_line; do tell status "$hv_line" >&4; done
}}

serve_requests() {{
  trap '' PIPE
  watch_for_silence &
  hv_watchdog=$!
  [ -z "$hv_has_status" ] || follow_status &
  tell started >&4 &
  exec 5>"$hv_dir/input"
  while read -r hv_request hv_value; do
    kill -s URG $hv_watchdog
    case $hv_request in
      signal) signal_worker "$hv_value" ;;
      leave) touch "$hv_dir/{LEAVE_FILE}" ;;
      close) exec 5>&- ;;
      input)
        dd bs="$hv_value" count=1 iflag=fullblock of="$hv_dir/chunk" status=none 2>&4 || break
        {{ cat "$hv_dir/chunk" >&5 && tell taken >&4; }} &
        ;;
    esac
  done
  clean_up
}}

hv_setsid=$(command -v setsid) || {{ echo "hvrun: this host has no setsid" >&2; exit 1; }}
hv_dir=$(mktemp -d -t hvrun.XXXXXXXX) || exit
mkfifo "$hv_dir/input" && touch "$hv_dir/{STATUS_FILE}" || {{ rm -rf "$hv_dir"; exit 1; }}
exec 3<&0 4>&2 2>/dev/null

# The worker runs in the foreground, since a shell makes background jobs ignore SIGINT.
(
  sh -c 'echo $PPID' >"$hv_dir/pid"
  (serve_requests <&3 &)
  exec <"$hv_dir/input" 2>&4 3<&- 4>&-
  become_worker
)
hv_status=$?
kill_worker
while read -r hv_line; do tell history "$hv_line"; done <"$hv_dir/{STATUS_FILE}"
if [ -f "$hv_dir/{OUTCOME_FILE}" ]; then
  tell outcome "$(wc -c <"$hv_dir/{OUTCOME_FILE}")"
  cat "$hv_dir/{OUTCOME_FILE}"
fi
tell exit $hv_status
tell end >&4
# The launcher now closes the requests, which leads to clean_up.
while sleep 60; do :; done
"""


def script(task: Task, mark: str, timeout: float) -> bytes:
    """Returns what REMOTE_COMMAND must read first. The agent bears `timeout` seconds of silence."""
    variables = {
        name: value for name, value in task.environment.items() if is_forwarded_by_ssh(name)
    }
    variables[f"HVRUN_{mark}"] = "1"
    directory = shlex.quote(str(Path.cwd()))
    lines = [
        f"hv_mark={mark}",
        f"hv_quarter_of_timeout={timeout / 4:.2f}",
        f"hv_has_status={'yes' if STATUS_FILE in task.files.values() else ''}",
        "become_worker() {",
        f"cd {directory} 2>/dev/null ||",
        f"""printf 'hvrun: %s is missing here, so using %s\\n' {directory} "$PWD" >&2""",
        # Without `command`, a variable that is read-only in this shell would end it.
        *(f"command export {name}={shlex.quote(value)}" for name, value in variables.items()),
        *(f'export {name}="$hv_dir/{file}"' for name, file in task.files.items()),
        f'exec "$hv_setsid" -- {shlex.join(task.command)}',
        "}",
        _AGENT,
    ]
    # The braces keep the shell from running a script that was cut short.
    text = os.fsencode("\n".join(["{", *lines, "}"]))
    return b"%d\n%s" % (len(text), text)


class Decoder:
    """Separates the agent's messages from the worker's output in one stream.

    It calls `handle` with each message's name and value. The value of `outcome` is that file.
    """

    def __init__(self, mark: str, handle: Callable[[str, bytes], None]) -> None:
        self._mark = f"\1{mark} ".encode()
        self._handle = handle
        self._pending = bytearray()
        self._outcome_size: int | None = None

    def __call__(self, chunk: bytes) -> bytes:
        """Takes the next bytes of the stream, and returns the output among them."""
        self._pending += chunk
        output = b""
        while self._take_outcome():
            output += self._take(self._start_of_message())
            if not self._pending.startswith(self._mark) or b"\n" not in self._pending:
                break
            line = self._take(self._pending.index(b"\n") + 1)
            name, _, value = line[len(self._mark) : -1].partition(b" ")
            if name == b"outcome" and re.fullmatch(rb"\s*\d+", value):
                self._outcome_size = int(value)
            else:
                self._handle(name.decode(errors="replace"), value)
        return output

    def _take_outcome(self) -> bool:
        """Returns False while an outcome has arrived only in part."""
        if self._outcome_size is not None and len(self._pending) >= self._outcome_size:
            self._handle("outcome", self._take(self._outcome_size))
            self._outcome_size = None
        return self._outcome_size is None

    def _start_of_message(self) -> int:
        """Returns where the first mark begins, which may not be whole yet, or else the end."""
        if (start := self._pending.find(self._mark)) >= 0:
            return start
        start = self._pending.rfind(self._mark[:1])
        is_cut_short = start >= 0 and self._mark.startswith(self._pending[start:])
        return start if is_cut_short else len(self._pending)

    def _take(self, size: int) -> bytes:
        with memoryview(self._pending) as view:
            taken = bytes(view[:size])
        del self._pending[:size]
        return taken
