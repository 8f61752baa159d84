"""Reduces the gradients of given parameters with an optimizer's options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._horovod.ops import call_name, reduce_op
from .._horovod.world import ProcessSet
from ._async_reductions import sparse_allreduce_async
from ._compression import Compressor, core_compression

Wait = Callable[[], None]
"""Waits for a reduction, and puts its result in place."""


def as_real(tensor: Tensor) -> Tensor:
    """Returns a view in which each complex number is a pair of real numbers."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def zero_gradient(parameter: Tensor, sparse_dim: int | None = None) -> Tensor:
    """Returns the gradient of a rank that has not used the parameter."""
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    if sparse_dim is None:
        return torch.zeros_like(parameter, dtype=dtype)
    indices = torch.empty(sparse_dim, 0, dtype=torch.int64, device=parameter.device)
    values = torch.empty(0, *parameter.shape[sparse_dim:], dtype=dtype, device=parameter.device)
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def dense_gradient(parameter: Tensor) -> Tensor:
    """Gives the parameter a gradient that can be reduced in place, and returns it."""
    gradient = parameter.grad
    if gradient is None:
        gradient = parameter.grad = zero_gradient(parameter)
    elif gradient.is_sparse:
        gradient = parameter.grad = gradient.to_dense()
    elif gradient.is_conj() or gradient.is_neg():
        gradient = parameter.grad = gradient.resolve_conj().resolve_neg()
    return gradient


@dataclass(frozen=True)
class Reduction:
    """How an optimizer reduces its gradients."""

    compression: Compressor
    op: int
    predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet

    def start_dense(self, gradients: Sequence[Tensor], name: str) -> Wait:
        """Starts to reduce dense tensors in place, all in one call."""
        targets = [as_real(each.detach() if each.requires_grad else each) for each in gradients]
        sent = [self.compression.compress(each) for each in targets]
        first = sent[0][0]
        request = self.process_set.communicator().grouped_allreduce_async(
            [to_dlpack(each) for each, _ in sent],
            name=call_name("grouped_allreduce", name),
            op=reduce_op(self.op),
            prescale=1 / self.predivide_factor,
            postscale=self.predivide_factor,
            compression=core_compression(self.compression),
            stream=_current_stream(first) or 0,
        )

        def wait() -> None:
            request.wait(_current_stream(first))
            for target, (reduced, context) in zip(targets, sent, strict=True):
                result = self.compression.decompress(reduced, context)
                if result is not target:
                    target.copy_(result)

        return wait

    def start_sparse(self, parameter: Tensor, sparse_dim: int, name: str) -> Wait:
        """Starts to reduce a gradient that is sparse or None. The result replaces it."""
        own = zero_gradient(parameter, sparse_dim) if parameter.grad is None else parameter.grad
        if own.sparse_dim() != sparse_dim:
            own = own.to_dense().to_sparse(sparse_dim)
        is_complex = own.is_complex()
        if is_complex:
            own = _with_values(own, torch.view_as_real(own._values().resolve_conj()))
        finish = sparse_allreduce_async(own, name, self.op, self.process_set)

        def wait() -> None:
            result = finish()
            if is_complex:
                result = _with_values(result, torch.view_as_complex(result._values()))
            parameter.grad = result

        return wait


def _current_stream(tensor: Tensor) -> int | None:
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else None


def _with_values(sparse: Tensor, values: Tensor) -> Tensor:
    shape = *sparse.shape[: sparse.sparse_dim()], *values.shape[1:]
    return torch.sparse_coo_tensor(sparse._indices(), values, shape, check_invariants=False)
