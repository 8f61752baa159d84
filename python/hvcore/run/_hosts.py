"""Reads the hosts of a job from -H, a hostfile of Open MPI or MPICH, or a discovery script."""

import ipaddress
import re
import socket
from argparse import ArgumentTypeError
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

# A name cannot start like an option, and has no character that means something to a shell.
_NAME = r"\w[\w.-]*"
_ENTRY = re.compile(
    rf"(?:(?P<user>\w[\w.@-]*)@)?"
    rf"(?:(?P<name>{_NAME})|\[(?P<bracketed>[\w:.%]+)\])(?::(?P<slots>\d+))?"
)
_COMMENT = re.compile(r"#.*|//.*|/\*(?s:.*?)\*/")

# Maps each key of a hostfile, with underscores for its hyphens, to the one that it is a synonym of.
_KEYS = {
    **dict.fromkeys(["slots", "cpu", "count"], "slots"),
    **dict.fromkeys(["max_slots", "max_cpu", "max_count"], "max_slots"),
    **dict.fromkeys(["slots_max", "cpu_max", "count_max"], "max_slots"),
    **dict.fromkeys(["user", "username", "user_name"], "user"),
    "port": "port",
}
_SLOTS_ADVICE = "give the number of ranks as slots=N"
# Maps each key that is rejected to what the user should do instead.
_ADVICE = {
    **dict.fromkeys(["binding", "cpu_set"], "use --binding-args"),
    **dict.fromkeys(["boards", "cores", "cores_per_socket"], _SLOTS_ADVICE),
    **dict.fromkeys(["sockets", "sockets_per_board"], _SLOTS_ADVICE),
    "ifhn": "use --network-interface",
}

# A discovery script that gives a host more slots than this has printed some other number.
_MOST_DISCOVERED_SLOTS = 4096


