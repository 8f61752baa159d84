"""Reduces each gradient of an optimizer as soon as the backward pass has produced it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._errors import Error
from .._horovod.ops import call_name, chosen_op
from .._horovod.world import ProcessSet, size
from ._compression import Compressor, core_compression
from ._handles import compressed_allreduce_async, sparse_allreduce_async, synchronize


@dataclass(frozen=True)
class Reduction:
    """How an optimizer reduces its gradients."""

    compression: Compressor
    op: int
    prescale: float
    postscale: float
    sparse_as_dense: bool
    process_set: ProcessSet


@dataclass(eq=False)
class GradientGroup:
    """Parameters whose dense gradients are reduced in one call."""

    name: str
    parameters: Sequence[Tensor]
    waits: list[Callable[[], None]] = field(default_factory=list)
    is_sent: bool = False


class GradientReducer:
    """Hooks the parameters, and sends each group when all its gradients are complete."""

    def __init__(self, reduction: Reduction, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        self._groups: list[GradientGroup] = []
        self._reduction = reduction
        self._passes: dict[Tensor, int] = {}
        self._sparse_dims: dict[Tensor, int] = {}
        self._hooked: set[Tensor] = set()

    def add(self, groups: list[GradientGroup]) -> None:
        """Adds groups. It does nothing if this rank has nobody to reduce with."""
        if self._reduction.process_set.included() and size() > 1:
            self._groups += groups
            self._hook_trained()

    def is_reducing(self) -> bool:
        return any(group.is_sent for group in self._groups)

    def forget(self) -> None:
        """Resets the state of the current step, after the step has ended or failed."""
        self._passes.clear()
        for group in self._groups:
            group.waits.clear()
            group.is_sent = False

    def finish(self) -> None:
        """Sends the remaining groups, waits for all, and then raises the first error."""
        errors = []
        for group in self._groups:
            if not group.is_sent:
                self._send(group)
        for group in self._groups:
            for wait in group.waits:
                try:
                    wait()
                except Error as error:
                    errors.append(error)
        self.forget()
        self._hook_trained()
        if errors:
            raise errors[0]

    def _hook_trained(self) -> None:
        """Hooks each parameter that requires a gradient and has no hook yet.

        The hooks refer to this object weakly, and are removed when it is destroyed. So a model can
        be given another optimizer.
        """
        for index, group in enumerate(self._groups):
            for each in group.parameters:
                if each.requires_grad and each not in self._hooked:
                    self._hooked.add(each)
                    count = partial(GradientReducer._count_pass, weakref.proxy(self), index)
                    weakref.finalize(self, each.register_post_accumulate_grad_hook(count).remove)

    def _count_pass(self, index: int, parameter: Tensor) -> None:
        group = self._groups[index]
        passes = self._passes[parameter] = self._passes.get(parameter, 0) + 1
        if passes > self.passes_per_step:
            raise AssertionError(
                f"{group.name!r} got a gradient in more than {self.passes_per_step} backward "
                "pass(es) before step(); raise backward_passes_per_step to accumulate"
            )
        if passes == self.passes_per_step and all(
            self._passes.get(each) == passes or not each.requires_grad
            for each in reversed(group.parameters)
        ):
            self._send(group)

    def _gradient_of(self, parameter: Tensor) -> Tensor:
        """Returns the gradient to send, which is zeros if this rank has not used the parameter."""
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
            if parameter in self._sparse_dims:
                parameter.grad = parameter.grad.to_sparse(self._sparse_dims[parameter])
        elif parameter.grad.is_sparse and self._reduction.sparse_as_dense:
            parameter.grad = parameter.grad.to_dense()
        elif parameter.grad.is_sparse:
            self._sparse_dims[parameter] = parameter.grad.sparse_dim()
        return parameter.grad

    @torch.no_grad()
    def _send(self, group: GradientGroup) -> None:
        group.is_sent = True
        dense = []
        for index, each in enumerate(group.parameters):
            if each.requires_grad and self._gradient_of(each).is_sparse:
                group.waits.append(self._send_sparse(each, f"{group.name}.{index}"))
            elif each.requires_grad:
                dense.append(self._gradient_of(each))
        if dense:
            group.waits.append(self._send_dense(dense, group.name))

    def _send_sparse(self, parameter: Tensor, name: str) -> Callable[[], None]:
        reduction = self._reduction
        result = sparse_allreduce_async(
            self._gradient_of(parameter), name, reduction.op, reduction.process_set
        )
        return lambda: setattr(parameter, "grad", result())

    def _send_dense(self, gradients: list[Tensor], name: str) -> Callable[[], None]:
        reduction = self._reduction
        sent = [reduction.compression.compress(each) for each in gradients]
        handle = compressed_allreduce_async(
            [each for each, _ in sent],
            call_name("grouped_allreduce", name),
            chosen_op(reduction.op),
            reduction.prescale,
            reduction.postscale,
            reduction.process_set,
            core_compression(reduction.compression),
            in_place=True,
        )

        @torch.no_grad()
        def wait() -> None:
            synchronize(handle)
            for gradient, (reduced, context) in zip(gradients, sent, strict=True):
                result = reduction.compression.decompress(reduced, context)
                if result is not gradient:
                    gradient.copy_(result)

        return wait
