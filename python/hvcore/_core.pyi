"""Type stubs of the native module, which python/src/core.cpp defines."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ANY_RANK: int
version: str
backends: list[Backend]

class ReduceOp(Enum):
    """How the ranks' tensors are combined."""

    SUM = 0
    AVERAGE = 1
    MIN = 2
    MAX = 3
    PRODUCT = 4
    ADASUM = 5
    BIT_AND = 6
    BIT_OR = 7
    BIT_XOR = 8

class Compression(Enum):
    """The type to which floating-point tensors are converted for their transfer."""

    NONE = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3

class Backend(Enum):
    """The transport. SHM_AND_* uses shared memory within a host, and the other between hosts."""

    SHM = 0
    MPI = 1
    GLOO = 2
    SHM_AND_MPI = 3
    SHM_AND_GLOO = 4
    UCX = 5
    SHM_AND_UCX = 6

class Config:
    """The settings of a communicator, which docs/configuration.md describes.

    A new Config takes its values from the environment.
    """

    fusion_threshold: int
    chunk_size: int
    autotune: bool
    cache_capacity: int
    max_pending: int
    stall_warning: timedelta | float
    timeout: timedelta | float
    start_timeout: timedelta | float
    background_thread: bool
    background_delay: timedelta | float
    average_over_joined: bool
    timeline: str
    native_arithmetic: bool

class Statistics:
    """A snapshot of one rank's counters, with the fields of hvcore::statistics in C++."""

    calls: int
    tensors: int
    bytes: int
    batches: int
    fused_tensors: int
    mapped_tensors: int
    rounds: int
    control_bytes: int
    cache_hits: int
    cache_misses: int
    waited_for: list[timedelta]
    messages_sent: int
    message_bytes_sent: int
    messages_received: int
    message_bytes_received: int

class CompletionQueue:
    def take(self) -> int: ...

class Call:
    @property
    def has_finished(self) -> bool: ...
    def wait_for(self, limit: float, /) -> bool: ...
    def wait_until_queued(self, limit: float, /) -> bool: ...
    def notify(self, queue: CompletionQueue, tag: int, /) -> None: ...
    def wait(self) -> Any: ...
    def wait_on_stream(self, stream: int, /) -> Any: ...
    def forget_result(self) -> None: ...
    def gpu(self) -> int | None: ...
    def test(self) -> bool: ...
    def is_finished(self) -> bool: ...

class ListCollective(Enum):
    GATHER = ...
    SCATTER = ...
    ALLTOALL = ...

class Submitter:
    def with_options(self, blocks: bool, timeout: float, summary: str, /) -> Submitter: ...
    def allreduce(
        self,
        inputs: list[Any],
        outputs: list[Any] | None,
        name: str,
        op: ReduceOp,
        prescale: float,
        postscale: float,
        compression: Compression,
        stream: int,
        /,
    ) -> Call: ...
    def reduce(
        self,
        xs: list[Any],
        outputs: list[Any] | None,
        name: str,
        op: ReduceOp,
        pre: float,
        post: float,
        root: int,
        stream: int,
        /,
    ) -> Call: ...
    def scan(
        self,
        xs: list[Any],
        outputs: list[Any] | None,
        name: str,
        op: ReduceOp,
        is_exclusive: bool,
        stream: int,
        /,
    ) -> Call: ...
    def reducescatter(
        self,
        xs: list[Any],
        outputs: list[Any] | None,
        name: str,
        op: ReduceOp,
        pre: float,
        post: float,
        stream: int,
        /,
    ) -> Call: ...
    def sparse_allreduce(
        self,
        indices: Any,
        rows: Any,
        name: str,
        op: ReduceOp,
        pre: float,
        post: float,
        stream: int,
        /,
    ) -> Call: ...
    def broadcast(self, x: Any, name: str, root: int, stream: int, /) -> Call: ...
    def allgather(
        self, xs: list[Any], outputs: list[Any] | None, name: str, stream: int, /
    ) -> Call: ...
    def gather(self, x: Any, out: Any, name: str, root: int, stream: int, /) -> Call: ...
    def scatter(
        self, x: Any, out: Any, name: str, root: int, splits: Sequence[int], stream: int, /
    ) -> Call: ...
    def alltoall(
        self,
        x: Any,
        out: Any,
        name: str,
        splits: Sequence[int],
        expected: Sequence[int],
        stream: int,
        /,
    ) -> Call: ...
    def transfer_blocks(
        self,
        xs: list[Any],
        outputs: list[Any],
        kind: ListCollective,
        root: int,
        sizes_agree: bool,
        /,
    ) -> Call: ...
    def send(self, x: Any, peer: int, name: str, stream: int, /) -> Call: ...
    def recv(self, x: Any, peer: int, name: str, stream: int, /) -> Call: ...
    def recv_new(self, peer: int, name: str, /) -> Call: ...
    def broadcast_bytes(self, data: bytes, name: str, root: int, /) -> Call: ...
    def allgather_bytes(self, data: bytes, name: str, /) -> Call: ...
    def barrier(self, name: str, /) -> Call: ...
    def join(self) -> Call: ...
    def refuse(self, reason: str, /) -> None: ...

class Group:
    job: str
    interface: str
    allgather: Callable[[bytes], list[bytes]]
    is_one_host: bool
    world_ranks: list[int]
    def __init__(self, rank: int, size: int, job: str, address: str, /) -> None: ...

class Communicator:
    def submitter(self) -> Submitter: ...
    def fast_path_calls(self) -> int: ...
    def place(self) -> tuple[int, int, int, int, int, int]: ...
    def parent_ranks(self) -> list[int]: ...
    def backend(self) -> Backend: ...
    def stats(self) -> Statistics: ...
    def can_shrink(self) -> bool: ...
    def is_newcomer(self) -> bool: ...
    def identity(self) -> int: ...
    def takes_cuda(self) -> bool: ...
    def attach(self, gpu: int, /) -> None: ...
    def has_connected_gpus(self) -> bool: ...
    def synchronize(self) -> None: ...
    def make_fusion_buffer(self, size: int, /) -> Any: ...
    def split(self, color: int, key: int, /) -> Communicator | None: ...
    def subgroup(self, ranks: Sequence[int], /) -> Communicator | None: ...
    def shrink(self, needs_majority: bool, /) -> Communicator: ...
    def start_timeline(self, path: str, /) -> None: ...
    def stop_timeline(self) -> None: ...
    def shutdown(self, reason: str, /) -> None: ...

class Membership:
    def __init__(
        self, model: str, min_size: int, should_leave: Callable[[], bool] | None
    ) -> None: ...
    def can_resize(self) -> bool: ...
    def min_size(self) -> int: ...
    def max_resets(self) -> int: ...
    def enter(self, comm: Communicator, /) -> NDArray[np.uint8]: ...
    def settle(self, comm: Communicator, /) -> bool: ...
    def check(self, comm: Communicator, /) -> bool: ...
    def resize(self, comm: Communicator, state: Callable[[], NDArray[np.uint8]], /) -> None: ...
    def finish(self) -> None: ...

def write_commit(
    directory: Path, number: int, entries: dict[str, NDArray[np.uint8]], keep: int, /
) -> None: ...
def read_commit(directory: Path, /) -> tuple[int, dict[bytes, NDArray[np.uint8]]] | None: ...
def connect(
    settings: Config,
    kind: Backend | None,
    group: Group | None,
    cuda: bool,
    device: int | None,
    attaches_later: bool,
) -> Communicator: ...
def empty_like(model: Any, /) -> Any: ...
def as_unsigned(result: Any, /) -> tuple[Any, int]: ...