@dataclass(frozen=True)
class Host:
    """A host, the number of ranks that it can take, and how ssh logs in to it."""

    name: str
    slots: int
    user: str | None = None
    port: int | None = None

    @property
    def login(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.name

    @property
    def is_loopback(self) -> bool:
        """Whether the name means this host here, but another host anywhere else."""
        return self.name in ("localhost", "127.0.0.1", "::1")

    @property
    def is_local(self) -> bool:
        """Whether ranks start there without ssh. It may have to look the name up."""
        return not self.user and not self.port and self.is_this_host()

    def address_from(self, other: "Host") -> str:
        """Returns the name or address at which `other` reaches this host."""
        if not self.is_loopback or other.is_this_host():
            return self.name
        return _own_address_towards(other.name) or socket.gethostname()

    def is_this_host(self) -> bool:
        """Returns whether the name is one of this host's. It may have to look the name up."""
        own_name = socket.gethostname()
        if self.is_loopback or self.name in (own_name, own_name.partition(".")[0]):
            return True
        address = _address_of(self.name)
        if address is None:
            return False
        if address != self.name and ipaddress.ip_address(address).is_loopback:
            return True
        # Only an address of this host is reached from that same address.
        return _own_address_towards(self.name) == address


def _address_of(name: str) -> str | None:
    with suppress(OSError, UnicodeError):
        return str(socket.getaddrinfo(name, 1)[0][4][0])
    return None


def _own_address_towards(name: str) -> str | None:
    """Returns the address from which this host would reach another. This sends it nothing."""
    with suppress(OSError, UnicodeError):
        family, _, _, _, address = socket.getaddrinfo(name, 1)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return None


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _settings(words: list[str]) -> dict[str, str]:
    """Returns the values of the words `key=value` that follow a host's name."""
    settings: dict[str, str] = {}
    for word in words:
        spelling, _, value = word.partition("=")
        key = spelling.lower().replace("-", "_")
        if key in _ADVICE:
            raise ValueError(f"has {spelling}=, which is not supported: {_ADVICE[key]}")
        if key not in _KEYS:
            raise ValueError(f"is neither host:slots nor host slots=N, because of {word!r}")
        if not re.fullmatch(_NAME if _KEYS[key] == "user" else r"\d+", value):
            raise ValueError(f"has no valid value for {spelling}=")
        if settings.setdefault(_KEYS[key], value) != value:
            raise ValueError(f"has two values for {_KEYS[key]}")
    return settings


def _host(entry: str, default_slots: int = 1) -> Host:
    """Parses one entry. The message of its ValueError completes a sentence about the entry."""
    if re.match(r"\+[neE]|rank\s+\d+\s*=", entry):
        raise ValueError("is not supported: list each host by its name, as host slots=N")
    entry = re.sub(r"\s*=\s*", "=", entry)
    first, *words = re.sub(r"\s*:\s*(?=\d)", ":", entry).split()
    user, at, address = first.rpartition("@")
    found = _ENTRY.fullmatch(f"{user}{at}[{address}]" if _is_ipv6(address) else first)
    if not found or (found["bracketed"] and not _is_ipv6(found["bracketed"])):
        raise ValueError("is neither host:slots nor host slots=N")
    if found["slots"]:
        words.append(f"slots={found['slots']}")
    settings = _settings(words)
    slots = int(settings.get("slots", settings.get("max_slots", default_slots)))
    if slots > int(settings.get("max_slots", slots)):
        raise ValueError("has more slots than max_slots")
    port = int(settings["port"]) if "port" in settings else None
    name = found["name"] or found["bracketed"]
    return Host(name, slots, settings.get("user", found["user"]), port)


def _add(hosts: dict[str, Host], host: Host) -> None:
    """Adds a host. If it is there already, it keeps its place and gains the slots."""
    earlier = hosts.get(host.name, replace(host, slots=0))
    if replace(earlier, slots=host.slots) != host:
        raise ValueError("has another user or port than an earlier entry for that host")
    hosts[host.name] = replace(host, slots=earlier.slots + host.slots)


def _hosts(entries: list[str], unit: str) -> list[Host]:
    """Returns the hosts that have slots. An error names an entry by `unit` and its number."""
    hosts: dict[str, Host] = {}
    excluded = set()
    for number, entry in enumerate(map(str.strip, entries), start=1):
        try:
            if entry.startswith("^") and entry != "^":
                excluded.add(_host(entry[1:]).name)
            elif entry:
                _add(hosts, _host(entry))
        except ValueError as error:
            raise ArgumentTypeError(f"{unit} {number}, {entry!r}, {error}") from None
    usable = [each for each in hosts.values() if each.slots and each.name not in excluded]
    if not usable:
        raise ArgumentTypeError("there is no host with a slot in it")
    return usable


def parse_host_list(text: str) -> list[Host]:
    """Returns the hosts of a list such as `a:2,b:4`."""
    return _hosts(text.split(","), "entry")


def read_hostfile(path: str) -> list[Host]:
    """Returns the hosts of a hostfile."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ArgumentTypeError(f"cannot read {path} as UTF-8 text: {error}") from None
    # A comment leaves its line breaks, so that an error gives the right line number.
    text = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    return _hosts(text.splitlines(), "line")


def parse_discovered(text: str, default_slots: int) -> list[Host]:
    """Returns the hosts in the output of a discovery script, where a repeat adds no slots.

    Raises a ValueError that quotes the first line that is not understood.
    """
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        try:
            host = _host(entry, default_slots)
            if hosts.setdefault(host.name, host) != host:
                raise ValueError("contradicts an earlier line for that host")
            if host.slots > _MOST_DISCOVERED_SLOTS:
                raise ValueError(f"has more than {_MOST_DISCOVERED_SLOTS} slots")
        except ValueError as error:
            raise ValueError(f"line {number}, {line.strip()[:200]!r}, {error}") from None
    return [host for host in hosts.values() if host.slots]


def fill(hosts: list[Host], ranks: int) -> list[Host]:
    """Returns the hosts that get any of `ranks`, each with as many slots as it gets ranks."""
    filled = []
    for host in hosts:
        if ranks > 0:
            filled.append(replace(host, slots=min(host.slots, ranks)))
        ranks -= host.slots
    return filled
