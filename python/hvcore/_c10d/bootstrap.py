"""Connects the members of a process group through the group's store."""

import ipaddress
import secrets
import socket
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .._communicator import Communicator, connect_group, ended_by_ctrl_c
from .._core import Config
from .._errors import CollectiveTimeoutError
from .._group import describe_group


def connect(
    store: Store, rank: int, size: int, timeout: timedelta, world_ranks: list[int]
) -> Communicator:
    """Returns the group's communicator. `world_ranks` is empty for the default group."""
    config = Config()
    config.timeout = config.start_timeout = timeout
    config.background_thread = True  # A future must complete although nobody waits.
    with ended_by_ctrl_c():
        allgather = _StoreAllgather(store, rank, size, timeout)
        group = describe_group(rank, size, "", "", allgather)
        assert group is not None
        group.world_ranks = world_ranks
        if not group.is_one_host:
            on_route = _own_address_towards(allgather(_address_of(store).encode()))
            group.interface = group.interface or on_route
        return connect_group(config, group)


class _StoreAllgather:
    """An allgather of bytes. It is not misled by the keys of an earlier group of the same name.

    A store outlives its groups, for example when torchrun restarts the ranks. So all keys start
    with a random prefix, which rank 0 hands to each rank under a key that this rank has chosen.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._prefix = ""
        self._calls = 0

    def __call__(self, own: bytes) -> list[bytes]:
        self._prefix = self._prefix or (self._ask_for_prefix() if self._rank else self._hand_out())
        self._calls += 1
        keys = {rank: f"{self._prefix}/{self._calls}/{rank}" for rank in range(self._size)}
        self._store.set(keys[self._rank], f"{own.hex()} ")  # The space keeps the value non-empty.
        self._wait_for(keys)
        return [bytes.fromhex(each.decode()) for each in self._store.multi_get([*keys.values()])]

    def _ask_for_prefix(self) -> str:
        reply_key = f"hvcore/{secrets.token_hex(16)}"
        self._store.set(f"hvcore/hello/{self._rank}", reply_key)
        self._wait_for({0: reply_key})
        prefix = self._store.get(reply_key).decode()
        self._store.set(f"{prefix}/0/{self._rank}", "here")
        return prefix

    def _hand_out(self) -> str:
        prefix = f"hvcore/{secrets.token_hex(16)}"
        missing = set(range(1, self._size))
        answered: set[bytes] = set()
        start = time.monotonic()
        while missing:
            for rank in sorted(missing):
                hello = f"hvcore/hello/{rank}"
                if self._store.check([f"{prefix}/0/{rank}"]):
                    missing.remove(rank)
                elif self._store.check([hello]) and (key := self._store.get(hello)) not in answered:
                    self._store.set(key.decode(), prefix)
                    answered.add(key)
            waited = time.monotonic() - start
            if missing and waited > self._timeout.total_seconds():
                raise self._timeout_error(missing)
            time.sleep(min(waited / 8, 0.1) if missing else 0)
        return prefix

    def _wait_for(self, keys: dict[int, str]) -> None:
        try:
            self._store.wait(list(keys.values()), self._timeout)
        except RuntimeError as error:  # Each kind of store has an error of its own.
            missing = [rank for rank, key in keys.items() if not self._store.check([key])]
            if self._prefix:  # Rank 0 is only held up by the ranks that have not come at all.
                missing = [rank for rank in missing if self._is_absent(rank)] or missing
            if missing:
                raise self._timeout_error(missing) from error

    def _is_absent(self, rank: int) -> bool:
        return rank != 0 and not self._store.check([f"{self._prefix}/0/{rank}"])

    def _timeout_error(self, missing: Iterable[int]) -> CollectiveTimeoutError:
        return CollectiveTimeoutError(
            f"timeout: rank {self._rank} has waited {self._timeout.total_seconds():g} s for "
            f"rank(s) {sorted(missing)} to make this process group"
        )


def _address_of(store: Store) -> str:
    """Returns the address of a TCP store's host, or nothing if this rank knows it as loopback."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        with suppress(OSError):
            for *_, (address, *_) in socket.getaddrinfo(store.host, None, type=socket.SOCK_STREAM):
                if not ipaddress.ip_address(address).is_loopback:
                    return str(address)
    return ""


def _own_address_towards(store_addresses: list[bytes]) -> str:
    """Returns the address from which this host reaches the store, or nothing if that is unknown.

    All hosts are on the store's network, whereas a host's first interface may be a local bridge.
    """
    for address in filter(None, map(bytes.decode, store_addresses)):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with suppress(OSError), closing(socket.socket(family, socket.SOCK_DGRAM)) as route:
            route.connect((address, 9))  # This sends nothing.
            return str(route.getsockname()[0])
    return ""
