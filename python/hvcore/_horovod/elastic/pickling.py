"""Pickles and broadcasts values without copying the large arrays and tensors within them."""

import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from ..world import world

Bytes = NDArray[np.uint8]

_LARGE = 64 << 10  # A smaller array is copied into the pickle, which is faster than another call.
_CHUNK = 8 << 20
_DEVICES = "cpu", "cuda"


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Hands out the memory of a PyTorch tensor, which PyTorch itself would copy twice.

        There are two steps, so that tensors which share an untyped storage still do afterwards.
        """
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.TypedStorage):
            if value._untyped_storage.device.type in _DEVICES:
                return _typed_storage, (value._untyped_storage, value.dtype)
        elif torch and isinstance(value, torch.UntypedStorage) and value.device.type in _DEVICES:
            memory = np.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(value.cpu()))
            return _byte_storage, (memory, value.is_cuda)
        return super().reducer_override(value)


# Commit files refer to the next two functions by their names.


def _byte_storage(memory: Bytes, is_cuda: bool) -> Any:
    """Returns a typed storage of bytes, which is what PyTorch unpickles an untyped one as.

    A CUDA storage goes to the current GPU. A small one is copied, so that it can be resized.
    """
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(np.require(memory, requirements="W"))
    if is_cuda:
        return tensor.cuda()._typed_storage()
    return (tensor if memory.size >= _LARGE else tensor.clone())._typed_storage()


def _typed_storage(bytes_storage: Any, dtype: Any) -> Any:
    torch = importlib.import_module("torch")
    untyped = bytes_storage._untyped_storage
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def dumps(value: Any) -> list[Bytes]:
    """Returns the pickle of `value`, followed by views of the memory that the pickle leaves out."""
    large: list[Bytes] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= _LARGE:
            large.append(np.frombuffer(memory, np.uint8))
        return memory.nbytes < _LARGE

    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=stays_in_pickle).dump(value)
    return [np.frombuffer(file.getbuffer(), np.uint8), *large]


def loads(parts: Sequence[Bytes]) -> Any:
    """Undoes `dumps`. The large arrays and tensors of the result lie in the memory of `parts`."""
    return pickle.loads(parts[0].data, buffers=parts[1:])


def broadcast(value: Any, root: int, name: str) -> Any:
    """Returns the `value` of rank `root`. Every rank must call this."""
    comm = world()
    is_root = comm.rank == root
    parts = dumps(value) if is_root else []
    own_sizes = np.array([part.size for part in parts], np.int64).tobytes()
    sizes = np.frombuffer(comm.broadcast_bytes(own_sizes, root=root, name=name), np.int64)
    parts = parts or [np.empty(size, np.uint8) for size in sizes]
    for part in parts:
        for start in range(0, part.size, _CHUNK):
            # A broadcast needs writable memory even on the root, so a chunk may have to be copied.
            chunk = np.require(part[start : start + _CHUNK], requirements="W")
            comm.broadcast(chunk, root=root, name=f"{name}.data")
    return value if is_root else loads(parts)
