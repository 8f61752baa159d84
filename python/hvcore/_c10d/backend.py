"""The class that torch.distributed instantiates for each process group."""

from datetime import timedelta
from typing import Any

from torch import Tensor

from .._calls.base import identity
from .._core import ANY_RANK, Call
from .base import collective
from .movement import Movement
from .reductions import Reductions
from .tensors import memory, only, values
from .work import MessageWork, Work


class Backend(Reductions, Movement):
    """Adds the messages and the barriers to the collectives of its bases."""

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        call = self._message_submitter.send(values(only(tensors)), peer, f"tag {tag}", 0)
        return self._message_work(call, tensors, f"send tag {tag} to rank {peer}")

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        call = self._message_submitter.recv(memory(only(tensors)), peer, f"tag {tag}", 0)
        sender = "any rank" if peer == ANY_RANK else f"rank {peer}"
        return self._message_work(call, tensors, f"receive tag {tag} from {sender}")

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, ANY_RANK, tag)

    @collective
    def barrier(self, opts: Any) -> Work | None:
        """Also completes this rank's earlier collectives, as Gloo's barrier does."""
        earlier = self._backlog.snapshot()

        def wait_for_earlier(_: None) -> None:
            for each in earlier:
                each.wait()

        return self._work(self._submitter(opts).barrier(""), [], wait_for_earlier)

    def monitored_barrier(self, opts: Any, _wait_all_ranks: bool = False) -> None:
        """Is a barrier that blocks. Its timeout always names all the ranks that are missing."""
        if not opts.timeout:  # Only here does PyTorch take zero for a limit.
            opts.timeout = timedelta(milliseconds=1)
        work = self.barrier(opts)
        if work is not None:
            work.wait()

    def _message_work(self, call: Call, tensors: list[Tensor], what: str) -> Work:
        request = self._comm._request(None, call, identity)
        return MessageWork(request, tensors, self._comm, what, self._timeout)
