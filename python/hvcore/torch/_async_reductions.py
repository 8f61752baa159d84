"""The asynchronous allreduce and reducescatter, and the allreduces that block in place.

A name that ends in an underscore means that the input is overwritten.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._communicator import Communicator
from .._core import Compression
from .._errors import CollectiveError, UsageError
from .._horovod.ops import Average, Max, Min, Product, Sum, call_name, chosen_op, reduce_op
from .._horovod.world import ProcessSet, global_process_set
from .._request import Request
from . import _views as views
from ._handles import Finish, new_handle, wait_for
from ._operands import rows_of, stream_of, write_back

__all__ = [
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter_async",
    "reducescatter_async",
    "sparse_allreduce_async",
]


def _start_allreduce(
    tensors: list[Tensor],
    in_place: bool,
    name: str,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    compression: Compression = Compression.NONE,
) -> tuple[Request[Any], Finish]:
    """Returns the request, and a function that then returns the list of results."""
    comm = process_set.communicator()
    export: Callable[[Tensor], Any]
    if all(map(views.is_native, tensors)):
        inputs, export = tensors, to_dlpack
    else:
        inputs, export = [_reducible(each, op) for each in tensors], _export_encoded
    outputs = tensors if in_place else [each.new_empty(each.shape) for each in tensors]
    if op == Product and any(each.is_complex() for each in tensors):
        return _start_complex_product(comm, inputs, outputs, name, prescale, postscale)
    # A capsule is several times quicker than `__dlpack__`, and allows `requires_grad`.
    request = comm.grouped_allreduce_async(
        list(map(export, inputs)),
        None if in_place else list(map(export, outputs)),
        name=name,
        op=reduce_op(op),
        prescale=prescale,
        postscale=postscale,
        compression=compression,
        stream=stream_of(tensors),
    )
    if in_place:
        for each in tensors:
            views.mark_changed(each)
        if inputs is not tensors:
            return request, lambda _: list(map(write_back, tensors, inputs))
    return request, lambda _: outputs


def _export_encoded(tensor: Tensor) -> Any:
    return to_dlpack(views.encoded(tensor))


def _reducible(tensor: Tensor, op: int) -> Tensor:
    values = views.resolved(tensor)
    views.require_arithmetic(values)
    if values.is_complex() and op in (Min, Max):
        raise UsageError("complex numbers have no Min or Max; reduce their abs() or their parts")
    return values


def _start_complex_product(
    comm: Communicator,
    inputs: list[Tensor],
    outputs: list[Tensor],
    name: str,
    prescale: float,
    postscale: float,
) -> tuple[Request[Any], Finish]:
    """Gathers the factors, because the core would multiply the real and imaginary parts apart."""
    if not all(each.is_complex() for each in inputs):
        raise UsageError("a group for Product cannot mix complex and real tensors; make two calls")
    factors = [each.unsqueeze(0) for each in inputs]
    rows = list(map(views.encoded, factors))
    request = comm.grouped_allgather_async(rows, name=name, stream=stream_of(rows))

    def finish(gathered: list[Tensor]) -> list[Tensor]:
        for output, each in zip(outputs, map(views.decoded, gathered, factors), strict=True):
            wide = each.to(torch.complex128) * prescale
            views.overwrite(output, (wide.prod(0) * postscale).to(output.dtype))
        return outputs

    return request, finish


def compressed_allreduce_async(
    tensors: Sequence[Tensor],
    name: str,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    compression: Compression,
) -> int:
    """Starts a grouped allreduce with the core's compression, which Horovod's calls cannot name."""
    reduction = op, prescale, postscale, process_set, compression
    return new_handle(*_start_allreduce(list(tensors), False, name, *reduction))


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts to reduce `tensor` in place. The default is the average."""
    reduction = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    request, finish = _start_allreduce([tensor], True, call_name("allreduce", name), *reduction)
    return new_handle(request, lambda result: finish(result)[0])


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts to reduce `tensor` into a new tensor. The default is the average."""
    reduction = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    request, finish = _start_allreduce([tensor], False, call_name("allreduce", name), *reduction)
    return new_handle(request, lambda result: finish(result)[0])


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Reduces `tensor` in place, and returns it. The default is the average."""
    reduction = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    request, finish = _start_allreduce([tensor], True, call_name("allreduce", name), *reduction)
    finish(wait_for(request))
    return tensor


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts to reduce several tensors in place, all in one call."""
    reduction = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    group, label = list(tensors), call_name("grouped_allreduce", name)
    return new_handle(*_start_allreduce(group, True, label, *reduction))


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts to reduce several tensors into new ones, all in one call."""
    reduction = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    group, label = list(tensors), call_name("grouped_allreduce", name)
    return new_handle(*_start_allreduce(group, False, label, *reduction))


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Reduces several tensors in place, all in one call, and returns them."""
    reduction = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    group, label = list(tensors), call_name("grouped_allreduce", name)
    request, finish = _start_allreduce(group, True, label, *reduction)
    finish(wait_for(request))
    return group


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts to reduce a sparse COO tensor.

    It returns a function instead of a handle. That function waits, and returns the sum or the
    average as a tensor that is not coalesced.
    """
    if op not in (Average, Sum):
        raise UsageError("a sparse allreduce takes Average or Sum")
    if not tensor.is_sparse:
        raise UsageError(f"expected a sparse COO tensor, not {tensor.layout}")
    comm, shape = process_set.communicator(), tensor.shape
    own_values = _reducible(tensor._values(), op)
    parts = [tensor._indices().t(), views.encoded(own_values)]
    label = call_name("sparse_allreduce", name)
    request = comm.grouped_allgather_async(parts, name=label, stream=stream_of(parts))

    def finish() -> Tensor:
        indices, values = wait_for(request)
        values = views.decoded(values, own_values)
        if op == Average:
            rounding = None if values.is_floating_point() or values.is_complex() else "trunc"
            values = values.div(comm.size, rounding_mode=rounding)
        return torch.sparse_coo_tensor(indices.t(), values, shape, check_invariants=False)

    return finish


def _start_reducescatter(
    tensors: Sequence[Tensor],
    name: str,
    op: int,
    process_set: ProcessSet,
    prescale: float,
    postscale: float,
) -> Request[list[Tensor]]:
    if op not in (Average, Sum):
        raise CollectiveError("reducescatter takes Average or Sum")
    own = [rows_of(each, "reducescatter") for each in tensors]
    for each in tensors:
        views.require_arithmetic(each)
    return process_set.communicator().grouped_reducescatter_async(
        own,
        name=name,
        op=reduce_op(op),
        prescale=prescale,
        postscale=postscale,
        stream=stream_of(own),
    )


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts to reduce `tensor`. The result is this rank's share of the rows."""
    label, factors = call_name("reducescatter", name), (prescale_factor, postscale_factor)
    request = _start_reducescatter([tensor], label, op, process_set, *factors)
    return new_handle(request, lambda results: views.decoded(results[0], tensor))


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a reducescatter of each tensor, all in one call."""
    label, factors = call_name("grouped_reducescatter", name), (prescale_factor, postscale_factor)
    group = list(tensors)
    request = _start_reducescatter(group, label, op, process_set, *factors)
    return new_handle(request, lambda results: list(map(views.decoded, results, group)))
