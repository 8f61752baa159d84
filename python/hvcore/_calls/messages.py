"""The calls that move a tensor from one rank to another."""

from typing import Any

from .. import _tensors
from .._gpu import gpu_of
from .._request import CopyingRequest, Request
from .._tensors import Tensor
from .base import Calls, blocking, identity

_NO_NAME = None
"""The name under which a message is kept in flight. Its own name cannot serve as a key, because
other pending messages and a collective may have that name too."""


class MessageCalls(Calls):
    """Only the two ranks make a call. Their messages are matched by name, and then in order."""

    def send_async(
        self, tensor: Tensor, peer: int, *, name: str = "", stream: int | None = None
    ) -> Request[None]:
        """Sends `tensor` to rank `peer`, and finishes when the tensor may be reused.

        Any send may have to wait for its receive, though a small one on the CPU seldom does.
        """
        stream = self._producer([tensor], stream)
        call = self._submitter.send(tensor, peer, name, stream)
        return self._request(_NO_NAME, call, identity, stream)

    def recv_async(
        self, tensor: Tensor, peer: int, *, name: str = "", stream: int | None = None
    ) -> Request[int]:
        """Fills `tensor` with a message from rank `peer`, which may be `ANY_RANK`.

        The result is the sender. A message of another type or shape is discarded, and raises
        `MismatchError`.
        """
        stream = self._producer([tensor], stream)
        call = self._submitter.recv(tensor, peer, name, stream)
        return self._request(_NO_NAME, call, identity, stream)

    def recv_new_async(
        self, peer: int, *, like: Tensor | None = None, name: str = ""
    ) -> Request[tuple[Any, int]]:
        """Receives a message of any type and shape from rank `peer`, which may be `ANY_RANK`.

        The result is a new tensor and the sender. That tensor is a NumPy array, or belongs to the
        framework of the tensor `like`. It is on the GPU of `like` if that is a CUDA tensor of
        PyTorch or CuPy, and otherwise on the CPU.
        """
        gpu = gpu_of([like])
        call = self._submitter.recv_new(peer, name)
        if gpu is None:
            return self._request(_NO_NAME, call, lambda got: (_tensors.like(like, got[0]), got[1]))
        return CopyingRequest(
            gpu, self, self._in_flight, _NO_NAME, call, lambda got: (gpu.upload(got[0]), got[1])
        )

    send = blocking(send_async)
    recv = blocking(recv_async)
    recv_new = blocking(recv_new_async)
